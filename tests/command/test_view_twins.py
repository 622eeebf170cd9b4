"""After each of some seeded writes, a view has the rows that its query gives when it is run once."""

import random
from collections import Counter

import pytest

COLUMNS = "(id INT PRIMARY KEY, k INT, ts TIMESTAMP, v INT)"
TEN = "ts, INTERVAL '10 seconds'"
FILL = "FILL => INTERVAL '30 seconds'"
BOUNDS = "window_start, window_end, window_time"


def over(*calls):
    calls = [f"{call} AS c{number}" for number, call in enumerate(calls)]
    return f"SELECT id, {', '.join(calls)} FROM a WINDOW w AS (PARTITION BY k ORDER BY ts, id), peers AS (ORDER BY v)"


QUERIES = {
    "frames": [
        over("lag(v) OVER w", "lead(v, 2) OVER w"),
        over("sum(v) OVER (w ROWS BETWEEN 2 PRECEDING AND 1 FOLLOWING)", "max(v) OVER (w ROWS 5 PRECEDING)"),
        over("sum(v) OVER w", "rank() OVER peers", "dense_rank() OVER peers"),
        over("first_value(v IGNORE NULLS) OVER w", "last_value(v IGNORE NULLS) OVER w", "nth_value(v, 3) OVER w"),
        over("count(*) OVER (ORDER BY ts RANGE BETWEEN INTERVAL '9 seconds' PRECEDING AND CURRENT ROW)"),
        over("min(v) OVER (w ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING)", "count(v) OVER (PARTITION BY k)"),
    ],
    "asof": [
        *(f"SELECT a.id, b.id AS other FROM a ASOF JOIN b ON a.k = b.k AND a.ts {op} b.ts" for op in (">=", "<")),
        *(f"SELECT a.id, b.v FROM a ASOF LEFT JOIN b ON a.k = b.k AND a.ts {op} b.ts" for op in (">", "<=")),
        "SELECT a.k, count(*) AS n, sum(b.id) AS total FROM a ASOF LEFT JOIN b ON a.v >= b.v GROUP BY 1",
    ],
    "sessions": [
        f"SELECT id, {BOUNDS} FROM SESSION(TABLE a PARTITION BY k, {TEN})",
        f"SELECT k, {BOUNDS}, sum(v) AS total FROM SESSION(TABLE a PARTITION BY k, {TEN}) GROUP BY ALL",
        f"SELECT window_end, count(*) AS n FROM SESSION(a, {TEN}) WHERE v > 3 GROUP BY window_start, window_end",
        f"SELECT k, window_end, max(v) AS most FROM SESSION(a, {TEN}) GROUP BY k, window_start, window_end",
    ],
    "fill": [
        f"SELECT k, {BOUNDS}, count(*) AS n, sum(v) AS total FROM TUMBLE(a, {TEN}, {FILL}) GROUP BY ALL",
        f"SELECT window_end, count(v) AS n FROM TUMBLE(a, {TEN}, FILL => INTERVAL '1 hour') WHERE v > 5 GROUP BY 1",
        f"SELECT k, window_start FROM HOP(a, {TEN}, INTERVAL '25 seconds', {FILL}) GROUP BY 1, 2",
    ],
    "clock": [
        "SELECT id FROM a WHERE v IS NULL OR ts + INTERVAL '200 years' * (v % 2) > now()",
        "SELECT id FROM a WHERE NOT (k = 1 AND ts > now()) AND (v = 0 OR ts + INTERVAL '1 year' * (200 / v) < now())",
        "SELECT id, CASE WHEN ts + INTERVAL '40 years' * v > now() THEN 'open' ELSE 'over' END AS state FROM a",
        "SELECT ts + INTERVAL '200 years' * (v % 2) <= now() AS is_past, count(*) AS n FROM a GROUP BY 1",
    ],
}


def write(rng):
    def row():
        k, v = (rng.choice(["NULL", *range(top)]) for top in (3, 9))
        time = f"TIMESTAMP '2001-01-01' + INTERVAL '{rng.randrange(100) * 5} seconds'"
        return f"({rng.randrange(80)}, {k}, {time}, {v})"

    table, some = rng.choice("aab"), f"id % 11 = {rng.randrange(11)}"
    rows = ", ".join(row() for _ in range(rng.choice([1, 1, 20])))
    return rng.choice(
        [
            *[f"INSERT INTO {table} VALUES {rows} ON CONFLICT DO NOTHING"] * 3,
            f"DELETE FROM {table} WHERE {some}",
            f"UPDATE {table} SET ts = ts + INTERVAL '15 seconds', v = v + 1 WHERE {some}",
        ]
    )


@pytest.mark.parametrize("kind", QUERIES)
def test_a_view_equals_its_query(db, kind):
    rng = random.Random(kind)
    db.execute(f"CREATE TABLE a {COLUMNS}; CREATE TABLE b {COLUMNS}")
    for number, query in enumerate(QUERIES[kind]):
        db.execute(f"CREATE MATERIALIZED VIEW v{number} AS {query}")
    for _ in range(60):
        db.execute(write(rng))
        for number, query in enumerate(QUERIES[kind]):
            assert Counter(db.execute(f"SELECT * FROM v{number}")) == Counter(db.execute(query)), query


def test_a_row_enters_a_view_when_its_time_comes(server, db):
    db.execute("CREATE TABLE t (id INT, ends TIMESTAMPTZ)")
    db.execute("CREATE MATERIALIZED VIEW v AS SELECT id, ends > now() AS is_open FROM t WHERE id = 1 OR ends < now()")
    db.execute(
        "INSERT INTO t VALUES (1, now() + INTERVAL '0.3 seconds'), (2, now() + INTERVAL '0.3 seconds'), (3, NULL)"
    )
    server.until(lambda: sorted(db.execute("SELECT * FROM v")) == [(1, False), (2, False)])
