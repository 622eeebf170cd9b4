"""What writing does to the files and folders that are there, and the options that it honours or refuses."""

import os
import resource
import signal
import stat
import subprocess

import pyarrow.parquet as pq
import pytest
from conftest import BINARY

STATE = "--state=state"
OFTEN = "--set=checkpoint_interval=20 milliseconds"
FOLLOW = "CREATE TABLE t (n BIGINT) WITH (path = 'in.csv', follow = true);"


def copy(n, path, options=""):
    return f"COPY (SELECT {n} AS n) TO '{path}' {options}"


def read(tailrace, path):
    return tailrace.lines(f"SELECT n FROM '{path}' ORDER BY n")


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
@pytest.mark.parametrize(("name", "state"), [("out.csv", []), ("out.parquet", [STATE])])
def test_copy_keeps_the_mode(tailrace, write, name, state, mode):
    path = write(name, "old")
    path.chmod(mode)
    tailrace.run(copy(1, name), *state)
    assert (stat.S_IMODE(path.stat().st_mode), read(tailrace, name)) == (mode, ["1"])


def test_the_hidden_file_of_a_private_one_is_private(tailrace, write, tmp_path):
    write("out.parquet", "old").chmod(0o600)
    write("in.csv", "n\n1\n")
    run = tailrace.start(FOLLOW + "COPY t TO 'out.parquet'")
    run.until(lambda: list(tmp_path.glob(".part-*")))
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob(".part-*")] == [0o600]


@pytest.mark.parametrize("exists", [True, False])
def test_copy_writes_through_a_link(tailrace, write, tmp_path, exists):
    if exists:
        write("real/data.csv", "old")
    (tmp_path / "out.csv").symlink_to("real/data.csv")
    tailrace.run(copy(1, "out.csv"))
    assert (tmp_path / "out.csv").is_symlink()
    assert [path.read_text() for path in (tmp_path / "real").iterdir()] == ["n\n1\n"]


@pytest.mark.parametrize("old", ["o", "old and longer"])
def test_copy_keeps_a_hard_link(tailrace, write, tmp_path, old):
    os.link(write("out.csv", old), tmp_path / "twin.csv")
    tailrace.run(copy(1, "out.csv"))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["n\n1\n"] * 2


def test_copy_to_a_descriptor_adds_to_the_file_behind_it(write, tmp_path):
    (tmp_path / "stdout").symlink_to("/proc/self/fd/1")
    with write("all.jsonl", "before\n").open("a") as out:
        sql = copy(1, "stdout", "(format json)")
        subprocess.run([BINARY, "run", "-c", sql], cwd=tmp_path, stdout=out, check=True)
    assert (tmp_path / "all.jsonl").read_text() == 'before\n{"n":1}\n'


@pytest.mark.parametrize("state", [[], [STATE]], ids=["plain", "state"])
def test_a_folder_with_parts_is_refused_unless_told(tailrace, write, state):
    write("out/_notes.txt", "kept")
    tailrace.run(copy(1, "out/"), *state)
    assert "OVERWRITE" in tailrace.error(copy(2, "out/"), *state)
    tailrace.run(copy(3, "out/", "(APPEND)"), *state)
    assert read(tailrace, "out/") == ["1", "3"]
    tailrace.run("COPY (SELECT n + 1 AS n FROM 'out/') TO 'out/' (OVERWRITE true)", *state)
    assert read(tailrace, "out/") == ["2", "4"]
    assert sorted(os.listdir(tailrace.folder / "out")) == ["_notes.txt", "part-00000.csv"]


def test_a_failed_overwrite_leaves_the_old_parts(tailrace, write):
    write("in.csv", "n\n" + "1\n" * 50_000 + "0\n")
    tailrace.run(copy(7, "out/"))
    sql = "COPY (SELECT 1 / n AS n FROM 'in.csv') TO 'out/' (OVERWRITE)"
    assert "zero" in tailrace.error(sql, STATE, "--set=checkpoint_interval=1 millisecond", "--set=batch_rows=100")
    assert read(tailrace, "out/") == ["7"]


def test_overwrite_removes_only_parts(tailrace, write):
    write("out/mine.csv", "n\n5\n")
    tailrace.run(copy(1, "out/"))
    assert "mine.csv" in tailrace.error(copy(2, "out/", "(OVERWRITE)"))
    tailrace.run(copy(2, "out/", "(OVERWRITE_OR_IGNORE)"))
    assert read(tailrace, "out/") == ["2", "5"]


def test_an_endless_copy_overwrites_only_at_its_first_start(tailrace, write, tmp_path):
    tailrace.run(copy(7, "out/"))
    for n in (1, 2):
        write("in.csv", f"{n}\n")
        run = tailrace.start(FOLLOW + "COPY t TO 'out/' (FORMAT json, OVERWRITE)", STATE, OFTEN)
        run.until((tmp_path / f"out/part-0000{n - 1}.json").exists)
        run.finish(signal.SIGKILL, status=-signal.SIGKILL)
    assert read(tailrace, "out/") == ["1", "2"]


def test_copy_appends_to_a_file_when_told(tailrace):
    for n in (1, 2):
        tailrace.run(copy(n, "out.csv", "(APPEND)"))
    assert read(tailrace, "out.csv") == ["1", "2"]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.csv.gz", "out.csv.zst"])
def test_an_append_that_runs_out_of_room_leaves_whole_rows(tailrace, write, name):
    write("in.csv", "n\n" + "".join(f"{n}\n" for n in range(20_000)))
    table = f"CREATE TABLE o (n BIGINT, hash TEXT) WITH (path = '{name}');"
    tailrace.run(table + "INSERT INTO o VALUES (-1, md5('-1'))")
    error = tailrace.error(
        table + "INSERT INTO o SELECT n, md5(CAST(n AS TEXT)) FROM 'in.csv'",
        "--set=batch_rows=500",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_001, 100_001)),
    )
    assert f"cannot write {name}" in error
    assert tailrace.lines(table + "SELECT min(n), bool_and(hash IS NOT DISTINCT FROM md5(CAST(n AS TEXT))) FROM o") == [
        "-1,true"
    ]


def test_a_rejects_file_that_runs_out_of_room_has_whole_lines(tailrace, write):
    write("in.csv", "n\n" + "many\n" * 1000)
    error = tailrace.error(
        "CREATE TABLE t (n INT) WITH (path = 'in.csv', on_error = 'skip', rejects = 'bad.jsonl'); SELECT * FROM t",
        "--set=batch_rows=10",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_001, 20_001)),
    )
    assert "cannot write bad.jsonl" in error
    assert (tailrace.folder / "bad.jsonl").read_text()[-2:] in ("", "}\n")


@pytest.mark.parametrize("name", ["out.csv.gz", "out.csv.zst"])
def test_a_compressed_file_is_whole_after_a_query_has_failed(tailrace, write, name):
    write("in.csv", "n\n" + "1\n" * 5000 + "0\n")
    table = f"CREATE TABLE o (n BIGINT) WITH (path = '{name}');"
    tailrace.run(table + "INSERT INTO o VALUES (7)")
    sql = table + "INSERT INTO o SELECT 1 / n FROM 'in.csv'"
    assert "zero" in tailrace.error(sql, "--set=batch_rows=100")
    assert tailrace.lines(table + "SELECT DISTINCT n FROM o ORDER BY n") == ["1", "7"]


@pytest.mark.parametrize("state", [[], [STATE]], ids=["plain", "state"])
def test_a_parquet_part_stays_open_for_its_rollover_interval(tailrace, write, tmp_path, state):
    def start():
        return tailrace.start(
            f"""{FOLLOW} CREATE TABLE w (n BIGINT) WITH (path = 'witness/', format = 'csv');
            CREATE TABLE o (n BIGINT) WITH (
                path = 'out/', format = 'parquet', 'sink.rolling-policy.rollover-interval' = '1 hour');
            INSERT INTO o SELECT * FROM t; INSERT INTO w SELECT * FROM t""",
            OFTEN,
            *state,
        )

    write("in.csv", "n\n")
    run = start()
    for n in range(3):
        write("in.csv", f"{n}\n")
        run.until((tmp_path / f"witness/part-0000{n}.csv").exists)
        assert list(tmp_path.glob("out/part-*")) == []
        if state and n == 1:
            run.finish(signal.SIGKILL, status=-signal.SIGKILL)
            run = start()
    run.finish(signal.SIGTERM)
    assert [pq.read_table(part)["n"].to_pylist() for part in (tmp_path / "out").iterdir()] == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("clause", "named"),
    [
        ("WITH (path = 'o.csv', 'sink.rolling-policy.file-size' = '1MB')", "file-size"),
        ("WITH (path = 'o.parquet', 'sink.rolling-policy.rollover-interval' = '1 hour')", "rollover-interval"),
        ("PARTITIONED BY (k) WITH (path = 'o.csv')", "PARTITIONED BY"),
        ("WITH (path = 'o.jsonl', delimiter = ';')", "delimiter"),
        ("WITH (path = 'o/', format = 'parquet', header = false)", "header"),
        ("WITH (path = 'o.parquet.gz')", ".gz"),
        ("WITH (path = 'o/', overwrite = true)", "overwrite"),
    ],
)
def test_what_a_sink_cannot_honour_is_refused(tailrace, tmp_path, clause, named):
    assert named in tailrace.error(f"CREATE TABLE o (n INT, k TEXT) {clause}; INSERT INTO o VALUES (1, 'a')")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("options", "named"), [("(append, overwrite)", "exclude"), ("(follow true)", "follow")])
def test_what_copy_cannot_honour_is_refused(tailrace, options, named):
    assert named in tailrace.error(copy(1, "out/", options))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("out/**/*.csv", "12"),
        ("out/**", "12"),
        ("out/*", "12"),
        ("out/*/*.csv", "2"),
        ("out/*/", "2"),
        ("out/_temporary/**/*.csv", "3"),
        ("out/_d*/*.csv", "4"),
    ],
)
def test_wildcards_leave_out_the_folders_of_writers(tailrace, write, path, expected):
    names = ["a.csv", "k/b.csv", "_temporary/0/c.csv", "_delta_log/d.csv", ".staging/e.csv", "_committed_1"]
    for n, name in enumerate(names, 1):
        write(f"out/{name}", f"n\n{n}\n")
    assert read(tailrace, path) == list(expected)
