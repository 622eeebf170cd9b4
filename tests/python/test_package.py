"""The installed Python package, as `scripts/install-wheel` leaves it."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import tailrace

START = datetime(2026, 3, 1)
COLUMNS = {"ts": [START, START + timedelta(seconds=70)], "page": ["/", None], "ms": [3, 4]}
MINUTES = "SELECT minute(window_start), sum(ms) FROM TUMBLE(t, ts, INTERVAL '1 minute') GROUP BY window_start"
STREAM = "CREATE STREAM t (ts TIMESTAMP, ms INT, WATERMARK FOR ts AS ts)"
ENDLESS = "CREATE TABLE g (n BIGINT) WITH (connector = 'generator', 'fields.n.kind' = 'sequence')"
LONG = ENDLESS.replace("'sequence'", "'sequence', 'number-of-rows' = 1000000000000")
VALUES = {
    "BOOLEAN": True,
    "INT": -7,
    "BIGINT": 2**62,
    "DOUBLE": float("-inf"),
    "DECIMAL(38, 2)": Decimal("123456789012345678901234567890.25"),
    "TEXT": 'it\'s "$1" né',
    "BYTES": b"\0\xff",
    "DATE": date(1969, 12, 31),
    "TIMESTAMP": datetime(1969, 12, 31, 23, 59, 59, 999999),
    "TIMESTAMPTZ": datetime(2026, 3, 1, 12, tzinfo=UTC),
    "INTERVAL": timedelta(days=-1, seconds=5, microseconds=7),
    "ARRAY<BIGINT>": [1, None, 2**40],
}


@pytest.fixture
def db():
    with tailrace.connect(threads=2) as connection:
        yield connection


def at(seconds, ms):
    return {"ts": START + timedelta(seconds=seconds), "ms": ms}


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60, check=True)


@pytest.mark.parametrize(
    "frame",
    [pa.table, pl.DataFrame, pd.DataFrame, lambda own: duckdb.from_arrow(pa.table(own)), pa.record_batch],
    ids=["pyarrow", "polars", "pandas", "duckdb", "batch"],
)
def test_frames_go_in(db, frame):
    db.register("t", frame(COLUMNS))
    assert db.sql(MINUTES).fetchall() == [(0, 3), (1, 4)]
    db.execute("CREATE TABLE kept (ms INT, page TEXT, ts TIMESTAMP, more INT DEFAULT 9)")
    assert db.insert("kept", frame(COLUMNS)) == 2
    assert db.sql("SELECT ms, page, more FROM kept").fetchall() == [(3, "/", 9), (4, None, 9)]


def test_frames_come_out_and_nothing_is_copied(db):
    table = pa.table({"n": range(5000)})
    db.register("t", table)
    result = db.sql("SELECT n FROM t")
    assert result.to_arrow()["n"].chunk(0).buffers()[1].address == table["n"].chunk(0).buffers()[1].address
    assert result.to_polars()["n"].sum() == result.to_pandas()["n"].sum() == sum(range(5000))
    assert duckdb.sql("SELECT count(*) FROM result").fetchall() == [(5000,)]
    assert sum(map(len, result)) == 5000
    assert db.sql("SELECT n FROM t WHERE n < 0").to_polars().schema == {"n": pl.Int64}


@pytest.mark.parametrize("kind", VALUES)
def test_values_go_in_as_parameters_and_in_dicts_and_come_back(db, kind):
    value = VALUES[kind]
    assert db.sql("SELECT $1", [value]).fetchall() == [(value,)]
    db.execute(f"CREATE TABLE t (id INT PRIMARY KEY, v {kind})")
    assert db.execute("INSERT INTO t VALUES (1, $1), (2, $2)", [value, None]).rowcount == 2
    db.insert("t", [{"id": 3, "v": value}, {"id": 4}])
    assert db.sql("SELECT v FROM t").fetchall() == [(value,), (None,)] * 2
    for source in ([{"v": value}, {"v": None}], iter([{"v": value}, {}])):
        db.register("rows", source, None if isinstance(source, list) or "DECIMAL" not in kind else {"v": kind})
        assert db.sql("SELECT v FROM rows").fetchall() == [(value,), (None,)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.datetime64(START, "ns"), START),
        (np.datetime64("NaT", "ns"), None),
        (np.timedelta64(-(10**17) - 1000, "ns"), -timedelta(seconds=10**8, microseconds=1)),
        (np.timedelta64(2, "M"), timedelta(days=60)),
        (np.array([START, "NaT"], "datetime64[ns]"), [START, None]),
        (Decimal("1e-200"), 1e-200),
    ],
)
def test_a_value_that_is_finer_than_its_type_keeps_its_kind(db, value, expected):
    assert db.sql("SELECT $1", [value]).fetchall() == [(expected,)]
    if not isinstance(expected, list):
        db.register("rows", [{"v": value}])
        assert db.sql("SELECT v FROM rows").fetchall() == [(expected,)]


def test_a_type_that_cannot_be_known_is_not_guessed(db):
    for source in ([], iter([]), iter([{"v": None}, {"v": 9}])):
        with pytest.raises(tailrace.DataError, match="columns="):
            db.register("t", source)
    db.register("t", iter([{"v": 1}, {"v": 2.5}]))
    with pytest.raises(tailrace.DataError, match="2.5.*columns="):
        db.execute("SELECT v FROM t")


def test_odd_frames_go_in_and_intervals_come_out(db):
    db.execute("CREATE TABLE t (id INT, n INT)")
    db.insert("t", pl.DataFrame({"id": [1], "n": [None]}))
    db.insert("t", pd.DataFrame({"id": [2, 3, 4]}).iloc[[2, 0, 1]])
    result = db.sql("SELECT sum(id) * INTERVAL '1 hour' AS length FROM t")
    assert result.to_polars()["length"][0] == result.to_pandas()["length"][0] == timedelta(hours=10)


def test_a_list_of_dicts_is_a_table(db):
    db.register("t", [at(1, 3) | {"tags": {"a": [1]}}, at(70, 4)])
    assert db.sql(MINUTES).fetchall() == [(0, 3), (1, 4)]
    assert db.sql("SELECT tags FROM t").fetchall() == [({"a": [1]},), (None,)]


def test_a_generator_gives_windows_as_it_goes():
    has_result = threading.Event()

    def rows():
        row = {}
        for own in (at(1, 1), at(2, 2), at(61, 4)):
            row.update(own)
            yield row
        assert has_result.wait(60)
        yield [at(62, 8)]
        yield pa.Table.from_pylist([at(63, 16)])

    with tailrace.connect(watermark_delay="0 seconds") as db:
        db.register("t", rows())
        batches = iter(db.sql(MINUTES))
        assert list(next(batches)) == [(0, 3)]
        has_result.set()
        assert [row for batch in batches for row in batch] == [(1, 28)]
        with pytest.raises(tailrace.QueryError, match="has been read"):
            db.sql(MINUTES)


def test_a_generator_is_not_read_far_ahead(db):
    counter = itertools.count()
    db.register("t", ({"n": n} for n in counter), columns={"n": "DOUBLE"})
    assert db.sql("SELECT n FROM t LIMIT 2").fetchall() == [(0.0,), (1.0,)]
    until(lambda: all(thread.name != "tailrace-source" for thread in threading.enumerate()))
    assert next(counter) < 1_000_000


@pytest.mark.parametrize(
    ("item", "words"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: {"n": "x"}, "x"), (lambda: {"m": 1}, '"m"')]
)
def test_a_generator_that_fails_fails_its_query(db, item, words):
    db.register("t", (make() for make in (lambda: {"n": 1}, item)))
    with pytest.raises(tailrace.DataError, match=words):
        db.sql("SELECT sum(n) FROM t").fetchall()


def test_a_result_that_never_ends_cannot_be_collected(db):
    db.execute(ENDLESS)
    result = db.sql("SELECT n FROM g")
    for collect in (result.fetchall, result.to_pandas, result.to_polars, result.to_arrow):
        with pytest.raises(tailrace.QueryError, match="iterate.*LIMIT"):
            collect()
    assert "never ends" in repr(result)
    assert next(iter(result)).to_arrow()["n"][0].as_py() == 0
    assert db.sql("SELECT n FROM g LIMIT 2").fetchall() == [(0,), (1,)]


def test_a_result_that_was_partly_read_cannot_pass_for_whole(db):
    result = db.sql(f"{LONG}; SELECT n FROM g")
    assert "the first 20 rows" in repr(result)
    assert next(iter(result)).fetchall()[0] == (0,)
    with pytest.raises(tailrace.QueryError, match="iterated"):
        result.fetchall()
    other = db.sql("SELECT n FROM g")
    db.close()
    with pytest.raises(tailrace.QueryError, match="closed"):
        other.fetchall()


@pytest.mark.parametrize("how", ["closed", "cancelled"])
def test_a_result_that_another_thread_stops_cannot_pass_for_whole(db, how):
    result = db.sql(f"{LONG}; SELECT n FROM g WHERE n < 3")
    stop = threading.Timer(0.1, db.close if how == "closed" else result.cancel)
    stop.start()
    with pytest.raises(tailrace.QueryError, match=how):
        result.fetchall()
    stop.join()


def test_a_subscription_gives_whole_commits_and_times_out(db):
    db.execute("CREATE TABLE t (n INT); CREATE MATERIALIZED VIEW v AS SELECT count(*) AS n FROM t")
    changes = db.subscribe("v", timeout=1)
    db.insert("t", [{"n": 1}, {"n": 2}])
    assert [batch.fetchall() for batch in changes] == [[("+", 0)], [("-", 0), ("+", 2)]]
    db.insert("t", {"n": 3})
    assert [batch.fetchall() for batch in changes] == [[("-", 2), ("+", 3)]]


def test_async_for_leaves_the_loop_free(db):
    db.execute(STREAM)

    async def main():
        changes = db.subscribe("t")
        asyncio.get_running_loop().call_later(0.1, db.insert, "t", [at(1, 5)])
        async for batch in changes:
            return batch.fetchall()

    assert asyncio.run(main()) == [("+", START + timedelta(seconds=1), 5)]


def test_a_job_runs_until_it_is_cancelled_or_fails(db):
    db.execute(f"{STREAM}; CREATE TABLE out (m INT, total BIGINT); CREATE TABLE quotients (q INT)")
    job, failing = db.execute(f"INSERT INTO out {MINUTES}"), db.execute("INSERT INTO quotients SELECT 1 / ms FROM t")
    db.insert("t", [at(1, 3), at(61, 0)])
    until(lambda: db.sql("SELECT * FROM out").fetchall() == [(0, 3)])
    assert not job.wait(0.01)
    job.cancel()
    assert job.wait()
    with pytest.raises(tailrace.DataError, match="zero"):
        failing.wait()


def test_a_program_that_is_run_again_carries_on(tmp_path):
    def program(*rows):
        with tailrace.connect(state=tmp_path) as db:
            db.execute(f"{STREAM}; CREATE TABLE out (m INT, total BIGINT); CREATE TABLE runs (n INT)")
            db.execute("CREATE OR REPLACE TABLE scratch (n INT); INSERT INTO scratch VALUES (1)")
            db.execute("INSERT INTO runs VALUES (1)")
            db.create_function("twice", lambda ms: pc.multiply(ms, 2), ["INT"], "INT")
            db.execute("CREATE MATERIALIZED VIEW v AS SELECT sum(twice(ms)) AS total FROM t")
            db.execute(f"INSERT INTO out {MINUTES}")
            db.insert("t", rows)
            until(lambda: db.sql("SELECT * FROM out").fetchall())
            return db.sql("SELECT (SELECT count(*) FROM runs), (SELECT count(*) FROM scratch), total FROM v").fetchall()

    assert program(at(1, 1), at(61, 2)) == [(1, 1, 6)]
    assert program(at(62, 4), at(121, 8)) == [(2, 1, 30)]
    assert program() == [(3, 1, 30)]
    with tailrace.connect(tmp_path) as db:
        until(lambda: len(db.sql("SELECT * FROM out").fetchall()) >= 2)
        assert db.sql("SELECT * FROM out").fetchall() == [(0, 1), (1, 6)]
        with pytest.raises(tailrace.Error, match="in use|another"):
            tailrace.connect(tmp_path)


def test_functions_work_in_any_query(db):
    db.create_function("add_one", lambda n: pc.add(n, 1), ["BIGINT"], "BIGINT")
    db.create_function("shout", lambda text: [own and own + "!" for own in text.to_pylist()], ["TEXT"], "TEXT")
    db.create_function("ratio", lambda a, b: pl.Series(a) / pl.Series(b), ["DOUBLE", "DOUBLE"], "DOUBLE")
    db.create_function("low", lambda n: n.to_numpy() - 1.0, ["INT"], "INT")
    db.register("t", pa.table(COLUMNS))
    assert db.sql("SELECT shout(page), ratio(ms, 2), low(ms) FROM t").fetchall() == [("/!", 1.5, 2), (None, 2.0, 3)]
    assert db.sql(MINUTES.replace("(ms)", "(add_one(ms))")).fetchall() == [(0, 4), (1, 5)]
    db.execute("CREATE TABLE k (n INT, m AS add_one(n)); CREATE MATERIALIZED VIEW a AS SELECT max(add_one(m)) FROM k")
    db.create_function("add_one", lambda n: pc.add(n, 100), ["BIGINT"], "BIGINT")
    db.execute("CREATE MATERIALIZED VIEW b AS SELECT max(add_one(m)) FROM k; INSERT INTO k VALUES (0)")
    assert db.sql("SELECT * FROM a UNION ALL SELECT * FROM b").fetchall() == [(2,), (101,)]


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda n: 1 / 0, "ZeroDivisionError"),
        (lambda n: [], "0 values"),
        (lambda n: [1.7] * len(n), "fraction"),
        (lambda n: ["x"] * len(n), "TEXT does not fit INT"),
    ],
)
def test_a_function_that_fails_says_why(db, function, words):
    db.register("t", pa.table(COLUMNS))
    db.create_function("f", function, ["INT"], "INT")
    with pytest.raises(tailrace.DataError, match=f"function f .*{words}"):
        db.execute("SELECT f(ms) FROM t")


def test_errors_are_typed_and_read_as_the_commands(db):
    kinds = {
        "SELECT nothing": tailrace.QueryError,
        "SELECT 1 / 0": tailrace.DataError,
        "SELECT * FROM 'no such file.csv'": tailrace.IoError,
        "SELECT 1 GROUP BY ROLLUP (1)": tailrace.UnsupportedError,
    }
    for sql, kind in kinds.items():
        with pytest.raises(kind) as caught:
            db.execute(sql)
        command = subprocess.run([Path(sys.executable).with_name("tailrace"), "run", "-c", sql], capture_output=True)
        assert command.returncode == 1
        assert command.stderr.decode() == f"error: {caught.value}\n".replace("SQL:", "-c:")
        assert len(caught.value.sqlstate) == 5
    for wrong in (lambda: db.sql("SELECT $1", "a"), lambda: db.insert("t", [1]), lambda: db.register("t", 5)):
        with pytest.raises(TypeError):
            wrong()


def test_late_rows_are_a_warning(db):
    db.execute("SET watermark_delay = '0 seconds'")
    db.register("t", [at(61, 1), at(1, 2)])
    with pytest.warns(tailrace.Warning, match="1 late row") as caught:
        assert db.sql(MINUTES).fetchall() == [(1, 1)]
    assert caught[0].filename == __file__


def test_a_notebook_shows_text_as_text(db):
    shown = db.sql("SELECT '<b>x</b>' AS \"<i>\", NULL AS nothing")._repr_html_()
    assert "&lt;b&gt;x" in shown and "&lt;i&gt;<br>" in shown and "<b>" not in shown and "1 row" in shown


@pytest.mark.parametrize("sql", ["SELECT sum(n % 7) FROM g", "CREATE TABLE t AS SELECT sum(n % 7) FROM g"])
def test_ctrl_c_interrupts_one_statement_while_other_threads_run(db, sql):
    db.execute(f"{LONG}; CREATE TABLE k (n INT)")
    changes = db.subscribe("k")
    # Python sets no handler if it was started in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        db.execute(sql)
    db.insert("k", [{"n": 1}])
    assert next(iter(changes)).fetchall() == [("+", 1)]


@pytest.mark.parametrize("sql", ["SELECT sum(n % 7) FROM g", "SELECT n FROM g"])
def test_a_result_that_is_stopped_before_its_end_raises(db, sql):
    db.execute(LONG)
    result = db.sql(sql)
    [query] = [row[0] for row in db.sql("SHOW QUERIES").fetchall() if sql in row]
    db.execute(f"STOP JOB {query}")
    for _ in range(2):
        with pytest.raises(tailrace.Error) as raised:
            result.fetchall()
        assert raised.value.sqlstate == "57014"


def test_ctrl_c_loses_no_rows_of_a_result(db):
    result = db.sql(f"{LONG.replace('1000000000000', '5000000')}; SELECT n FROM g")
    # The timer counts the process's own time, so it goes off while rows are being made.
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_PROF, 0.005)
        while True:
            result.to_arrow()
    assert result.to_arrow().num_rows == 5_000_000


def test_threads_share_a_connection(db):
    db.create_function("same", lambda n: n, ["INT"], "INT")
    db.execute("CREATE TABLE t (n INT); CREATE MATERIALIZED VIEW v AS SELECT sum(same(n)) FROM t")
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda n: db.insert("t", [{"n": n}]), range(100))) == 100
    assert db.sql("SELECT * FROM v").fetchall() == [(4950,)]


def test_no_other_library_is_needed_and_python_ends_cleanly():
    done = python(
        f"""
import sys
sys.modules.update(dict.fromkeys(["pyarrow", "pandas", "polars", "numpy"]))
import itertools, tailrace
db = tailrace.connect()
db.execute("CREATE TABLE t (n BIGINT); " + {ENDLESS!r})
db.insert("t", [dict(n=1)])
print(db.sql("SELECT * FROM t").fetchall())
db.execute("INSERT INTO t SELECT n FROM g")
db.register("more", (dict(n=n) for n in itertools.count()))
running = db.sql("SELECT sum(n) FROM more"), db.subscribe("t")
"""
    )
    assert (done.stdout, done.stderr) == ("[(1,)]\n", "")


@pytest.mark.parametrize("pause", [0, 0.001, 1000])
def test_python_ends_cleanly_while_an_iterator_is_read(pause):
    code = f"""
import itertools, time, tailrace
db = tailrace.connect()
db.register("t", (n and time.sleep({pause}) or dict(n=n) for n in itertools.count()))
rows = iter(db.sql("SELECT n FROM t"))
print(next(rows).fetchall()[0])
"""
    assert {(done.stdout, done.stderr) for done in map(python, [code] * 5)} == {("(0,)\n", "")}


def test_the_readme_gives_live_windows():
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    code = readme.split("```python\n")[1].split("```")[0]
    assert len([line for line in code.splitlines() if line]) == 5
    assert python(code + "    break").stdout.startswith("[(datetime.datetime(2026, 1, 1, 0, 0, 1), 0.")
