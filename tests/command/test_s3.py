"""Paths on S3, against SeaweedFS."""

import gzip
import io
import json
import os
import signal

import psycopg
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from servers import unique

READERS = {"csv": pyarrow.csv.read_csv, "json": pyarrow.json.read_json, "parquet": pq.read_table}
ROWS = [{"n": 1, "s": "a,é"}, {"n": 2, "s": "b"}]
VALUES = "SELECT * FROM (VALUES (1, 'a,é'), (2, 'b')) AS v(n, s)"
RESUMING = ["--state=state", "--set=checkpoint_interval=100 milliseconds"]
WATCHING = "'source.monitor-interval' = '100 milliseconds'"


@pytest.fixture
def folder(s3, monkeypatch):
    """A new folder of the bucket. The environment leads to this server, and to no other."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    return unique("test")


def parquet(table, **options):
    content = io.BytesIO()
    pq.write_table(table, content, **options)
    return content.getvalue()


def parts(s3, folder):
    return [key for key in s3.list(folder) if not any(name[0] in "._" for name in key.split("/"))]


def written(s3, folder, kind):
    """The rows of a folder's committed parts."""
    return [row for key in parts(s3, folder) for row in READERS[kind](pa.BufferReader(s3.get(key))).to_pylist()]


def access(s3, secret=None):
    return f"""'s3.endpoint' = '{s3.endpoint}', 's3.region' = '{s3.region}',
        's3.access-key' = '{s3.access_key}', 's3.secret-key' = '{secret or s3.secret_key}'"""


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz", "t.jsonl", "t.parquet", "odd name+é.csv"])
def test_an_object_is_a_table(tailrace, s3, folder, name):
    text = 'n,s\n1,"a,é"\n2,b\n'
    others = {
        "t.csv.gz": gzip.compress(text.encode()),
        "t.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS),
        "t.parquet": parquet(pa.Table.from_pylist(ROWS)),
    }
    s3.put(f"{folder}/{name}", others.get(name, text))
    assert tailrace.objects(f"SELECT * FROM '{s3.url(folder)}/{name}'") == ROWS


@pytest.mark.parametrize("kind", READERS)
def test_copy_replaces_an_object(tailrace, s3, folder, kind):
    s3.put(f"{folder}/out.{kind}", "old")
    tailrace.run(f"COPY ({VALUES}) TO '{s3.url(folder)}/out.{kind}'")
    assert s3.list(folder) == [f"{folder}/out.{kind}"]
    assert written(s3, folder, kind) == ROWS


def test_a_failed_copy_leaves_the_old_object(tailrace, s3, folder, write):
    write("t.csv", "n\n1\n0\n")
    s3.put(f"{folder}/out.csv", "old")
    assert "zero" in tailrace.error(f"COPY (SELECT 1 / n FROM 't.csv') TO '{s3.url(folder)}/out.csv'")
    assert s3.get(f"{folder}/out.csv") == b"old"


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_large_object_both_ways(tailrace, s3, folder, kind):
    count, key = 400_000, f"{folder}/large.{kind}"
    tailrace.run(
        f"""CREATE TABLE g (n BIGINT) WITH (connector = 'generator', 'number-of-rows' = {count},
            'fields.n.kind' = 'sequence', 'fields.n.min' = 0, 'fields.n.max' = {count});
        COPY (SELECT n, md5(CAST(n AS TEXT)) AS hash FROM g) TO '{s3.url(key)}'"""
    )
    assert sorted(READERS[kind](pa.BufferReader(s3.get(key)))["n"].to_pylist()) == list(range(count))
    totals = tailrace.lines(f"SELECT count(*), sum(n), min(length(hash)) FROM '{s3.url(key)}'")
    assert totals == [f"{count},{sum(range(count))},32"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [("logs/*.csv", "12"), ("logs/b*", "23"), ("logs/*/*.csv", "4"), ("logs/", "1234"), ("logs", "1234")],
)
def test_globs_and_folders_are_read_in_order(tailrace, s3, folder, path, expected):
    names = {"logs/c/d.csv": 4, "logs/b.txt": 3, "logs/b.csv": 2, "logs/a.csv": 1, "logs-old/a.csv": 9}
    for name, n in (names | {"logs/_SUCCESS": 9, "logs/.hidden": 9}).items():
        s3.put(f"{folder}/{name}", f"n\n{n}\n")
    sql = f"CREATE TABLE t (n INT) WITH (path = '{s3.url(folder)}/{path}', format = 'csv'); SELECT * FROM t"
    assert tailrace.lines(sql) == list(expected)


def test_partition_folders_give_columns(tailrace, s3, folder):
    for day in (1, 2):
        s3.put(f"{folder}/day=2026-03-0{day}/city=oslo/t.parquet", parquet(pa.table({"n": [day, 10 * day]})))
    sql = f"SELECT day, city, sum(n) FROM '{s3.url(folder)}/' WHERE day > '2026-03-01' GROUP BY day, city"
    assert tailrace.lines(sql) == ["2026-03-02,oslo,22"]


@pytest.mark.parametrize("kind", READERS)
def test_inserts_add_parts_to_partition_folders(tailrace, s3, folder, kind):
    sink = f"CREATE TABLE t (n INT, s TEXT) PARTITIONED BY (n) WITH (path = '{s3.url(folder)}/', format = '{kind}');"
    for _ in range(2):
        tailrace.run(f"{sink} INSERT INTO t {VALUES}")
    assert all(key.rpartition("/")[2].startswith("part-") for key in s3.list(folder))
    assert written(s3, f"{folder}/n=2", kind) == [{"s": "b"}] * 2
    assert tailrace.objects(sink + "SELECT * FROM t ORDER BY n") == [row for row in ROWS for _ in range(2)]


def test_copy_refuses_a_folder_with_parts_unless_told(tailrace, s3, folder):
    copy = f"COPY ({VALUES}) TO '{s3.url(folder)}/'"
    tailrace.run(copy)
    assert "OVERWRITE" in tailrace.error(copy)
    tailrace.run(copy + " (APPEND)")
    assert written(s3, folder, "csv") == ROWS * 2
    tailrace.run(copy + " (OVERWRITE, FORMAT parquet)", "--state=state")
    assert written(s3, folder, "parquet") == ROWS


def test_a_part_stays_open_only_without_state(tailrace, s3, folder, write, tmp_path):
    sql = f"""CREATE TABLE t (n INT) WITH (path = 'in.csv', follow = true);
        CREATE TABLE w (n INT) WITH (path = 'witness/', format = 'csv');
        CREATE TABLE o (n INT) WITH (
            path = '{s3.url(folder)}/', format = 'parquet', 'sink.rolling-policy.rollover-interval' = '1 hour');
        INSERT INTO o SELECT * FROM t; INSERT INTO w SELECT * FROM t"""
    write("in.csv", "n\n")
    assert "checkpoint_interval" in tailrace.error(sql, *RESUMING)
    run = tailrace.start(sql, RESUMING[1])
    for n in range(2):
        write("in.csv", f"{n}\n")
        run.until((tmp_path / f"witness/part-0000{n}.csv").exists)
    run.finish(signal.SIGTERM)
    assert (len(s3.list(folder)), written(s3, folder, "parquet")) == (1, [{"n": 0}, {"n": 1}])


def test_an_object_cannot_be_added_to(tailrace, s3, folder):
    s3.put(f"{folder}/t.csv", "n\n1\n")
    assert "add" in tailrace.error(
        f"CREATE TABLE t (n INT) WITH (path = '{s3.url(folder)}/t.csv'); INSERT INTO t VALUES (2)"
    )
    assert s3.get(f"{folder}/t.csv") == b"n\n1\n"


def test_errors_name_the_object(tailrace, s3, folder):
    url = f"{s3.url(folder)}/t.csv"
    assert url in tailrace.error(f"SELECT * FROM '{url}'")
    s3.put(f"{folder}/t.csv", "n\n1\nmany\n")
    error = tailrace.error(f"CREATE TABLE t (n INT) WITH (path = '{url}'); SELECT * FROM t")
    assert all(part in error for part in [url, "line 3"])


@pytest.mark.parametrize("option", [WATCHING, "follow = true"])
def test_new_objects_are_noticed(tailrace, s3, folder, option):
    s3.put(f"{folder}/m.csv", "n\n1\n")
    run = tailrace.start(f"CREATE TABLE t WITH (path = '{s3.url(folder)}/*.csv', {option}); SELECT * FROM t")
    run.expect("n", "1")
    for name, n in [("z", "2"), ("a", "3")]:
        s3.put(f"{folder}/{name}.csv", f"n\n{n}\n")
        run.expect(n)
    assert run.finish(signal.SIGINT)[0] == ""


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_each_row_is_written_once_across_kills(tailrace, s3, folder, kind):
    source, sink = f"{folder}/in", f"{folder}/out"
    sql = f"""CREATE TABLE t (n BIGINT) WITH (path = '{s3.url(source)}/', format = 'parquet', {WATCHING});
        CREATE TABLE sink (n BIGINT) WITH (path = '{s3.url(sink)}/', format = '{kind}');
        INSERT INTO sink SELECT * FROM t"""

    def add(batch):
        rows = pa.table({"n": range(1000 * batch, 1000 * batch + 1000)})
        s3.put(f"{source}/{batch}.parquet", parquet(rows, row_group_size=300))

    for turn in range(3):
        before = parts(s3, sink)
        add(2 * turn)
        run = tailrace.start(sql, *RESUMING, f"--threads={turn + 1}")
        run.until(lambda before=before: parts(s3, sink) != before)
        add(2 * turn + 1)
        run.finish(signal.SIGKILL, status=-signal.SIGKILL)
    add(6)
    run = tailrace.start(sql, *RESUMING)
    run.until(lambda: len({row["n"] for row in written(s3, sink, kind)}) == 7000)
    run.finish(signal.SIGTERM)
    assert sorted(row["n"] for row in written(s3, sink, kind)) == list(range(7000))


def test_options_come_before_the_environment(tailrace, s3, folder):
    s3.put(f"{folder}/t.csv", "n\n1\n")
    right, wrong = (
        f"CREATE TABLE t WITH (path = '{s3.url(folder)}/t.csv', {access(s3, secret)}); SELECT * FROM t"
        for secret in ("{{ SECRET }}", "not-the-one")
    )
    assert tailrace.lines(right, env=os.environ | {"SECRET": s3.secret_key, "AWS_SECRET_ACCESS_KEY": "stale"}) == ["1"]
    error = tailrace.error(wrong)
    assert any(word in error.lower() for word in ["403", "denied", "forbidden", "signature"])
    assert "not-the-one" not in error


def test_a_literal_key_is_neither_shown_nor_stored(tailrace, s3, folder, tmp_path):
    table = f"CREATE TABLE t (n INT, s TEXT) WITH (path = '{s3.url(folder)}/', format = 'csv', {access(s3)});"
    done = tailrace.run(f"{table} INSERT INTO t {VALUES}; DESCRIBE t; EXPLAIN SELECT * FROM t", "--state=state")
    assert written(s3, folder, "csv") == ROWS
    assert s3.secret_key not in done.stdout + done.stderr
    stored = [path for path in (tmp_path / "state").rglob("*") if path.is_file()]
    assert stored
    assert [path for path in stored if s3.secret_key.encode() in path.read_bytes()] == []


def test_a_client_needs_leave_to_name_an_endpoint(tailrace, s3, folder):
    s3.put(f"{folder}/t.csv", "n\n1\n")
    table = f"CREATE TABLE t WITH (path = '{s3.url(folder)}/t.csv', {access(s3)})"
    with tailrace.serve().connect() as db, pytest.raises(psycopg.Error, match="allow-host"):
        db.execute(table)
        db.execute("SELECT * FROM t")
    with tailrace.serve("--allow-host", s3.address).connect() as db:
        db.execute(table)
        assert db.execute("SELECT * FROM t").fetchall() == [(1,)]
