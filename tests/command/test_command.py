"""Arguments, exit statuses, pipes and the terminal."""

import fcntl
import os
import pty
import select
import signal
import struct
import termios

import pytest

ENDLESS = "CREATE TABLE g (n INT) WITH (connector = 'generator', 'rows-per-second' = '100'); SELECT * FROM g"


def test_a_script_file(tailrace, write):
    write("t.csv", "n\n1\n2\n")
    write("sql/job.sql", "-- Paths start at the working directory.\nSELECT sum(n) AS total FROM 't.csv';\n")
    done = tailrace.call("run", "sql/job.sql")
    assert done.stdout == "total\n3\n"
    assert done.stderr.startswith("rows: 2 in, 1 out")
    assert done.stderr.count("\n") == 1


def test_a_script_is_parsed_before_any_of_it_runs(tailrace, write, tmp_path):
    write("job.sql", "COPY (SELECT 1) TO 'out.csv';\nSELEC 2;")
    assert "job.sql:2:1" in tailrace.call("run", "job.sql", status=1).stderr
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize(
    "argument", ["--threads=0", "--format=xml", "--set=batch_rows", "--set=batch_rows=0", "--set=nope=1", "job.sql"]
)
def test_wrong_usage(tailrace, argument):
    assert tailrace.run("SELECT 1", argument, status=2).stdout == ""


@pytest.mark.parametrize(
    ("sql", "nearest"),
    [
        ("SELECT citty FROM 't.csv'", "city"),
        ("SET on_eror = 'skip'", "on_error"),
        ("CREATE TABLE t WITH (path = 't.csv', delimeter = ',')", "delimiter"),
    ],
)
def test_a_misspelt_name_gets_the_nearest(tailrace, write, sql, nearest):
    write("t.csv", "city,n\nOslo,1\n")
    assert f'did you mean "{nearest}"' in tailrace.error(sql)


def test_options_read_the_environment(tailrace, write):
    write("t.csv", "n\n1\n")
    sql = "CREATE TABLE t WITH (path = '{{ INPUT }}'); SELECT * FROM t"
    assert tailrace.lines(sql, env={"INPUT": "t.csv"}) == ["1"]
    assert "INPUT" in tailrace.error(sql, env={})


def test_a_closed_pipe_ends_the_run_quietly(tailrace):
    reader, writer = os.pipe()
    os.close(reader)
    run = tailrace.start(ENDLESS, stdout=writer)
    os.close(writer)
    assert run.finish() == ("", "")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error(tailrace):
    with open("/dev/full", "wb") as full:
        assert "cannot write" in tailrace.start("SELECT 1", stdout=full).finish(status=1)[1]


def test_a_terminal_gets_a_table_and_progress(tailrace):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    shown = bytearray()

    def shows(text):
        while select.select([screen], [], [], 0)[0]:
            shown.extend(os.read(screen, 4096))
        return text.encode() in shown

    try:
        run = tailrace.start(ENDLESS, stdout=terminal, stderr=terminal, env={"TERM": "xterm"})
        run.until(lambda: shows("┌") and shows("rows: "))
        run.send_signal(signal.SIGINT)
        run.until(lambda: run.poll() is not None or shows("stopped"))
        run.finish()
        assert shows("┘")
    finally:
        os.close(screen)
        os.close(terminal)
