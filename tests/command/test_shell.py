"""`tailrace` with no command, on a terminal and on a pipe."""

import re

import pytest
from conftest import DEADLINE_SECONDS

PROMPT = "tailrace> "
UP = "\x1b[A"


@pytest.fixture
def shell(tailrace):
    shell = tailrace.terminal()
    shell.read_past(PROMPT)
    return shell


def enter(shell, keys, prompt=PROMPT):
    """Types an entry, and returns what is printed from when it starts to run until the next prompt."""
    shell.send(keys + "\r")
    # The editor turns bracketed paste off as it hands an entry over.
    shell.read_past("\x1b[?2004l")
    return shell.read_past(prompt)


def test_an_entry_runs_at_its_semicolon(shell):
    shell.send("SELECT 'a;\r")
    shell.read_past("\n")
    assert r"│ a;\nb │" in enter(shell, "b' AS text;")


def test_statements_say_what_they_did_and_an_error_ends_only_its_entry(shell):
    output = enter(shell, "CREATE TABLE t (a INT); INSERT INTO t VALUES (1), (2); SELECT b FROM t; DELETE FROM t;")
    assert 'CREATE TABLE\r\nINSERT 2\r\nerror: column "b" does not exist' in output
    assert "│ 2 │" in enter(shell, "SELECT count(*) AS n FROM t;")


def test_the_prompt_shows_a_transaction(shell):
    enter(shell, "BEGIN;", prompt="tailrace*> ")
    enter(shell, "SELECT 1 / 0;", prompt="tailrace!> ")
    assert "ROLLBACK" in enter(shell, "COMMIT;")


def test_tab_completes_keywords_tables_and_columns(shell):
    enter(shell, "CREATE TABLE travels AS SELECT 41 AS kilometres; CREATE TABLE other (kilograms INT);")
    assert "│ 42 │" in enter(shell, "sele\t 42 AS n FROM tr\t WHER\t kil\t = 41;")


def test_the_history_outlasts_the_shell_but_holds_no_password(tailrace, shell, tmp_path):
    enter(shell, "SELECT 6 * 7 AS n;")
    enter(shell, "SET 'jdbc.password' = 'hunter2';")
    shell.send("\x04")
    assert shell.wait(DEADLINE_SECONDS) == 0
    assert "hunter2" not in (tmp_path / ".tailrace_history").read_text()
    again = tailrace.terminal()
    again.read_past(PROMPT)
    assert "│ 42 │" in enter(again, UP)


def test_help_and_quit_need_no_semicolon(shell):
    assert "SUBSCRIBE" in enter(shell, "help")
    shell.send("quit\r")
    assert shell.wait(DEADLINE_SECONDS) == 0


def test_ctrl_c_cancels_the_statement_or_clears_the_entry(shell):
    enter(shell, "CREATE TABLE endless (n BIGINT) WITH (connector = 'generator', 'rows-per-second' = 10);")
    enter(shell, "SELECT n FROM endless; SELECT 'next' AS word;", prompt="├")
    shell.send("\x03")
    output = shell.read_past(PROMPT)
    assert "cancelled" in output
    assert "next" not in output
    shell.send("SELECT nonsense\x03")
    shell.read_past("\x1b[?2004l")
    shell.read_past(PROMPT)
    assert "│ 1 │" in enter(shell, "SELECT 1 AS n;")


def test_a_result_that_updates_is_drawn_in_place(shell, write):
    def cells(frame):
        return re.findall(r"│ (\w+) +│ +(\d+) │", frame)

    write("log.csv", "page\nb\n")
    enter(shell, "CREATE TABLE log (page TEXT) WITH (path = 'log.csv', follow = true);")
    frame = enter(shell, "SELECT page, count(*) AS n FROM log GROUP BY page;", prompt="\x1b[K1 row;")
    assert cells(frame) == [("b", "1")]
    write("log.csv", "b\na\n")
    frame = shell.read_past("\x1b[K2 rows;").rpartition("\x1b[?7l")[2]
    assert frame.startswith("\x1b[6A")
    assert cells(frame) == [("a", "1"), ("b", "2")]
    write("log.csv", "".join(f"c{number}\n" for number in range(100)))
    assert len(cells(shell.read_past("the first 18 of 102 rows").rpartition("\x1b[?7l")[2])) == 18
    shell.send("\x03")
    assert "cancelled" in shell.read_past(PROMPT)


def test_a_job_runs_on_until_the_shell_ends(shell, write):
    write("log.csv", "n\n")
    enter(shell, "CREATE TABLE log (n INT) WITH (path = 'log.csv', follow = true); CREATE TABLE t (n INT);")
    assert "job_id" in enter(shell, "INSERT INTO t SELECT n FROM log;")
    enter(shell, "SUBSCRIBE t;", prompt="0 rows;")
    shell.send("\x03")
    shell.read_past(PROMPT)
    write("log.csv", "7\n")
    assert "│ 7 │" in enter(shell, "SUBSCRIBE t;", prompt="1 row;")
    shell.send("\x03")
    shell.read_past(PROMPT)
    shell.send("\x04")
    assert shell.wait(DEADLINE_SECONDS) == 0


def test_a_piped_script_runs_as_with_run(tailrace):
    script = "CREATE TABLE t (a INT);\nINSERT INTO t VALUES (1);\nSELECT * FROM t"
    assert tailrace.call(stdin=script).stdout == "a\n1\n"
    assert "--> stdin:2:8" in tailrace.call(stdin="SELECT 1;\nSELECT b", status=1).stderr
