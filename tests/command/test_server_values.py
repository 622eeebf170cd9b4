"""Values on the wire: every type as text and as binary, in results, parameters and COPY."""

import math
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from psycopg import errors
from psycopg.types.numeric import Int8

COLUMNS = {
    "BOOLEAN": True,
    "TINYINT": -128,
    "SMALLINT": 32767,
    "INT": -(2**31),
    "BIGINT": 2**63 - 1,
    "FLOAT": 1.5,
    "DOUBLE": -1e-300,
    "DECIMAL(38, 10)": Decimal("-1234567890123456789012345678.0000000001"),
    "TEXT": 'it\'s\ta \\ "é",\n$1; \\N',
    "BYTES": b"\x00\xff\\",
    "DATE": date(1969, 12, 31),
    "TIMESTAMP": datetime(1999, 12, 31, 23, 59, 59, 999999),
    "TIMESTAMPTZ": datetime(2026, 3, 1, 12, tzinfo=UTC),
    "INTERVAL": timedelta(days=-2, seconds=3, microseconds=4),
    "ARRAY<INT>": [1, None, 3],
    "ARRAY<TEXT>": ["", "NULL", None, 'a "b", {c}\\'],
    "ARRAY<DECIMAL(4, 2)>": [Decimal("1.50"), Decimal("-20.25")],
    "ARRAY<BYTES>": [b"\x00\\"],
}
ROWS = [tuple(COLUMNS.values()), (None,) * len(COLUMNS)]


@pytest.fixture
def table(db):
    db.execute(f"CREATE TABLE t ({', '.join(f'c{index} {name}' for index, name in enumerate(COLUMNS))})")


@pytest.mark.parametrize("placeholder", ["%t", "%b"])
def test_every_type_comes_back_as_it_was_sent(db, table, placeholder):
    for row in ROWS:
        db.execute(f"INSERT INTO t VALUES ({', '.join([placeholder] * len(row))})", row)
    for binary in [False, True]:
        assert db.execute("SELECT * FROM t ORDER BY c0", binary=binary).fetchall() == ROWS


@pytest.mark.parametrize(
    "options",
    ["", "(FORMAT csv, HEADER)", "WITH CSV DELIMITER ';' NULL 'none' QUOTE '''' ESCAPE '\\'", "(FORMAT binary)"],
)
def test_copy_reads_what_it_writes_however_that_is_cut(db, table, options):
    cursor = db.cursor()
    with cursor.copy("COPY t FROM STDIN") as copy:
        for row in ROWS:
            copy.write_row(row)
    with cursor.copy(f"COPY t TO STDOUT {options}") as copy:
        data = b"".join(copy)
    db.execute("DELETE FROM t")
    with cursor.copy(f"COPY public.t FROM STDIN {options}") as copy:
        for at in range(len(data)):
            copy.write(data[at : at + 1])
    assert cursor.rowcount == 2
    assert db.execute("SELECT * FROM t ORDER BY c0").fetchall() == ROWS


def test_binary_copy_is_the_clients_own(db):
    db.execute("CREATE TABLE t (a INT, b TEXT, c DECIMAL(8, 2))")
    rows = [(number, str(number), Decimal(number) / 4) for number in range(1000)]
    with db.cursor().copy("COPY t (a, b, c) FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(["int4", "text", "numeric"])
        for row in rows:
            copy.write_row(row)
    with db.cursor().copy("COPY (SELECT * FROM t ORDER BY a) TO STDOUT (FORMAT binary)") as copy:
        copy.set_types(["int4", "text", "numeric"])
        assert list(copy.rows()) == rows


@pytest.mark.parametrize(
    ("options", "data", "error", "message"),
    [
        ("", b"1\ta\nx\tb\n", errors.InvalidTextRepresentation, r'read "x" as INT\n.*line 2, column a'),
        ("(FORMAT csv, HEADER)", b"a,b\r1,x\r", errors.BadCopyFileFormat, "carriage return"),
        ("", b"1\ta\n2\n", errors.BadCopyFileFormat, "expected 2 columns, found 1"),
        ("", b"1\t\xff\n", errors.CharacterNotInRepertoire, "not UTF-8"),
        ("", b"1\ta\n1\tb\n", errors.UniqueViolation, "key"),
        ("CSV", b'1,a\n2,"b\n', errors.BadCopyFileFormat, "ends inside a row"),
        ("BINARY", b"1,a\n" * 10, errors.BadCopyFileFormat, "does not start as a binary COPY"),
        ("BINARY", (b"PGCOPY\n\xff\r\n" + bytes(9) + b"\xff\xff") * 2, errors.BadCopyFileFormat, "after the end"),
    ],
)
def test_a_copy_with_a_bad_row_inserts_nothing(db, options, data, error, message):
    db.execute("CREATE TABLE t (a INT PRIMARY KEY, b TEXT)")
    with pytest.raises(error, match=message), db.cursor().copy(f"COPY t FROM STDIN {options}") as copy:
        copy.write(data)
    assert db.execute("SELECT count(*) FROM t").fetchall() == [(0,)]


def test_a_copy_that_the_client_gives_up_inserts_nothing(db):
    db.execute("CREATE TABLE t (a INT)")
    with pytest.raises(ZeroDivisionError), db.cursor().copy("COPY t FROM STDIN") as copy:
        copy.write(b"1\n")
        copy.write_row([1 // 0])
    assert db.execute("SELECT count(*) FROM t").fetchall() == [(0,)]


def test_text_is_spelt_as_postgresql_spells_it(server):
    spellings = {
        "1 < 2": "t",
        "1e0": "1",
        "1e300": "1e+300",
        "1e-7": "1e-07",
        "CAST('-inf' AS DOUBLE)": "-Infinity",
        "TIMESTAMPTZ '2026-03-01 12:00:00Z'": "2026-03-01 12:00:00+00",
        "INTERVAL '14 months 1 hour'": "1 year 2 mons 01:00:00",
        "['a b', NULL, 'c']": '{"a b",NULL,c}',
    }
    assert server.psql(f"SELECT {', '.join(spellings)}").splitlines()[1].split("|") == list(spellings.values())


@pytest.mark.parametrize("binary", [False, True])
def test_types_that_postgresql_lacks(db, binary):
    sql = "SELECT named_struct('a', 1, 'b', 'x'), [[1], [2, 3]], CAST('2026-03-01 12:00:00.123456789' AS TIMESTAMP(9))"
    expected = ({"a": 1, "b": "x"}, [[1], [2, 3]], datetime(2026, 3, 1, 12, 0, 0, 123456))
    assert db.execute(sql, binary=binary).fetchall() == [expected]


@pytest.mark.parametrize("placeholder", ["%t", "%b"])
def test_parameters_keep_their_own_types(db, placeholder):
    identifier = UUID(int=0x1234 << 100)
    sql = f"SELECT {', '.join([placeholder] * 6)}"
    *row, nan = db.execute(sql, [7, Decimal("1E+3"), 10**30, identifier, [[1, 2], [3, 4]], math.nan]).fetchone()
    assert row[:3] == [7, 1000, 10**30]
    assert UUID(row[3]) == identifier
    assert row[4] == [[1, 2], [3, 4]]
    assert math.isnan(nan)


def test_a_bigint_parameter_is_one_however_small(db):
    assert db.execute("SELECT %s * %s LIMIT %s", [Int8(100_000)] * 3).fetchall() == [(10**10,)]


def test_a_list_is_a_parameter_of_any(db):
    db.execute("CREATE TABLE t AS SELECT * FROM (VALUES (1, 'a'), (2, 'b'), (3, 'c')) AS v(n, s)")
    assert db.execute("SELECT n FROM t WHERE n = ANY(%s) AND s = ANY(%s)", [[1, 2], ["b", "c"]]).fetchall() == [(2,)]


def test_instants_are_shown_in_the_connections_zone(server):
    with server.connect(options="-c TimeZone=Asia/Kolkata") as db:
        [(instant,)] = db.execute("SELECT %s", [datetime(2026, 3, 1, tzinfo=UTC)])
        assert instant.isoformat() == "2026-03-01T05:30:00+05:30"
