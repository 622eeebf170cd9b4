"""Subscriptions, and that no client harms another: cancelled, slow, vanished or speaking nonsense."""

import socket
import struct
import threading

import pytest
from conftest import DEADLINE_SECONDS
from psycopg import errors

ENDLESS = "CREATE TABLE endless (n BIGINT) WITH (connector = 'generator', 'rows-per-second' = 1000)"
# It blocks in the engine, and sends nothing.
VAST = "CREATE TABLE vast (n BIGINT) WITH (connector = 'generator', 'number-of-rows' = 1000000000000000)"
SUM_OF_VAST = "CREATE TABLE total AS SELECT max(n) AS n FROM vast"


def message(kind, body=b""):
    return kind + struct.pack("!I", len(body) + 4) + body


class Socket:
    """A client that sends and reads only what it is told to."""

    def __init__(self, server, log_in=True):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=DEADLINE_SECONDS)
        self.input = self.socket.makefile("rb")
        if log_in:
            self.socket.sendall(message(b"", b"\0\3\0\0user\0ann\0\0"))
            self.key = self.read_to(b"K")
            self.read_to(b"Z")

    def query(self, sql):
        self.socket.sendall(message(b"Q", sql.encode() + b"\0"))

    def read_to(self, wanted):
        """The body of the next message of this kind."""
        while True:
            kind, length = struct.unpack("!cI", self.input.read(5))
            body = self.input.read(length - 4)
            if kind == wanted:
                return body

    def close(self):
        self.input.close()
        self.socket.close()


def running(db):
    return db.execute("SELECT count(*) FROM system.queries WHERE error IS NULL").fetchone()[0]


def test_subscribe_gives_the_contents_and_then_the_changes(server, db):
    db.execute("CREATE TABLE t (k TEXT, n INT); INSERT INTO t VALUES ('a', 1)")
    db.execute("CREATE MATERIALIZED VIEW v AS SELECT k, sum(n) AS total FROM t GROUP BY k")
    with server.connect() as subscriber:
        changes = subscriber.cursor().stream("SUBSCRIBE v")
        assert next(changes) == ("+", "a", 1)
        db.execute("INSERT INTO t VALUES ('a', 2)")
        assert {next(changes), next(changes)} == {("-", "a", 1), ("+", "a", 3)}
        changes.close()
        assert subscriber.execute("SELECT total FROM v").fetchall() == [(3,)]


def test_a_cursor_on_a_subscription_gives_what_there_is(db):
    db.execute("CREATE TABLE t AS SELECT 1 AS a")
    with db.cursor("c", withhold=True) as cursor:
        cursor.execute("SUBSCRIBE t")
        assert cursor.fetchmany(100) == [("+", 1)]
        db.execute("DELETE FROM t")
        assert cursor.fetchall() == [("-", 1)]


def test_an_endless_insert_is_a_job_that_outlasts_its_client(server, db):
    with server.connect() as other:
        results = other.execute(f"{ENDLESS}; CREATE TABLE t (n BIGINT); INSERT INTO t SELECT n FROM endless")
        [(job,)] = results.set_result(-1)
    [(before,)] = db.execute("SELECT count(*) FROM t")
    server.until(lambda: db.execute("SELECT count(*) FROM t").fetchone()[0] > before)
    assert db.execute(f"STOP JOB {job}").statusmessage == "STOP JOB"


@pytest.mark.parametrize("sql", [SUM_OF_VAST, "SELECT max(n) FROM vast", "SELECT * FROM endless WHERE n < 0"])
def test_a_cancelled_statement_leaves_nothing_behind(server, db, sql):
    db.execute(f"{VAST}; {ENDLESS}; CREATE TABLE t (a INT)")
    idle = running(db)
    with server.connect() as other:

        def cancel():
            server.until(lambda: running(db) > idle)
            other.cancel_safe()

        canceller = threading.Thread(target=cancel)
        canceller.start()
        with pytest.raises(errors.QueryCanceled, match="user request"):
            other.execute(sql)
        canceller.join()
        with other.cursor().copy("COPY t FROM STDIN") as copy:
            copy.write_row([1])
        assert other.execute("SELECT to_regclass('total')").fetchall() == [(None,)]
    server.until(lambda: running(db) == idle)


def test_a_statement_has_its_time_limit(db):
    db.execute(f"{VAST}; SET statement_timeout = '50ms'")
    with pytest.raises(errors.QueryCanceled, match="statement timeout"):
        db.execute("SELECT max(n) FROM vast")


def test_a_cancel_needs_the_secret_and_a_running_statement(server, db):
    def cancel(key):
        canceller = Socket(server, log_in=False)
        canceller.socket.sendall(message(b"", struct.pack("!I", 80877102) + key))
        assert canceller.input.read() == b""

    db.execute("CREATE TABLE t AS SELECT 1 AS a")
    client = Socket(server)
    cancel(client.key)
    client.query("SUBSCRIBE t")
    client.read_to(b"D")
    cancel(client.key[:7] + bytes([client.key[7] ^ 1]))
    db.execute("INSERT INTO t VALUES (2)")
    assert client.read_to(b"D").endswith(b"2")
    cancel(client.key)
    assert b"C57014" in client.read_to(b"E")


@pytest.mark.parametrize("farewell", [b"", message(b"X")])
@pytest.mark.parametrize("sql", [SUM_OF_VAST, "SUBSCRIBE t"])
def test_a_client_that_vanishes_leaves_nothing_behind(server, db, sql, farewell):
    db.execute(f"{VAST}; CREATE TABLE t (a INT)")
    idle, client = running(db), Socket(server)
    client.query("BEGIN; INSERT INTO t VALUES (1)")
    client.read_to(b"Z")
    client.query(sql)
    server.until(lambda: running(db) > idle)
    client.socket.sendall(farewell)
    client.close()
    server.until(lambda: running(db) == idle)
    assert db.execute("SELECT count(*) FROM t").fetchall() == [(0,)]
    db.execute("DROP TABLE t")


def test_a_slow_subscriber_is_cut_off_and_stalls_nobody(server, db):
    db.execute("CREATE TABLE t (n INT, filler TEXT); INSERT INTO t VALUES (0, repeat('x', 4000000))")
    slow = Socket(server)
    slow.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
    slow.query("SUBSCRIBE t")
    slow.read_to(b"D")
    for _ in range(6):
        db.execute("UPDATE t SET n = n + 1")
    assert db.execute("SELECT n FROM t").fetchall() == [(6,)]
    assert b"the subscriber is too slow" in slow.read_to(b"E")
    slow.query("SELECT 42")
    assert slow.read_to(b"D").endswith(b"42")


def test_a_client_that_does_not_read_its_result_stalls_nobody(server, db):
    db.execute(f"{VAST}; CREATE TABLE t (n BIGINT)")
    idle, slow = running(db), Socket(server)
    slow.query("SELECT n FROM vast")
    slow.read_to(b"D")
    db.execute("INSERT INTO t SELECT n FROM vast LIMIT 1000")
    assert db.execute("SELECT count(*) FROM t").fetchall() == [(1000,)]
    slow.close()
    server.until(lambda: running(db) == idle)


@pytest.mark.parametrize(
    ("log_in", "data", "code"),
    [
        (False, b"GET / HTTP/1.1\r\n\r\n", b"08P01"),
        (False, message(b"", b"\0\2\0\0user\0ann\0\0"), b"08P01"),
        (True, b"Q\x7f\xff\xff\xff", b"08P01"),
        (True, b"Q\0\0\0\0", b"08P01"),
        (True, message(b"?"), b"08P01"),
        (True, message(b"B", b"\0\0\xff\xff"), b"08P01"),
        (True, message(b"Q", b"SELECT '\xff'\0"), b"22021"),
    ],
)
def test_a_bad_message_ends_only_its_connection(server, db, log_in, data, code):
    client = Socket(server, log_in)
    client.socket.sendall(data)
    assert b"SFATAL\0VFATAL\0C" + code in client.read_to(b"E")
    assert client.input.read() == b""
    assert db.execute("SELECT 1").fetchall() == [(1,)]


def test_a_type_that_nests_too_deeply_is_an_error(db):
    with pytest.raises(errors.Error, match="nests more than 100 levels"):
        db.execute("SELECT 1::INT" + "[]" * 100_000)


def test_after_an_error_messages_are_skipped_until_sync(server):
    def run(sql, *values):
        cells = b"".join(struct.pack("!I", len(value)) + value for value in values)
        bind = b"\0\0\0\1\0\1" + struct.pack("!H", len(values)) + cells + b"\0\0"
        return message(b"P", b"\0" + sql + b"\0\0\0") + message(b"B", bind) + message(b"E", b"\0\0\0\0\0")

    client = Socket(server)
    bad, sync = run(b"SELECT CAST($1 AS INT)", b"\0\0\7"), message(b"S")
    client.socket.sendall(bad + run(b"SELECT 1") + sync + run(b"SELECT CAST($1 AS INT)", b"\0\0\0\7") + sync)
    assert b"C22P03" in client.read_to(b"E")
    assert client.read_to(b"D").endswith(b"7")


def test_the_number_of_clients_is_limited(server):
    clients = [Socket(server) for _ in range(256)]
    extra = Socket(server, log_in=False)
    extra.socket.sendall(message(b"", b"\0\3\0\0user\0ann\0\0"))
    assert b"C53300" in extra.read_to(b"E")
    clients[0].query("SELECT 42")
    assert clients[0].read_to(b"D").endswith(b"42")
