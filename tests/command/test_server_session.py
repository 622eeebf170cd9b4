"""What a session has: errors, transactions, settings, cursors and prepared statements."""

import psycopg
import pytest
from psycopg import errors
from psycopg.pq import TransactionStatus


@pytest.fixture
def keys(server, db):
    """Makes a table, and returns what reads it from another connection."""
    db.execute("CREATE TABLE t (k INT PRIMARY KEY)")
    with server.connect() as other:
        yield lambda: [k for (k,) in other.execute("SELECT k FROM t ORDER BY k")]


@pytest.mark.parametrize(
    ("sql", "code"),
    [
        ("SELEC 1", "42601"),
        ("SELECT 'open", "42601"),
        ("SELECT * FROM nowhere", "42P01"),
        ("SELECT nothing FROM t", "42703"),
        ("SELECT 1 / 0", "22012"),
        ("INSERT INTO t VALUES (1), (1)", "23505"),
        ("COPY nowhere FROM STDIN", "42P01"),
        ("COPY t (x) FROM STDIN", "42703"),
        ("COPY t TO STDOUT (FORCE_QUOTE *)", "0A000"),
        ("COPY () TO STDOUT", "42601"),
        ("DECLARE c CURSOR FOR SELECT 1", "25P01"),
        ("DECLARE c CURSOR WITH HOLD FOR DELETE FROM t", "42601"),
        ("FETCH c", "34000"),
        ("DEALLOCATE p", "26000"),
        ("SAVEPOINT s", "25P01"),
        ("SET DateStyle = German", "22023"),
        ("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "0A000"),
        ("SET server_version = 1", "55P02"),
    ],
)
def test_errors_have_their_codes_and_leave_the_connection_usable(db, keys, sql, code):
    with pytest.raises(psycopg.Error) as raised:
        db.execute(sql)
    assert raised.value.sqlstate == code
    assert db.execute("SELECT 1").fetchall() == [(1,)]


def test_an_error_has_its_position_and_hint(db):
    sql = "SELECT 'é';\nSELECT 1,\n amonut FROM (SELECT 1 AS amount)"
    with pytest.raises(errors.UndefinedColumn) as raised:
        db.execute(sql)
    assert int(raised.value.diag.statement_position) == sql.index("amonut") + 1
    assert raised.value.diag.message_hint == 'did you mean "amount"?'


def test_warnings_are_notices(db):
    notices = []
    db.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    db.execute("SET 'pipeline.name' = 'x'")
    assert notices == ["the setting 'pipeline.name' has no effect in Tailrace"]


def test_statements_have_their_tags(db, keys):
    tags = {
        "INSERT INTO t VALUES (1), (2)": "INSERT 0 2",
        "UPDATE t SET k = 3 WHERE k = 2": "UPDATE 1",
        "SELECT * FROM t": "SELECT 2",
        "DELETE FROM t": "DELETE 2",
        "DROP TABLE t": "DROP TABLE",
        "-- nothing": None,
    }
    assert {sql: db.execute(sql).statusmessage for sql in tags} == tags


def test_a_transaction_shows_at_its_commit(db, keys):
    with db.transaction():
        db.execute("INSERT INTO t VALUES (1)")
        assert (keys(), db.info.transaction_status) == ([], TransactionStatus.INTRANS)
    assert (keys(), db.info.transaction_status) == ([1], TransactionStatus.IDLE)


def test_a_failed_transaction_takes_only_its_end(db, keys):
    db.execute("BEGIN; INSERT INTO t VALUES (1)")
    with pytest.raises(errors.DivisionByZero):
        db.execute("SELECT 1 / 0")
    for sql in ["SELECT 1", "SHOW DateStyle"]:
        with pytest.raises(errors.InFailedSqlTransaction):
            db.execute(sql)
    assert (db.execute("COMMIT").statusmessage, keys()) == ("ROLLBACK", [])


def test_the_statements_of_one_query_are_one_transaction(db, keys):
    with pytest.raises(errors.DivisionByZero):
        db.execute("INSERT INTO t VALUES (1); COMMIT; INSERT INTO t VALUES (2); SELECT 1 / 0")
    assert (keys(), db.info.transaction_status) == ([1], TransactionStatus.IDLE)
    db.execute("INSERT INTO t VALUES (3); BEGIN; INSERT INTO t VALUES (4)")
    db.execute("ROLLBACK; INSERT INTO t VALUES (5); INSERT INTO t VALUES (6)")
    assert keys() == [1, 5, 6]


def test_a_pipeline_is_one_transaction(db, keys):
    db.cursor().executemany("INSERT INTO t VALUES (%s)", [[k] for k in range(20)])
    with pytest.raises(errors.UniqueViolation):
        db.cursor().executemany("INSERT INTO t VALUES (%s)", [[100], [101], [0], [102]])
    assert keys() == list(range(20))


def test_a_transaction_stays_read_only_after_a_rollback_to_a_savepoint(db, keys):
    db.execute("BEGIN READ ONLY; SAVEPOINT s; ROLLBACK TO s")
    with pytest.raises(errors.ReadOnlySqlTransaction):
        db.execute("INSERT INTO t VALUES (1)")
    db.execute("COMMIT")
    assert keys() == []


@pytest.mark.parametrize(
    "opening",
    [
        "BEGIN; SET TRANSACTION READ ONLY",
        "BEGIN; SET TRANSACTION READ ONLY; SAVEPOINT s; ROLLBACK TO s",
        "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY",
        "SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY; BEGIN",
    ],
)
def test_a_mode_that_is_set_refuses_writes(db, keys, opening):
    for write in ["INSERT INTO t VALUES (1)", "EXPLAIN ANALYZE INSERT INTO t VALUES (1)", "DROP TABLE t"]:
        db.execute(opening)
        assert db.execute("SELECT k FROM t").fetchall() == []
        with pytest.raises(errors.ReadOnlySqlTransaction):
            db.execute(write)
        db.execute("ROLLBACK")
    db.execute("BEGIN READ WRITE; INSERT INTO t VALUES (2); COMMIT")
    db.execute("SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE")
    db.execute("INSERT INTO t VALUES (3)")
    assert keys() == [2, 3]


def test_a_begin_after_a_write_in_its_message_has_its_mode(db, keys):
    with pytest.raises(errors.ReadOnlySqlTransaction):
        db.execute("INSERT INTO t VALUES (1); BEGIN READ ONLY; INSERT INTO t VALUES (2)")
    db.execute("COMMIT")
    assert keys() == []


def test_settings_belong_to_their_connection(server, db):
    def zones(connection):
        [(shown,)] = connection.execute("SHOW TIME ZONE")
        [(text,)] = connection.execute("SELECT CAST(TIMESTAMPTZ '2026-01-01 00:00:00Z' AS TEXT)")
        assert connection.info.parameter_status("TimeZone") == shown
        return shown, text[-6:]

    db.execute("SET time_zone = 'asia/tokyo'")
    with server.connect() as other:
        assert (zones(db), zones(other)) == (("Asia/Tokyo", "+09:00"), ("UTC", "+00:00"))
    with db.transaction():
        db.execute("SET LOCAL TIME ZONE 'Europe/Berlin'")
        assert zones(db) == ("Europe/Berlin", "+01:00")
    assert zones(db) == ("Asia/Tokyo", "+09:00")
    for reset in ["RESET timezone", "RESET ALL", "DISCARD ALL"]:
        db.execute("SET timezone TO 'Asia/Tokyo'")
        db.execute(reset)
        assert zones(db) == ("UTC", "+00:00")


def test_a_cursor_gives_its_rows_in_parts(db, keys):
    db.execute("INSERT INTO t VALUES (1), (2), (3), (4), (5), (6)")
    with db.transaction(), db.cursor("c") as cursor:
        cursor.execute("SELECT k FROM t WHERE k > %s ORDER BY k", [1])
        assert cursor.fetchmany(2) == [(2,), (3,)]
        cursor.scroll(1)
        assert (cursor.fetchall(), cursor.fetchone()) == ([(5,), (6,)], None)


def test_only_a_held_cursor_outlasts_its_transaction(db):
    db.execute("BEGIN; DECLARE a CURSOR FOR SELECT 1; DECLARE b CURSOR WITH HOLD FOR SELECT 2; COMMIT")
    assert db.execute("SELECT name FROM pg_cursors").fetchall() == [("b",)]
    assert db.execute("FETCH ALL FROM b").fetchall() == [(2,)]


def test_a_prepared_statement_is_described_with_its_types(db):
    db.execute("CREATE TABLE t (k BIGINT, price DECIMAL(8, 2))")
    db.pgconn.prepare(
        b"p", b"SELECT price, $2 AS given FROM t WHERE k = $1 AND cardinality($3::int[]) = 1 LIMIT $4", [0, 16]
    )
    described = db.pgconn.describe_prepared(b"p")
    assert [described.param_type(index) for index in range(4)] == [20, 16, 1007, 20]
    assert [(described.fname(index), described.ftype(index)) for index in range(2)] == [
        (b"price", 1700),
        (b"given", 16),
    ]
    assert db.execute("SELECT price FROM t").description[0].type_display == "numeric(8,2)"
