"""The connector jdbc with what real databases have: poolers, views, partitions, and values that Tailrace lacks."""

import signal
from decimal import Decimal

import pytest
from receivers import PgBouncer
from servers import unique

KEY = "PRIMARY KEY (k) NOT ENFORCED"


@pytest.fixture
def name():
    return unique("t").replace("-", "_")


def test_nothing_is_left_in_a_pooled_session(tailrace, postgres, name):
    postgres.run(f"CREATE SCHEMA {name}; CREATE TABLE {name}.tailrace_commits (sink text PRIMARY KEY, lot bigint)")
    for table, kind in [("whole", "numeric(9, 0)"), ("cents", "numeric(9, 2)")]:
        postgres.run(f"CREATE TYPE {name}.{table}_mood AS ENUM ('ok')")
        postgres.run(f"CREATE TABLE {name}.{table} (k int PRIMARY KEY, v {kind}, mood {name}.{table}_mood)")
    session = """SELECT pg_backend_pid(), (SELECT count(*) FROM pg_prepared_statements),
        (SELECT count(*) FROM pg_class WHERE relnamespace = pg_my_temp_schema()),
        (SELECT array_agg(setting ORDER BY name) FROM pg_settings WHERE name <> 'application_name')"""
    with PgBouncer(postgres) as pooler:
        before = pooler.run(session)
        for k, (table, key) in enumerate([("whole", f", {KEY}"), ("cents", f", {KEY}"), ("cents", "")]):
            options = pooler.options(table, f"sslmode=disable&currentSchema={name}")
            sql = f"CREATE TABLE t (k INT, v DECIMAL(9, 2){key}) WITH ({options});"
            rows = tailrace.lines(f"{sql} INSERT INTO t VALUES ({k}, 12.49); SELECT max(v) FROM t")
        assert rows == ["12.49"]
        assert pooler.run(session) == before
    assert postgres.run(f"SELECT v FROM {name}.cents") == [(Decimal("12.49"),)] * 2


@pytest.mark.parametrize(("asked", "used"), [("off", "on"), ("remote_apply", "remote_apply")])
def test_a_commit_waits_for_the_disk(tailrace, postgres, name, asked, used):
    postgres.run(f"CREATE TABLE {name} (k int, setting text DEFAULT current_setting('synchronous_commit'))")
    options = postgres.options(name, f"options=-c%20synchronous_commit={asked}")
    tailrace.run(f"CREATE TABLE t (k INT) WITH ({options}); INSERT INTO t VALUES (1)")
    assert postgres.run(f"SELECT setting FROM {name}") == [(used,)]


def test_null_is_a_key_like_any_other(tailrace, postgres, write, name):
    postgres.run(f"CREATE TABLE {name} (a text, b int, total bigint, UNIQUE (a, b))")
    write("in.csv", ",1,5\nx,,5\n,,5\nx,1,5\n")
    run = tailrace.start(
        f"""CREATE TABLE t (a TEXT, b INT, v INT) WITH (path = 'in.csv', follow = true, header = false);
        CREATE TABLE o (a TEXT, b INT, total BIGINT, PRIMARY KEY (a, b) NOT ENFORCED) WITH ({postgres.options(name)});
        INSERT INTO o SELECT a, b, sum(v) FROM t GROUP BY a, b HAVING sum(v) > 0"""
    )
    run.until(lambda: len(postgres.run(f"TABLE {name}")) == 4)
    write("in.csv", ",1,1\nx,,-5\n,,2\n")
    run.until(lambda: postgres.run(f"TABLE {name} ORDER BY 3") == [("x", 1, 5), (None, 1, 6), (None, None, 7)])
    run.finish(signal.SIGINT)


TRIGGER = """CREATE FUNCTION {0}_write() RETURNS trigger LANGUAGE plpgsql AS
    'BEGIN DELETE FROM {0}_base WHERE k = new.k; INSERT INTO {0}_base VALUES (new.k, new.v); RETURN new; END';
    CREATE VIEW {0} AS SELECT DISTINCT * FROM {0}_base;
    CREATE TRIGGER t INSTEAD OF INSERT OR UPDATE ON {0} FOR EACH ROW EXECUTE FUNCTION {0}_write()"""


@pytest.mark.parametrize("view", ["CREATE VIEW {0} AS TABLE {0}_base", TRIGGER], ids=["plain", "trigger"])
def test_a_view_is_written(tailrace, postgres, name, view):
    postgres.run(f"CREATE TABLE {name}_base (k int PRIMARY KEY, v text); {view.format(name)}")
    for key, rows in [("", "(1, 'a'), (2, 'b')"), (f", {KEY}", "(2, 'c'), (3, 'd')")]:
        tailrace.run(
            f"CREATE TABLE t (k INT, v TEXT{key}) WITH ({postgres.options(name)}); INSERT INTO t VALUES {rows}"
        )
    assert postgres.run(f"TABLE {name}_base ORDER BY 1") == [(1, "a"), (2, "c"), (3, "d")]


def test_rules_and_identity_columns_apply_as_in_an_insert(tailrace, postgres, name):
    postgres.run(f"CREATE TABLE {name} (k int); CREATE TABLE {name}_real (k int GENERATED ALWAYS AS IDENTITY UNIQUE)")
    tailrace.run(f"CREATE TABLE t (k INT, {KEY}) WITH ({postgres.options(f'{name}_real')}); INSERT INTO t VALUES (7)")
    postgres.run(f"CREATE RULE r AS ON INSERT TO {name} DO INSTEAD DELETE FROM {name}_real WHERE k = new.k - 1")
    assert postgres.run(f"TABLE {name}_real") == [(7,)]
    tailrace.run(f"CREATE TABLE t (k INT) WITH ({postgres.options(name)}); INSERT INTO t VALUES (8)")
    assert postgres.run(f"TABLE {name}_real UNION ALL TABLE {name}") == []


def test_values_are_read_as_psql_shows_them(tailrace, postgres, name):
    postgres.run(f"CREATE DOMAIN {name}_address AS inet; CREATE DOMAIN {name}_price AS numeric(5, 2)")
    cases = {
        "host": ("inet", "10.0.0.1", "10.0.0.1"),
        "net": (f"{name}_address", "10.0.0.1/8", "10.0.0.1/8"),
        "hosts": ("inet[]", "{::1}", ["::1"]),
        "prices": (f"{name}_price[]", "{1.5,NaN}", [1.5, None]),
        "nan": ("numeric(9, 2)", "NaN", None),
        "wide": ("numeric", "NaN", "NaN"),
        "endless": ("numeric", "-Infinity", "-Infinity"),
        "word": ("text", "infinity", "infinity"),
        "until": ("date", "infinity", "9999-12-31"),
        "since": ("timestamp", "-infinity", "0001-01-01 00:00:00"),
        "times": ("timestamp[]", "{infinity}", ["9999-12-31 23:59:59.999999"]),
        "grid": ("int[]", "{{1,2},{3,NULL}}", [[1, 2], [3, None]]),
        "cube": ("text[][][]", "{}", []),
    }
    postgres.run(f"CREATE TABLE {name} ({', '.join(f'{column} {case[0]}' for column, case in cases.items())})")
    postgres.run(f"INSERT INTO {name} VALUES ({', '.join(repr(case[1]) for case in cases.values())})")
    table = f"CREATE TABLE t WITH ({postgres.options(name)});"
    assert tailrace.objects(f"{table} SELECT * FROM t") == [{column: case[2] for column, case in cases.items()}]
    assert 'column "nan" has NaN' in tailrace.run(f"{table} SELECT nan FROM t").stderr
    postgres.run(f"INSERT INTO {name} (grid) VALUES ('{{5}}')")
    assert [row["grid"] for row in tailrace.objects(f"{table} SELECT grid FROM t")] == ["{{1,2},{3,NULL}}", "{5}"]


@pytest.mark.parametrize("zone", ["Europe/Amsterdam", "+05:30"])
def test_an_instant_is_the_same_in_any_zone(tailrace, postgres, name, zone):
    postgres.run(f"CREATE TABLE {name} AS SELECT unnest('{{1880-01-01 00:00Z,infinity}}'::timestamptz[]) AS at")
    sql = f"""CREATE TABLE t WITH ({postgres.options(name)});
        SELECT at = TIMESTAMPTZ '1880-01-01 00:00Z', at > now() FROM t"""
    assert tailrace.lines(sql, f"--set=timezone={zone}") == ["true,false", "false,true"]


def test_the_size_of_a_partitioned_table_or_a_view_is_that_of_its_rows(tailrace, postgres, name):
    postgres.run(
        f"""CREATE TABLE {name} (k int) PARTITION BY RANGE (k); CREATE TABLE {name}_0 PARTITION OF {name} DEFAULT;
        INSERT INTO {name} SELECT generate_series(1, 20000); CREATE VIEW {name}_view AS TABLE {name};
        CREATE TABLE {name}_small AS SELECT 1 AS k"""
    )

    def plan(large):
        tables = (f"CREATE TABLE {a} WITH ({postgres.options(b)});" for a, b in [("l", large), ("s", f"{name}_small")])
        return tailrace.run(f"{''.join(tables)} EXPLAIN SELECT count(*) FROM s, l WHERE s.k = l.k").stdout

    assert plan(name) == plan(f"{name}_view") == plan(f"{name}_0")


def test_an_exact_name_beats_one_of_another_case(tailrace, postgres, name):
    postgres.run(f'CREATE TABLE {name} ("T" int, t int, "aB" int, "Ab" int, "Only" int)')
    table = "CREATE TABLE t ({}) WITH (" + postgres.options(name) + ");"
    both = table.format('t INT, "T" INT, "only" INT')
    tailrace.run(f"{both} INSERT INTO t VALUES (1, 2, 3)")
    assert postgres.run(f'SELECT t, "T", "Only" FROM {name}') == [(1, 2, 3)]
    assert tailrace.lines(f"{both} SELECT * FROM t") == ["1,2,3"]
    assert "ambiguous" in tailrace.error(table.format("ab INT") + "SELECT * FROM t")
    assert 'no column "only"' in tailrace.error(table.format('"Only" INT, "only" INT') + "SELECT * FROM t")


def test_what_would_choose_other_rows_is_refused(tailrace, postgres):
    for options, named in [
        (postgres.options("t", "dbname=other"), "dbname"),
        (postgres.options("t") + ", 'scan.partition.lower-bound' = '5'", "lower-bound"),
    ]:
        assert named in tailrace.error(f"CREATE TABLE t (k INT) WITH ({options})")
    options = postgres.options("t", "prepareThreshold=0") + ", 'sink.buffer-flush.max-rows' = '5'"
    assert tailrace.run(f"CREATE TABLE t (k INT) WITH ({options})").stderr.count("no effect") == 2
