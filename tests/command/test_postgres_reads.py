"""The values that the connector jdbc reads, and the filters that it leaves to the database."""

import itertools
import re

import pytest
from receivers import PgBouncer
from servers import unique


@pytest.fixture
def name():
    return unique("t").replace("-", "_")


def test_each_stored_type_converts_to_the_declared_one(tailrace, postgres, name):
    postgres.run(f"CREATE TYPE {name}_mood AS ENUM ('ok', 'a b'); CREATE TYPE {name}_pair AS (n numeric, day date)")
    postgres.run(f"CREATE DOMAIN {name}_list AS int[]")
    cases = [
        ("numeric", "-0.00005", "DECIMAL(9, 4)", -0.0001),
        ("numeric", "9999.99995", "DECIMAL(9, 4)", 10000),
        ("numeric", "1e-500", "DOUBLE", 0),
        ("numeric(5, -2)", "12345", "INT", 12300),
        ("float8", "NaN", "DECIMAL(9, 4)", None),
        ("real", "0.1", "DOUBLE", 0.1),
        ("bigint", "-128", "TINYINT", -128),
        ("bigint", "1772366400250", "TIMESTAMP", "2026-03-01 12:00:00.25"),
        ("interval", "-1 year 2 days -00:00:00.000001", "INTERVAL", "-1 years +2 days -00:00:00.000001"),
        ("interval", "1 day", "TEXT", "1 day"),
        ("time", "24:00", "TEXT", "24:00:00"),
        ("char(4)", "a", "TEXT", "a"),
        ("date", "0001-01-01", "DATE", "0001-01-01"),
        ("date", "-infinity", "TIMESTAMP", "0001-01-01 00:00:00"),
        ("timestamp", "1969-12-31 23:59:59.5", "TIMESTAMP(9)", "1969-12-31 23:59:59.5"),
        ("timestamp", "infinity", "TIMESTAMP(9)", "2262-04-11 00:00:00"),
        ("text", "12", "INT", 12),
        ("jsonb", "null", "INT", None),
        ("jsonb", "[1, 2]", "ARRAY<INT>", [1, 2]),
        (f"{name}_mood", "a b", "TEXT", "a b"),
        (f"{name}_mood[]", '{"a b",NULL}', "ARRAY<TEXT>", ["a b", None]),
        (f"{name}_pair", "(NaN,infinity)", "ROW<n DECIMAL(3, 1), day DATE>", {"n": None, "day": "9999-12-31"}),
        (f"{name}_list", "[5:6]={1,2}", "ARRAY<BIGINT>", [1, 2]),
        ("int[]", "{{{1},{2}},{{3},{NULL}}}", "ARRAY<ARRAY<ARRAY<DOUBLE>>>", [[[1], [2]], [[3], [None]]]),
        ("bool[]", "{t,f,NULL}", "ARRAY<BOOLEAN>", [True, False, None]),
        ("bytea[]", '{"",a}', "ARRAY<BYTES>", ["\\x", "\\x61"]),
        ("char(2)[]", "{a}", "ARRAY<TEXT>", ["a "]),
        ("int4range[]", '{"[1,2]"}', "ARRAY<TEXT>", ["[1,3)"]),
    ]
    stored, declared = (", ".join(f"c{at} {case[part]}" for at, case in enumerate(cases)) for part in (0, 2))
    postgres.run(f"CREATE TABLE {name} ({stored}); INSERT INTO {name} VALUES ({', '.join(repr(c[1]) for c in cases)})")
    postgres.run(f"INSERT INTO {name} DEFAULT VALUES")
    with PgBouncer(postgres) as pooler:
        rows = tailrace.objects(f"CREATE TABLE t ({declared}) WITH ({pooler.options(name)}); SELECT * FROM t")
    assert [list(row.values()) for row in rows] == [[case[3] for case in cases], [None] * len(cases)]


@pytest.mark.parametrize(
    ("stored", "good", "bad", "declared", "message"),
    [
        ("int", "1", "128", "TINYINT", 'cannot read "128" as TINYINT'),
        ("numeric", "1", "99.995", "DECIMAL(4, 2)", 'cannot read "99.995"'),
        ("numeric", "1", "Infinity", "DECIMAL(4, 2)", 'cannot read "Infinity"'),
        ("numeric", "1", "1e500", "DOUBLE", "cannot read"),
        ("date", "2026-03-01", "10000-01-01", "DATE", "out of the range of DATE"),
        ("timestamp[]", "{2026-03-01}", "{NULL,0001-12-31 BC}", "ARRAY<TIMESTAMP>", "out of the range"),
        ("interval", "1 day", "3000000 hours", "INTERVAL", "out of the range of INTERVAL"),
        ("text[]", "{a}", "{{a}}", "ARRAY<TEXT>", "2-dimensional"),
        ("text", "1", "one", "INT", 'cannot read "one"'),
    ],
)
def test_a_value_that_does_not_fit_is_one_bad_row(tailrace, postgres, name, stored, good, bad, declared, message):
    postgres.run(f"CREATE TABLE {name} (k int, v {stored})")
    postgres.run(f"INSERT INTO {name} VALUES (1, '{good}'), (2, '{bad}'), (3, '{good}'), (4, NULL)")
    sql = f"CREATE TABLE t (k INT, v {declared}) WITH ({postgres.options(name)}); SELECT k, v IS NULL FROM t"
    error = tailrace.error(sql)
    assert message in error and 'row 2, column "v"' in error
    assert tailrace.lines(sql, "--set=on_error=skip") == ["1,false", "3,false", "4,true"]


UUID = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
TIMES = ["infinity", "-infinity", "2026-03-01", "2026-03-01 02:00:00.000001", "9999-12-31"]
MOMENTS = [
    "DATE '9999-12-31'",
    "DATE '0001-01-01'",
    "DATE '2026-03-01'",
    "TIMESTAMP '9999-12-31 12:00'",
    "TIMESTAMP '2026-03-01 02:00:00.000001'",
    "TIMESTAMPTZ '2026-03-01 00:00Z'",
]
WORDS = ["a", "a ", "B", "é", "", "it's \\ %_", "z"]
QUOTED = ["'" + word.replace("'", "''") + "'" for word in WORDS]
# Each column's type in the database, its declared type, its values, and the constants that it is compared with.
COLUMNS = [
    ("bigint", "BIGINT", [1, 2, 2**53 + 1], ["2", "1.5", "9007199254740992e0"]),
    ("numeric(9, 2)", "DECIMAL(9, 2)", ["1.25", "NaN", "-3"], ["1.25", "1.251", "1.25e0"]),
    ("numeric(9, 2)", "DECIMAL(9, 1)", ["1.25", "1.34"], ["1.3"]),
    ("numeric", "DOUBLE", ["0.1", "0.10000000000000000001", "NaN", "1e-500"], ["0.1e0", "0e0"]),
    ("real", "FLOAT", ["0.1", "NaN", "-0", "Infinity"], ["0.1e0", "0.1::FLOAT", "0e0", "'NaN'::FLOAT"]),
    ("real", "DOUBLE", ["0.1", "0.2"], ["0.1e0"]),
    ("bool", "BOOLEAN", ["t", "f"], ["true"]),
    ("bytea", "BYTES", ["\\x00", "\\xff", "\\x5c27"], ["X'5c27'"]),
    ('text COLLATE "und-x-icu"', "TEXT", WORDS, QUOTED),
    ("char(12)", "TEXT", WORDS, QUOTED[:3]),
    ("uuid", "TEXT", [UUID], [f"'{UUID}'", f"'{UUID.upper()}'", "'x'"]),
    ("jsonb", "INT", ["null", "1"], ["1"]),
    ("date", "DATE", TIMES, MOMENTS),
    ("timestamp", "TIMESTAMP", TIMES, MOMENTS),
    ("timestamptz", "TIMESTAMPTZ", TIMES, MOMENTS),
    ("timestamptz", "TIMESTAMP", TIMES, MOMENTS[3:]),
]


def test_a_filter_gives_the_rows_that_it_gives_on_a_copy(tailrace, postgres, name):
    stored, declared = (", ".join(f"c{at} {column[part]}" for at, column in enumerate(COLUMNS)) for part in (0, 1))
    postgres.run(f"CREATE TABLE {name} (k serial, {stored})")
    for row in itertools.zip_longest(*(column[2] for column in COLUMNS)):
        values = ("NULL" if value is None else "'" + str(value).replace("'", "''") + "'" for value in row)
        postgres.run(f"INSERT INTO {name} VALUES (DEFAULT, {', '.join(values)})")
    filters = ["c8 LIKE 'it''s %'", "starts_with(c8, 'it''s \\ %_')", "c8 IN ('a', 'é') OR NOT c0 < 2"]
    for at, (_, _, _, constants) in enumerate(COLUMNS):
        filters += [f"c{at} IS NULL", f"c{at} IS NOT NULL"]
        filters += [f"c{at} {op} {constant}" for constant in constants for op in ("=", "<>", "<=", ">")]

    def rows(source):
        selects = "".join(f"SELECT k AS filter_{at} FROM {source} WHERE {sql};" for at, sql in enumerate(filters))
        tables = (
            f"CREATE TABLE t (k INT, {declared}) WITH ({postgres.options(name)}); CREATE TABLE c AS SELECT * FROM t;"
        )
        printed = tailrace.run(tables + selects, "--set=timezone=America/St_Johns").stdout
        return dict(zip(filters, (sorted(part.split()) for part in re.split(r"filter_\d+", printed)[1:]), strict=True))

    assert rows("t") == rows("c")


@pytest.mark.parametrize(
    "condition",
    ["k = 1", "k IN (1, 3)", "s < 'b'", "s LIKE 'a%'", "price < 1.5", "at < TIMESTAMP '2026-03-02'", f"id = '{UUID}'"],
)
def test_the_database_leaves_out_the_rows_and_columns_that_are_not_used(tailrace, postgres, name, condition):
    postgres.run(
        f"""CREATE TABLE {name}_base (k int, s text, price numeric, at timestamp, id uuid);
        INSERT INTO {name}_base VALUES (1, 'a', 1, '2026-03-01', '{UUID}'), (2, 'b', 2, '2026-03-02', NULL);
        CREATE VIEW {name} AS SELECT *, 1 / (2 - k) AS fails_on_2, 1 / (k - k) AS fails FROM {name}_base"""
    )
    sql = f"CREATE TABLE t WITH ({postgres.options(name)}); SELECT fails_on_2 FROM t"
    assert tailrace.lines(f"{sql} WHERE {condition}") == ["1"]
