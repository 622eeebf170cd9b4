"""Plans and machine code are cached. A query that is run again must still see every change since its last run."""

import gc
import time
import weakref
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import tailrace


@pytest.fixture
def db():
    with tailrace.connect(threads=2) as connection:
        connection.execute("CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2), (3)")
        yield connection


def twice(db, query, *parameters):
    """The rows of a query, which must be the same when it comes from the cache."""
    first, second = (db.execute(query, parameters).fetchall() for _ in range(2))
    assert first == second
    return first


def test_definitions(db):
    query = "SELECT * FROM t ORDER BY n LIMIT 1"
    assert twice(db, query) == [(1,)]
    for change, row in [
        ("ALTER TABLE t ADD s TEXT DEFAULT 'a'", (1, "a")),
        ("CREATE INDEX i ON t (n); DELETE FROM t WHERE n = 1", (2, "a")),
        ("CREATE TEMP TABLE t AS SELECT 5 AS n", (5,)),
        ("DROP TABLE t", (2, "a")),
        ("CREATE OR REPLACE TABLE t AS SELECT 'x' AS n", ("x",)),
        ("DROP TABLE t; CREATE VIEW t AS SELECT 7 AS n", (7,)),
        ("CREATE OR REPLACE VIEW t AS SELECT 8 AS n", (8,)),
        ("DROP VIEW t; CREATE MATERIALIZED VIEW t AS SELECT 9 AS n", (9,)),
        ("CREATE OR REPLACE MATERIALIZED VIEW t AS SELECT 10 AS n, 11 AS m", (10, 11)),
    ]:
        db.execute(change)
        assert twice(db, query) == [row], change
    db.execute("DROP MATERIALIZED VIEW t")
    with pytest.raises(tailrace.QueryError, match="does not exist"):
        db.execute(query)


def test_a_view_follows_a_change_under_it(db):
    db.execute("CREATE MATERIALIZED VIEW m AS SELECT sum(n) AS s FROM t; CREATE VIEW v AS SELECT s FROM m")
    assert twice(db, "SELECT s FROM v") == [(6,)]
    db.execute("CREATE OR REPLACE MATERIALIZED VIEW m AS SELECT sum(2 * n) AS s FROM t")
    assert twice(db, "SELECT s FROM v") == [(12,)]


def test_transactions(db):
    db.execute("CREATE MATERIALIZED VIEW m AS SELECT count(*) AS c FROM t")
    query = "SELECT sum(n), (SELECT c FROM m) FROM t"
    assert twice(db, query) == [(6, 3)]
    db.execute("BEGIN; INSERT INTO t VALUES (10)")
    assert twice(db, query) == [(16, 4)]
    with pytest.raises(tailrace.Error, match="does not exist"):
        db.execute("SELECT missing FROM t")
    with pytest.raises(tailrace.Error, match="the transaction has failed"):
        db.execute(query)
    db.execute("ROLLBACK")
    assert twice(db, query) == [(6, 3)]


def test_settings(db):
    query = "SELECT hour(TIMESTAMPTZ '2026-03-01 12:00:00Z')"
    assert twice(db, query) == [(12,)]
    db.execute("SET time_zone = 'Asia/Tokyo'")
    assert twice(db, query) == [(21,)]
    query = "WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 9) SELECT count(*) FROM r"
    assert twice(db, query) == [(9,)]
    db.execute("SET recursion_limit = 3")
    with pytest.raises(tailrace.Error, match="recursion_limit"):
        db.execute(query)


@pytest.mark.parametrize("value", ["now()", "current_timestamp", "(SELECT max(now()) FROM t)", "(SELECT at FROM v)"])
def test_the_time_moves_on(db, value):
    db.execute("CREATE VIEW v AS SELECT now() AS at")
    for _ in range(3):
        time.sleep(0.002)
        before = datetime.now(UTC)
        assert before <= db.execute(f"SELECT {value}").fetchall()[0][0] <= datetime.now(UTC)


@pytest.mark.parametrize("query", ["SELECT random()", "SELECT uuid() FROM t", "SELECT (SELECT random()) FROM t"])
def test_volatile_functions(db, query):
    assert len({db.execute(query).fetchall()[0] for _ in range(3)}) == 3


def test_a_function_that_is_registered_again(db):
    for factor in (2, 3):
        db.create_function("scale", lambda n, factor=factor: pc.multiply(n, factor), ["BIGINT"], "BIGINT")
        assert twice(db, "SELECT scale(1), sum(scale(n)) FROM t") == [(factor, 6 * factor)]
        assert twice(db, "SELECT scale(n) FROM t WHERE n = 1 GROUP BY scale(n)") == [(factor,)]


def test_a_frame_that_is_registered_again_is_read_and_the_old_one_is_freed(db):
    values = np.arange(4)
    alive = weakref.ref(values)
    db.register("frame", pa.table({"n": values}))
    del values
    assert twice(db, "SELECT max(n) FROM frame") == [(3,)]
    db.register("frame", pa.table({"other": [1], "n": ["text"]}))
    deadline = time.monotonic() + 60
    while alive() is not None:
        assert time.monotonic() < deadline
        gc.collect()
    assert twice(db, "SELECT max(n) FROM frame") == [("text",)]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_files_that_change_appear_and_vanish(db, tmp_path, suffix):
    def put(name, value):
        path = tmp_path / f"{name}.{suffix}"
        path.write_text(f"n\n{value}\n") if suffix == "csv" else pq.write_table(pa.table({"n": [value]}), path)
        return path

    first, pattern = put("a", 1), tmp_path / f"*.{suffix}"
    db.execute(f"CREATE TABLE files (n BIGINT) WITH (path = '{pattern}')")

    def totals():
        return [twice(db, f"SELECT sum(n) FROM {source}")[0][0] for source in (f"'{pattern}'", "files")]

    assert totals() == [1, 1]
    put("a", 2)
    assert totals() == [2, 2]
    second = put("b", 5)
    assert totals() == [7, 7]
    first.unlink()
    assert totals() == [5, 5]
    query = f"SELECT n FROM '{second}'"
    assert twice(db, query) == [(5,)]
    put("b", "x")
    assert twice(db, query) == [("x",)]
    second.unlink()
    with pytest.raises(tailrace.Error, match=second.name):
        db.execute(query)


@pytest.mark.parametrize(
    "values",
    [[1, 2, 3, -1, 2**40, None], [0.5, -0.0, 2.5], [Decimal("1.25"), Decimal("2.50"), Decimal("-3.75")]],
)
def test_numbers_that_share_code(db, values):
    for value in values:
        expected = (None, 0) if value is None else (6 * value + 3 * value, sum(n > value for n in (1, 2, 3)))
        assert twice(db, "SELECT sum(n * $1 + $1), count(*) FILTER (WHERE n > $1) FROM t", value) == [expected]


def test_texts_divisors_and_joins_that_share_code(db):
    for word in ["1", "2", "x", "a long text, number 1", "a long text, number 2"]:
        query = "SELECT max(CASE WHEN n::TEXT = $1 THEN 'z' ELSE $1 END) FROM t"
        assert twice(db, query, word) == [("z" if word.isdigit() else word,)]
    for divisor in [1, 2, 3, -1]:
        assert twice(db, "SELECT sum(6 * n / $1) FROM t", divisor) == [(36 // divisor,)]
    with pytest.raises(tailrace.Error, match="division by zero"):
        db.execute("SELECT sum(6 * n / $1) FROM t", [0])
    for keys in [[1, 2], [2, 3], [3, 900], [1, 10**12]]:
        db.register("side", pa.table({"k": keys, "v": [10 * key for key in keys]}))
        assert twice(db, "SELECT sum(v) FROM t JOIN side ON n = k") == [(sum(10 * key for key in keys if key <= 3),)]


def test_a_warning_comes_each_time(db, tmp_path):
    (tmp_path / "events.csv").write_text("ts\n1772366400\n")
    db.execute(f"CREATE TABLE events WITH (path = '{tmp_path}/events.csv')")
    for _ in range(2):
        with pytest.warns(tailrace.Warning, match="seconds"):
            db.execute("SELECT count(*) FROM TUMBLE(events, ts, INTERVAL '1 minute') GROUP BY window_end")
