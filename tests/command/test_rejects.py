"""Nothing is dropped in silence."""

import json

import pytest

LOG = """Title

ts,note
2026-03-01 00:00:10,"two
lines"

2026-03-01 00:05:00,moves the watermark
2026-03-01 00:00:20,late
,no time
soon,unreadable
2030-01-01 00:00:00,far ahead
2026-03-01 00:06:00,kept
"""
QUERY = """CREATE TABLE t (ts TIMESTAMP, note TEXT, WATERMARK FOR ts AS ts - INTERVAL '{delay}' SECOND)
    WITH (path = 't.csv', on_error = 'skip', rejects = 'rejects.jsonl', max_time_jump = '1 day');
    SELECT window_start, count(*) FROM TUMBLE(t, ts, INTERVAL '1 minute') GROUP BY window_start"""


@pytest.mark.parametrize(("threads", "batch_rows"), [(1, 1000), (2, 1), (3, 2)])
def test_unused_rows_are_counted_placed_and_kept(tailrace, write, tmp_path, threads, batch_rows):
    write("t.csv", LOG)
    done = tailrace.run(QUERY.format(delay=0), f"--threads={threads}", f"--set=batch_rows={batch_rows}")
    assert done.stdout.splitlines()[1:] == [f"2026-03-01 00:0{minute}:00,1" for minute in (0, 5, 6)]
    late, timeless, skipped = (line for line in done.stderr.splitlines() if "The first is at t.csv" in line)
    assert all(part in late for part in ["1 late row", "line 8", "line 7", "280 seconds"])
    assert all(part in timeless for part in ["1 row without a time", "line 9"])
    assert all(part in skipped for part in ["2 rows skipped", "line 10"])
    rejects = map(json.loads, (tmp_path / "rejects.jsonl").read_text().splitlines())
    assert sorted((row["line"], row["reason"], row["text"]) for row in rejects) == [
        (line, reason, LOG.splitlines()[line - 1])
        for line, reason in [(8, "late"), (9, "no_time"), (10, "error"), (11, "error")]
    ]


def test_the_suggested_delay_keeps_every_row(tailrace, write):
    write("t.csv", LOG)
    done = tailrace.run(QUERY.format(delay=280))
    assert "2026-03-01 00:00:00,2" in done.stdout
    assert "late" not in done.stderr


def test_each_file_has_its_own_watermark(tailrace, write):
    write("1.csv", "ts\n2026-03-01 09:00:00\n")
    write("2.csv", "ts\n2026-03-01 01:00:00\n")
    sql = "SELECT window_start, count(*) FROM TUMBLE('*.csv', ts, INTERVAL '1 hour') GROUP BY window_start"
    assert tailrace.lines(sql, "--set=watermark_delay=0 seconds") == ["2026-03-01 01:00:00,1", "2026-03-01 09:00:00,1"]


def test_a_failing_expression(tailrace, write):
    write("t.csv", "n\n5\n0\n2\n")
    sql = "SELECT sum(10 / n) AS total FROM 't.csv'"
    assert "division by zero" in tailrace.error(sql)
    done = tailrace.run("SET on_error = 'skip';" + sql)
    assert done.stdout == "total\n7\n"
    assert "1 row skipped. The first is at t.csv, line 3" in done.stderr


def test_rejects_never_replace_the_input(tailrace, write):
    path = write("t.csv", "n\n1\n")
    assert "rejects" in tailrace.error("CREATE TABLE t WITH (path = 't.csv', rejects = './t.csv'); SELECT * FROM t")
    assert path.read_text() == "n\n1\n"
