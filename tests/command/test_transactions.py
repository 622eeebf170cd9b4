"""Transactions on the server. Each test runs on PostgreSQL too, which shows that what it expects is PostgreSQL's."""

from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from conftest import DEADLINE_SECONDS
from psycopg import errors
from servers import unique

ACCOUNTS = "CREATE TABLE t (id INT PRIMARY KEY, n INT); INSERT INTO t VALUES (1, 10), (2, 20), (3, 30)"
START = [(1, 10), (2, 20), (3, 30)]


class Client:
    def __init__(self, connection):
        self.connection, self.thread = connection, ThreadPoolExecutor(1)

    def __call__(self, sql, *values):
        """Returns the sorted rows of the last statement, or else how many it has changed."""
        cursor = self.connection.execute(sql, values or None).set_result(-1)
        return sorted(cursor) if cursor.description else cursor.rowcount

    def waits_in(self, sql):
        """Starts a statement that must wait. Returns a function that gives its result."""
        future = self.thread.submit(self, sql)
        assert not wait([future], 0.15).done, future.result()
        return lambda: future.result(DEADLINE_SECONDS)


@pytest.fixture(params=["tailrace", "postgres"])
def clients(request):
    """Three connections to a database that has the table `t`."""
    if request.param == "tailrace":
        server = request.getfixturevalue("server")
        clients = [Client(server.connect()) for _ in range(3)]
    else:
        postgres, schema = request.getfixturevalue("postgres"), unique("s").replace("-", "_")
        postgres.run(f"CREATE SCHEMA {schema}")
        clients = [Client(postgres.connect()) for _ in range(3)]
        for client in clients:
            client(f"SET search_path = {schema}")
    clients[0](ACCOUNTS)
    yield clients
    for client in clients:
        client.connection.close()
        client.thread.shutdown()


@pytest.mark.parametrize(("ending", "expected"), [("COMMIT", 22), ("ROLLBACK", 20)])
def test_the_second_writer_of_a_row_waits_and_builds_on_the_first(clients, ending, expected):
    a, b, c = clients
    a("BEGIN; UPDATE t SET n = n + 1 WHERE id = 1")
    assert b("UPDATE t SET n = 0 WHERE id = 2") == 1
    doubled = b.waits_in("UPDATE t SET n = n * 2 WHERE id = 1")
    assert c("SELECT n FROM t WHERE id = 1") == [(10,)]
    a(ending)
    assert doubled() == 1
    assert c("SELECT n FROM t WHERE id = 1") == [(expected,)]


@pytest.mark.parametrize("first", ["UPDATE t SET n = 99 WHERE id = 1", "DELETE FROM t WHERE id = 1"])
@pytest.mark.parametrize("second", ["UPDATE t SET n = -n WHERE n <= 20", "DELETE FROM t WHERE n <= 20"])
def test_a_row_that_no_longer_matches_is_left_alone(clients, first, second):
    a, b, _ = clients
    a(f"BEGIN; {first}")
    changed = b.waits_in(second)
    a("COMMIT")
    assert changed() == 1
    assert a("SELECT n FROM t WHERE id = 1") in ([], [(99,)])


def test_equal_rows_of_a_table_without_a_key_are_changed_once(clients):
    a, b, _ = clients
    a("CREATE TABLE bag (n INT); INSERT INTO bag VALUES (1), (1), (5)")
    a("BEGIN; UPDATE bag SET n = n + 1 WHERE n < 5")
    changed = b.waits_in("UPDATE bag SET n = n + 1 WHERE n < 5")
    a("COMMIT")
    assert changed() == 2
    assert a("SELECT * FROM bag") == [(3,), (3,), (5,)]


@pytest.mark.parametrize(
    "lock",
    [
        "SELECT n FROM t WHERE id = 1 FOR UPDATE",
        "SELECT n FROM t WHERE n < 15 FOR NO KEY UPDATE",
        "SELECT n FROM t ORDER BY n LIMIT 1 FOR SHARE",
        "SELECT x.n FROM t AS x JOIN t AS y ON y.id = x.id + 1 WHERE x.id = 1 FOR UPDATE OF x",
        "WITH first AS (SELECT n FROM t WHERE id = 1 FOR UPDATE) SELECT * FROM first",
    ],
)
def test_a_query_locks_the_rows_that_it_gives(clients, lock):
    a, b, _ = clients
    assert a(f"BEGIN; {lock}") == [(10,)]
    assert b("UPDATE t SET n = n WHERE id > 1") == 2
    with pytest.raises(errors.LockNotAvailable):
        b("SELECT * FROM t FOR UPDATE NOWAIT")
    assert b("SELECT id FROM t FOR UPDATE SKIP LOCKED") == [(2,), (3,)]
    read = b.waits_in("SELECT n FROM t WHERE id = 1 FOR UPDATE")
    a("UPDATE t SET n = 11 WHERE id = 1; COMMIT")
    assert read() == [(11,)]


def test_shared_locks_keep_only_writers_out(clients):
    a, b, c = clients
    assert a("BEGIN; SELECT * FROM t FOR SHARE") == b("BEGIN; SELECT * FROM t FOR SHARE") == START
    deleted = c.waits_in("DELETE FROM t")
    a("COMMIT")
    b("COMMIT")
    assert deleted() == 3


def test_workers_of_a_queue_take_different_rows(clients):
    take = "BEGIN; SELECT id FROM t ORDER BY id LIMIT 1 FOR UPDATE SKIP LOCKED"
    assert [client(take) for client in clients] == [[(1,)], [(2,)], [(3,)]]
    a, b, _ = clients
    a("ROLLBACK")
    assert b("DELETE FROM t WHERE id IN (SELECT id FROM t ORDER BY id DESC LIMIT 2 FOR UPDATE SKIP LOCKED)") == 2


def test_a_deadlock_fails_one_of_its_transactions(clients):
    a, b, c = clients
    a("BEGIN; UPDATE t SET n = 1 WHERE id = 1")
    b("BEGIN; UPDATE t SET n = 2 WHERE id = 2")
    first = a.thread.submit(a, "UPDATE t SET n = 1 WHERE id = 2; COMMIT")
    second = b.thread.submit(b, "UPDATE t SET n = 2 WHERE id = 1; COMMIT")
    failures = [future.exception(DEADLINE_SECONDS) for future in (first, second)]
    assert {type(failure) for failure in failures} == {type(None), errors.DeadlockDetected}
    assert c("SELECT DISTINCT n FROM t WHERE id < 3") == [(failures.index(None) + 1,)]


@pytest.mark.parametrize(
    ("setting", "error"), [("lock_timeout", errors.LockNotAvailable), ("statement_timeout", errors.QueryCanceled)]
)
def test_a_wait_has_its_time_limit(clients, setting, error):
    a, b, _ = clients
    a("BEGIN; DELETE FROM t WHERE id = 1")
    b(f"SET {setting} = '50ms'")
    with pytest.raises(error):
        b("UPDATE t SET n = 0")
    a("ROLLBACK")
    assert a("SELECT * FROM t") == START


def test_a_client_that_goes_frees_its_locks(clients):
    a, b, _ = clients
    a("BEGIN; UPDATE t SET n = 0")
    changed = b.waits_in("UPDATE t SET n = n + 1 WHERE id = 3")
    a.connection.close()
    assert changed() == 1
    assert b("SELECT sum(n) FROM t") == [(61,)]


@pytest.mark.parametrize(
    ("clause", "ending", "expected"),
    [
        ("ON CONFLICT (id) DO UPDATE SET n = t.n + excluded.n", "COMMIT", 3),
        ("ON CONFLICT DO NOTHING", "COMMIT", 1),
        ("ON CONFLICT DO NOTHING", "ROLLBACK", 2),
        ("", "ROLLBACK", 2),
    ],
)
def test_an_insert_waits_for_another_of_its_key(clients, clause, ending, expected):
    a, b, _ = clients
    a("BEGIN; INSERT INTO t VALUES (4, 1)")
    inserted = b.waits_in(f"INSERT INTO t VALUES (4, 2) {clause}")
    a(ending)
    inserted()
    assert a("SELECT n FROM t WHERE id = 4") == [(expected,)]


def test_a_key_that_another_has_committed_meanwhile_is_a_duplicate(clients):
    a, b, _ = clients
    a("BEGIN; INSERT INTO t VALUES (4, 1)")
    inserted = b.waits_in("INSERT INTO t VALUES (4, 2)")
    a("COMMIT")
    with pytest.raises(errors.UniqueViolation):
        inserted()


def test_a_nested_block_that_fails_keeps_the_outer_writes(clients):
    a, b, _ = clients
    with a.connection.transaction():
        a("INSERT INTO t VALUES (4, 40)")
        with pytest.raises(errors.UniqueViolation), a.connection.transaction():  # noqa: PT012
            a("DELETE FROM t WHERE id = 2")
            a("INSERT INTO t VALUES (1, 0)")
        with a.connection.transaction():
            a("UPDATE t SET n = n + 1 WHERE id = %s", 4)
    assert b("SELECT * FROM t") == [*START, (4, 41)]


def test_savepoints_nest_and_can_be_returned_to_again(clients):
    a, b, _ = clients
    a("BEGIN; UPDATE t SET n = 1 WHERE id = 1; SAVEPOINT s; UPDATE t SET n = 2 WHERE id = 2")
    a("SAVEPOINT s; DROP TABLE t; ROLLBACK TO s; RELEASE s")
    assert a("SELECT sum(n) FROM t") == [(33,)]
    a("SAVEPOINT inner_one; ROLLBACK TO s")
    assert b("SELECT id FROM t FOR UPDATE SKIP LOCKED") == [(2,), (3,)]
    with pytest.raises(errors.InvalidSavepointSpecification):
        a("RELEASE inner_one")
    a("ROLLBACK TO s; COMMIT")
    assert b("SELECT sum(n) FROM t") == [(51,)]
    with pytest.raises(errors.NoActiveSqlTransaction):
        a("SAVEPOINT s")


@pytest.mark.parametrize(
    "change",
    [
        "INSERT INTO t VALUES (4, 40); DROP TABLE t",
        "DROP TABLE t; CREATE TABLE t (word TEXT); INSERT INTO t VALUES ('a')",
        "TRUNCATE t",
        "ALTER TABLE t ADD COLUMN extra INT DEFAULT 7; UPDATE t SET extra = n",
        "CREATE TABLE u AS SELECT * FROM t; CREATE INDEX ON u (n); CREATE VIEW v AS SELECT * FROM u",
        "CREATE MATERIALIZED VIEW u AS SELECT sum(n) AS n FROM t",
    ],
)
def test_a_rollback_undoes_changes_of_the_catalog(clients, change):
    a, b, _ = clients
    a(f"BEGIN; {change}")
    a("ROLLBACK")
    assert a("SELECT * FROM t") == b("SELECT * FROM t") == START
    a("CREATE TABLE u (n INT); CREATE TABLE v (n INT); DROP TABLE t")


def test_others_see_a_new_table_with_its_rows_at_the_commit(clients):
    a, b, _ = clients
    a("BEGIN; UPDATE t SET n = 0 WHERE id = 1; CREATE TABLE u AS SELECT * FROM t; DELETE FROM u WHERE id = 2")
    assert a("CREATE MATERIALIZED VIEW v AS SELECT sum(n) AS n FROM u; SELECT * FROM v") == [(30,)]
    with pytest.raises(errors.UndefinedTable):
        b("SELECT * FROM u")
    a("COMMIT")
    assert (b("SELECT * FROM u"), b("SELECT * FROM v")) == ([(1, 0), (3, 30)], [(30,)])


def test_a_message_that_fails_leaves_no_table(clients):
    a, _, _ = clients
    with pytest.raises(errors.DivisionByZero):
        a("CREATE TABLE u (n INT); INSERT INTO u SELECT 1 / (id - 2) FROM t")
    with pytest.raises(errors.UndefinedTable):
        a("SELECT * FROM u")


def test_a_repeatable_read_sees_one_moment(clients):
    a, b, _ = clients
    assert a("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT * FROM t") == START
    b("UPDATE t SET n = 0 WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (4, 40)")
    assert a("UPDATE t SET n = 31 WHERE id = 3") == 1
    assert (a("SELECT sum(n) FROM t"), a("SELECT n FROM t WHERE id = %s", 2)) == ([(61,)], [(20,)])
    assert a("SHOW transaction_isolation") == [("repeatable read",)]
    a("COMMIT")
    assert a("SELECT * FROM t") == [(1, 0), (3, 31), (4, 40)]


@pytest.mark.parametrize(
    "write",
    [
        "UPDATE t SET n = n + 1 WHERE id = 1",
        "DELETE FROM t WHERE n = 10",
        "SELECT * FROM t FOR UPDATE",
        "INSERT INTO t VALUES (1, 1) ON CONFLICT (id) DO UPDATE SET n = t.n + 1",
    ],
)
def test_a_repeatable_read_cannot_write_a_row_that_has_changed(clients, write):
    a, b, _ = clients
    a("BEGIN; SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT * FROM t")
    b("UPDATE t SET n = 0 WHERE id = 1")
    with pytest.raises(errors.SerializationFailure):
        a(write)
