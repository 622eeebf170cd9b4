"""A query that seeks in a key or an index gives what it gives on a plain copy of the rows."""

import random
from collections import Counter

import pytest

VALUES = {
    "INT": ["-70000", "-1", "0", "1", "255", "256", "100 + 200", "70000"],
    "TEXT": ["''", "'a'", "'ab'", "'a' || 'c'", "'b'", "'é'"],
    "DOUBLE PRECISION": ["'-Infinity'::DOUBLE", "-1.5", "-0.0", "0", "2.5", "'NaN'::DOUBLE"],
    "DECIMAL(6, 2)": ["-1.25", "0", "1.2", "1.25", "1.255", "300"],
    "TIMESTAMP": ["TIMESTAMP '1969-12-31'", "DATE '2020-01-01'", "TIMESTAMP '2020-01-01' + INTERVAL '1 hour'"],
    "INTERVAL": ["INTERVAL '1 month'", "INTERVAL '40 days'", "INTERVAL '25 hours'", "INTERVAL '1 day'"],
}


def condition(rng, values):
    def term(column, constants):
        a, b = (rng.choice([*constants, *constants, "NULL"]) for _ in range(2))
        op = rng.choice(["<", "<=", ">", ">=", "="])
        forms = [f"{column} {op} {a}", f"{a} {op} {column}", f"{column} BETWEEN {a} AND {b}", f"{column} IN ({a}, {b})"]
        return rng.choice(forms)

    terms = [term("k", ["0", "1", "2"]), term("v", values), term("v", values), term("id", ["5", "1500", "2990"])]
    return " AND ".join(rng.sample(terms, rng.randrange(3))) or "true"


@pytest.mark.parametrize("ty", VALUES)
def test_seeks_find_what_a_scan_finds(db, ty):
    rng, values = random.Random(ty), VALUES[ty]
    db.execute(f"CREATE TABLE t (id INT PRIMARY KEY, k INT, v {ty}); CREATE INDEX ON t (k, v); CREATE INDEX ON t (v)")
    for start in range(0, 3000, 500):
        rows = (f"({n}, {n % 3}, {rng.choice([*values, 'NULL'])})" for n in range(start, start + 500))
        db.execute(f"INSERT INTO t VALUES {', '.join(rows)}; DELETE FROM t WHERE id % 97 = {start // 500}")
    plain = "(SELECT * FROM t UNION ALL SELECT * FROM t WHERE id IS NULL OFFSET 0 LIMIT 9999) AS t"
    for _ in range(60):
        query = f"SELECT id FROM {{}} WHERE {condition(rng, values)}"
        assert Counter(db.execute(query.format("t"))) == Counter(db.execute(query.format(plain))), query
        order = rng.choice(["id", "v, id", "k, v, id", "v NULLS FIRST, id", "id DESC"])
        query += f" ORDER BY {order} LIMIT {rng.choice([0, 3, 1200])} OFFSET {rng.choice([0, 0, 2])}"
        assert db.execute(query.format("t")).fetchall() == db.execute(query.format(plain)).fetchall(), query


@pytest.mark.parametrize(
    "ending",
    [
        "WHERE id BETWEEN 10 AND 10 + 4",
        "WHERE id > 7 ORDER BY id LIMIT 5",
        "LIMIT 5",
        "WHERE id IN (1, 2, 3, 4, 2 + 3)",
    ],
)
def test_a_seek_reads_only_its_rows(tailrace, ending):
    table = "CREATE TABLE t (id INT PRIMARY KEY); INSERT INTO t SELECT * FROM UNNEST(range(0, 100000)) AS ids (n);"
    assert "rows: 6 in" in tailrace.run(f"{table} SELECT * FROM t {ending}").stderr
