"""The connector jdbc, against a real PostgreSQL."""

import signal
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from servers import unique

TYPES = """a boolean, b smallint, c bigint, d real, e double precision, f numeric(12, 3), g text, h date, i timestamp,
    j timestamptz, k bytea, l text[], m jsonb, n uuid, o int[]"""
ROW = r"""true, -7, 9007199254740993, 1.5, 'NaN', 12.345, E'it''s\t "né" \\N \\ \n', '2026-03-01',
    '2026-03-01 12:00:00.123456', '2026-03-01 12:00:00+02', '\x00ff', ARRAY['a,"b\', NULL, ''], '{"x": [1]}',
    'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '{1,NULL}'"""


@pytest.fixture
def name():
    return unique("t").replace("-", "_")


def test_every_type_goes_out_and_comes_back(tailrace, postgres, name):
    postgres.run(
        f"CREATE TABLE {name} ({TYPES}); CREATE TABLE {name}_copy ({TYPES}); INSERT INTO {name} VALUES ({ROW})"
    )
    postgres.run(f"INSERT INTO {name} (g) VALUES (NULL), (''), ('NULL')")
    tables = (
        f"CREATE TABLE t WITH ({postgres.options(name)}); CREATE TABLE c WITH ({postgres.options(f'{name}_copy')});"
    )
    tailrace.run(f"{tables} INSERT INTO c SELECT * FROM t", "--set=timezone=Asia/Tokyo")
    both = [postgres.run(f"SELECT t::text FROM {own} t ORDER BY 1") for own in (name, f"{name}_copy")]
    assert both[0] == both[1] and len(both[0]) == 4
    assert tailrace.lines(f"{tables} SELECT c + 1, f * 2, h, o[1] FROM t WHERE a") == [
        "9007199254740994,24.690,2026-03-01,1"
    ]
    assert tailrace.lines(f"{tables} SELECT count(*), count(g) FROM t") == ["4,3"]
    assert tailrace.lines(f"{tables} SELECT count(*) FROM t") == ["4"]


def test_declared_types_convert(tailrace, postgres, name):
    postgres.run(f"CREATE TABLE {name} (id serial, day date, at timestamptz, price numeric, doc json, tags jsonb)")
    columns = "Day DATE, at TIMESTAMP, price DECIMAL(9, 2), doc ROW<x INT>, tags ARRAY<TEXT>"
    table = f"CREATE TABLE t ({columns}) WITH ({postgres.options(name)});"
    tailrace.run(f"{table} INSERT INTO t (day, at, price, tags) VALUES ('2026-03-01', '2026-03-01 12:00', 1.5, ['a'])")
    noon = datetime(2026, 3, 1, 12, tzinfo=UTC)
    assert postgres.run(f"TABLE {name}") == [(1, date(2026, 3, 1), noon, Decimal("1.50"), None, ["a"])]
    postgres.run(f"UPDATE {name} SET doc = E'{{\\n\"x\": 5}}'")
    assert tailrace.lines(f"{table} SELECT doc.x, price FROM t") == ["5,1.50"]


def test_a_large_snapshot_and_a_look_up(tailrace, postgres, name):
    postgres.run(f"CREATE TABLE {name} AS SELECT k, 'name ' || k AS name FROM generate_series(1, 300000) k")
    table = f"CREATE TABLE names (k INT, name TEXT) WITH ({postgres.options(f'public.{name}')});"
    assert tailrace.lines(f"{table} SELECT count(*), sum(k) FROM names") == ["300000,45000150000"]
    run = tailrace.start(
        f"""{table} CREATE TABLE t (k INT, at AS PROCTIME()) WITH (path = '-', format = 'csv');
        SELECT name FROM t JOIN names FOR SYSTEM_TIME AS OF t.at ON t.k = names.k"""
    )
    run.send("7\n0\n299999\n")
    run.expect("name", "name 7", "name 299999")


def test_names_and_values_stay_text(tailrace, postgres):
    table, column, value = 'x"; DROP TABLE kept; --', "a\", b) FROM PROGRAM '", "'); DROP TABLE kept; --\n\\.\n"
    quoted = ['"' + own.replace('"', '""') + '"' for own in (table, column)]
    postgres.run(f"CREATE TABLE kept (); CREATE TABLE {quoted[0]} ({quoted[1]} text PRIMARY KEY)")
    for key in ("", f", PRIMARY KEY ({quoted[1]}) NOT ENFORCED"):
        sql = f"CREATE TABLE t ({quoted[1]} TEXT{key}) WITH ({postgres.options(table)});"
        literal = value.replace("'", "''")
        assert tailrace.objects(f"{sql} INSERT INTO t VALUES ('{literal}'); SELECT * FROM t") == [{column: value}]
    assert postgres.run("SELECT count(*) FROM kept") == [(0,)]


@pytest.mark.parametrize("state", [[], ["--state=state"]])
def test_a_result_that_updates_is_upserted_and_deleted(tailrace, postgres, write, name, state):
    postgres.run(f"CREATE TABLE {name} (k int PRIMARY KEY, total bigint, note text DEFAULT 'kept')")
    write("in.csv", "1,5\n2,7\n")
    run = tailrace.start(
        f"""CREATE TABLE t (k INT, v INT) WITH (path = 'in.csv', follow = true);
        CREATE TABLE totals (k INT, total BIGINT, PRIMARY KEY (k) NOT ENFORCED) WITH ({postgres.options(name)});
        INSERT INTO totals SELECT k, sum(v) FROM t GROUP BY k HAVING sum(v) > 0""",
        *state,
    )
    run.until(lambda: postgres.run(f"TABLE {name} ORDER BY 1") == [(1, 5, "kept"), (2, 7, "kept")])
    postgres.run(f"UPDATE {name} SET note = 'edited'")
    write("in.csv", "1,1\n2,-7\n3,3\n3,1\n")
    run.until(lambda: postgres.run(f"TABLE {name} ORDER BY 1") == [(1, 6, "edited"), (3, 4, "kept")])
    run.finish(signal.SIGINT)


def test_appends_ride_out_a_restart_with_no_state(tailrace, postgres, name):
    postgres.run(f"CREATE TABLE {name} (k bigint)")
    run = tailrace.start(
        f"""CREATE TABLE t (k BIGINT) WITH (connector = 'generator', 'fields.k.kind' = 'sequence');
        CREATE TABLE out (k BIGINT) WITH ({postgres.options(name)}); INSERT INTO out SELECT * FROM t"""
    )
    digest = f"SELECT count(*), count(DISTINCT k), max(k) - min(k) + 1 FROM {name}"

    def until_more_rows():
        before = postgres.run(digest)[0][0]
        run.until(lambda: postgres.run(digest)[0][0] > before)

    until_more_rows()
    for _ in range(2):
        postgres.stop()
        postgres.start()
        until_more_rows()
    markers = postgres.run("SELECT count(*) FROM tailrace_commits")[0][0]
    assert "is tried again" in run.finish(signal.SIGINT)[1]
    assert len(set(postgres.run(digest)[0])) == 1
    assert postgres.run("SELECT count(*) FROM tailrace_commits") == [(markers - 1,)]


def test_tls(tailrace, postgres, certificate):
    def uses_tls(parameters, **options):
        table = f"CREATE TABLE t WITH ({postgres.options('own_tls', parameters)});"
        return tailrace.run(f"{table} SELECT ssl FROM t", **options)

    postgres.run("CREATE VIEW own_tls AS SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
    assert "false" in uses_tls("sslmode=disable").stdout
    for parameters in ("", "sslmode=require", f"sslmode=verify-full&sslrootcert={postgres.certificate}"):
        assert "true" in uses_tls(parameters).stdout
    for parameters in ("ssl=true", f"sslmode=verify-ca&sslrootcert={certificate}"):
        assert "certificate" in uses_tls(parameters, status=1).stderr


def test_what_cannot_work_is_refused_before_any_row(tailrace, postgres, name):
    def error(columns, options=None):
        table = f"CREATE TABLE out ({columns}) WITH ({options or postgres.options(name)});"
        errors = tailrace.error(f"CREATE STREAM s (k INT); {table} INSERT INTO out SELECT * FROM s")
        assert postgres.password not in errors
        return errors

    postgres.run(f"CREATE TABLE {name} (k int NOT NULL)")
    assert 'no column "other", only k' in error("other INT")
    assert "a unique index" in error("k INT, PRIMARY KEY (k) NOT ENFORCED")
    assert "no such table" in error("k INT", postgres.options("absent"))
    assert "password authentication failed" in error("k INT", postgres.options(name).replace("'ann'", "'bob'"))
    assert "names no PostgreSQL database" in error("k INT", postgres.options(name).replace("postgresql", "mysql"))
    table = f"CREATE TABLE out (k INT) WITH ({postgres.options(name)});"
    assert "PRIMARY KEY" in tailrace.error(f"CREATE STREAM s (k INT); {table} INSERT INTO out SELECT count(*) FROM s")
    assert "violates not-null" in tailrace.error(f"{table} INSERT INTO out VALUES (1), (NULL)")
