"""Followed files that are rotated, truncated and compressed, while a query runs and while it is stopped."""

import gzip
import logging
import logging.handlers
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import DEADLINE_SECONDS

STATE = "--state=state"


def follow(path="logs/app.log", options="", form="json"):
    return f"""CREATE TABLE t (n BIGINT) WITH (path = '{path}', format = '{form}', follow = true {options});
        SELECT * FROM t"""


def lines(*numbers):
    return "".join(f'{{"n": {n}}}\n' for n in numbers)


def compress(path, ending=".gz"):
    content = path.read_bytes()
    packed = gzip.compress(content) if ending == ".gz" else pa.compress(content, "zstd", asbytes=True)
    path.with_name(path.name + ending).write_bytes(packed)
    path.unlink()


def renaming(pattern, ending=None):
    """Gives the log a name with the number of its rotation, and perhaps compresses it."""

    def rotate(log, turn):
        rotated = log.parent / pattern.format(turn)
        rotated.parent.mkdir(exist_ok=True)
        log.rename(rotated)
        if ending:
            compress(rotated, ending)

    return rotate


def shifting(pattern, copies=False, compresses_from=None):
    """Moves each rotated file up by one, as logrotate does."""

    def rotate(log, turn):
        for number in range(turn - 1, 0, -1):
            for ending in ("", ".gz"):
                if (older := log.with_name(pattern.format(number) + ending)).exists():
                    older.rename(log.with_name(pattern.format(number + 1) + ending))
        if copies:
            shutil.copy(log, log.with_name(pattern.format(1)))
            log.write_text("")
        else:
            log.rename(log.with_name(pattern.format(1)))
        if compresses_from and (due := log.with_name(pattern.format(compresses_from))).exists():
            compress(due)

    return rotate


SCHEMES = {
    "number": shifting("app.log.{}"),
    "number inside": shifting("app.{}.log"),
    "compress": shifting("app.log.{}", compresses_from=1),
    "delaycompress": shifting("app.log.{}", compresses_from=2),
    "copytruncate": shifting("app.log.{}", copies=True),
    "copytruncate and compress": shifting("app.log.{}", copies=True, compresses_from=1),
    "date": renaming("app-2026-03-0{}.log"),
    "date and zstd": renaming("app.log-2026030{}", ".zst"),
    "date first": renaming("2026-03-0{}.app.log", ".gz"),
    "no separator": renaming("app{}.log"),
    "olddir": renaming("old/app.log.{}"),
}


@pytest.fixture
def log(write):
    return write("logs/app.log", lines(1))


def add(log, *numbers):
    with log.open("a") as file:
        file.write(lines(*numbers))


def stop(run):
    """Stops a query that must have no more rows."""
    output, errors = run.finish(signal.SIGTERM)
    assert output == ""
    return errors


@pytest.mark.parametrize("path", ["logs/app.log", "logs/"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_row_is_read_once_and_in_order(tailrace, log, scheme, path):
    turns = iter(range(1, 10))

    def rotate_twice(first):
        add(log, first)
        for n in (first + 1, first + 2):
            SCHEMES[scheme](log, next(turns))
            # Files are ordered by their times, which the system keeps in ticks.
            time.sleep(0.01)
            add(log, n)

    run = tailrace.start(follow(path), STATE)
    run.expect("n", "1")
    SCHEMES[scheme](log, next(turns))
    add(log, 2)
    run.expect("2")
    run.send_signal(signal.SIGSTOP)
    rotate_twice(3)
    run.send_signal(signal.SIGCONT)
    run.expect("3", "4", "5")
    stop(run)
    rotate_twice(6)
    run = tailrace.start(follow(path), STATE)
    run.expect("n", "6", "7", "8")
    add(log, 9)
    run.expect("9")
    stop(run)


def test_a_rotated_file_holds_no_watermark_back(tailrace, write):
    write("logs/app-2026-02-28.log", "ts\n2026-02-28 23:00:00\n")
    log = write("logs/app.log", "ts\n2026-03-01 00:00:00\n")
    run = tailrace.start(
        """CREATE TABLE t (ts TIMESTAMP, WATERMARK FOR ts AS ts) WITH (
            path = 'logs/*.log', format = 'csv', follow = true);
        SELECT hour(window_start) AS h FROM TUMBLE(t, ts, INTERVAL '1 hour') GROUP BY window_start"""
    )
    run.expect("h", "23")
    log.rename(log.with_name("app-2026-03-01.log"))
    write("logs/app.log", "ts\n2026-03-01 01:00:00\n")
    run.expect("0")


def test_rotated_files_that_the_path_does_not_name_stay_unread(tailrace, log, write):
    write("logs/app.log.1", lines(100))
    run = tailrace.start(follow(), STATE)
    run.expect("n", "1")
    write("logs/app-20260301.log", lines(101))
    add(log, 2)
    run.expect("2")
    (log.parent / "app-20260301.log").unlink()
    stop(run)
    SCHEMES["delaycompress"](log, 2)
    add(log, 3)
    run = tailrace.start(follow(), STATE)
    run.expect("n", "3")
    stop(run)


@pytest.mark.parametrize("scheme", ["copytruncate", "compress"])
@pytest.mark.parametrize("start", ["", "n\n"], ids=["empty", "header"])
def test_a_log_with_no_rows_yet_is_rotated_while_the_query_is_stopped(tailrace, write, tmp_path, scheme, start):
    log = write("logs/app.log", start)
    run = tailrace.start(follow(form="csv"), STATE)
    run.until(lambda: any(b"since_nanos" in file.read_bytes() for file in tmp_path.glob("state/log-*")))
    run.finish(signal.SIGTERM)
    write("logs/app.log", "n\n1\n".removeprefix(start))
    SCHEMES[scheme](log, 1)
    write("logs/app.log", "n\n2\n")
    run = tailrace.start(follow(form="csv"), STATE)
    run.expect("n", "1", "2")
    stop(run)


def test_a_file_that_comes_beside_a_log_with_no_rows_is_not_its_copy(tailrace, write):
    write("logs/app.log", "n\n")
    run = tailrace.start(follow(form="csv"))
    time.sleep(0.3)
    write("logs/app-20260301.log", "n\n100\n")
    # Each new name makes the query look at the folder, and find the log unchanged.
    for name in "abcde":
        time.sleep(0.1)
        write(f"logs/{name}", "")
    write("logs/app.log", "1\n")
    run.expect("n", "1")
    write("logs/f", "")
    write("logs/app.log", "2\n")
    run.expect("2")
    stop(run)


def test_a_writer_that_keeps_its_offset_leaves_nuls(tailrace, log):
    with log.open("r+b", buffering=0) as writer:
        writer.seek(0, os.SEEK_END)
        run = tailrace.start(follow(), STATE)
        run.expect("n", "1")
        for n in (2, 3):
            SCHEMES["copytruncate"](log, n - 1)
            writer.write(lines(n).encode())
            run.expect(str(n))
        stop(run)
        writer.write(lines(4).encode())
        SCHEMES["copytruncate and compress"](log, 3)
        writer.write(lines(5).encode())
    assert log.read_bytes().startswith(b"\0")
    tailrace.start(follow(), STATE).expect("n", "4", "5")
    tailrace.start("CREATE TABLE t WITH (path = 'logs/app.log', follow = true); SELECT * FROM t").expect("n", "5")


@pytest.mark.parametrize("count", [1, 1000])
def test_a_copy_that_lacks_the_last_rows_is_not_read_again(tailrace, log, count):
    add(log, *range(2, count + 2))
    run = tailrace.start(follow("logs/"))
    run.expect("n", *map(str, range(1, count + 2)))
    shutil.copy(log, log.with_name("app.log.1"))
    add(log, -1)
    run.expect("-1")
    log.write_text(lines(-2))
    run.expect("-2")
    stop(run)


@pytest.mark.parametrize("path", ["logs/app.log", "logs/"])
@pytest.mark.parametrize("written", [20, None], ids=["begun", "whole"])
def test_a_restart_while_the_copy_is_being_compressed(tailrace, log, write, path, written):
    run = tailrace.start(follow(path), STATE)
    run.expect("n", "1")
    stop(run)
    add(log, 2)
    SCHEMES["copytruncate"](log, 1)
    copy = log.with_name("app.log.1")
    write("logs/app.log.1.gz", gzip.compress(copy.read_bytes())[:written])
    add(log, 3)
    run = tailrace.start(follow(path), STATE)
    run.expect("n", "2", "3")
    compress(copy)
    add(log, 4)
    run.expect("4")
    stop(run)


def test_a_second_writer_still_adds_to_the_rotated_file(tailrace, log):
    run = tailrace.start(follow(), STATE)
    run.expect("n", "1")
    rotated = log.rename(log.with_name("app.log.1"))
    add(log, 2)
    run.expect("2")
    for file, n in [(rotated, 3), (log, 4)]:
        add(file, n)
        run.expect(str(n))
    stop(run)
    add(rotated, 5)
    run = tailrace.start(follow(), STATE)
    run.expect("n", "5")
    stop(run)


@pytest.mark.parametrize("path", ["logs/current", "logs/"])
def test_a_link_that_moves_from_file_to_file(tailrace, write, tmp_path, path):
    def begin(day):
        write(f"logs/app-2026030{day}.log", lines(day))
        (tmp_path / "logs/.new").symlink_to(f"app-2026030{day}.log")
        (tmp_path / "logs/.new").rename(tmp_path / "logs/current")

    begin(1)
    run = tailrace.start(follow(path), STATE)
    run.expect("n", "1")
    begin(2)
    run.expect("2")
    stop(run)
    write("logs/current", lines(20))
    begin(3)
    begin(4)
    run = tailrace.start(follow(path), STATE)
    run.expect("n")
    assert {run.line() for _ in range(3)} == {"20", "3", "4"}
    stop(run)


def test_a_clients_log_may_not_become_a_link_that_leads_out(tailrace, log, write):
    with tailrace.serve("--allow", "logs").connect() as db:
        db.execute(f"SET statement_timeout = '{DEADLINE_SECONDS}s'")
        db.execute(follow().partition(";")[0])
        rows = db.cursor().stream("SELECT * FROM t")
        assert next(rows) == (1,)
        log.rename(log.with_name("app.log.1"))
        log.symlink_to(write("private.log", lines(2)))
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            next(rows)


def test_a_dated_file_that_is_compressed_is_not_read_again(tailrace, write):
    old = write("logs/2026-03-01.log", lines(1))
    run = tailrace.start(follow("logs/"), STATE)
    run.expect("n", "1")
    compress(old)
    new = write("logs/2026-03-02.log", lines(2))
    run.expect("2")
    stop(run)
    add(new, 3)
    compress(new)
    run = tailrace.start(follow("logs/"), STATE)
    run.expect("n", "3")
    stop(run)


def test_files_with_the_same_rows_are_each_read(tailrace, log, write):
    run = tailrace.start(follow("logs/"))
    run.expect("n", "1")
    for name in ("app2.log", "other.log"):
        write(f"logs/{name}", lines(1))
        run.expect("1")


def test_a_file_that_is_replaced_by_a_longer_version_goes_on(tailrace, log, write):
    run = tailrace.start(follow())
    run.expect("n", "1")
    write("logs/.next", lines(1, 2)).rename(log)
    run.expect("2")
    stop(run)


def test_a_deleted_file_is_read_to_its_end_and_blocks_no_restart(tailrace, log, tmp_path):
    run = tailrace.start(follow(), STATE, "--set=checkpoint_interval=20 milliseconds")
    run.expect("n", "1")
    with log.open("a") as writer:
        log.unlink()
        writer.write(lines(2))
    run.expect("2")
    # A checkpoint has no inode for the log once the query has noticed that its file is gone.
    run.until(lambda: any(b'"inode":0' in file.read_bytes() for file in tmp_path.glob("state/log-*")))
    stop(run)
    add(log, 3)
    tailrace.start(follow(), STATE).expect("n", "3")


def test_a_deleted_file_stops_holding_the_watermark_and_its_name_may_come_again(tailrace, write):
    sql = """CREATE TABLE t (ts TIMESTAMP, WATERMARK FOR ts AS ts) WITH (path = 'logs/', format = 'csv', follow = true);
        SELECT hour(window_start) AS h, count(*) AS n FROM TUMBLE(t, ts, INTERVAL '1 hour') GROUP BY window_start"""
    old = write("logs/a.csv", "ts\n2026-03-01 00:00:00\n2026-03-01 01:00:00\n")
    write("logs/b.csv", "ts\n2026-03-01 02:00:00\n2026-03-01 02:10:00\n")
    run = tailrace.start(sql, STATE)
    run.expect("h,n", "0,1")
    # A deleted file that has just been written to would be held open for a while.
    os.utime(old, (0, 0))
    old.unlink()
    run.expect("1,1")
    stop(run)
    write("logs/a.csv", "ts\n2026-03-01 02:30:00\n2026-03-01 03:00:00\n")
    write("logs/b.csv", "2026-03-01 03:00:00\n")
    tailrace.start(sql, STATE).expect("h,n", "2,3")


def test_a_logger_that_rotates_many_times_a_second(tailrace, log):
    run = tailrace.start(follow("logs/app.log*"))
    run.expect("n", "1")
    handler = logging.handlers.RotatingFileHandler(log, maxBytes=1000, backupCount=100)
    for n in range(2, 4000):
        handler.emit(logging.makeLogRecord({"msg": lines(n).strip()}))
    handler.close()
    assert sorted(int(run.line()) for _ in range(2, 4000)) == list(range(2, 4000))
    stop(run)


def test_latest_offset_leaves_out_rotated_files_too(tailrace, log, write):
    write("logs/app.log.1", lines(100))
    run = tailrace.start(follow("logs/", ", 'scan.startup.mode' = 'latest-offset'"))
    run.until(lambda: write("logs/app.log", lines(2)) and run.has_output(0))
    run.expect("n", "2")


@pytest.mark.parametrize("path", ["logs/new/app.log", "logs/new/", "logs/*/*.log"])
@pytest.mark.parametrize("columns", ["(n BIGINT)", ""], ids=["declared", "inferred"])
def test_a_file_that_does_not_exist_yet_is_waited_for(tailrace, write, path, columns):
    run = tailrace.start(f"CREATE TABLE t {columns} WITH (path = '{path}', follow = true); SELECT * FROM t")
    run.warning("is waited for")
    write("logs/new/app.log", lines(1))
    run.expect("n", "1")


@pytest.mark.parametrize("path", ["in/t.parquet", "in/"])
def test_a_parquet_file_is_waited_for_too(tailrace, tmp_path, path):
    run = tailrace.start(f"CREATE TABLE t (n BIGINT) WITH (path = '{path}', follow = true); SELECT * FROM t")
    run.warning("is waited for")
    (tmp_path / "ready").mkdir()
    pq.write_table(pa.table({"n": [1]}), tmp_path / "ready/t.parquet")
    (tmp_path / "ready").rename(tmp_path / "in")
    run.expect("n", "1")


@pytest.mark.parametrize("new", [None, "", "n\n"], ids=["missing", "empty", "header"])
def test_columns_are_inferred_from_the_rotated_file_until_the_new_one_has_a_row(tailrace, write, new):
    sql, log = "CREATE TABLE t WITH (path = 't.csv', follow = true); SELECT n + 1 AS m FROM t", write("t.csv", "n\n1\n")
    run = tailrace.start(sql, STATE)
    run.expect("m", "2")
    stop(run)
    write("t.csv", "2\n")
    compress(log.rename(log.with_name("t.csv.1")))
    if new is not None:
        write("t.csv", new)
    tailrace.start(sql, STATE).expect("m", "3")


def test_more_files_than_may_be_open_are_followed_without_being_read_while_idle(tailrace, write):
    for n in range(3000):
        write(f"logs/{n}.log", lines(n))
    run = tailrace.start(
        follow("logs/").replace("*", "count(*) AS files, sum(n) AS total"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)),
    )
    while run.line() != f"+,3000,{sum(range(3000))}":
        pass

    def reads():
        return int(Path(f"/proc/{run.pid}/io").read_text().split("syscr:")[1].split()[0])

    before = reads()
    for n in (0, 1500):
        write(f"logs/{n}.log", lines(0))
        assert run.line().startswith("-")
        assert run.line().startswith("+")
    # A poll would read each file. At most, a few are read that had not been asked since their rows came.
    time.sleep(0.3)
    middle = reads()
    time.sleep(0.3)
    assert before <= middle <= reads() < middle + 100
