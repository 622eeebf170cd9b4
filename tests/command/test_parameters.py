"""Parameters: their types are inferred as a real PostgreSQL infers them, and they give the same rows."""

import signal

import psycopg
import pytest
from psycopg import errors, pq

TABLE = """CREATE TABLE typed (id BIGINT PRIMARY KEY, n INT, small SMALLINT, x DOUBLE PRECISION, price DECIMAL(8, 2),
    name TEXT, flag BOOLEAN, day DATE, ts TIMESTAMP, at TIMESTAMPTZ, span INTERVAL, data BYTEA, tags INT[]);
    INSERT INTO typed VALUES
    (1, 10, 1, 0.5, 1.25, 'ann', true, '2026-03-01', '2026-03-01 12:00:00', '2026-03-01 12:00:00Z', '1 hour',
        '\\x00ff', ARRAY[1, 2]),
    (2, 20, 2, 1.5, 1.26, 'bo', false, '2026-03-02', '2026-03-02 12:00:00', '2026-03-02 12:00:00Z', '2 hours',
        '\\x01', ARRAY[3])"""
FIRST = " FROM typed WHERE id = 1"
IDS = "SELECT id FROM typed WHERE "

# Each statement, and then a value for each of its parameters.
STATEMENTS = [
    ("SELECT $1, $2", "a", None),
    ("SELECT $1::int, CAST($2 AS date), $3::int[], $4::bytea", "7", "2026-03-01", "{1,NULL}", "\\x00"),
    ("SELECT $1::timestamp, $2::text::varchar(2)", "2026-03-01 12:00:00+02", "abc"),
    ("SELECT n + $1, $2 * x, small - $3, price * $4" + FIRST, "1", "2.5", "3", "0.001"),
    ("SELECT ts + $1, ts - $2, span * $3, day - $4" + FIRST, "1 day", "2026-03-01", "2", "2026-02-01"),
    ("SELECT $1::int, $1 + $2", "1", "2"),
    (IDS + "id = ANY($1)", "{2,3}"),
    (IDS + "id = ANY($1)", "{}"),
    (IDS + "id <> ALL($1)", "{2,NULL}"),
    (IDS + "name = ANY($1) AND price >= ALL($2)", '{ann,"b,o"}', "{1,1.249}"),
    (IDS + "$1 = ANY(tags)", "3"),
    (IDS + "tags[$1] = $2", "2", "2"),
    (IDS + "id IN ($1, $2)", "2", None),
    (IDS + "$1 IN (n, 5)", "10"),
    (IDS + "$1 IN (SELECT n FROM typed) AND id = (SELECT $2::bigint)", "20", "1"),
    (IDS + "day BETWEEN $1 AND $2", "2026-03-02 +01", "2027-01-01"),
    (IDS + "name LIKE $1 OR name ~ $2", "a%", "^x"),
    (IDS + "price = $1", "1.251"),
    (IDS + "at < $1 AND data = $2 AND span = $3", "2026-03-01 14:00:01+02", "\\x00ff", "60 minutes"),
    (IDS + "(id, name) = ($1, $2)", "2", "bo"),
    (IDS + "n IS NOT DISTINCT FROM $1", "10"),
    (IDS + "$1 AND NOT $2 AND flag", "true", "f"),
    (IDS + "(n = $1 OR $1 IS NULL) AND id = 1", None),
    (IDS + "n = $1 OR id = $1", "2"),
    ("SELECT id FROM typed ORDER BY id LIMIT $1 OFFSET $2", "1", "1"),
    ("SELECT id FROM typed ORDER BY id LIMIT $1", None),
    ("SELECT id, -id FROM typed ORDER BY $1, id", "2"),
    ("SELECT n + $1, count(*) FROM typed GROUP BY n + $1 HAVING count(*) < $2 ORDER BY 1", "1", "2"),
    ("SELECT CASE WHEN $1 THEN n ELSE $2 END, CASE name WHEN $3 THEN $4 END" + FIRST, "false", "5", "ann", "yes"),
    ("SELECT coalesce($1, n), nullif(name, $2), greatest(x, $3), ARRAY[n, $4]" + FIRST, None, "ann", "0.75", "3"),
    ("SELECT id FROM typed UNION SELECT $1 ORDER BY 1", "7"),
    ("SELECT $1, $2 UNION ALL SELECT day, price FROM typed ORDER BY 1", "2020-01-01", "1.01"),
    ("SELECT n FROM typed EXCEPT SELECT $1", "10"),
    ("SELECT * FROM (VALUES (1, $1), ($2, true)) AS v ORDER BY 1", "false", "2"),
    ("SELECT lower($1), name || $2, left(name, $3), substr($4, $5, $6)" + FIRST, "A", "x", "2", "abc", "2", "1"),
    ("SELECT abs($1), sqrt($2), power(x, $3), mod(n, $4), round(price, $5)" + FIRST, "-1", "4", "2", "3", "1"),
    ("SELECT repeat($1, $2), replace(name, $3, $4), right(name, $5)" + FIRST, "ab", "2", "n", "m", "5"),
    ("SELECT date_trunc($1, ts), to_char(ts, $2), at AT TIME ZONE $3" + FIRST, "day", "YYYY", "Asia/Tokyo"),
    ("SELECT array_append(tags, $1), array_position(tags, $2), tags || $3" + FIRST, "3", "2", "{4}"),
    ("SELECT array_to_string(tags, $1), array_length(tags, $2)" + FIRST, "-", "1"),
    ("SELECT generate_series(1, $1)", "1"),
    ("SELECT string_agg(name, $1 ORDER BY id), count(*) FILTER (WHERE n > $2) FROM typed", "+", "10"),
    ("SELECT lag(n, $1, $2) OVER (ORDER BY id), ntile($3) OVER (ORDER BY id) FROM typed ORDER BY id", "1", "0", "2"),
    ("SELECT sum(n) OVER (ORDER BY id ROWS $1 PRECEDING) FROM typed ORDER BY id", "1"),
    ("WITH RECURSIVE r(k) AS (SELECT 1 UNION ALL SELECT k + $1 FROM r WHERE k < $2) SELECT max(k) FROM r", "2", "6"),
    ("EXPLAIN SELECT n FROM typed WHERE id = $1", "1"),
    ("INSERT INTO typed (id, price, tags, data) VALUES ($1, $2, $3, $4)", "3", "1.005", "{1}", "\\x02"),
    ("INSERT INTO typed (id, n) VALUES (4, $1 + 1), ($2, (SELECT 1))", "1", "5"),
    ("INSERT INTO typed (id, day, name) SELECT $1, $2, name" + FIRST, "6", "2026-01-01"),
    ("INSERT INTO typed (id) VALUES ($1) ON CONFLICT (id) DO UPDATE SET x = $2, n = typed.n + $3", "1", "2.5", "1"),
    ("UPDATE typed SET x = $1, day = $2, n = n + $3 WHERE id = $4", "1e3", "2026-05-05", "1", "2"),
    ("DELETE FROM typed WHERE id > $1", "5"),
    ("CREATE TABLE typed_copy AS SELECT id FROM typed WHERE n > $1", "1"),
    ("SELECT * FROM typed WHERE id > $1 ORDER BY id", "0"),
]


def outcome(db, sql, values):
    """The types of a prepared statement's parameters and its rows, or else the error."""
    steps = [
        lambda: db.pgconn.prepare(b"", sql.encode()),
        lambda: db.pgconn.describe_prepared(b""),
        lambda: db.pgconn.exec_prepared(b"", [value and value.encode() for value in values]),
    ]
    results = []
    for step in steps:
        results.append(step())
        if results[-1].status == pq.ExecStatus.FATAL_ERROR:
            return results[-1].error_message.decode()
    _, described, result = results
    types = [described.param_type(index) for index in range(described.nparams)]
    rows = [[result.get_value(row, column) for column in range(result.nfields)] for row in range(result.ntuples)]
    names = [db.adapters.types[oid].name + "[]" * (db.adapters.types[oid].oid != oid) for oid in types]
    return names, [] if sql.startswith("EXPLAIN") else rows


def test_types_and_rows_are_those_of_postgresql(db, postgres):
    with postgres.connect() as reference, reference.transaction(force_rollback=True):
        reference.execute("SET LOCAL TIME ZONE 'UTC'")
        for connection in (db, reference):
            connection.execute(TABLE)
        differences = []
        for sql, *values in STATEMENTS:
            expected, found = outcome(reference, sql, values), outcome(db, sql, values)
            assert not isinstance(expected, str), sql
            differences += [f"{sql}\n  {expected}\n  {found}"] * (found != expected)
        assert not differences, "\n".join(differences)


@pytest.fixture
def typed(db):
    db.execute(TABLE)


def test_binary_values_are_read_as_the_inferred_types(db, typed):
    array = b"".join(word.to_bytes(4) for word in [1, 0, 20, 1, 1, 8, 0, 2])
    sql = b"SELECT small + $1 FROM typed WHERE id = ANY($2) AND data = $3"
    result = db.pgconn.exec_params(sql, [(5).to_bytes(2), array, b"\x01"], param_formats=[1, 1, 1])
    assert (result.ftype(0), result.get_value(0, 0)) == (21, b"7")


def test_what_postgresql_cannot_infer_is_like_a_constant_in_quotes(db, typed):
    assert outcome(db, "SELECT $1 IS NULL", [None]) == (["text"], [[b"t"]])
    assert outcome(db, IDS + "$1 IS NULL OR n = $1", ["10"]) == (["int4"], [[b"1"]])
    assert outcome(db, IDS + "id = $1 OR name = $1", ["02"]) == (["int8"], [[b"2"]])
    assert outcome(db, "SELECT TRY_CAST($1 AS INT)", ["x"]) == (["text"], [[None]])
    assert db.execute("SELECT hour(ts - %s)" + FIRST, ["1 hour"]).fetchall() == [(11,)]


def test_a_declared_parameter_is_a_value_and_keeps_its_type(db, typed):
    assert db.execute("SELECT id, -id FROM typed ORDER BY %s, id", [2]).fetchall() == [(1, -1), (2, -2)]
    assert db.execute("SELECT count(*) FROM typed GROUP BY %s", [1]).fetchall() == [(2,)]
    sql = "SELECT coalesce(small, %s)" + FIRST
    assert [db.execute(sql, [value]).description[0].type_code for value in (1, 100_000)] == [23, 23]


def test_a_bad_value_names_its_parameter(db, typed):
    sql = IDS + "name = %s AND n = %s"
    with pytest.raises(errors.InvalidTextRepresentation, match=r'"x" as INT, which is the type of \$2') as raised:
        db.execute(sql, ["a", "x"])
    assert int(raised.value.diag.statement_position) == len(sql) - 1
    with pytest.raises(errors.UndefinedParameter):
        db.execute("SELECT $1")
    with pytest.raises(errors.UndefinedParameter):
        db.execute("CREATE TABLE d (n INT DEFAULT %s)", [1])


def test_a_parameter_may_be_a_path_an_option_or_a_setting(tailrace, write):
    write("it's.csv", "a;b\n1;2\n")
    with tailrace.serve("--allow", ".").connect() as db:
        db.execute("CREATE TABLE t WITH (path = %s, delimiter = %s)", ["it's.csv", ";"])
        db.execute("COPY (SELECT a + %s AS c FROM t) TO %s", [1, "out.csv"])
        sql = "SELECT c, substring('abc' FROM %s) FROM %s WHERE c IS DISTINCT FROM %s"
        assert db.execute(sql, [2, "out.csv", 0]).fetchall() == [(2, "bc")]
        db.execute("SET TIME ZONE %s", ["Asia/Tokyo"])
        assert db.execute("SHOW TIME ZONE").fetchall() == [("Asia/Tokyo",)]


def test_a_view_keeps_the_values_that_it_was_created_with(db, typed):
    db.execute("CREATE MATERIALIZED VIEW large AS SELECT id FROM typed WHERE n > %s", [15])
    db.execute("INSERT INTO typed (id, n) VALUES (%s, %s)", [3, 30])
    assert db.execute("SELECT id FROM large WHERE id > %s ORDER BY id", [0]).fetchall() == [(2,), (3,)]


def test_a_state_folder_keeps_the_rows_of_parameters_and_no_definition_with_any(tailrace):
    server = tailrace.serve("--state", "state")
    with server.connect() as db:
        db.execute("CREATE TABLE t (n INT)")
        db.cursor().executemany("INSERT INTO t VALUES (%s)", [[1], [2]])
        with pytest.raises(psycopg.Error, match="can have no parameters"):
            db.execute("CREATE VIEW v AS SELECT n FROM t WHERE n > %s", [1])
    server.finish(signal.SIGTERM)
    with tailrace.serve("--state", "state").connect() as db:
        assert db.execute("SELECT sum(n) FROM t").fetchall() == [(3,)]
