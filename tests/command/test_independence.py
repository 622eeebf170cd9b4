"""A view that is far behind, or that fails, holds up nothing but its own readers."""

import signal

import pytest
from psycopg import errors

# Ten billion pairs: no test waits for them.
PAIRS = "SELECT count(*) AS n FROM big AS a JOIN big AS b ON a.id + b.id <> a.id * b.id"
SETUP = f"""CREATE TABLE big (id BIGINT PRIMARY KEY); CREATE MATERIALIZED VIEW slow AS {PAIRS};
    CREATE MATERIALIZED VIEW size AS SELECT count(*) AS n FROM big"""
FILL = "INSERT INTO big SELECT n FROM UNNEST(range(0, 100000)) AS ids (n)"


def writes_and_reads_go_on(db, key):
    [(before,)] = db.execute("SELECT * FROM size")
    db.execute("INSERT INTO big VALUES (%s)", [key])
    assert db.execute("SELECT * FROM size").fetchall() == [(before + 1,)]
    db.execute("SET statement_timeout = '100ms'")
    with pytest.raises(errors.QueryCanceled):
        db.execute("SELECT * FROM slow")
    db.execute("RESET statement_timeout")


def test_a_slow_view_delays_no_write_and_can_be_dropped(db):
    db.execute(SETUP)
    db.execute(FILL)
    writes_and_reads_go_on(db, -1)
    db.execute("DROP MATERIALIZED VIEW slow")
    assert db.execute("SELECT count(*) FROM big").fetchall() == [(100_001,)]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_the_server_listens_while_a_slow_view_is_restored(tailrace, how):
    server = tailrace.serve("--state=state")
    with server.connect() as db:
        db.execute(SETUP)
        db.execute(FILL)
    server.finish(how, status=-how if how == signal.SIGKILL else 0)
    with tailrace.serve("--state=state").connect() as db:
        writes_and_reads_go_on(db, -1)
        db.execute("DROP MATERIALIZED VIEW slow")
        assert db.execute("SELECT * FROM size").fetchall() == [(100_001,)]


@pytest.mark.parametrize(
    "sql",
    [
        f"CREATE MATERIALIZED VIEW v AS {PAIRS}",
        f"CREATE TABLE v AS {PAIRS}",
        f"UPDATE big SET id = -id - 1 WHERE id < ({PAIRS})",
        f"DELETE FROM big WHERE id < ({PAIRS})",
        """CREATE MATERIALIZED VIEW v AS WITH RECURSIVE r(n) AS (
            SELECT id FROM big UNION SELECT n + 100000 FROM r) SELECT count(*) AS n FROM r""",
    ],
)
def test_work_that_times_out_changes_nothing(server, db, sql):
    db.execute(f"CREATE TABLE big (id BIGINT PRIMARY KEY); {FILL}")
    arrangements = "SELECT count(*) FROM system.arrangements"
    before = db.execute(arrangements).fetchall()
    db.execute("SET statement_timeout = '200ms'")
    with pytest.raises(errors.QueryCanceled):
        db.execute(sql)
    db.execute("RESET statement_timeout")
    assert db.execute("SELECT count(*), min(id), to_regclass('v') FROM big").fetchall() == [(100_000, 0, None)]
    server.until(lambda: db.execute(arrangements).fetchall() == before)


def test_a_view_that_runs_out_of_memory_fails_alone(tailrace):
    with tailrace.serve("--set", "memory_limit=100MB").connect() as db:
        db.execute("""CREATE TABLE t (s TEXT); CREATE MATERIALIZED VIEW size AS SELECT count(*) AS n FROM t;
            CREATE MATERIALIZED VIEW doubled AS WITH RECURSIVE r(s) AS (
                SELECT s FROM t UNION SELECT s || s FROM r) SELECT count(*) AS n FROM r""")
        db.execute("INSERT INTO t VALUES ('a')")
        with pytest.raises((errors.OutOfMemory, errors.ProgramLimitExceeded)):
            db.execute("SELECT * FROM doubled")
        db.execute("INSERT INTO t VALUES ('b')")
        assert db.execute("SELECT * FROM size").fetchall() == [(2,)]


def test_a_commit_into_a_table_that_was_dropped_fails(server, db):
    db.execute("CREATE TABLE t (n INT); CREATE TABLE u (n INT)")
    with server.connect() as other:
        other.execute("BEGIN; INSERT INTO u VALUES (1); INSERT INTO t VALUES (1)")
        db.execute("DROP TABLE t; CREATE TABLE t (n INT)")
        with pytest.raises(errors.UndefinedTable):
            other.execute("COMMIT")
    assert db.execute("SELECT * FROM t UNION ALL SELECT * FROM u").fetchall() == []
