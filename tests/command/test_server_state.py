"""`serve --state`: what comes back after a restart, and tables and views that change under their readers."""

import random
import resource
import signal
from datetime import date
from decimal import Decimal
from functools import partial

import conftest
import psycopg
import pytest
from psycopg import errors
from receivers import Hook

STREAM = "CREATE STREAM s (ts TIMESTAMP, n INT, WATERMARK FOR ts AS ts)"
MINUTES = """SELECT minute(window_start) AS m, sum(n) AS total FROM TUMBLE(s, ts, INTERVAL '1 minute')
    GROUP BY window_start"""
USERS = "CREATE TABLE users (id INT PRIMARY KEY, name TEXT); INSERT INTO users VALUES (1, 'ann')"


class Durable:
    """A server with a state folder, and a connection to it."""

    def __init__(self, tailrace, how):
        self.tailrace, self.how = tailrace, how
        self.folder = tailrace.folder / "state"
        self.start()

    def start(self, *arguments):
        self.server = self.tailrace.serve("--state=state", *arguments)
        self.connection = self.server.connect()
        self.execute = self.connection.execute

    def stop(self):
        self.connection.close()
        self.server.finish(self.how, status=-self.how if self.how == signal.SIGKILL else 0)

    def restart(self, *arguments):
        self.stop()
        self.start(*arguments)

    def rows(self, sql):
        return sorted(self.execute(sql), key=str)

    def wait_for(self, sql, rows):
        self.server.until(lambda: len(self.rows(sql)) >= len(rows))
        assert self.rows(sql) == rows

    def push(self, *rows):
        """Each row is minutes and seconds, and a number."""
        self.execute("INSERT INTO s VALUES " + ", ".join(f"('2026-03-01 00:{time}', {n})" for time, n in rows))

    def subscribe(self, name):
        """Returns a function that gives the next so many changes."""
        connection = self.server.connect(options="-c statement_timeout=60000")
        connection.execute(f"DECLARE c CURSOR WITH HOLD FOR SUBSCRIBE {name}")
        return lambda count: [connection.execute("FETCH 1 FROM c").fetchone() for _ in range(count)]


@pytest.fixture
def db(tailrace, request):
    """It is restarted with SIGKILL, unless the test has `either_signal`."""
    durable = Durable(tailrace, getattr(request, "param", signal.SIGKILL))
    yield durable
    durable.connection.close()


either_signal = pytest.mark.parametrize("db", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"], indirect=True)


@either_signal
def test_writes_come_back(db):
    db.execute(USERS)
    db.execute("INSERT INTO users VALUES (2, 'bo'), (3, 'cy')")
    db.execute("UPDATE users SET name = 'Bo' WHERE id = 2; DELETE FROM users WHERE id = 1")
    db.execute("INSERT INTO users VALUES (3, 'Cy') ON CONFLICT (id) DO UPDATE SET name = excluded.name")
    with db.connection.cursor().copy("COPY users FROM STDIN") as copy:
        copy.write_row([4, None])
    db.execute("CREATE TABLE bag (n INT); INSERT INTO bag VALUES (9)")
    db.execute("TRUNCATE bag; INSERT INTO bag VALUES (1), (1)")
    for _ in range(2):
        db.restart()
        assert db.rows("SELECT * FROM users") == [(2, "Bo"), (3, "Cy"), (4, None)]
        assert db.rows("SELECT * FROM bag") == [(1,), (1,)]


def test_values_of_every_type_come_back(db):
    db.execute(
        """CREATE TABLE t (a BOOLEAN, b SMALLINT, c DOUBLE, d DECIMAL(38, 2), e TEXT, f BYTES, g DATE, h TIMESTAMP(9),
            i TIMESTAMPTZ, j INTERVAL, k ARRAY<INT>, l ROW<x INT, y TEXT>)"""
    )
    db.execute(
        """INSERT INTO t VALUES (true, -3, 1e300, 123456789012345678901234567890.25, 'blåbær', X'00ff', '2026-03-01',
            '2026-03-01 00:00:00.123456789', '2026-03-01 12:00:00+02', INTERVAL '1 day', [1, NULL], ROW(1, 'y'))"""
    )
    db.execute("INSERT INTO t (e) VALUES ('')")
    sql = "SELECT d, g, CAST(h AS TEXT), * FROM t"
    before = db.rows(sql)
    assert before[0][:2] == (Decimal("123456789012345678901234567890.25"), date(2026, 3, 1))
    db.restart()
    assert db.rows(sql) == before


def test_keys_defaults_and_computed_columns_come_back(db):
    db.execute("CREATE TABLE t (id INT PRIMARY KEY, plan TEXT NOT NULL DEFAULT 'free', twice AS id * 2)")
    db.execute("INSERT INTO t (id) VALUES (1)")
    db.restart()
    with pytest.raises(errors.UniqueViolation):
        db.execute("INSERT INTO t (id) VALUES (1)")
    with pytest.raises(errors.NotNullViolation):
        db.execute("INSERT INTO t VALUES (2, NULL)")
    db.execute("INSERT INTO t (id) VALUES (3)")
    assert db.rows("SELECT * FROM t") == [(1, "free", 2), (3, "free", 6)]


def test_a_snapshot_is_not_computed_again(db):
    db.execute(USERS)
    db.execute("CREATE TABLE copied AS SELECT id, random() AS r FROM users")
    before = db.rows("SELECT * FROM copied")
    db.execute("DROP TABLE users")
    db.restart()
    assert db.rows("SELECT * FROM copied") == before


def test_what_was_not_committed_does_not_come_back(db):
    db.execute(USERS)
    db.execute("BEGIN; INSERT INTO users VALUES (2, 'bo'); ROLLBACK")
    with pytest.raises(errors.UniqueViolation):
        db.execute("INSERT INTO users VALUES (3, 'cy'), (1, 'again')")
    other = db.server.connect(autocommit=False)
    other.execute("DELETE FROM users")
    db.restart()
    other.close()
    assert db.rows("SELECT * FROM users") == [(1, "ann")]


def test_indexes_and_views_come_back_and_are_kept_up(db):
    db.execute(USERS)
    db.execute("CREATE INDEX by_name ON users (name); CREATE VIEW loud AS SELECT upper(name) AS name FROM users")
    db.execute("CREATE MATERIALIZED VIEW counts AS SELECT name, count(*) AS n FROM loud GROUP BY name")
    db.execute("CREATE MATERIALIZED VIEW busiest AS SELECT max(n) AS n FROM counts")
    listings = ["SHOW TABLES", "SHOW VIEWS", "SHOW INDEXES"]
    before = list(map(db.rows, listings))
    db.restart()
    assert list(map(db.rows, listings)) == before
    db.execute("INSERT INTO users VALUES (2, 'Ann')")
    assert db.rows("SELECT id FROM users WHERE name = 'ann'") == [(1,)]
    assert db.rows("SELECT * FROM counts") == [("ANN", 2)]
    assert db.rows("SELECT * FROM busiest") == [(2,)]


def test_a_table_and_its_view_keep_the_settings_that_they_were_made_with(db):
    db.execute("SET time_zone = 'Asia/Tokyo'")
    db.execute("CREATE TABLE t (ts TIMESTAMPTZ); INSERT INTO t VALUES ('2026-03-01 00:00:00+00')")
    db.execute("CREATE MATERIALIZED VIEW v AS SELECT hour(ts) AS h FROM t")
    db.restart()
    assert db.rows("SELECT * FROM v") == [(9,)]


def test_what_was_dropped_stays_dropped(db):
    db.execute(USERS)
    db.execute("CREATE INDEX by_name ON users (name); CREATE MATERIALIZED VIEW v AS SELECT id FROM users")
    db.execute("DROP TABLE users CASCADE")
    db.execute("CREATE TABLE users (name TEXT); INSERT INTO users VALUES ('new')")
    db.restart()
    assert db.rows("SELECT * FROM users") == [("new",)]
    assert db.rows("SHOW VIEWS") == db.rows("SHOW INDEXES") == []


@either_signal
def test_a_view_over_a_stream_keeps_its_windows_and_its_watermark(db):
    db.execute(STREAM)
    db.push(("00:01", 1000))
    db.execute(f"CREATE MATERIALIZED VIEW v AS {MINUTES}")
    db.execute("CREATE MATERIALIZED VIEW everything AS SELECT sum(n) AS total FROM s")
    db.push(("00:10", 1), ("01:10", 2))
    db.restart()
    assert db.rows("SELECT * FROM v") == [(0, 1)]
    db.push(("00:20", 100), ("01:20", 4))
    db.restart()
    db.push(("02:10", 8))
    assert db.rows("SELECT * FROM v") == [(0, 1), (1, 6)]
    assert db.rows("SELECT * FROM everything") == [(115,)]


@either_signal
def test_retention_goes_on_after_a_restart(db):
    db.execute(f"{STREAM}; CREATE MATERIALIZED VIEW v WITH (retention = '5 minutes') AS SELECT ts, n FROM s")
    db.push(("00:00", 1), ("04:00", 2), ("06:00", 3))
    db.restart()
    assert db.rows("SELECT n FROM v") == [(2,), (3,)]
    db.push(("10:00", 4))
    assert db.rows("SELECT n FROM v") == [(3,), (4,)]


@either_signal
def test_a_pushed_row_keeps_the_version_that_it_looked_up(db):
    db.execute(f"{USERS}; {STREAM}")
    db.execute("CREATE MATERIALIZED VIEW v AS SELECT name FROM s JOIN users ON id = n")
    db.push(("00:10", 1))
    db.execute("UPDATE users SET name = 'bo'")
    db.push(("00:20", 1))
    db.execute("UPDATE users SET name = 'cy'")
    db.restart()
    assert db.rows("SELECT * FROM v") == [("ann",), ("bo",)]


@either_signal
def test_a_view_over_a_followed_file_catches_up(db, write):
    write("log.csv", "n\n1\n")
    write("init.sql", "CREATE TABLE log (n INT) WITH (path = 'log.csv', follow = true);")
    write("init.sql", "CREATE MATERIALIZED VIEW v AS SELECT n FROM log")
    db.restart("init.sql")
    db.wait_for("SELECT * FROM v", [(1,)])
    db.stop()
    write("log.csv", "2\n")
    db.start("init.sql")
    db.wait_for("SELECT * FROM v", [(1,), (2,)])


@either_signal
def test_a_job_runs_until_it_is_stopped(db):
    db.execute(f"{STREAM}; CREATE TABLE t (m INT, total BIGINT); CREATE TABLE witness (n INT)")
    [(job,)] = db.execute(f"INSERT INTO t {MINUTES}")
    db.execute("INSERT INTO witness SELECT n FROM s WHERE n = 16")
    db.push(("00:10", 1), ("01:10", 2))
    db.restart()
    db.push(("01:20", 4), ("02:10", 8))
    db.wait_for("SELECT * FROM t", [(0, 1), (1, 6)])
    db.execute(f"STOP JOB {job}")
    db.restart()
    db.push(("03:10", 16))
    db.wait_for("SELECT * FROM witness", [(16,)])
    assert db.rows("SELECT * FROM t") == [(0, 1), (1, 6)]
    assert sum("INSERT INTO" in str(row) for row in db.rows("SHOW QUERIES")) == 1


def test_a_job_that_cannot_deliver_as_it_stops_is_kept(db):
    with Hook(lambda _: 503) as hook:
        db.restart("--allow-host=127.0.0.1")
        db.execute(
            f"CREATE STREAM s (n INT); CREATE TABLE alerts (n INT) WITH (connector = 'webhook', url = '{hook.url}')"
        )
        [(job,)] = db.execute("INSERT INTO alerts SELECT n FROM s")
        db.execute("INSERT INTO s VALUES (1)")
        db.server.until(lambda: hook.posts)
        with pytest.raises(psycopg.Error, match="goes on at the next start"):
            db.execute(f"STOP JOB {job}")
        hook.answer = lambda _: 200
        db.restart("--allow-host=127.0.0.1")
        db.server.until(lambda: hook.rows() == [{"n": 1}])
        db.execute(f"STOP JOB {job}")


@either_signal
def test_the_first_script_seeds_once_and_starts_its_job_once(db, write):
    write("init.sql", f"{STREAM}; CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2); INSERT INTO t SELECT n FROM s")
    db.restart("init.sql")
    db.execute("DELETE FROM t WHERE n = 1")
    db.restart("init.sql")
    db.push(("00:10", 3))
    db.wait_for("SELECT * FROM t", [(2,), (3,)])
    db.push(("00:20", 4))
    db.wait_for("SELECT * FROM t", [(2,), (3,), (4,)])


def test_run_reads_what_a_server_left(db, tailrace):
    db.execute(f"{USERS}; CREATE MATERIALIZED VIEW v AS SELECT count(*) AS n FROM users")
    db.stop()
    assert tailrace.lines("INSERT INTO users VALUES (2, 'bo'); SELECT * FROM v", "--state=state") == ["2"]
    db.start()
    assert db.rows("SELECT * FROM v") == [(2,)]


def test_the_folder_holds_no_key(db, write):
    options = "'s3.endpoint' = 'http://127.0.0.1:1', 's3.access-key' = 'ann', 's3.secret-key' = 'otter-holt-2281'"
    write("init.sql", f"CREATE TABLE t (n INT) WITH (path = 's3://lake/t/', format = 'csv', {options})")
    for _ in range(2):
        db.restart("init.sql")
        assert not any(b"otter-holt" in path.read_bytes() for path in db.folder.iterdir())


def test_the_log_is_compacted(db):
    def size():
        try:
            return sum(path.stat().st_size for path in db.folder.iterdir())
        except FileNotFoundError:
            return float("inf")

    db.execute(f"{USERS}; {STREAM}; CREATE MATERIALIZED VIEW v AS {MINUTES}")
    db.execute("CREATE TABLE gone (n INT); DROP TABLE gone")
    db.push(("00:10", 1), ("01:10", 2))
    rng = random.Random(1)
    for _ in range(60):
        name = rng.randbytes(500_000).hex()
        db.execute("UPDATE users SET name = %s", [name])
    db.server.until(lambda: any(db.folder.glob("base-*")) and size() < 25_000_000)
    db.restart()
    assert db.rows(f"SELECT id, name = '{name}' FROM users") == [(1, True)]
    assert db.rows("SELECT to_regclass('gone')") == [(None,)]
    db.push(("02:10", 4))
    assert db.rows("SELECT * FROM v") == [(0, 1), (1, 2)]


def test_a_full_disk_fails_writes_and_loses_none(db, monkeypatch):
    # Python ignores SIGXFSZ. A server that inherits this gets an error from a write past its limit, and lives.
    monkeypatch.setattr(conftest, "Server", partial(conftest.Server, restore_signals=False))
    db.restart()
    db.execute(f"{USERS}; CREATE MATERIALIZED VIEW v AS SELECT sum(id) AS total FROM users")
    room = resource.prlimit(db.server.pid, resource.RLIMIT_FSIZE)
    full = max(db.folder.glob("log-*")).stat().st_size + 100
    resource.prlimit(db.server.pid, resource.RLIMIT_FSIZE, (full, room[1]))
    for key in (2, 3):
        with pytest.raises(psycopg.Error, match="too large"):
            db.execute("INSERT INTO users VALUES (%s, %s)", [key, random.Random(key).randbytes(5000).hex()])
    assert db.rows("SELECT * FROM v") == [(1,)]
    resource.prlimit(db.server.pid, resource.RLIMIT_FSIZE, room)
    db.execute("INSERT INTO users VALUES (2, 'bo')")
    assert db.rows("SELECT * FROM v") == [(3,)]
    db.restart()
    assert db.rows("SELECT * FROM users") == [(1, "ann"), (2, "bo")]


def test_an_added_column_has_its_default_in_old_rows(db):
    db.execute(USERS)
    db.execute("ALTER TABLE users ADD COLUMN age INT")
    db.execute("ALTER TABLE users ADD COLUMN plan TEXT DEFAULT 'free'")
    db.execute("INSERT INTO users VALUES (2, 'bo', 30, 'paid'); INSERT INTO users (id) VALUES (3)")
    expected = [(1, "ann", None, "free"), (2, "bo", 30, "paid"), (3, None, None, "free")]
    assert db.rows("SELECT * FROM users") == expected
    db.restart()
    assert db.rows("SELECT * FROM users") == expected
    db.execute("DELETE FROM users WHERE id = 1; UPDATE users SET age = 40 WHERE id = 3")
    db.restart()
    assert db.rows("SELECT id, age FROM users") == [(2, 30), (3, 40)]


def test_a_column_is_added_once(db):
    db.execute(USERS)
    with pytest.raises(psycopg.Error, match="exists"):
        db.execute("ALTER TABLE users ADD COLUMN name TEXT")
    for default in (1, 2):
        db.execute(f"ALTER TABLE users ADD COLUMN IF NOT EXISTS age INT DEFAULT {default}")
    assert db.rows("SELECT * FROM users") == [(1, "ann", 1)]


def test_a_first_script_that_adds_a_column_runs_again(db, write):
    write("init.sql", f"{USERS}; ALTER TABLE users ADD COLUMN age INT DEFAULT 7")
    for _ in range(2):
        db.restart("init.sql")
        assert db.rows("SELECT * FROM users") == [(1, "ann", 7)]


def test_a_subscriber_keeps_its_columns_when_one_is_added(db):
    db.execute(USERS)
    changes = db.subscribe("users")
    assert changes(1) == [("+", 1, "ann")]
    db.execute("ALTER TABLE users ADD COLUMN age INT DEFAULT 7")
    db.execute("INSERT INTO users VALUES (2, 'bo', 30)")
    db.execute("DELETE FROM users WHERE id = 1")
    assert changes(2) == [("+", 2, "bo"), ("-", 1, "ann")]
    assert db.subscribe("users")(1) == [("+", 2, "bo", 30)]


@pytest.mark.parametrize("kind", ["VIEW", "MATERIALIZED VIEW"])
def test_a_view_keeps_its_columns_when_one_is_added(db, kind):
    db.execute(f"{USERS}; CREATE INDEX by_name ON users (name); CREATE {kind} v AS SELECT * FROM users")
    db.execute("ALTER TABLE users ADD COLUMN age INT DEFAULT 7")
    db.execute("INSERT INTO users VALUES (2, 'bo', 30); UPDATE users SET name = 'Ann' WHERE id = 1")
    for _ in range(2):
        assert db.rows("SELECT * FROM v") == [(1, "Ann"), (2, "bo")]
        assert db.rows("SELECT age FROM users WHERE name = 'Ann'") == [(7,)]
        db.restart()


def test_an_open_transaction_commits_after_a_column_is_added(db):
    db.execute(USERS)
    with db.server.connect(autocommit=False) as other:
        other.execute("INSERT INTO users VALUES (2, 'bo'); UPDATE users SET name = 'Ann' WHERE id = 1")
        db.execute("ALTER TABLE users ADD COLUMN age INT DEFAULT 7")
        assert other.execute("SELECT count(*) FROM users").fetchall() == [(2,)]
    for _ in range(2):
        assert db.rows("SELECT * FROM users") == [(1, "Ann", 7), (2, "bo", 7)]
        db.restart()


@pytest.fixture
def replace(db):
    """Replaces `v`, which starts as the numbers 1 and 2 of a table that has 3 as well."""
    db.execute("CREATE TABLE t (n INT); INSERT INTO t VALUES (1), (2), (3)")
    db.execute("CREATE MATERIALIZED VIEW v AS SELECT n FROM t WHERE n < 3")
    return lambda query: db.execute(f"CREATE OR REPLACE MATERIALIZED VIEW v AS {query}")


@pytest.mark.parametrize("columns", ["n", "n, n * 10 AS more"])
def test_a_subscriber_gets_the_difference_when_its_view_is_replaced(db, replace, columns):
    changes = db.subscribe("v")
    assert sorted(changes(2)) == [("+", 1), ("+", 2)]
    replace(f"SELECT {columns} FROM t WHERE n > 1")
    db.execute("INSERT INTO t VALUES (4)")
    assert changes(3) == [("-", 1), ("+", 3), ("+", 4)]


def test_a_dependent_view_follows_a_replaced_one(db, replace):
    db.execute("CREATE MATERIALIZED VIEW total AS SELECT sum(n) AS total FROM v")
    db.execute("CREATE MATERIALIZED VIEW same AS SELECT * FROM v")
    replace("SELECT n, n * 10 AS more FROM t WHERE n > 1")
    assert db.rows("SELECT * FROM total") == [(5,)]
    db.restart()
    db.execute("INSERT INTO t VALUES (4)")
    assert db.rows("SELECT * FROM v") == [(2, 20), (3, 30), (4, 40)]
    assert db.rows("SELECT * FROM same") == [(2,), (3,), (4,)]
    assert db.rows("SELECT * FROM total") == [(9,)]


@pytest.mark.parametrize("query", ["SELECT 'text' AS other FROM t", "SELECT missing FROM t", "SELECT * FROM total"])
def test_a_replacement_that_fails_leaves_the_view_as_it_was(db, replace, query):
    db.execute("CREATE MATERIALIZED VIEW total AS SELECT max(n) AS n FROM v")
    with pytest.raises(psycopg.Error):
        replace(query)
    for _ in range(2):
        assert db.rows("SELECT * FROM v") == [(1,), (2,)]
        assert db.rows("SELECT * FROM total") == [(2,)]
        db.restart()
