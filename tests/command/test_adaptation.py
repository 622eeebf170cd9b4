"""That a running query changes its code for its data, says so, and gives the same rows."""

import re
import time

import pytest
from conftest import DEADLINE_SECONDS

EVENTS = """CREATE TABLE events (ts TIMESTAMP, n BIGINT, id BIGINT, a BIGINT, b BIGINT, word TEXT,
    WATERMARK FOR ts AS ts) WITH (connector = 'generator', 'number-of-rows' = {rows}, 'rows-per-second' = 1000000,
    'fields.n.kind' = 'sequence', 'fields.id.max' = {last_id}, 'fields.word.max' = 9);"""
STRATEGIES = ["local", "partitioned", "shared", "sort"]


def events(rows=10_000_000, keys=1000):
    return EVENTS.format(rows=rows, last_id=keys - 1)


def analysed(tailrace, setup, query, *arguments):
    """The plan of a query, which has the same rows as with the code that was compiled first."""
    # Profiles are studied beside the query, which on many cores could end before the first is done.
    arguments = arguments if "--threads" in arguments else ("--threads", "2", *arguments)
    digest = f"{setup} SELECT count(*), sum(total), sum(total % 7 * (key::BIGINT % 1009)) FROM ({query})"
    assert tailrace.lines(digest, *arguments) == tailrace.lines(digest, "--set", "adaptive=false")
    return "\n".join(row["plan"] for row in tailrace.objects(f"{setup} EXPLAIN ANALYZE {query}", *arguments))


def counts(key="id", where="true", size="1 hour"):
    return f"""SELECT {key} AS key, count(*) AS total FROM TUMBLE(events, ts, INTERVAL '{size}')
        WHERE {where} GROUP BY window_end, {key}"""


def test_each_step_shows_its_rows_time_and_memory(tailrace):
    plan = analysed(tailrace, events(rows=5000, keys=10), counts(where="n < 1000"), "--threads", "1")
    assert re.search(r"^read events .*\[5000 rows in, 5000 out; [\d.]+ ms\]", plan, re.MULTILINE)
    assert re.search(r"add to groups .* 10 out; [\d.]+ ms; memory [\d.]+ k?B at most\]", plan)
    assert re.search(r"operator 1: .*\[10 rows in, 10 out;", plan)
    assert re.search(r"^total: [\d.]+ ms on 1 thread and \d+ nodes?", plan, re.MULTILINE)


def test_the_most_selective_test_goes_first(tailrace):
    plan = analysed(tailrace, events(), counts(where="a < 90 AND b < 1"))
    assert re.search(r"~ tests: b < 1 by mask \([\d.]+% pass\), then a < 90 by selection vector", plan)
    assert "~ code: specialised" in plan


def test_the_order_follows_the_data(db):
    db.execute(events(rows=1_000_000) + "CREATE STREAM s (x BIGINT, y BIGINT)")
    db.execute("CREATE MATERIALIZED VIEW v AS SELECT count(*) AS n FROM s WHERE x < 1 AND y < 1")
    (passing,), pushes = db.execute("SELECT count(*) FROM events WHERE a < 1 AND b < 91").fetchone(), 0
    for first, columns in [("y", "b - 90, a"), ("x", "a, b - 90"), ("y", "b - 90, a")]:
        deadline, plan = time.monotonic() + DEADLINE_SECONDS, "SELECT plan FROM system.queries WHERE kind = 'view'"
        while f"~ tests: {first} < 1 by mask" not in db.execute(plan).fetchone()[0]:
            assert time.monotonic() < deadline
            db.execute(f"INSERT INTO s SELECT {columns} FROM events")
            pushes += 1
    assert db.execute("SELECT n FROM v").fetchone() == (pushes * passing,)


def test_compiled_filters_move_but_a_guard_holds(tailrace):
    where = "a <> id AND b = id AND a <> 0 AND 1000 / a > 12"
    plan = analysed(tailrace, events(), counts(where=where))
    assert re.search(r"~ filters: b = id .*, then a <> id", plan)


def test_a_costly_function_of_few_texts_runs_once_for_each(tailrace):
    query = "SELECT length(sha256(word)) + ascii(word) AS key, count(*) AS total FROM events GROUP BY 1"
    assert "~ text: once for each value, since 4096 rows have 10 values" in analysed(tailrace, events(5_000_000), query)


@pytest.mark.parametrize(
    ("keys", "key", "choice"),
    [
        (100_000, "id", "local, in dense arrays"),
        (1000, "id * 1000000007", "local, in hash tables of keys narrowed"),
        (1000, "id * 0.5::DOUBLE", "local, in hash tables,"),
        (2_000_000, "id * 0.5::DOUBLE", "partitioned, "),
        (10**9, "id * 1000000007", "(?s:partitioned, .*~ partitions: merged by (hashing|sorting), since)"),
    ],
)
def test_grouping_follows_the_keys(tailrace, keys, key, choice):
    assert re.search(f"~ grouping: {choice}", analysed(tailrace, events(rows=4_000_000, keys=keys), counts(key)))


def test_a_short_input_gets_no_array_for_a_wide_range(tailrace):
    query = "SELECT id AS key, count(*) AS total FROM events GROUP BY id"
    assert "~ grouping: partitioned" in analysed(tailrace, events(rows=3_000_000, keys=50_000_000), query)


def test_several_keys_are_narrowed_to_a_word(tailrace):
    query = "SELECT id * 100003 AS key, count(*) AS total FROM events GROUP BY id * 100003, a * 100003"
    assert "keys narrowed to one word" in analysed(tailrace, events(keys=100), query)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("key", ["id", "id * 1000000007", "n / 3"])
def test_grouping_forces_each_strategy(tailrace, strategy, key):
    setup, query = events(rows=3_000_000, keys=50_000), counts(key, size="1 second")
    plan = analysed(tailrace, setup, query, "--set", f"grouping={strategy}")
    assert re.search(f"~ grouping: {strategy}, .*since grouping = '{strategy}'", plan)


def test_a_strategy_that_does_not_suit_says_so(tailrace):
    query = "SELECT length(word) AS key, count(*) AS total FROM events GROUP BY word"
    plan = analysed(tailrace, events(rows=10), query, "--set", "grouping=shared")
    assert "cannot be grouped as 'shared'" in plan


def test_without_adapting_nothing_is_profiled(tailrace):
    plan = analysed(tailrace, events(), counts(where="a < 90 AND b < 1"), "--set", "adaptive=false")
    assert "~ code: generic, since adaptive is off" in plan
    assert "~ tests" not in plan


def test_explain_analyze_writes_and_needs_an_end(tailrace):
    script = (
        "CREATE TABLE t (n INT); EXPLAIN ANALYZE INSERT INTO t SELECT * FROM (VALUES (1), (2)); SELECT sum(n) FROM t"
    )
    assert tailrace.lines(script)[-1] == "3"
    endless = "CREATE TABLE g (n INT) WITH (connector = 'generator'); EXPLAIN ANALYZE SELECT n FROM g"
    assert "needs a query that ends" in tailrace.error(endless)
    assert "limit 3" in tailrace.run(f"{endless} LIMIT 3").stdout


def test_system_queries_shows_a_running_plan(db):
    db.execute("CREATE STREAM s (k BIGINT)")
    db.execute("CREATE MATERIALIZED VIEW v AS SELECT k, count(*) AS n FROM s GROUP BY k")
    db.execute("INSERT INTO s VALUES (1), (1), (2)")
    memory, spilled, plan = db.execute(
        "SELECT memory_bytes, spilled_bytes, plan FROM system.queries WHERE kind = 'view'"
    ).fetchone()
    assert (memory > 0, spilled) == (True, 0)
    assert "[3 rows in, 3 out;" in plan
    assert "~ grouping: local" in plan
