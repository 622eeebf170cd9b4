"""Joins by a range, each beside a twin whose condition hides the range, so that every pair is tried."""

import random

import pytest

# How each type is made of a small integer. Some values are special, to reach the edges of the type's order.
TYPES = {
    "INT": "{}",
    "BIGINT": "CASE {0} WHEN 0 THEN -9223372036854775807 - 1 WHEN 300 THEN 9223372036854775807 ELSE {0} END",
    "DOUBLE": "CASE {0} WHEN 300 THEN CAST('NaN' AS DOUBLE) WHEN 151 THEN -0e0 ELSE ({0} - 150) / 4e0 END",
    "FLOAT": "({} - 150) / 4e0",
    "DECIMAL(9, 2)": "({} - 150) * 0.25",
    "DECIMAL(38, 20)": "({} - 150) * 0.25",
    "DATE": "DATE '1969-10-01' + {}",
    "TIMESTAMP": "TIMESTAMP '1969-12-31 23:00:00' + {} * INTERVAL '1 minute'",
    "TEXT": "lpad(CAST({} AS TEXT), 3, '0')",
}
RANGES = [
    "a.x BETWEEN b.lo AND b.hi",
    "a.x >= b.lo AND a.x < b.hi",
    "b.x > a.lo AND a.hi >= b.x",
    "a.lo < b.hi AND b.lo < a.hi",
    "a.k = b.k AND a.x > b.lo AND a.x <= b.hi AND a.id <> b.id",
    "a.x < b.x AND a.hi < b.lo AND a.id % 20 = 0",
    "a.x > b.hi AND b.id % 3 = 0 AND a.id < 10",
]
SHIFTS = [
    "a.x < b.x + 5 AND a.x > b.x - 5",
    "a.k = b.k AND a.x + 2 >= b.x AND a.x - a.k <= b.x",
    "a.x / 2e0 BETWEEN b.lo AND b.lo + b.k",
    # Each of these divides by zero for rows that its guard leaves out.
    "(a.k + b.k > 2) IS TRUE AND a.x > 300 / b.k AND a.x < b.x",
    "(a.k > b.k) IS TRUE AND 300 / a.k < b.x AND b.x < a.x",
    "a.k = coalesce(b.k, 0) + 1 AND b.x BETWEEN 100 / a.k AND a.x",
]
CALLS = {
    "TEXT": ["upper(a.x) BETWEEN upper(b.lo) AND upper(b.hi) AND upper(b.x) <> a.lo"],
    "TIMESTAMP": ["a.x >= b.lo AND a.x < b.lo + b.k * INTERVAL '2 minutes'"],
}
KINDS = [
    "SELECT a.id, b.id AS other FROM a JOIN b ON {}",
    "SELECT a.id, b.id AS other FROM b, a WHERE {}",
    "SELECT a.id, b.id AS other FROM a LEFT JOIN b ON {}",
    "SELECT a.id, 0 AS other FROM a WHERE EXISTS (SELECT 1 FROM b WHERE {})",
    "SELECT a.id, 0 AS other FROM a WHERE NOT EXISTS (SELECT 1 FROM b WHERE {})",
]


def hidden(condition):
    return f"CASE WHEN {condition} THEN 1 ELSE 0 END = 1"


def insert(table, ty, ids):
    """Narrow intervals, with a few that are very wide, empty or NULL."""
    draw = random.Random(f"{table} {ids}")

    def row(id):
        lo = draw.randrange(301)
        hi = min(300, lo + draw.choice([-1, 0, 1, 3, 5, 8] * 10 + [300]))
        return str((id, *(None if draw.random() < 0.04 else n for n in (id % 3, draw.randrange(301), lo, hi))))

    values = ", ".join(map(row, ids)).replace("None", "NULL")
    typed = ", ".join(f"CAST({TYPES[ty].format(name)} AS {ty})" for name in ("x", "lo", "hi"))
    return f"INSERT INTO {table} SELECT id, k, {typed} FROM (VALUES {values}) AS v (id, k, x, lo, hi);"


def tables(ty):
    create = "CREATE TABLE {} (id INT, k INT, x {ty}, lo {ty}, hi {ty});"
    return "".join(
        create.format(name, ty=ty) + insert(name, ty, range(rows)) for name, rows in [("a", 150), ("b", 200)]
    )


def conditions(ty):
    return RANGES + SHIFTS if ty == "INT" else RANGES[1:3] + CALLS.get(ty, [])


def assert_twins(tailrace, script):
    """Runs a script with its conditions as they are and hidden. Returns the lines, which must be the same."""
    searched, scanned = (tailrace.lines(script(spell)) for spell in (str, hidden))
    assert searched == scanned
    assert len(searched) > 200
    return searched


@pytest.mark.parametrize("ty", TYPES)
def test_a_range_join_gives_the_rows_of_a_scan(tailrace, ty):
    def script(spell):
        queries = (kind.format(spell(condition)) for condition in conditions(ty) for kind in KINDS)
        return tables(ty) + "".join(f"{query} ORDER BY 1, 2;" for query in queries)

    assert_twins(tailrace, script)


def test_matches_come_in_the_order_of_the_build_side(tailrace):
    assert_twins(
        tailrace, lambda spell: tables("INT") + "".join(KINDS[2].format(spell(each)) + ";" for each in RANGES[:4])
    )


@pytest.mark.parametrize("ty", ["INT", "DOUBLE", "TEXT"])
def test_a_view_of_a_range_join_follows_large_and_small_changes(tailrace, ty):
    def script(spell):
        queries = [kind.format(spell(condition)) for condition in conditions(ty)[::2] for kind in KINDS[1:]]
        views = "".join(f"CREATE MATERIALIZED VIEW v{n} AS {query};" for n, query in enumerate(queries))
        changes = insert("b", ty, range(200, 260)) + "DELETE FROM a WHERE id % 4 = 1; DELETE FROM b WHERE id = 7;"
        return tables(ty) + views + changes + "".join(f"SELECT * FROM v{n} ORDER BY 1, 2;" for n in range(len(queries)))

    assert_twins(tailrace, script)


def test_a_stream_searches_the_latest_version_of_a_table(tailrace):
    def script(spell):
        columns = "(id INT, k INT, x INT, lo INT, hi INT)"
        sql = f"CREATE STREAM a {columns}; CREATE TABLE b {columns};"
        queries = [kind.format(spell(condition)) for condition in RANGES[1:5] + SHIFTS[::2] for kind in KINDS[1:3]]
        sql += insert("b", "INT", range(200))
        sql += "".join(f"CREATE MATERIALIZED VIEW v{n} AS {query};" for n, query in enumerate(queries))
        sql += insert("a", "INT", range(60)) + "DELETE FROM b WHERE id % 5 = 1;" + insert("b", "INT", range(200, 220))
        sql += insert("a", "INT", range(60, 120))
        return sql + "".join(f"SELECT * FROM v{n} ORDER BY 1, 2;" for n in range(len(queries)))

    assert_twins(tailrace, script)


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_plain_condition_is_searched_by(tailrace, kind):
    plans = [tailrace.lines(tables("INT") + "EXPLAIN " + kind.format(spell(RANGES[0]))) for spell in (str, hidden)]
    assert ["and the range of" in " ".join(plan) for plan in plans] == [True, False]


@pytest.mark.parametrize("condition", ["a.x < 300 / b.k AND a.x > b.x", "300 / a.k > b.x AND b.x > a.x"])
def test_a_bound_with_no_guard_still_fails(tailrace, condition):
    assert "division by zero" in tailrace.error(tables("INT") + KINDS[0].format(condition))
