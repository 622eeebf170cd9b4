"""What becomes of a materialized view over a stream when its query is edited or replaced."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg import errors

STREAM = "CREATE STREAM s (ts TIMESTAMP, k TEXT, n INT, WATERMARK FOR ts AS ts)"
TOTALS = "SELECT k, sum(n) AS total FROM {} WHERE n > {} GROUP BY k"
MINUTES = """SELECT minute(window_start) AS m, sum(n) AS total FROM TUMBLE(s, ts, INTERVAL '1 minute')
    WHERE n > {} GROUP BY window_start"""
LOG = "CREATE TABLE log (k TEXT, n INT) WITH (path = 'log.csv', format = 'csv', header = false, follow = true);"
either_way = pytest.mark.parametrize("options", [[], ["--state=state"]], ids=["memory", "folder"])


class Views:
    """A server, and its view `v`."""

    def __init__(self, tailrace, *options):
        self.server = tailrace.serve(*options)
        self.execute = self.server.connect().execute

    def replace(self, query, options=""):
        self.execute(f"CREATE OR REPLACE MATERIALIZED VIEW v {options} AS {query}")

    def push(self, *numbers, minute=0):
        self.execute("INSERT INTO s VALUES " + ", ".join(f"('2026-03-01 00:0{minute}:00', 'a', {n})" for n in numbers))

    def rows(self):
        return sorted(self.execute("SELECT * FROM v"))

    def reaches(self, *rows):
        self.server.until(lambda: self.rows() == list(rows))

    def stop(self, how=signal.SIGTERM):
        self.server.finish(how, status=-how if how == signal.SIGKILL else 0)


@either_way
def test_a_replaced_filter_keeps_the_totals(tailrace, options):
    db = Views(tailrace, *options)
    db.execute(STREAM)
    db.replace(TOTALS.format("s", 0))
    db.execute("CREATE MATERIALIZED VIEW above AS SELECT total + 1 AS n FROM v")
    total = 0
    for least in (10, 10, 100):
        db.push(1000)
        db.replace(TOTALS.format("s", least))
        db.push(least, least + 1)
        total += 1000 + least + 1
        assert db.rows() == [("a", total)]
    assert db.execute("SELECT n FROM above").fetchall() == [(total + 1,)]
    if options:
        db.stop(signal.SIGKILL)
        db = Views(tailrace, *options)
        db.push(50, 500)
        assert db.rows() == [("a", total + 500)]


@either_way
def test_each_row_counts_once_that_is_pushed_while_a_view_is_replaced(tailrace, options):
    db = Views(tailrace, *options)
    db.execute(STREAM)
    db.replace(TOTALS.format("s", 0))
    with ThreadPoolExecutor(1) as pool, db.server.connect() as other:
        pushes = [pool.submit(other.execute, "INSERT INTO s (k, n) VALUES ('a', 1)") for _ in range(200)]
        for least in range(-8, 0):
            db.replace(TOTALS.format("s", least))
        for push in pushes:
            push.result()
    assert db.rows() == [("a", 200)]


@either_way
def test_a_replaced_filter_keeps_closed_and_open_windows(tailrace, options):
    db = Views(tailrace, *options)
    db.execute(STREAM)
    db.replace(MINUTES.format(0))
    db.push(1)
    db.push(2, minute=1)
    db.replace(MINUTES.format(10))
    db.push(4, 16, minute=1)
    db.push(32, minute=2)
    assert db.rows() == [(0, 1), (1, 18)]


@either_way
@pytest.mark.parametrize(
    "query",
    ["SELECT k, max(n) AS total FROM s GROUP BY k", "SELECT k, n FROM s", "SELECT 'a' AS k, 1::BIGINT AS total"],
)
def test_a_replacement_that_would_lose_the_totals_needs_a_drop(tailrace, options, query):
    db = Views(tailrace, *options)
    db.execute(STREAM)
    db.replace(query)
    db.replace(TOTALS.format("s", 0))
    db.push(1, 2)
    with pytest.raises(errors.ObjectNotInPrerequisiteState, match="DROP MATERIALIZED VIEW v"):
        db.replace(query)
    db.push(4)
    assert db.rows() == [("a", 7)]
    db.execute("DROP MATERIALIZED VIEW v")
    db.replace(query)


@either_way
def test_a_view_with_retention_is_replaced_only_with_a_folder(tailrace, options):
    db, retention = Views(tailrace, *options), "WITH (retention = '2 minutes')"
    db.execute(STREAM)
    db.replace("SELECT sum(n) FROM s", retention)
    db.push(1)
    db.push(2, minute=1)
    if not options:
        with pytest.raises(psycopg.Error, match="no state folder"):
            db.replace("SELECT max(n) FROM s", retention)
        return
    db.replace("SELECT min(n) FROM s", retention)
    assert db.rows() == [(1,)]
    db.push(4, minute=3)
    assert db.rows() == [(2,)]


@pytest.mark.parametrize("edited", ["the view", "a view under it"])
def test_an_edited_view_over_a_followed_file_is_rebuilt(tailrace, write, tmp_path, edited):
    write("log.csv", "a,1\na,20\n")
    for least, total in [(0, 21), (10, 320), (0, 621)]:
        inner, outer = (-1, least) if edited == "the view" else (least, -1)
        views = f"""CREATE VIEW some_rows AS SELECT * FROM log WHERE n > {inner};
            CREATE MATERIALIZED VIEW v AS {TOTALS.format("some_rows", outer)}"""
        (tmp_path / "init.sql").write_text(LOG + views)
        db = Views(tailrace, "--state=state", "init.sql")
        db.reaches(("a", total))
        db.stop()
        write("log.csv", "a,300\n")
    assert "rebuilt" not in Views(tailrace, "--state=state", "init.sql").server.said


@either_way
def test_a_replaced_view_over_a_followed_file_is_rebuilt(tailrace, write, options):
    write("log.csv", "a,1\na,20\n")
    write("init.sql", LOG)
    db = Views(tailrace, *options, "init.sql")
    for query, row in [(TOTALS.format("log", 0), 21), (TOTALS.format("log", 10), 20)]:
        db.replace(query)
        db.reaches(("a", row))
    db.replace("SELECT k, min(n) FROM log GROUP BY k")
    db.reaches(("a", 1))


def test_an_edited_view_keeps_the_rows_of_a_file_that_is_gone(tailrace, write, tmp_path):
    def start(least):
        (tmp_path / "init.sql").write_text(LOG + f"CREATE MATERIALIZED VIEW v AS {TOTALS.format('log', least)}")
        return Views(tailrace, "--state=state", "init.sql")

    write("log.csv", "a,1\na,20\n")
    db = start(0)
    db.reaches(("a", 21))
    (tmp_path / "log.csv").rename(tmp_path / "log.csv.1")
    write("log.csv", "a,300\n")
    db.reaches(("a", 321))
    db.stop()
    (tmp_path / "log.csv.1").unlink()
    write("log.csv", "a,4\na,5000\n")
    db = start(10)
    assert "cannot be read again" in db.server.said
    db.reaches(("a", 5321))


@pytest.mark.parametrize(("mode", "before"), [("earliest-offset", 4000), ("latest-offset", 0)])
def test_an_edited_view_over_kafka_is_rebuilt_from_where_it_began(tailrace, kafka, tmp_path, mode, before):
    topic = kafka.topic(2)
    kafka.send(topic, [{"k": "a", "n": 4000}])
    table = f"""CREATE TABLE log (k TEXT, n INT) WITH (connector = 'kafka', topic = '{topic}', format = 'json',
        'properties.bootstrap.servers' = '{kafka.address}', 'scan.startup.mode' = '{mode}');"""
    for least, total in [(0, 21), (10, 40)]:
        (tmp_path / "init.sql").write_text(table + f"CREATE MATERIALIZED VIEW v AS {TOTALS.format('log', least)}")
        db = Views(tailrace, "--state=state", "init.sql")
        kafka.send(topic, [{"k": "a", "n": 1}, {"k": "a", "n": 20}])
        db.reaches(("a", before + total))
        db.stop()
