"""memory_limit: what spills gives the same rows, and what cannot fails alone."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from psycopg import errors

TABLE = """CREATE TABLE {name} (ts TIMESTAMP, id BIGINT, value BIGINT, word TEXT,
    WATERMARK FOR ts AS ts - INTERVAL '{delay} seconds') WITH (connector = 'generator', seed = {seed},
    'number-of-rows' = {rows}, 'rows-per-second' = 20000, 'fields.ts.max-past' = '1 second',
    'fields.id.max' = 999999, 'fields.value.max' = 9999, 'fields.word.max' = 99999);"""
LOW = ["--threads", "2", "--set", "memory_limit=8MB"]
HOUR = "ts, INTERVAL '1 hour'"


def tables(rows=1_000_000, delay=3600):
    return "".join(TABLE.format(name=name, seed=seed, rows=rows, delay=delay) for seed, name in enumerate("ab"))


SPILLING = {
    "no window": "SELECT id AS key, sum(value) AS total FROM a GROUP BY id",
    "text keys": f"""SELECT length(word) AS key, sum(value) AS total FROM TUMBLE(a, {HOUR})
        GROUP BY window_end, word, id""",
    "many windows": """SELECT id AS key, count(*) AS total FROM TUMBLE(a, ts, INTERVAL '10 milliseconds')
        GROUP BY window_end, id""",
    "sliding, few keys": """SELECT id % 9000 AS key, sum(value) + max(value) AS total
        FROM HOP(a, ts, INTERVAL '1 second', INTERVAL '40 seconds') GROUP BY window_end, id % 9000""",
    "sliding, many keys": """SELECT id AS key, sum(value) AS total
        FROM HOP(a, ts, INTERVAL '10 seconds', INTERVAL '40 seconds') GROUP BY window_end, id""",
    "cumulating": """SELECT id AS key, sum(value) AS total
        FROM CUMULATE(a, ts, INTERVAL '15 seconds', INTERVAL '60 seconds') GROUP BY window_end, id""",
    "values": f"""SELECT id % 5000 AS key, median(value)::BIGINT + count(DISTINCT word) AS total
        FROM TUMBLE(a, {HOUR}) GROUP BY window_end, id % 5000""",
    "sessions": """SELECT id AS key, count(*) AS total
        FROM SESSION(TABLE a PARTITION BY id, ts, INTERVAL '100 milliseconds') GROUP BY window_start, window_end, id""",
    "frames": """SELECT id AS key, sum(value) OVER (PARTITION BY id % 100 ORDER BY ts ROWS 3 PRECEDING) AS total
        FROM a""",
    "ranks": "SELECT id AS key, rank() OVER (PARTITION BY id % 1000 ORDER BY word) AS total FROM a",
    "top rows": """SELECT id AS key, value AS total FROM (
        SELECT *, row_number() OVER (PARTITION BY id ORDER BY value, ts) AS place FROM a) WHERE place <= 2""",
    "window join": f"""SELECT x.id AS key, x.value + coalesce(y.value, 0) AS total
        FROM TUMBLE(a, {HOUR}) AS x LEFT JOIN TUMBLE(b, {HOUR}) AS y ON x.id = y.id AND x.window_end = y.window_end""",
    "interval join": """SELECT a.id AS key, a.value + b.value AS total FROM a JOIN b
        ON a.value = b.value AND b.ts BETWEEN a.ts AND a.ts + INTERVAL '100 milliseconds'""",
}


def plan(tailrace, setup, query, *arguments):
    return "\n".join(row["plan"] for row in tailrace.objects(f"{setup} EXPLAIN ANALYZE {query}", *arguments))


@pytest.mark.parametrize("kind", SPILLING)
def test_state_that_spills_gives_the_same_rows(tailrace, kind):
    digest = f"SELECT count(*), sum(total), sum(total % 101 * (key % 1009)) FROM ({SPILLING[kind]})"
    assert tailrace.lines(tables() + digest, *LOW) == tailrace.lines(tables() + digest)
    assert re.search(r"[\d.]+ MB spilled", plan(tailrace, tables(), digest, *LOW))


@pytest.mark.parametrize(
    "query",
    [
        "SELECT window_end, rank() OVER (PARTITION BY window_end, id ORDER BY value) FROM TUMBLE(a, {size})",
        """SELECT x.window_end, y.word FROM TUMBLE(a, {size}) AS x JOIN TUMBLE(a, {size}) AS y
            ON x.id = y.id AND x.window_end = y.window_end""",
        "SELECT window_end, count(*) FROM TUMBLE(a, {size}) GROUP BY window_end, word, id",
    ],
)
@pytest.mark.parametrize("size", ["50 milliseconds", "4 seconds"])
def test_windows_that_spill_come_out_in_order(tailrace, query, size):
    sql = tables(400_000) + query.format(size=f"ts, INTERVAL '{size}'")
    lines = tailrace.lines(sql, *LOW)
    ends = [line.partition(",")[0] for line in lines]
    assert ends == sorted(ends)
    assert sorted(lines) == sorted(tailrace.lines(sql))


def peak_megabytes(tailrace, query, *arguments):
    sizes = re.findall(r"memory ([\d.]+) ([MG])B at most", plan(tailrace, tables(), query, *arguments))
    return max((float(amount) * (1000 if unit == "G" else 1) for amount, unit in sizes), default=0)


def test_the_results_of_one_step_do_not_pile_up_for_the_next(tailrace):
    query = "SELECT count(*) FROM (SELECT total, key, count(*) FROM ({}) GROUP BY ALL)".format(SPILLING["window join"])
    assert peak_megabytes(tailrace, query, *LOW) < 16 < peak_megabytes(tailrace, query)


@pytest.mark.parametrize("strategy", ["local", "partitioned", "shared"])
def test_a_tiny_pane_gets_no_large_table(tailrace, strategy):
    query = """SELECT count(*) FROM (SELECT id, count(*) FROM TUMBLE(a, ts, INTERVAL '50 microseconds')
        WHERE value < 200 GROUP BY window_end, id)"""
    assert peak_megabytes(tailrace, query, "--set", f"grouping={strategy}") < 30


@pytest.mark.parametrize("ending", ["word DESC", "value, id LIMIT 200000 OFFSET 150000"])
def test_a_sort_spills_and_keeps_its_ties_in_order(tailrace, ending):
    query = f"SELECT id, value, word FROM a ORDER BY {ending}"
    assert tailrace.lines(tables(400_000) + query, *LOW) == tailrace.lines(tables(400_000) + query)
    assert "MB spilled" in plan(tailrace, tables(400_000), query, *LOW)


ENDLESS = """CREATE TABLE live (ts TIMESTAMP, n BIGINT, WATERMARK FOR ts AS ts) WITH (
    connector = 'generator', 'rows-per-second' = 2000000, 'fields.n.kind' = 'sequence');"""


@pytest.mark.parametrize(
    ("query", "what"),
    [
        ("SELECT n, count(*) FROM live GROUP BY n", r"the groups without a window by \(n\)"),
        ("SELECT x.n FROM live AS x JOIN live AS y ON x.n = -y.n", "the rows of the join"),
        ("SELECT count(*) FROM a JOIN (SELECT id, word FROM b) AS c ON a.id = c.id AND a.word = c.word", "the look-up"),
        ("SELECT max(place) FROM (SELECT rank() OVER (ORDER BY value) AS place FROM a)", "the rows of OVER"),
        ("CREATE TABLE copy AS SELECT * FROM a", "the rows that are being written"),
    ],
)
def test_state_that_cannot_spill_is_named(tailrace, query, what):
    message = tailrace.error(tables(rows=6_000_000) + ENDLESS + query, *LOW)
    assert re.search(f"out of memory: {what}.* grew to [\\d.]+ MB and cannot spill; memory_limit is 8 MB", message)
    assert "hint: raise memory_limit, or" in message


def test_only_the_query_that_grew_fails(tailrace):
    server = tailrace.serve("--set", "memory_limit=20MB")
    with server.connect() as db:
        db.execute(tables(rows=50_000) + "CREATE STREAM s (n BIGINT)")
        db.execute("CREATE MATERIALIZED VIEW small AS SELECT n % 10 AS digit, count(*) AS n FROM s GROUP BY 1")
        db.execute("CREATE MATERIALIZED VIEW large AS SELECT n, count(*) AS times FROM s GROUP BY n")
        for turn in range(40):
            db.execute(f"INSERT INTO s SELECT id + {turn} * 1000000 FROM a")
        with pytest.raises(errors.OutOfMemory, match="memory_limit is 20 MB"):
            db.execute("SELECT count(*) FROM large")
        assert db.execute("SELECT sum(n) FROM small").fetchone() == (2_000_000,)
        assert db.execute("SELECT count(*) FROM system.queries WHERE error LIKE 'out of memory%'").fetchone() == (1,)


def test_a_full_table_refuses_rows_until_there_is_room(tailrace):
    server = tailrace.serve("--set", "memory_limit=4MB")
    with server.connect() as db:
        db.execute(tables(rows=20_000) + "CREATE TABLE t (id BIGINT, value BIGINT, word TEXT)")
        db.execute("SET memory_limit = '1GB'")
        insert = "INSERT INTO t SELECT id + {}, value, word FROM a"
        with pytest.raises(errors.OutOfMemory, match=r"the rows of t grew .* memory_limit is 4 MB"):  # noqa: PT012
            for turn in range(100):
                db.execute(insert.format(turn))
        assert db.execute("SELECT count(*) FROM t").fetchone() == (turn * 20_000,)
        assert db.execute("DELETE FROM t WHERE value < 100").rowcount > 0
        db.execute("TRUNCATE t")
        server.until(lambda: db.execute("SELECT sum(bytes) < 100000 FROM system.arrangements").fetchone() == (True,))
        assert db.execute(insert.format(0)).rowcount == 20_000


def test_one_session_s_low_limit_fails_no_other_s_view(server, db):
    db.execute(tables(rows=200_000) + "CREATE TABLE t AS SELECT id, word FROM a; CREATE STREAM s (id BIGINT)")
    db.execute("CREATE MATERIALIZED VIEW v AS SELECT count(*) AS n FROM t WHERE id IN (SELECT id FROM s)")
    with server.connect() as other:
        other.execute("SET memory_limit = '1MB'")
        with pytest.raises(errors.OutOfMemory):
            other.execute("INSERT INTO t SELECT id, word FROM a")
        other.execute("INSERT INTO t VALUES (-1, 'a')")
    db.execute("INSERT INTO s VALUES (-1); INSERT INTO t VALUES (-1, 'b')")
    assert db.execute("SELECT n FROM v").fetchone() == (2,)


NUMBERS = (
    "CREATE TABLE g (i BIGINT) WITH (connector = 'generator', 'number-of-rows' = {}, 'fields.i.kind' = 'sequence');"
)
WORDS = " ".join(f"WHEN i % 1000 = {k} THEN 'text ' || (i + {k})" for k in range(1000))


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads /proc")
@pytest.mark.parametrize(
    ("rows", "query", "expected"),
    [
        (10_000, "SELECT sum(j) FROM g, UNNEST(range(0, i)) AS u (j)", lambda i: i * (i - 1) // 2),
        (10_000, "SELECT sum(octet_length(repeat('ab', 20000 + i::INT))) FROM g", lambda i: 40000 + 2 * i),
        (100_000, f"SELECT sum(length(CASE {WORDS} END)) FROM g", lambda i: len(f"text {i + i % 1000}")),
    ],
    ids=["unnest", "repeat", "case"],
)
def test_rows_that_grow_are_worked_on_in_pieces(tailrace, rows, query, expected):
    server = tailrace.serve("--set", "memory_limit=8MB")
    with server.connect() as db:
        db.execute(NUMBERS.format(rows))
        assert db.execute(query).fetchall() == [(sum(map(expected, range(rows))),)]
    peak_kilobytes = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])
    assert peak_kilobytes < 400_000


@pytest.mark.parametrize(
    ("sql", "what"),
    [
        ("SELECT max(cardinality(a)) FROM (SELECT array_agg(i) OVER (ORDER BY i) AS a FROM g)", "OVER"),
        (
            "CREATE TABLE t (i BIGINT); BEGIN;"
            + "INSERT INTO t SELECT i * 1000000 + (random() * 999999)::INT FROM g;" * 50,
            "being written",
        ),
        ("WITH RECURSIVE r(s) AS (SELECT 'a' UNION ALL SELECT s || s FROM r) SELECT count(*) FROM r", "recursion"),
    ],
    ids=["lists", "transaction", "recursion"],
)
def test_what_outgrows_the_limit_fails_by_name(tailrace, sql, what):
    assert re.search(f"out of memory: .*{what}", tailrace.error(NUMBERS.format(50_000) + sql, *LOW))


@pytest.mark.parametrize("call", ["repeat('a', 2147483647)", "lpad('a', 2000000000)", "array_resize([1], 1000000000)"])
def test_a_vast_value_is_refused(tailrace, call):
    assert "a value of more than 1 GB" in tailrace.error(f"SELECT {call}")


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it reads /proc")
def test_spill_files_have_no_name_so_that_a_crash_leaves_none(tailrace, tmp_path):
    (folder := tmp_path / "spill").mkdir()
    query = f"{ENDLESS} SELECT n, count(*) FROM TUMBLE(live, {HOUR}) GROUP BY window_end, n"
    process = tailrace.start(query, *LOW, env=os.environ | {"TMPDIR": str(folder)})

    def has_spilled():
        # A handle may be closed once it has been listed.
        with suppress(FileNotFoundError):
            return any(str(folder) in os.readlink(handle) for handle in Path(f"/proc/{process.pid}/fd").iterdir())

    process.until(has_spilled)
    process.finish(signal.SIGKILL, status=-signal.SIGKILL)
    assert list(folder.iterdir()) == []


def test_a_folder_that_cannot_be_written_is_an_error(tailrace):
    message = tailrace.error(tables() + SPILLING["no window"], *LOW, env=os.environ | {"TMPDIR": "missing"})
    assert "spill state to missing" in message
    assert "set TMPDIR" in message


@pytest.mark.parametrize("value", ["500", "lots", "0MB", "-1GB"])
def test_a_limit_needs_an_amount_and_a_unit(tailrace, value):
    assert "like '500MB'" in tailrace.error(f"SET memory_limit = '{value}'")
