"""Filters on partition columns. The plain twin of a filter also reads a column of the files."""

import io
import re
import signal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faulty_s3 import FaultyS3

DAYS = 30
COLUMNS = "(n BIGINT, dt DATE, k BIGINT, city TEXT)"


def content(format, n):
    if format == "parquet":
        pq.write_table(pa.table({"n": [n]}), out := io.BytesIO())
        return out.getvalue()
    return f"n\n{n}\n".encode() if format == "csv" else b'{"n": %d}\n' % n


def lake(format):
    """One file with one row for each day."""
    cities = ["Oslo", "San%20Jos%C3%A9", "__HIVE_DEFAULT_PARTITION__"]
    folders = {day: f"lake/dt=2026-01-{day:02}/k={day % 5}/city={cities[day % 3]}" for day in range(1, DAYS + 1)}
    return {f"{folder}/rows.{format}": content(format, day) for day, folder in folders.items()}


def rows_read(done):
    return int(re.search(r"rows: (\d+) in", done.stderr)[1])


@pytest.mark.parametrize(
    ("condition", "folders"),
    [
        ("dt = '2026-01-07'", 1),
        ("dt BETWEEN DATE '2026-01-10' - 2 AND '2026-01-10'", 3),
        ("extract(day FROM dt) % 10 = 0", 3),
        ("dt > current_date + 36500", 0),
        ("upper(city) LIKE '%É' AND k IN (1, 2)", 4),
        ("city IS NULL", 10),
        ("NOT (city = 'Oslo')", 10),
        ("(k = 1 AND n > 10) OR (k = 2 AND n < 10)", 12),
        ("k <> 0 AND 4 / k = 2", 6),
        ("CASE WHEN city = 'Oslo' THEN false ELSE length(city) = 8 END", 10),
        # Without its guard, the division fails in the folders of k=0, so those are read.
        ("n % 5 <> 0 AND 4 / k = 2", 12),
        ("n % 5 <> 0 AND CAST(CASE WHEN k = 0 THEN 'x' ELSE CAST(k AS TEXT) END AS INT) = 2", None),
        ("k + random() < 1", DAYS),
    ],
)
def test_only_the_folders_that_a_filter_needs_are_read(tailrace, write, condition, folders):
    for path, rows in lake("csv").items():
        write(path, rows)
    fast, plain = (
        tailrace.run(f"SELECT n, city FROM 'lake' WHERE {each}") for each in [condition, f"n < 0 OR ({condition})"]
    )
    assert fast.stdout == plain.stdout
    assert rows_read(plain) == DAYS
    assert folders in [None, rows_read(fast)]


def test_a_condition_that_fails_still_fails(tailrace, write):
    for path, rows in lake("csv").items():
        write(path, rows)
    assert "division by zero" in tailrace.error("SELECT n FROM 'lake' WHERE 4 / k = 2")


@pytest.mark.parametrize("format", ["csv", "json", "parquet"])
def test_a_declared_table_opens_no_other_file(tailrace, format):
    with FaultyS3() as s3:
        s3.objects |= lake(format)
        keys = "'s3.access-key' = 'a', 's3.secret-key' = 'b', 's3.region' = 'us-east-1'"
        table = f"CREATE TABLE t {COLUMNS} WITH (path = 's3://lake/lake/', 's3.endpoint' = '{s3.endpoint}', {keys})"
        assert tailrace.lines(f"{table}; SELECT * FROM t WHERE dt = '2026-01-06'") == ["6,2026-01-06,1,Oslo"]
        assert {key for _, key, _ in s3.requests if key} == {f"lake/dt=2026-01-06/k=1/city=Oslo/rows.{format}"}


def test_a_star_searches_only_the_folders_that_pass(tailrace, write):
    # The sample of 20 files has neither the second nor the third.
    for k in range(100, 200):
        write(f"lake/k={k}/a.csv", {101: "n,rare\n1,2\n", 102: "n,other\n3,4\n"}.get(k, "n\n0\n"))
    assert tailrace.objects("SELECT * FROM 'lake' WHERE k = 101") == [{"n": 1, "rare": 2, "k": 101}]
    both = tailrace.objects("SELECT * FROM 'lake' WHERE k = 101 OR n = 3")
    assert both == [{"n": 1, "rare": 2, "other": None, "k": 101}, {"n": 3, "rare": None, "other": 4, "k": 102}]
    assert tailrace.objects("SELECT other FROM 'lake' WHERE k = 101") == [{"other": None}]


def test_other_folders_still_settle_an_ambiguous_spelling(tailrace, write):
    write("lake/k=1/a.csv", 'day,x\n03/04/2026,"1.234"\n')
    write("lake/k=2/a.csv", 'day,x\n25/04/2026,"1,5"\n')
    table = "CREATE TABLE t (day DATE, x DOUBLE, k INT) WITH (path = 'lake');"
    for column in ["day", "x"]:
        everything = tailrace.lines(f"{table} SELECT {column} FROM t")
        assert tailrace.lines(f"{table} SELECT {column} FROM t WHERE k = 1") == everything[:1]


def test_a_folder_that_does_not_fit_its_column_is_named(tailrace, write):
    write("lake/k=1/a.csv", "n\n1\n")
    write("lake/k=x/a.csv", "n\n2\n")
    error = tailrace.error("CREATE TABLE t (n INT, k INT) WITH (path = 'lake'); SELECT n FROM t WHERE k = 1")
    assert "lake/k=x/a.csv" in error and 'cannot read "x"' in error


def test_no_folder_is_left_out_under_a_watermark(tailrace, write):
    write("lake/k=1/a.csv", "ts\n2026-01-01 05:00:00\n")
    write("lake/k=2/a.csv", "ts\n2026-01-01 05:00:00\n2026-01-01 05:00:01\n2026-01-01 01:00:00\n")
    table = "CREATE TABLE t (ts TIMESTAMP, k INT, WATERMARK FOR ts AS ts) WITH (path = 'lake');"
    done = tailrace.run(
        f"{table} SELECT count(*) FROM TUMBLE(t, ts, INTERVAL '1 hour') WHERE k = 1 GROUP BY window_end"
    )
    assert done.stdout.split()[1:] == ["1"] and "1 late" in done.stderr


def test_a_monitored_table_resumes_past_the_folders_that_it_left_out(tailrace, write, tmp_path):
    write("lake/k=1/a.csv", "n\n1\n")
    write("lake/k=2/a.csv", "n\n2\n")
    table = "CREATE TABLE t (n INT, k INT) WITH (path = 'lake', 'source.monitor-interval' = '20 milliseconds')"
    job = f"{table}; COPY (SELECT n FROM t WHERE k = 1) TO 'out.csv'"
    out = tmp_path / "out.csv"
    for expected in ["n\n1\n", "n\n1\n3\n"]:
        run = tailrace.start(job, "--state=state", "--set=checkpoint_interval=20 milliseconds")
        run.until(lambda expected=expected: out.exists() and out.read_text() == expected)
        _, errors = run.finish(signal.SIGTERM)
        assert "warning" not in errors and out.read_text() == expected
        write("lake/k=2/b.csv", "n\n4\n")
        write("lake/k=1/b.csv", "n\n3\n")
