"""Queries of one Kafka table share its reading, and each still gets what it would get alone."""

import pytest
from psycopg import errors
from servers import Message
from test_kafka import table

COLUMNS = "n BIGINT, m BIGINT, filler TEXT, at BIGINT METADATA FROM 'offset' VIRTUAL"


def send(kafka, topic, numbers, filler=""):
    kafka.send(topic, [Message({"n": n, "m": -n, "filler": filler}, None, n % 2) for n in numbers])


@pytest.fixture
def topic(tailrace, kafka, write):
    """A topic of two partitions, and a connection to a server on which it is the table `t`."""
    name = kafka.topic(2)
    write("init.sql", table(kafka, name, COLUMNS))
    server = tailrace.serve("init.sql")
    with server.connect() as db:
        yield name, server, db


def create(db, name, results):
    db.execute(f"CREATE MATERIALIZED VIEW {name} AS SELECT count(*) AS rows, {results} AS total FROM t")


def expect(server, db, name, count, total):
    server.until(lambda: db.execute(f"SELECT 1 FROM {name} WHERE rows >= {count}").fetchall())
    assert db.execute(f"SELECT * FROM {name}").fetchall() == [(count, total)]


def test_views_that_come_and_go_each_get_every_message(kafka, topic):
    name, server, db = topic
    totals = {"sum(n)": lambda n: n, "sum(m)": lambda n: -n, "sum(at)": lambda n: n // 2, "sum(n + m)": lambda _: 0}
    live = {}
    for turn, results in enumerate([*totals, *totals]):
        create(db, f"v{turn}", results)
        live[f"v{turn}"] = totals[results]
        if turn % 3 == 2:
            db.execute(f"DROP MATERIALIZED VIEW {min(live)}")
            del live[min(live)]
        send(kafka, name, range(turn * 1000, turn * 1000 + 1000))
        for view, value in live.items():
            expect(server, db, view, turn * 1000 + 1000, sum(map(value, range(turn * 1000 + 1000))))


def test_a_bad_value_fails_only_the_view_that_reads_it(kafka, topic):
    name, server, db = topic
    create(db, "by_n", "sum(n)")
    create(db, "by_m", "sum(m)")
    send(kafka, name, range(10))
    expect(server, db, "by_m", 10, -45)
    kafka.send(name, [{"n": 100, "m": "many"}])
    expect(server, db, "by_n", 11, 145)
    server.until(lambda: db.execute("SELECT count(error) FROM system.queries").fetchone() == (1,))
    with pytest.raises(errors.DataError, match="many"):
        db.execute("SELECT * FROM by_m")


def test_a_job_that_falls_far_behind_delays_no_view_and_loses_nothing(kafka, topic):
    name, server, db = topic
    db.execute("CREATE TABLE copy (n BIGINT, filler TEXT)")
    db.execute("INSERT INTO copy SELECT n, filler FROM t")
    create(db, "v", "sum(n)")
    send(kafka, name, range(10))
    server.until(lambda: db.execute("SELECT count(*) FROM copy").fetchone() == (10,))
    with server.connect() as blocker:
        blocker.execute("BEGIN; ALTER TABLE copy ADD COLUMN extra INT")
        send(kafka, name, range(10, 2000), "x" * 100_000)
        expect(server, db, "v", 2000, sum(range(2000)))
        blocker.execute("ROLLBACK")
    send(kafka, name, range(2000, 2010))
    server.until(lambda: db.execute("SELECT count(*) FROM copy").fetchone()[0] >= 2010)
    assert db.execute("SELECT count(*), count(DISTINCT n) FROM copy").fetchall() == [(2010, 2010)]
    expect(server, db, "v", 2010, sum(range(2010)))
