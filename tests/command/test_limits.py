"""Past a limit the refusal is clear; within it the input is read."""

import pytest


def test_line_length(tailrace, write):
    path = write("t.csv", "a,b\n1," + "x" * 3_000_000 + "\n")
    sql = "SELECT max(length(b)) FROM 't.csv'"
    assert tailrace.lines(sql) == ["3000000"]
    write("t.csv", b"2," + b"x" * 70_000_000 + b"\n")
    error = tailrace.error(sql)
    path.unlink()
    assert "limit of 64 MB" in error


def test_json_nesting(tailrace, write):
    for depth in (100, 200, 100_000):
        write(f"{depth}.jsonl", '{"a":' * depth + "1" + "}" * depth + "\n")
    assert tailrace.lines("SELECT count(a) FROM '100.jsonl'") == ["1"]
    for depth in (200, 100_000):
        assert "128 levels" in tailrace.error(f"SELECT count(a) FROM '{depth}.jsonl'")


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_column_count(tailrace, write, extension):
    for count in (10_000, 10_001):
        numbers = [str(n) for n in range(count)]
        if extension == "csv":
            write(f"{count}.csv", "c" + ",c".join(numbers) + "\n" + ",".join(numbers) + "\n")
        else:
            write(f"{count}.jsonl", "{" + ",".join(f'"c{n}":{n}' for n in numbers) + "}\n")
    assert tailrace.lines(f"SELECT c9999 FROM '10000.{extension}'") == ["9999"]
    assert "more than 10000" in tailrace.error(f"SELECT c9999 FROM '10001.{extension}'")


def test_sql_nesting(tailrace):
    assert tailrace.lines("SELECT " + "(" * 40 + "1" + ")" * 40) == ["1"]
    assert "100 levels" in tailrace.error("SELECT " + "(" * 10_000 + "1" + ")" * 10_000)


def test_windows_per_row(tailrace, write):
    write("t.csv", "ts\n2026-03-01 00:00:00\n")
    sql = "SELECT count(*) FROM HOP('t.csv', ts, INTERVAL '1 second', INTERVAL '100 days') GROUP BY window_start"
    assert "limit" in tailrace.error(sql)
