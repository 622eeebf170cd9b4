"""Joins with enough rows that all workers build the hash table, and ASOF joins with enough keys to forget some."""

import pyarrow as pa
import pytest

# All workers build a table of 65,536 rows or more, if its keys are hashed and at least a third of them differ.
# A semi join counts only the distinct keys, and an eleventh of these are NULL.
BUILD_ROWS = 73_000
KEYS = {
    "wide integers": ["n * 1000000007"],
    "text": ["word(n) || repeat('y', n % 2 * 20)"],
    "several columns": ["n % 300", "word(n // 300)", "(n % 7)::DECIMAL(30, 2)", "n % 2 = 0"],
    "floats": ["CASE n WHEN 1 THEN 'NaN'::DOUBLE WHEN 0 THEN (id % 2 - 0.5)::DOUBLE * 0 ELSE n / 4 END"],
}


def make_sides(reference, keys, build_number):
    """Makes the tables `build` and `probe`, whose keys are computed from a number `n`. Returns the join's condition."""
    columns = ", ".join(f"sometimes(id, {at}, {key}) AS k{at}" for at, key in enumerate(keys))
    reference.table(
        "build",
        f"""SELECT id, {columns}, sometimes(id, 8, word(id)) AS name, word(id % 5) AS kind
        FROM (SELECT range AS id, {build_number} AS n FROM range({BUILD_ROWS}))""",
    )
    reference.table("probe", f"SELECT id, {columns} FROM (SELECT range AS id, range % 80000 AS n FROM range(100000))")
    return " AND ".join(f"p.k{at} = b.k{at}" for at in range(len(keys)))


@pytest.mark.parametrize("kind", KEYS)
def test_keys_that_repeat(reference, kind):
    condition = make_sides(reference, KEYS[kind], "CASE WHEN range % 20 = 0 THEN 7 ELSE pick(range, 1, 60000) END")
    query = f"SELECT p.id, b.id AS match, name, kind FROM probe p LEFT JOIN build b ON {condition}"
    assert "\nread probe" in reference.plan(f"EXPLAIN {query}")
    reference.check(query)


def test_keys_that_differ_only_after_many_rows(reference):
    condition = make_sides(reference, KEYS["text"], "greatest(range - 40000, 0)")
    rows = f"probe p LEFT JOIN build b ON {condition}"
    reference.check(f"SELECT kind, count(*), sum(p.id - b.id) FROM {rows} GROUP BY kind")


@pytest.mark.parametrize("test", ["EXISTS", "NOT EXISTS"])
def test_semi_and_anti_joins_by_unique_text(reference, test):
    condition = make_sides(reference, KEYS["text"], "range")
    reference.check(f"SELECT id FROM probe p WHERE {test} (SELECT * FROM build b WHERE {condition})")


def test_the_matches_of_a_row_keep_their_order(reference):
    condition = make_sides(reference, KEYS["text"], "pick(range, 1, 40000)")
    query = f"SELECT p.id, b.id AS match FROM probe p LEFT JOIN build b ON {condition}"
    reference.check(query, model=f"{query} ORDER BY 1, 2", ordered=True)


def asof_matches(left, right, is_strict, ttl):
    """The id of each left row, and that of the right row that it matches. A row is an id, a key and a time."""
    events = [(time, is_strict, id, key, True) for id, key, time in right]
    events += [(time, not is_strict, id, key, False) for id, key, time in left]
    latest = {}
    for time, _, id, key, is_right in sorted(events):
        match, until = (id, time) if is_right else latest.get(key, (None, -1))
        is_alive = key is not None and time <= until
        if is_alive:
            latest[key] = (match, time + ttl)
        if not is_right:
            yield {"id": id, "match": match if is_alive else None}


@pytest.mark.parametrize(("join", "comparison"), [("JOIN", ">="), ("LEFT JOIN", ">="), ("LEFT JOIN", ">")])
def test_an_asof_join_forgets_keys_that_neither_side_has_used_for_the_ttl(reference, join, comparison):
    for salt, name, rows in [(1, "a", 40_000), (2, "b", 20_000)]:
        # The keys drift, so that many die. Times tie within a side, and between the sides.
        reference.table(
            name,
            f"""SELECT id, sometimes(id, {salt}, word(second * 4 + pick(id, {salt}, 60))) AS k, second,
                TIMESTAMP '2026-01-01' + to_seconds(second) AS ts
            FROM (SELECT range AS id, range * 4000 // {rows} AS second FROM range({rows}))""",
            watermark_delay="0 seconds",
        )
    left, right = (reference.duckdb.execute(f"SELECT id, k, second FROM {name}").fetchall() for name in "ab")
    matches = pa.Table.from_pylist(list(asof_matches(left, right, comparison == ">", ttl=3)))
    reference.duckdb.register("matches", matches)
    reference.check(
        f"SELECT a.id, b.id AS match FROM a ASOF {join} b ON a.k = b.k AND a.ts {comparison} b.ts",
        "--set=state_ttl=3 seconds",
        model="FROM matches" + (" WHERE match IS NOT NULL" if join == "JOIN" else ""),
        settings=[["--threads=1", "--set=batch_rows=500"], ["--threads=3"]],
    )


@pytest.mark.parametrize("settings", [["--threads=1"], ["--threads=3", "--set=batch_rows=1"]])
def test_a_match_keeps_the_right_row_of_an_asof_join_alive(tailrace, write, settings):
    tables = ""
    for name, seconds in [("a", [8, 18, 27, 38, 39, 41]), ("b", [0, 40])]:
        write(f"{name}.csv", "ts,k,v\n" + "".join(f"2026-03-01 00:00:{second:02},1,{second}\n" for second in seconds))
        tables += f"CREATE TABLE {name} (WATERMARK FOR ts AS ts) WITH (path = '{name}.csv');"
    query = "SET state_ttl = '10 seconds'; SELECT a.v, b.v FROM a ASOF LEFT JOIN b ON a.k = b.k AND a.ts >= b.ts"
    assert tailrace.lines(tables + query, *settings) == ["8,0", "18,0", "27,0", "38,", "39,", "41,40"]


def make_impressions_and_clicks(reference, delay, lateness=0):
    for name, rows, step in [("impressions", 120_000, 1), ("clicks", 6_000, 20)]:
        reference.table(
            name,
            f"""SELECT id, sometimes(id, 1, word(id // 3 + pick(id, 2, 5))) AS k, pick(id, 3, 2) AS kind,
                TIMESTAMP '2026-01-01' + to_seconds(id // 10 - (id % 1000 = 999)::INT * {lateness}) AS ts
            FROM (SELECT range * {step} AS id FROM range({rows}))""",
            watermark_delay=delay,
        )
    return "i.k = c.k AND i.kind = c.kind AND c.ts BETWEEN i.ts AND i.ts + INTERVAL '1 second'"


@pytest.mark.parametrize("delay", [None, "0 seconds"])
@pytest.mark.parametrize(
    ("query", "is_reduced"),
    [
        ("SELECT i.id, c.id AS click FROM impressions i JOIN clicks c ON {}", True),
        ("SELECT i.id, c.id AS click FROM clicks c JOIN impressions i ON {} WHERE c.id % 3 > 0", True),
        ("SELECT i.id FROM impressions i WHERE EXISTS (SELECT * FROM clicks c WHERE {})", True),
        ("SELECT i.id, c.id AS click FROM impressions i LEFT JOIN clicks c ON {}", False),
    ],
)
def test_an_interval_join_drops_the_rows_whose_keys_a_small_side_lacks(reference, query, is_reduced, delay):
    query = query.format(make_impressions_and_clicks(reference, delay))
    assert ("probe look-up table" in reference.plan(f"EXPLAIN {query}")) == is_reduced
    reference.check(query)


def test_late_rows_are_counted_though_their_keys_match_nothing(reference):
    condition = make_impressions_and_clicks(reference, "0 seconds", lateness=30)
    assert "120 late" in reference.run(f"SELECT count(*) FROM impressions i JOIN clicks c ON {condition}").stderr
