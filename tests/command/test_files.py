"""Compression, globs, partition folders and standard input."""

import resource

import pyarrow as pa
import pytest

NUMBERS = "n\n" + "".join(f"{n}\n" for n in range(50_000))
CODECS = [("t.csv.gz", "gzip"), ("t.csv.zst", "zstd")]


def compress(text, codec):
    return pa.compress(text.encode(), codec, asbytes=True)


@pytest.mark.parametrize(("name", "codec"), CODECS)
def test_every_compressed_member_is_read(tailrace, write, name, codec):
    write(name, compress(NUMBERS, codec) + compress("50000\n", codec))
    assert tailrace.lines(f"SELECT count(*), sum(n) FROM '{name}'") == [f"50001,{sum(range(50_001))}"]


@pytest.mark.parametrize("kept", [5, 10_000, -2])
@pytest.mark.parametrize(("name", "codec"), CODECS)
def test_compressed_data_that_was_cut_short(tailrace, write, name, codec, kept):
    write(name, compress(NUMBERS, codec)[:kept])
    assert f"cannot read {name}" in tailrace.error(f"SELECT count(*) FROM '{name}'", "--set=on_error=skip")


@pytest.mark.parametrize("path", ["in/*.csv", "in/", "in"])
def test_each_file_has_its_own_dialect_and_header(tailrace, write, path):
    write("in/1.csv", "a,b\n1,2.5\n")
    write("in/2.csv", "b;a\n4.5;3\n")
    write("in/3.csv", "")
    write("in/.part-4.csv", "a,b\n9,9\n")
    assert tailrace.lines(f"SELECT a, b FROM '{path}'") == ["1,2.5", "3,4.5"]


def test_more_files_than_may_be_open(tailrace, write):
    for n in range(10_000):
        write(f"in/{n}.csv", f"ts,n\n2026-03-01 0{n % 2}:30:00,{n}\n")
    lines = tailrace.lines(
        "SELECT window_start, sum(n) FROM TUMBLE('in/*.csv', ts, INTERVAL '1 hour') GROUP BY window_start",
        "--set=watermark_delay=1 second",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    assert lines == ["2026-03-01 00:00:00,24995000", "2026-03-01 01:00:00,25000000"]


@pytest.mark.parametrize("path", ["in", "in/**/*.csv", "in/*/*/*.csv"])
def test_folders_give_columns(tailrace, write, path):
    write("in/date=2026-02-28/city=Rome/0.csv", "n\n0\n")
    write("in/date=2026-03-01/city=New%20York/0.csv", "n\n1\n")
    write("in/date=2026-03-02/city=__HIVE_DEFAULT_PARTITION__/0.csv", "n\n2\n")
    sql = f"SELECT n, date, city FROM '{path}' WHERE date >= DATE '2026-03-01'"
    assert tailrace.lines(sql) == ["1,2026-03-01,New York", "2,2026-03-02,"]


def test_a_folder_with_no_value_is_empty_text_or_else_null(tailrace, write):
    write("in/k=/m=/0.csv", "n\n0\n")
    write("in/k=a/m=1/0.csv", "n\n1\n")
    rows = tailrace.objects("SELECT k, m FROM 'in' ORDER BY n")
    assert rows == [{"k": "", "m": None}, {"k": "a", "m": 1}]


def test_a_percent_sign_that_starts_no_escape_stays_in_a_folders_value(tailrace, write):
    write("in/rate=5%+1/0.csv", "n\n0\n")
    assert tailrace.lines("SELECT n, rate FROM 'in'") == ["0,5%+1"]


@pytest.mark.parametrize("path", ["missing.csv", "missing/*.csv"])
def test_a_missing_input_is_named(tailrace, path):
    assert f"cannot read {path}" in tailrace.error(f"SELECT * FROM '{path}'")


@pytest.mark.parametrize(
    "data",
    ["n\n1\n2\n", '{"n": 1}\n{"n": 2}', '[{"n": 1}, {"n": 2}]', compress("n\n1\n2\n", "gzip")],
    ids=["csv", "json lines", "json array", "gzip"],
)
def test_standard_input(tailrace, data):
    assert tailrace.lines("SELECT sum(n) FROM stdin", stdin=data) == ["3"]


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_bytes_read_back_as_they_were_written(tailrace, name):
    tailrace.run(f"COPY (SELECT 1 AS n, X'00ff' AS b) TO '{name}'")
    declared = f"CREATE TABLE t (n INT, b BYTES) WITH (path = '{name}');"
    assert tailrace.lines(declared + "SELECT b = X'00ff' FROM t") == ["true"]
