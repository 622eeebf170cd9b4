"""Statements that a state folder has kept from revision 0 of SQL's rules go on under those rules.

The archive has a folder that commit 2e1c4a4 left, and the `init.sql` that it served. Its streams have had one row each,
at 00:10 UTC. The table `codes` was given a value, and a new column with a default, that are both too long.
"""

import subprocess
from datetime import UTC, datetime
from pathlib import Path

import psycopg
import pytest

ARCHIVE = Path(__file__).parent / "../data/revision-0.tar.xz"
MIDNIGHT = datetime(2026, 3, 1, tzinfo=UTC)


@pytest.mark.parametrize("script", [[], ["init.sql"]])
def test_stored_statements_keep_their_meaning_and_new_ones_get_todays(tailrace, tmp_path, script):
    subprocess.run(["tar", "--extract", "--file", ARCHIVE], cwd=tmp_path, check=True)
    # The second start reads what the first has stored again.
    for is_last in [False, True]:
        server = tailrace.serve(*script, "--state=state")
        assert "restored" not in server.said
        if not is_last:
            server.terminate()
            server.wait()
    with server.connect() as db:

        def rows(query):
            return sorted(db.execute(query))

        db.execute("SET time_zone = 'Asia/Kolkata'")
        db.execute("""CREATE MATERIALIZED VIEW new AS
            SELECT window_start FROM TUMBLE(local, ts, INTERVAL '1 hour') GROUP BY window_start""")
        for stream in ["s", "local"]:
            db.execute(f"INSERT INTO {stream} VALUES ('2026-03-01 00:50:00Z'), ('2026-03-02 00:00:00Z')")
        assert rows("SELECT * FROM days") == rows("SELECT * FROM hours") == [(MIDNIGHT, 2)]
        server.until(lambda: rows("SELECT * FROM counts") == [(MIDNIGHT, 2)])
        assert rows("SELECT * FROM new") == [(MIDNIGHT.replace(minute=30),)]
        assert rows("SELECT * FROM names") == [("ann",), ("bo",)]
        assert rows("SELECT * FROM numbers") == [(1,), (1,), (2,)]

        db.execute("UPDATE codes SET id = 2")
        assert rows("SELECT id, code, more, hour(ts) FROM codes") == [(2, "too long", "long", 5)]
        with pytest.raises(psycopg.errors.StringDataRightTruncation):
            db.execute("INSERT INTO codes VALUES (3, 'too long', NULL, NULL)")


@pytest.mark.parametrize("script", [[], ["init.sql"]])
def test_stored_statements_keep_the_functions_that_made_their_state(tailrace, tmp_path, script):
    """The archive's `init.sql` groups by calls whose values or types have changed since. Its stream has had one row."""
    subprocess.run(
        ["tar", "--extract", "--file", ARCHIVE.with_name("revision-0-functions.tar.xz")], cwd=tmp_path, check=True
    )
    server = tailrace.serve(*script, "--state=state")
    assert "restored" not in server.said
    with server.connect() as db:
        db.execute("INSERT INTO s VALUES (1772323260, 'a b', ARRAY[1, 2, 1]), (1772409600, '', NULL)")
        start = MIDNIGHT.replace(tzinfo=None)
        kept = (start, start, start.replace(minute=1), "2026-01", "[a] b", True, 2, 1, False, 0, "a b", 2)
        assert db.execute("SELECT * FROM keys").fetchall() == [kept]
        assert db.execute("SELECT to_char(TIMESTAMP '2026-03-01 00:01', 'yyyy-mm')").fetchone() == ("2026-03",)


@pytest.mark.parametrize("script", [[], ["init.sql"]])
def test_stored_statements_keep_their_columns_and_the_shape_of_their_state(tailrace, tmp_path, script):
    """The archive's `init.sql` has views that a new statement would bind otherwise. Its stream has had 1 and 2."""
    archive = ARCHIVE.with_name("revision-0-names.tar.xz")
    subprocess.run(["tar", "--extract", "--file", archive], cwd=tmp_path, check=True)
    server = tailrace.serve(*script, "--state=state")
    assert "restored" not in server.said
    views = {
        "stars": {("a", 1, "first"), ("b", 2, "second"), ("a", 4, "first")},
        "shared": {(1, "first", "a"), (2, "second", "b"), (4, "first", "a")},
        "top": {(-4,)},
        "others": {(1,), (4,)},
        "totals": {(None, 1, 2), (None, None, 1)},
        "known": {(6,)},
        "below": {(1, 0), (2, 2), (4, 2)},
        "compared": {(False, 2), (True, 1)},
    }
    with server.connect() as db:
        db.execute("INSERT INTO s VALUES (4, 'a')")
        assert {name: set(db.execute(f"SELECT * FROM {name}")) for name in views} == views


@pytest.mark.parametrize("script", [[], ["init.sql"]])
def test_stored_statements_are_parsed_as_they_were(tailrace, tmp_path, script):
    """The archive's `init.sql` has syntax whose meaning has changed. Its stream has had (1, 'a') and (2, NULL)."""
    archive = ARCHIVE.with_name("revision-0-syntax.tar.xz")
    subprocess.run(["tar", "--extract", "--file", archive], cwd=tmp_path, check=True)
    # The second start reads what the first has stored again.
    for is_last in [False, True]:
        server = tailrace.serve(*script, "--state=state")
        assert "restored" not in server.said
        if not is_last:
            server.terminate()
            server.wait()
    results = {
        "counted": (["count(d.*)"], {(3,)}),
        "whole": (["count(*)"], {(3,)}),
        "aliased": (["isnull", "notnull"], {("a", 1), (None, 2)}),
        "grouped": (["a", "b", "c"], {(37, 7, 1)}),
        "one": (["count(*)"], {(1,)}),
        "named": (["k", "K", "X'00'::BYTEA", "x"], {("a", "a", b"\0", None)}),
        "computed": (["n", "tens"], {(1, 11), (2, 12)}),
    }
    with server.connect() as db:

        def result(query):
            cursor = db.execute(query)
            return [column.name for column in cursor.description], set(cursor)

        db.execute("INSERT INTO s VALUES (4, NULL)")
        db.execute("INSERT INTO computed VALUES (2)")
        assert {name: result(f"SELECT * FROM {name}") for name in results} == results
        assert result("SELECT k, K, 1 + 1 || '0' AS n FROM d") == (["k", "K", "n"], {("a", "a", "20")})
