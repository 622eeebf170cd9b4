"""Printed results, COPY TO and sinks."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

VALUES = """SELECT 1 AS i, '' AS empty, CAST(NULL AS TEXT) AS nothing, 'a,"b\nc' AS quoted, '007' AS code,
    CAST(0.1 AS DOUBLE) + 0.2 AS x, DATE '2026-03-01' AS d, TIMESTAMP '2026-03-01 12:00:00.5' AS ts, true AS ok"""
ROW = {
    "i": 1,
    "empty": "",
    "nothing": None,
    "quoted": 'a,"b\nc',
    "code": "007",
    "x": 0.1 + 0.2,
    "d": "2026-03-01",
    "ts": "2026-03-01 12:00:00.5",
    "ok": True,
}


def test_csv_is_the_default_in_a_pipe(tailrace):
    assert tailrace.run(VALUES).stdout == (
        ",".join(ROW) + '\n1,"",,"a,""b\nc",007,0.30000000000000004,2026-03-01,2026-03-01 12:00:00.5,true\n'
    )


def test_json(tailrace):
    assert tailrace.objects(VALUES) == [ROW]


def test_table(tailrace):
    assert tailrace.run(
        "SELECT 100 AS n, 'a\nb' AS s, CAST(NULL AS TEXT) AS z", "--format=table"
    ).stdout.splitlines() == [
        "┌─────┬──────┬──────┐",
        "│   n │ s    │ z    │",
        "├─────┼──────┼──────┤",
        "│ 100 │ a\\nb │ NULL │",
        "└─────┴──────┴──────┘",
    ]


@pytest.mark.parametrize(("form", "output"), [("csv", "n\n"), ("json", "")])
def test_no_rows(tailrace, form, output):
    assert tailrace.run("SELECT 1 AS n WHERE false", f"--format={form}").stdout == output


@pytest.mark.parametrize("extension", ["csv", "tsv", "json", "jsonl", "parquet", "arrow", "csv.gz", "jsonl.zst"])
def test_copy_round_trips(tailrace, extension):
    assert tailrace.run(f"COPY ({VALUES}) TO 'out.{extension}'").stdout == ""
    assert tailrace.objects(f"SELECT * FROM 'out.{extension}'") == [ROW]


@pytest.mark.parametrize(
    ("name", "read"),
    [("out.parquet", pq.read_table), ("out.arrow", lambda path: pa.ipc.open_file(path).read_all())],
    ids=["parquet", "arrow"],
)
def test_pyarrow_reads_what_is_written(tailrace, write, tmp_path, name, read):
    write("t.csv", "n,k\n" + "".join(f"{n},k{n // 100}\n" for n in range(1000)))
    tailrace.run(f"COPY (SELECT * FROM 't.csv') TO '{name}'", "--set=batch_rows=64")
    assert read(tmp_path / name).to_pylist() == [{"n": n, "k": f"k{n // 100}"} for n in range(1000)]


@pytest.mark.parametrize("form", ["csv", "json", "parquet", "arrow"])
def test_each_insert_adds_parts_to_a_folder(tailrace, tmp_path, form):
    table = f"CREATE TABLE s (n INT, k TEXT) WITH (path = 'out/', format = '{form}');"
    tailrace.run(table + "INSERT INTO s SELECT 1, 'a'")
    tailrace.run(table + "INSERT INTO s SELECT 2, NULL")
    assert tailrace.lines(table + "SELECT * FROM s") == ["1,a", "2,"]
    assert not list((tmp_path / "out").glob(".*"))


def test_inserts_share_one_read(tailrace, tmp_path):
    tailrace.run(
        """CREATE TABLE odd (n BIGINT) WITH (path = 'odd.csv'); CREATE TABLE even (n BIGINT) WITH (path = 'even.csv');
        INSERT INTO odd SELECT n FROM stdin WHERE n % 2 = 1; INSERT INTO even SELECT n FROM stdin WHERE n % 2 = 0""",
        stdin="n\n1\n2\n3\n",
    )
    assert (tmp_path / "odd.csv").read_text() == "n\n1\n3\n"
    assert (tmp_path / "even.csv").read_text() == "n\n2\n"


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
def test_a_failed_copy_keeps_the_old_file(tailrace, write, tmp_path, name):
    write("t.csv", "n\n1\n0\n")
    old = write(name, "old")
    tailrace.error(f"COPY (SELECT 1 / n FROM 't.csv') TO '{name}'")
    assert old.read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"t.csv", name}


@pytest.mark.parametrize(("name", "old"), [("t.csv", "b,a\n2,1\n"), ("t.csv", "a;b\n1;2\n"), ("t.json", '[{"a":1}]')])
def test_insert_leaves_a_file_of_another_layout_alone(tailrace, write, name, old):
    path = write(name, old)
    assert "layout" in tailrace.error(
        f"CREATE TABLE t (a INT, b INT) WITH (path = '{name}'); INSERT INTO t SELECT 3, 4"
    )
    assert path.read_text() == old


@pytest.mark.parametrize(("option", "value"), [("decimal_separator", ","), ("encoding", "latin1")])
def test_a_sink_refuses_options_that_it_would_not_keep(tailrace, option, value):
    table = f"CREATE TABLE t (x DOUBLE) WITH (path = 't.csv', {option} = '{value}');"
    assert option in tailrace.error(table + "INSERT INTO t SELECT 1.234")


@pytest.mark.parametrize("form", ["csv", "json"])
def test_large_batches_are_printed_by_several_threads_as_by_one(tailrace, tmp_path, form):
    table = "CREATE TABLE t (k INT, v TEXT, x DOUBLE) WITH (connector = 'generator', 'number-of-rows' = 100001);"
    one, three = (tailrace.run(f"{table} SELECT * FROM t", f"--format={form}", f"--threads={n}").stdout for n in (1, 3))
    tailrace.run(f"{table} COPY t TO 'out.{form}'", "--threads=3")
    assert one == three == (tmp_path / f"out.{form}").read_text()
