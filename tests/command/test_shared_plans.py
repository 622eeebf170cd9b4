"""Sessions share the cache of plans, and none may get another's rights, settings or secrets from it."""

import pytest
from psycopg import errors


def test_a_client_cannot_run_the_query_that_the_operator_has_run(tailrace, write):
    write("private.csv", "n\n1\n")
    query = "SELECT n FROM 'private.csv'"
    write("init.sql", f"{query}; {query}")
    with tailrace.serve("init.sql").connect() as db, pytest.raises(errors.InsufficientPrivilege):
        db.execute(query)


def test_a_file_that_has_become_a_link_out_of_the_allowed_folder_is_refused(tailrace, write):
    path, private = write("open/a.csv", "n\n1\n"), write("private.csv", "n\n2\n")
    with tailrace.serve("--allow", "open").connect() as db:
        assert db.execute("SELECT n FROM 'open/a.csv'", prepare=True).fetchall() == [(1,)]
        path.unlink()
        path.symlink_to(private)
        with pytest.raises(errors.InsufficientPrivilege):
            db.execute("SELECT n FROM 'open/a.csv'", prepare=True)


def test_each_session_has_its_own_time_zone_and_uncommitted_rows(server, db):
    db.execute("CREATE TABLE t (at TIMESTAMPTZ); INSERT INTO t VALUES ('2026-03-01 12:00:00Z')")
    query = "SELECT max(hour(at)), count(*) FROM t"
    with server.connect(autocommit=False) as other:
        other.execute("SET time_zone = 'Asia/Tokyo'; INSERT INTO t SELECT at FROM t")
        for _ in range(2):
            assert (other.execute(query).fetchall(), db.execute(query).fetchall()) == ([(21, 2)], [(12, 1)])


def test_queries_that_differ_only_in_what_looks_like_a_secret(db):
    db.execute("CREATE TABLE users AS SELECT * FROM (VALUES (1, 'aaa'), (2, 'bbb')) AS v (id, password)")
    for password, found in [("aaa", [(1,)]), ("bbb", [(2,)]), ("ccc", [])]:
        assert db.execute(f"SELECT id FROM users WHERE password = '{password}'").fetchall() == found


def test_catalog_tables_are_read_anew(db):
    for count in range(3):
        assert db.execute("SELECT count(*) FROM pg_tables WHERE tablename LIKE 'made%'").fetchall() == [(count,)]
        assert db.execute("SELECT count(*) FROM system.arrangements").fetchall() == [(count,)]
        db.execute(f"CREATE TABLE made{count} (n INT)")
