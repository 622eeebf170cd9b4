"""Temporary tables and views belong to one session, and are never stored."""

import psycopg
import pytest
from psycopg import errors

SOURCE = "CREATE TEMPORARY TABLE source (n INT) WITH ('connector' = 'filesystem', 'path' = 'in.csv', 'format' = 'csv');"


def rows(db, sql):
    return db.execute(sql).fetchall()


def test_only_its_session_sees_a_temporary_entry(server, db):
    db.execute("CREATE TEMP TABLE t (k INT PRIMARY KEY, v TEXT); INSERT INTO t VALUES (1, 'mine')")
    db.execute("CREATE TEMPORARY VIEW v AS SELECT v FROM t; CREATE INDEX ON t (v)")
    listings = ["SHOW TABLES", "SHOW VIEWS", "SHOW INDEXES", "SELECT relname FROM pg_class WHERE relname = 't'"]
    assert [len(rows(db, sql)) for sql in listings] == [1, 1, 1, 1]
    assert rows(db, "SELECT * FROM v") == [("mine",)]
    with server.connect() as other:
        assert [rows(other, sql) for sql in listings] == [[], [], [], []]
        for sql in ["SELECT * FROM v", "INSERT INTO t VALUES (2, '')", "DROP TABLE t", "ALTER TABLE t ADD x INT"]:
            with pytest.raises(errors.UndefinedTable):
                other.execute(sql)
        other.execute("CREATE TEMP TABLE t AS SELECT 'theirs' AS v; CREATE TEMP VIEW v AS SELECT v FROM t")
        assert rows(other, "SELECT * FROM v") == [("theirs",)]
    db.execute("ALTER TABLE t ADD x INT DEFAULT 7; UPDATE t SET v = 'changed'")
    assert (rows(db, "SELECT * FROM t"), rows(db, "SELECT * FROM v")) == ([(1, "changed", 7)], [("changed",)])


def test_a_temporary_table_hides_a_stored_one_and_leaves_it_alone(tailrace):
    server = tailrace.serve("--state", "state")
    with server.connect() as db:
        db.execute("CREATE TABLE t AS SELECT 1 AS n; CREATE VIEW v AS SELECT n FROM t")
        assert rows(db, "SELECT * FROM t") == [(1,)]
        db.execute("CREATE TEMP TABLE t AS SELECT n + 1 AS n FROM t; ALTER TABLE t ADD x INT")
        assert (rows(db, "SELECT * FROM t"), rows(db, "SELECT * FROM v")) == ([(2, None)], [(1,)])
        db.execute("DROP TABLE t")
        assert rows(db, "SELECT * FROM t") == [(1,)]
        db.execute(
            "CREATE TEMP TABLE scratch AS SELECT 'never stored' AS s; CREATE VIEW above AS SELECT * FROM scratch"
        )
        db.execute("CREATE TABLE copied AS SELECT length(s) AS n FROM scratch")
        server.kill()
        server.wait()
    with tailrace.serve("--state", "state").connect() as db:
        assert rows(db, "SHOW TABLES") == [("copied", "table"), ("t", "table")]
        assert rows(db, "SHOW VIEWS") == [("v", "view")]
        assert (rows(db, "SELECT * FROM t"), rows(db, "SELECT * FROM copied")) == ([(1,)], [(12,)])


def test_temporary_entries_go_with_their_session(server, db):
    db.execute("CREATE TABLE base (n INT)")
    with server.connect() as other:
        other.execute("CREATE TEMP TABLE t (n INT); CREATE TEMP VIEW v AS SELECT * FROM base")
        with pytest.raises(errors.DependentObjectsStillExist):
            db.execute("DROP TABLE base")
    server.until(lambda: rows(db, "SELECT name FROM system.arrangements") == [("base",)])
    db.execute("DROP TABLE base")


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("CREATE TEMP STREAM s (n INT)", "a temporary stream is not supported"),
        ("CREATE TEMP MATERIALIZED VIEW m AS SELECT 1", "a temporary materialized view is not supported"),
        ("CREATE TABLE t (n INT); CREATE TEMP INDEX ON t (n)", "a temporary index of a permanent table"),
        ("CREATE TEMP TABLE t (n INT); CREATE MATERIALIZED VIEW m AS SELECT * FROM t", 'cannot use "t", which is temp'),
        ("CREATE TEMP TABLE t (n INT) ON COMMIT DROP", "found ON"),
        ("CREATE TEMP TABLE t (n INT); CREATE TEMP VIEW t AS SELECT 1", '"t" already exists'),
        ("CREATE TABLE t (n INT); SELECT count(*) FROM t FOR UPDATE", "FOR UPDATE"),
        ("CREATE TABLE t (n INT); SELECT * FROM (SELECT DISTINCT n FROM t) AS s FOR SHARE", "FOR SHARE"),
        ("CREATE TABLE t (n INT); CREATE VIEW v AS SELECT n FROM t FOR UPDATE SKIP LOCKED", "FOR UPDATE"),
        ("CREATE TABLE t (n INT); SELECT * FROM t LEFT JOIN t AS u USING (n) FOR UPDATE", "FOR UPDATE"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tailrace, sql, message):
    assert message in tailrace.error(sql)


def test_a_resumed_script_creates_its_temporary_entries_again_while_it_needs_them(tailrace, write, tmp_path):
    write("in.csv", "n\n1\n2\n")
    script = f"""{SOURCE}
        CREATE TABLE old AS SELECT 10 AS n;
        CREATE TEMP VIEW early AS SELECT n FROM old;
        CREATE VIEW doubled AS SELECT 2 * n AS n FROM source;
        CREATE TABLE t (n INT);
        INSERT INTO t SELECT n FROM early UNION ALL SELECT n FROM source;
        DROP VIEW early;
        DROP TABLE old;
        INSERT INTO t SELECT n FROM 'later.csv';
        CREATE TABLE u AS SELECT n FROM doubled;"""
    write("job.sql", script)
    assert "later.csv" in tailrace.call("run", "job.sql", "--state", "state", status=1).stderr
    write("later.csv", "n\n100\n")
    tailrace.call("run", "job.sql", "--state", "state")
    (tmp_path / "in.csv").unlink()
    tailrace.call("run", "job.sql", "--state", "state")
    assert tailrace.lines("SELECT (SELECT sum(n) FROM t), (SELECT sum(n) FROM u)", "--state", "state") == ["113,6"]
    assert tailrace.lines("SHOW TABLES", "--state", "state") == ["t,table", "u,table"]
    assert tailrace.lines("SHOW VIEWS", "--state", "state") == []
    assert "cannot keep rows in a temporary table" in tailrace.error("CREATE TEMP TABLE x (n INT)", "--state", "state")


def test_a_job_over_temporary_tables_is_restarted_only_by_its_script(tailrace, write):
    write("in.csv", "n\n1\n")
    source = SOURCE.replace("'csv')", "'csv', follow = true)")
    write("init.sql", f"{source} CREATE TABLE t (n INT); INSERT INTO t SELECT n FROM source; DROP TABLE source")
    for total, more in [(1, "2\n"), (3, "")]:
        server = tailrace.serve("init.sql", "--state", "state")
        with server.connect() as db:
            server.until(lambda db=db, total=total: rows(db, "SELECT sum(n) FROM t") == [(total,)])
        server.finish(15)
        write("in.csv", more)
    server = tailrace.serve("--state", "state")
    assert "it uses a temporary table or view, which only the script that made it has" in server.said
    with server.connect() as db:
        db.execute("CREATE STREAM s (n INT); CREATE TEMP VIEW v AS SELECT n FROM s")
        with pytest.raises(psycopg.Error, match="could not go on after a restart"):
            db.execute("INSERT INTO t SELECT n FROM v")
