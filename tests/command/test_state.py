"""`run --state`: resuming, edited scripts, and folders that are damaged or in use."""

import json
import resource
import signal
import struct

import pytest

STATE = "--state=state"
OFTEN = "--set=checkpoint_interval=20 milliseconds"
ALLOW = "--allow-non-restored-state"
COLUMNS = "ts TIMESTAMP, k TEXT, n BIGINT, WATERMARK FOR ts AS ts"
FOLLOW = f"CREATE TABLE t ({COLUMNS}) WITH (path = 't.csv', follow = true);"
SUMS = """SELECT minute(window_start) AS m, k, sum(n) AS total FROM TUMBLE(t, ts, INTERVAL '1 minute')
    GROUP BY window_start, k"""
TABLE = "CREATE TABLE kept (id INT, note TEXT);"
HEADER_BYTES = 12


def rows(*lines):
    """Each line starts with minutes and seconds."""
    return "".join(f"2026-03-01 00:{line}\n" for line in lines)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stop(run):
    """Returns standard error, and checks that no more rows came."""
    output, errors = run.finish(signal.SIGTERM)
    assert output == ""
    return errors


def flip(path, place):
    content = bytearray(path.read_bytes())
    content[place] ^= 0x10
    path.write_bytes(content)


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def stopped(tailrace, write):
    """SUMS was stopped with 6 in the open window of minute 1. Since then, 8 and the row that closes it have come."""
    write("t.csv", "ts,k,n\n" + rows("00:10,a,1", "01:10,a,6"))
    run = tailrace.start(FOLLOW + SUMS, STATE)
    run.expect("m,k,total", "0,a,1")
    stop(run)
    write("t.csv", rows("01:30,a,8", "02:10,a,16"))


@pytest.fixture
def log(tailrace, state):
    """The log of twenty inserts."""
    tailrace.run(TABLE + "".join(f"INSERT INTO kept VALUES ({n}, 'note {n}');" for n in range(20)), STATE)
    return max(state.glob("log-*"))


@pytest.fixture
def segment(tailrace, write, state):
    """The largest segment of a SUMS that was stopped with many groups."""
    write("t.csv", "ts,k,n\n" + rows("00:10,a,1", *(f"01:10,key {n},{n}" for n in range(20_000)), "01:20,z,1"))
    run = tailrace.start(FOLLOW + SUMS, STATE, OFTEN)
    run.expect("m,k,total", "0,a,1")
    run.until(lambda: any(state.glob("segment-*")))
    stop(run)
    return max(state.glob("segment-*"), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize("hints", [[], ["--threads=1", "--set=grouping=sort"], ["--threads=3", "--set=simd=scalar"]])
def test_an_open_window_carries_on(tailrace, stopped, hints):
    run = tailrace.start(FOLLOW + SUMS, STATE, *hints)
    run.expect("m,k,total", "1,a,14")
    stop(run)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_query_repeats_no_row(tailrace, write, how):
    write("t.csv", "ts,k,n\n")
    for n in range(3):
        write("t.csv", rows(f"00:10,a,{n}"))
        run = tailrace.start(FOLLOW + "SELECT n FROM t", STATE)
        run.expect("n", str(n))
        assert run.finish(how)[0] == ""


def test_half_a_line_is_read_when_it_is_whole(tailrace, write):
    write("t.csv", "ts,k,n\n" + rows("00:10,a,1") + "2026-03-01 00:00:20,a,2")
    run = tailrace.start(FOLLOW + "SELECT n FROM t", STATE)
    run.expect("n", "1")
    stop(run)
    write("t.csv", "3\n")
    tailrace.start(FOLLOW + "SELECT n FROM t", STATE).expect("n", "23")


def test_a_changelog_carries_on(tailrace, write):
    sql = FOLLOW + "SELECT k, sum(n) AS total FROM t GROUP BY k"
    write("t.csv", "ts,k,n\n" + rows("00:10,a,1"))
    run = tailrace.start(sql, STATE)
    run.expect("op,k,total", "+,a,1")
    write("t.csv", rows("00:10,b,5"))
    run.expect("+,b,5")
    stop(run)
    write("t.csv", rows("00:10,a,2"))
    run = tailrace.start(sql, STATE)
    run.expect("op,k,total", "-,a,1", "+,a,3")
    stop(run)


def test_the_watermark_and_the_count_of_late_rows_are_kept(tailrace, write):
    sql = FOLLOW.replace("follow = true", "follow = true, rejects = 'rejects.jsonl'") + SUMS
    write("t.csv", "ts,k,n\n" + rows("01:10,a,1", "00:10,a,100", "02:10,a,2"))
    run = tailrace.start(sql, STATE)
    run.expect("m,k,total", "1,a,1")
    assert "1 late row" in stop(run)
    write("t.csv", rows("01:20,a,200", "03:10,a,4"))
    run = tailrace.start(sql, STATE)
    run.expect("m,k,total", "2,a,2")
    assert "2 late rows" in stop(run)
    rejects = (tailrace.folder / "rejects.jsonl").read_text().splitlines()
    assert [json.loads(line)["line"] for line in rejects] == [3, 5]


def test_standard_input_keeps_its_state(tailrace):
    sql = f"CREATE TABLE t ({COLUMNS}) WITH (path = '-', format = 'csv');" + SUMS
    run = tailrace.start(sql, STATE)
    run.send("ts,k,n\n" + rows("00:10,a,1", "01:10,a,2"))
    run.expect("m,k,total", "0,a,1")
    stop(run)
    assert tailrace.lines(sql, STATE, stdin="ts,k,n\n" + rows("01:20,a,4")) == ["1,a,6"]


def test_a_query_over_a_pipe_runs_again(tailrace):
    for n in "12":
        assert tailrace.lines("SELECT sum(n) FROM stdin", STATE, stdin=f"n\n{n}\n") == [n]


def test_a_finished_script_does_nothing(tailrace, write, tmp_path):
    write("t.csv", "n\n1\n")
    sql = """CREATE TABLE o (n BIGINT) WITH (path = 'out/', format = 'csv');
        INSERT INTO o SELECT n FROM 't.csv'; COPY (SELECT n FROM 't.csv') TO 'out/_copy.csv'; SELECT n FROM 't.csv'"""
    assert tailrace.lines(sql, STATE) == ["1"]
    before = contents(tmp_path / "out")
    write("t.csv", "2\n")
    again = tailrace.run("-- Spacing and comments do not count.\n" + sql.replace(" FROM", "\n  FROM"), STATE)
    assert again.stdout == ""
    assert again.stderr
    assert contents(tmp_path / "out") == before


def test_a_write_happens_once_and_a_read_of_a_table_each_time(tailrace):
    sql = TABLE + "INSERT INTO kept VALUES (1, 'a'); UPDATE kept SET id = id + 10; SELECT id FROM kept"
    assert [tailrace.lines(sql, STATE) for _ in range(2)] == [["11"], ["11"]]


def test_a_script_may_have_the_same_write_twice(tailrace):
    sql = TABLE + "INSERT INTO kept VALUES (1, 'a');" * 2 + "SELECT count(*) FROM kept"
    assert [tailrace.lines(sql, STATE) for _ in range(2)] == [["2"], ["2"]]


def test_a_script_that_failed_carries_on_from_the_failure(tailrace, write):
    sql = TABLE + "INSERT INTO kept VALUES (1, 'a'); COPY kept FROM 'more.csv'; SELECT id FROM kept"
    assert "more.csv" in tailrace.error(sql, STATE)
    write("more.csv", "id,note\n2,b\n")
    assert tailrace.lines(sql, STATE) == ["1", "2"]


def test_an_edited_view_takes_the_place_of_the_old(tailrace):
    sql = TABLE + "INSERT INTO kept VALUES (3, 'a'); CREATE MATERIALIZED VIEW v AS SELECT {} FROM kept; SELECT * FROM v"
    assert tailrace.lines(sql.format("id"), STATE) == ["3"]
    assert tailrace.lines(sql.format("id * 2"), STATE) == ["6"]


def test_an_edited_stored_table_is_an_error(tailrace, log):
    assert "ALTER TABLE" in tailrace.error(TABLE.replace("TEXT", "TEXT, more INT"), STATE)
    assert tailrace.lines("SELECT count(*) FROM kept", STATE) == ["20"]


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [
        ("GROUP BY", "WHERE n <> 8 GROUP BY", "1,a,6"),
        ("window_start, k", "window_start, k HAVING sum(n) > 10", "1,a,14"),
        ("sum(n) AS", "sum(n) * 2 AS", "1,a,28"),
        ("AS ts)", "AS ts - INTERVAL '5' SECOND)", "1,a,14"),
        ("follow = true", "follow = true, on_error = 'skip'", "1,a,14"),
    ],
)
def test_an_edit_that_leaves_the_state_as_it_is_resumes(tailrace, stopped, old, new, result):
    run = tailrace.start((FOLLOW + SUMS).replace(old, new), STATE)
    run.expect("m,k,total", result)
    stop(run)


@pytest.mark.parametrize(
    ("sql", "words", "result"),
    [
        (SUMS.replace(", k,", ", upper(k) AS k,").replace("start, k", "start, upper(k)"), ["key", "upper"], "1,A,8"),
        (SUMS.replace("1 minute", "30 seconds"), ["window", "30"], "1,a,8"),
        (SUMS.replace("sum(n)", "max(n)"), ["aggregate", "max"], "1,a,8"),
    ],
    ids=["key", "window", "aggregate"],
)
def test_another_edit_is_refused_unless_the_state_may_go(tailrace, stopped, state, sql, words, result):
    before = contents(state)
    message = tailrace.error(FOLLOW + sql, STATE)
    assert ALLOW in message
    assert any(word in message for word in words), message
    assert contents(state) == before
    run = tailrace.start(FOLLOW + sql, STATE, ALLOW)
    run.expect("m,k,total", result)
    stop(run)


def test_a_replaced_source_is_refused_unless_it_may_be_read_anew(tailrace, stopped, tmp_path):
    (tmp_path / "t.csv").write_text("ts,k,n\n" + rows(*["01:40,a,10"] * 9, "02:10,a,0"))
    assert "t.csv" in tailrace.error(FOLLOW + SUMS, STATE)
    tailrace.start(FOLLOW + SUMS, STATE, ALLOW).expect("m,k,total", "1,a,96")


def test_a_folder_takes_one_process(tailrace, write, stopped):
    run = tailrace.start(FOLLOW + SUMS, STATE)
    run.expect("m,k,total", "1,a,14")
    message = tailrace.error("SELECT 1", STATE)
    assert "another" in message or "in use" in message
    write("t.csv", rows("03:10,a,0"))
    run.expect("2,a,16")
    run.finish(signal.SIGKILL, status=-signal.SIGKILL)
    assert tailrace.lines(TABLE + "SELECT count(*) FROM kept", STATE, ALLOW) == ["0"]


def test_files_start_with_a_name_and_a_version(segment, state):
    for path in [segment, *state.glob("log-*")]:
        assert path.read_bytes()[:HEADER_BYTES] == b"TAILRACE" + struct.pack("<I", 1)


def test_a_later_version_is_refused(tailrace, log, state):
    log.write_bytes(b"TAILRACE" + struct.pack("<I", 1000) + log.read_bytes()[HEADER_BYTES:])
    before = contents(state)
    assert "version" in tailrace.error("SELECT * FROM kept", STATE)
    assert contents(state) == before


@pytest.mark.parametrize("kept", [0.01, 0.5, 0.9])
def test_a_last_write_that_was_cut_short_is_dropped(tailrace, kept, state):
    server = tailrace.serve(STATE)
    with server.connect() as db:
        db.execute(TABLE + "INSERT INTO kept VALUES (1, 'a')")
        log = max(state.glob("log-*"))
        before = log.stat().st_size
        db.execute(f"INSERT INTO kept VALUES (2, '{' '.join(map(str, range(300)))}')")
    server.finish(signal.SIGKILL, status=-signal.SIGKILL)
    content = log.read_bytes()
    log.write_bytes(content[: before + int((len(content) - before) * kept)])
    done = tailrace.run("INSERT INTO kept VALUES (3, 'c')", STATE)
    assert "warning" in done.stderr
    done = tailrace.run("SELECT id FROM kept", STATE)
    assert done.stdout == "id\n1\n3\n"
    assert "warning" not in done.stderr


@pytest.mark.parametrize("tail", [b"\x07", bytes(4096) + b"\x07", b"\xff" * 100, bytes(range(256))], ids=len)
def test_garbage_after_the_last_write_is_dropped(tailrace, write, log, tail):
    write(log, tail)
    assert "warning" in tailrace.run("INSERT INTO kept VALUES (20, 'last')", STATE).stderr
    assert tailrace.lines("SELECT count(*), sum(id) FROM kept", STATE) == ["21,210"]


def test_zeros_after_the_last_write_are_room_for_the_next(tailrace, write, log):
    write(log, bytes(4096))
    assert "warning" not in tailrace.run("INSERT INTO kept VALUES (20, 'last')", STATE).stderr
    assert tailrace.lines("SELECT count(*), sum(id) FROM kept", STATE) == ["21,210"]


def test_damage_within_the_log_is_an_error(tailrace, log, state):
    whole = log.read_bytes()
    # The first frame's head, which has its length, and places all over the frames after it.
    for place in [0, *range(HEADER_BYTES, HEADER_BYTES + 8), *range(40, len(whole) // 2, len(whole) // 23)]:
        flip(log, place)
        before = contents(state)
        assert log.name in tailrace.error("SELECT * FROM kept", STATE), place
        assert contents(state) == before
        log.write_bytes(whole)
    assert tailrace.lines("SELECT count(*) FROM kept", STATE) == ["20"]


@pytest.mark.parametrize("harm", ["flipped", "cut", "missing"])
def test_a_damaged_segment_is_an_error(tailrace, segment, harm):
    middle = segment.stat().st_size // 2
    if harm == "flipped":
        flip(segment, middle)
    elif harm == "cut":
        segment.write_bytes(segment.read_bytes()[:middle])
    else:
        segment.unlink()
    assert segment.name in tailrace.error(FOLLOW + SUMS, STATE)


def test_a_missing_log_is_an_error(tailrace, segment, state):
    for path in state.glob("log-*"):
        path.unlink()
    assert "log" in tailrace.error(FOLLOW + SUMS, STATE)
    assert segment.exists()


def test_a_job_that_fills_the_disk_carries_on_when_there_is_room(tailrace, write):
    def small_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))

    write("t.csv", "ts,k,n\n" + rows(*(f"00:10,key {n},{n}" for n in range(30_000))))
    sql = FOLLOW + "SELECT count(DISTINCT k) AS n FROM TUMBLE(t, ts, INTERVAL '1 minute') GROUP BY window_end"
    assert "too large" in tailrace.error(sql, STATE, OFTEN, preexec_fn=small_disk)
    write("t.csv", rows("01:10,a,0"))
    tailrace.start(sql, STATE).expect("n", "30000")


def test_a_single_file_that_a_stop_would_finish_is_refused(tailrace, write):
    write("t.csv", "ts,k,n\n")
    assert "--state" in tailrace.error(FOLLOW + "COPY t TO 'out.parquet'", STATE)


def test_what_cannot_be_restored_is_dropped_only_as_what_it_is(tailrace, write, tmp_path):
    write("t.csv", "n\n1\n")
    tailrace.run("CREATE MATERIALIZED VIEW v AS SELECT n FROM 't.csv'", STATE)
    (tmp_path / "t.csv").unlink()
    assert "write DROP MATERIALIZED VIEW" in tailrace.error("DROP TABLE v", STATE)
    assert "cannot be restored" in tailrace.error("SELECT * FROM v", STATE)
    tailrace.run("DROP MATERIALIZED VIEW v", STATE)
    assert "does not exist" in tailrace.error("SELECT * FROM v", STATE)
