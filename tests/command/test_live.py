"""Input that is still arriving: standard input, followed files and the generator."""

import signal

import pytest

MINUTES = "SELECT window_start, count(*) AS n FROM TUMBLE({}, ts, INTERVAL '1 minute') GROUP BY window_start"
FOLLOW = "CREATE TABLE t WITH (path = 't.csv', follow = true);"


@pytest.mark.parametrize(("header", "row"), [("ts\n", "2026-03-01 {}\n"), ("", '{{"ts": "2026-03-01 {}"}}\n')])
def test_windows_close_while_input_arrives(tailrace, header, row):
    run = tailrace.start(MINUTES.format("stdin"), "--set=watermark_delay=5 seconds")
    run.send(header + "".join(map(row.format, ["00:00:10", "00:01:04", "00:00:59", "00:01:05"])))
    run.expect("window_start,n", "2026-03-01 00:00:00,2")
    run.send(row.format("00:02:05"))
    run.expect("2026-03-01 00:01:00,2")
    assert run.finish()[0] == "2026-03-01 00:02:00,1\n"


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_closes_no_window(tailrace, stop):
    run = tailrace.start(MINUTES.format("stdin"), "--set=watermark_delay=0 seconds")
    run.send("ts\n2026-03-01 00:00:10\n2026-03-01 00:01:10\n")
    run.expect("window_start,n", "2026-03-01 00:00:00,1")
    output, errors = run.finish(stop)
    assert output == ""
    assert "stopped" in errors


def test_a_signal_that_also_ends_the_writer_of_the_pipe_closes_no_window(tailrace):
    run = tailrace.start(MINUTES.format("stdin"), "--set=watermark_delay=0 seconds")
    run.send("ts\n2026-03-01 00:00:10\n2026-03-01 00:01:10\n")
    run.expect("window_start,n", "2026-03-01 00:00:00,1")
    run.send_signal(signal.SIGINT)
    output, errors = run.finish()
    assert output == ""
    assert "stopped" in errors


def test_follow_waits_for_the_end_of_a_line(tailrace, write):
    write("t.csv", "k,n\na,1\nb,2")
    run = tailrace.start(FOLLOW + "SELECT * FROM t")
    run.expect("k,n", "a,1")
    write("t.csv", "3\n")
    run.expect("b,23")


def test_latest_offset_leaves_out_what_was_there(tailrace, write):
    write("t.csv", "k,n\nold,1\n")
    run = tailrace.start(
        "CREATE TABLE t WITH (path = 't.csv', follow = true, 'scan.startup.mode' = 'latest-offset'); SELECT * FROM t"
    )
    # Nothing shows when the file has been opened, so rows are added until one comes out.
    run.until(lambda: write("t.csv", "new,2\n") and run.has_output(0))
    run.expect("k,n", "new,2")


def test_an_aggregate_over_a_followed_file_is_a_changelog(tailrace, write):
    write("t.csv", "k,n\na,1\n")
    run = tailrace.start(FOLLOW + "SELECT k, sum(n) AS total FROM t GROUP BY k")
    run.expect("op,k,total", "+,a,1")
    write("t.csv", "a,2\n")
    run.expect("-,a,1", "+,a,3")
    write("t.csv", "b,5\n")
    run.expect("+,b,5")


@pytest.mark.parametrize(
    ("sql", "message"),
    [(MINUTES.format("t"), "WATERMARK FOR ts"), ("COPY (SELECT count(*) FROM t) TO 'out.csv'", "the result updates")],
)
def test_what_could_never_finish_is_refused(tailrace, write, sql, message):
    write("t.csv", "ts\n2026-03-01 00:00:10\n")
    assert message in tailrace.error(FOLLOW + sql)


def test_a_stopped_copy_leaves_a_whole_file(tailrace, write):
    write("t.csv", "n\n1\n")
    run = tailrace.start(
        FOLLOW + "CREATE TABLE a (n BIGINT) WITH (path = 'a.parquet'); CREATE TABLE b (n BIGINT) WITH (path = 'b.csv');"
        "INSERT INTO a SELECT * FROM t; INSERT INTO b SELECT * FROM t"
    )
    witness = tailrace.folder / "b.csv"
    run.until(lambda: witness.exists() and witness.read_text() == "n\n1\n")
    run.finish(signal.SIGINT)
    assert tailrace.lines("SELECT * FROM 'a.parquet'") == ["1"]


def test_limit_ends_an_endless_query(tailrace):
    table = "CREATE TABLE g (id INT) WITH (connector = 'generator', 'fields.id.kind' = 'sequence');"
    assert tailrace.lines(table + "SELECT * FROM g LIMIT 3") == ["0", "1", "2"]


def test_generated_rows_depend_on_the_seed_alone(tailrace):
    sql = """CREATE TABLE g (n INT, k TEXT, ts TIMESTAMP) WITH (
        connector = 'generator', 'number-of-rows' = '1000', 'rows-per-second' = '10', seed = '{}',
        'fields.n.min' = '3', 'fields.n.max' = '5', 'fields.k.values' = 'a,b'); SELECT * FROM g"""
    rows = tailrace.objects(sql.format(1), "--threads=1")
    assert len(rows) == 1000
    assert {(row["n"], row["k"]) for row in rows} == {(n, k) for n in (3, 4, 5) for k in "ab"}
    assert rows[-1]["ts"] == "2026-01-01 00:01:39.9"
    assert tailrace.objects(sql.format(1), "--threads=3", "--set=batch_rows=7") == rows
    assert tailrace.objects(sql.format(2)) != rows
