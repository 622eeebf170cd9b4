"""The catalog and the protocol as real clients use them: psql, psycopg, SQLAlchemy with pandas, and JDBC."""

import os
import subprocess
from pathlib import Path

import pandas
import psycopg
import pytest
import sqlalchemy
from conftest import DEADLINE_SECONDS
from psycopg.types import TypeInfo


@pytest.fixture
def shop(db):
    db.execute("CREATE TABLE users (id BIGINT PRIMARY KEY, name TEXT NOT NULL, score DECIMAL(8, 2), tags ARRAY<INT>)")
    db.execute("CREATE INDEX users_name ON users (name, score)")
    db.execute("CREATE VIEW names AS SELECT name FROM users WHERE name <> 'it''s'")
    db.execute("CREATE MATERIALIZED VIEW total AS SELECT count(*) AS n FROM users")


def test_psql_lists_what_there_is(server, shop):
    def listed(command):
        return [line.removeprefix("public|") for line in server.psql(command).splitlines()[2:-1]]

    assert listed(r"\d") == ["names|view|ann", "total|materialized view|ann", "users|table|ann"]
    assert listed(r"\dt") == listed(r"\dt public.u*") == ["users|table|ann"]
    assert listed(r"\dt+") == ["users|table|ann|permanent|memory||"]
    assert listed(r"\dv") == ["names|view|ann"]
    assert listed(r"\dm") == ["total|materialized view|ann"]
    assert listed(r"\di") == ["users_name|index|ann|users", "users_pkey|index|ann|users"]
    assert listed(r"\dn") == ["ann"]
    assert listed(r"\df") == []
    assert "ann||{}" in server.psql(r"\du")
    assert listed(r"\l")[0].startswith("db|ann|UTF8|")


def test_psql_describes_tables_views_and_indexes(server, shop):
    assert server.psql(r"\pset format aligned", r"\d users").splitlines()[2:] == [
        " Column |     Type     | Collation | Nullable | Default ",
        "--------+--------------+-----------+----------+---------",
        " id     | bigint       |           | not null | ",
        " name   | text         |           | not null | ",
        " score  | numeric(8,2) |           |          | ",
        " tags   | integer[]    |           |          | ",
        "Indexes:",
        '    "users_pkey" PRIMARY KEY, btree (id)',
        '    "users_name" btree (name, score)',
        "",
    ]
    assert "Access method: memory" in server.psql(r"\d+ users")
    assert "View definition:\nSELECT name FROM users WHERE name <> 'it''s';" in server.psql(r"\d+ names")
    assert 'Materialized view "public.total"' in server.psql(r"\d total")
    assert 'score|numeric(8,2)|yes|score\nbtree, for table "public.users"' in server.psql(r"\d users_name")
    assert "Did not find any relation" in server.psql(r"\d nowhere", status=1)


def test_psql_copies_in_and_out(server, shop):
    copied = server.psql(
        r"\copy users (name, id) FROM pstdin CSV HEADER",
        r"\copy (SELECT id, name, score FROM users ORDER BY id) TO stdout",
        stdin='name,id\r\n"a,\nb",1\r\n"",2',
    )
    assert copied == "COPY 2\n1\ta,\\nb\t\\N\n2\t\t\\N\n"


def test_psql_subscribes_through_copy(tailrace, server, db, shop):
    psql = tailrace.terminal("psql", "-X", server.address())
    psql.read_past("db=>")
    psql.send("SUBSCRIBE total;\n")
    psql.read_past("write COPY (...) TO STDOUT")
    psql.send("\x03")
    psql.read_past("canceling statement due to user request")
    psql.read_past("db=>")
    psql.send("COPY (SUBSCRIBE total) TO STDOUT;\n")
    psql.read_past("+\t0")
    db.execute("INSERT INTO users (id, name) VALUES (1, 'a')")
    psql.read_past("+\t1")
    psql.send("\x03")
    assert "ERROR" in psql.read_past("canceling statement due to user request")


def test_the_catalog_is_made_of_tables(db, shop):
    columns = """SELECT column_name, data_type, is_nullable, numeric_scale FROM information_schema.columns
        WHERE table_schema = current_schema() AND table_name = %s ORDER BY ordinal_position"""
    assert db.execute(columns, ["users"]).fetchall() == [
        ("id", "bigint", "NO", 0),
        ("name", "text", "NO", None),
        ("score", "numeric", "YES", 2),
        ("tags", "ARRAY", "YES", None),
    ]
    answers = {
        "SELECT count(*) FROM information_schema.tables": 3,
        "SELECT column_name FROM information_schema.key_column_usage": "id",
        "SELECT count(*) FROM pg_proc": 0,
        "SELECT X'ff' FROM pg_database": b"\xff",
        "SELECT attrelid::regclass FROM pg_attribute WHERE attname = 'tags'": "users",
        "SELECT relname FROM pg_class WHERE oid = 'public.total'::regclass": "total",
        "SELECT indkey FROM pg_index WHERE NOT indisprimary": "2 3",
        "SELECT current_database() || current_setting('server_encoding')": "dbUTF8",
    }
    assert {sql: db.execute(sql).fetchone()[0] for sql in answers} == answers
    assert (TypeInfo.fetch(db, "integer").array_oid, TypeInfo.fetch(db, "hstore")) == (1007, None)


def test_text_stays_text_in_a_query_of_the_catalog(db):
    name = "a''b\\' OR \"\"x"
    table = '"' + name.replace('"', '""') + '"'
    db.execute(f"CREATE TABLE {table} (version INT, pg_rating INT)")
    literal = "'" + name.replace("'", "''") + "'"
    cursor = db.execute(f"SELECT relname AS {table}, oid::regclass FROM pg_class WHERE relname = {literal}")
    assert (cursor.description[0].name, cursor.fetchall()) == (name, [(name, table)])
    assert db.execute(f"SELECT version, pg_rating FROM {table}").fetchall() == []


@pytest.mark.parametrize(
    "expression", ["1" + "+1" * 3900, "1" + "+1" * 30_000, "quote_ident(" * 40 + "'A'" + ")" * 40], ids=len
)
def test_a_query_of_the_catalog_that_is_too_large_is_an_error(db, expression):
    with pytest.raises(psycopg.Error, match="limit|too large"):
        db.execute(f"SELECT {expression} FROM pg_am")
    assert db.execute("SELECT count(*) FROM pg_am").fetchall() == [(4,)]


@pytest.fixture
def engine(server):
    engine = sqlalchemy.create_engine(f"postgresql+psycopg://ann@127.0.0.1:{server.port}/db")
    yield engine
    engine.dispose()


def test_pandas_writes_and_reads_a_frame(engine):
    frame = pandas.DataFrame(
        {
            "Id": [1, 2],
            "name": ["a", None],
            "share": [0.5, None],
            "flag": [True, False],
            "at": pandas.to_datetime(["2026-03-01 12:00:00", "2026-03-02 00:00:00"]).as_unit("us"),
        }
    )
    frame.to_sql("frame", engine)
    frame.to_sql("frame", engine, if_exists="replace", index=False)
    pandas.testing.assert_frame_equal(pandas.read_sql("frame", engine).sort_values("Id", ignore_index=True), frame)
    frame.to_sql("frame", engine, if_exists="append", index=False, method="multi")
    counted = pandas.read_sql("SELECT count(*) AS n FROM frame WHERE name = %(name)s", engine, params={"name": "a"})
    assert counted["n"].tolist() == [2]


def test_sqlalchemy_inspects_the_catalog(engine, shop):
    inspector = sqlalchemy.inspect(engine)
    assert sorted(inspector.get_schema_names()) == ["information_schema", "public"]
    assert (inspector.get_table_names(), inspector.get_view_names()) == (["users"], ["names"])
    assert inspector.get_materialized_view_names() == ["total"]
    assert inspector.get_view_definition("total") == "SELECT count(*) AS n FROM users;"
    assert [
        (column["name"], repr(column["type"]), column["nullable"]) for column in inspector.get_columns("users")
    ] == [
        ("id", "BIGINT()", False),
        ("name", "TEXT()", False),
        ("score", "NUMERIC(precision=8, scale=2)", True),
        ("tags", "ARRAY(INTEGER())", True),
    ]
    assert inspector.get_pk_constraint("users")["constrained_columns"] == ["id"]
    assert [(index["name"], index["column_names"]) for index in inspector.get_indexes("users")] == [
        ("users_name", ["name", "score"])
    ]
    assert inspector.get_foreign_keys("users") == inspector.get_unique_constraints("users") == []


def test_jdbc(tailrace):
    server = tailrace.serve(password="pw")
    driver = os.environ.get("JDBC_DRIVER", "/usr/share/java/postgresql.jar")
    program = Path(__file__).with_name("Jdbc.java")
    options = ["-XX:TieredStopAtLevel=1", "-Duser.timezone=Europe/Berlin", "-cp", driver]
    command = ["java", *options, program, f"jdbc:postgresql://127.0.0.1:{server.port}/db?user=ann&password=pw"]
    done = subprocess.run(command, check=False, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "inserted: 20",
        *["row: 7|item 7|7.25|2026-03-01|2026-03-01 12:00:07.0|[7, 8]|[0, 7]|true"] * 2,
        "fetched in parts: 20",
        "subscribed: +20",
        "duplicate: 23505",
        "after rollback: 20",
        "stale plan: 0A000",
        "cancelled: 57014",
        "tables: total MATERIALIZED VIEW, items TABLE",
        "columns: id int8 NO, name text YES, price numeric YES",
        "digits: 8 2",
        "key: id 1",
        "indexes: items_pkey id, items_name name",
        "schemas: information_schema, pg_catalog, public",
        "foreign keys: ",
        "keywords: asof,qualify,subscribe,watermark",
    ]
