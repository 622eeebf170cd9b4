"""JSON as lines, as an array and as one document."""

import json

import pytest

ROWS = [
    {"id": 1, "note": 'a "}],\n\\ é 😀', "user": {"name": "Ann", "age": 30}, "tags": ["x", "y"]},
    {"id": 2, "note": None, "user": None, "tags": []},
]
LAYOUTS = {
    "lines": "".join(json.dumps(row) + "\n" for row in ROWS),
    "crlf and blank lines": "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2),
    "byte-order mark": json.dumps(ROWS).encode("utf-8-sig"),
    "utf-16": json.dumps(ROWS, ensure_ascii=False).encode("utf-16"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tailrace, write, layout):
    write("t.json", LAYOUTS[layout])
    assert tailrace.objects("SELECT * FROM 't.json'") == ROWS


def test_one_document_is_one_row(tailrace, write):
    write("t.json", json.dumps(ROWS[0], indent=2))
    assert tailrace.objects("SELECT * FROM 't.json'") == ROWS[:1]


def test_nested_values(tailrace, write):
    write("t.json", LAYOUTS["lines"])
    sql = "SELECT t.user.age + 1, tag FROM 't.json' t CROSS JOIN UNNEST(tags) AS u (tag)"
    assert tailrace.lines(sql) == ["31,x", "31,y"]


def test_fields_match_by_name(tailrace, write):
    write("t.jsonl", '{"b": "x", "other": {"a": 9}, "a": 1}\n{"a": 2}\n')
    assert tailrace.lines("CREATE TABLE t (a INT, b TEXT) WITH (path = 't.jsonl'); SELECT * FROM t") == ["1,x", "2,"]


@pytest.mark.parametrize("threads", [1, 3])
def test_a_large_array(tailrace, write, threads):
    rows = [{"id": i, "note": '"},{\n' * (i % 9)} for i in range(20_000)]
    write("t.json", json.dumps(rows, indent=1))
    assert tailrace.objects("SELECT * FROM 't.json'", f"--threads={threads}") == rows


@pytest.mark.parametrize(
    "line", ['{"a":', '{"a": 2,}', '{"a": 2} junk', '{"a": 2, "b": tru}', '{"a": 2, "b": "x}', "2", '{"a": "x"}']
)
def test_a_broken_line_costs_only_itself(tailrace, write, line):
    write("t.jsonl", f'{{"a": 1}}\n{line}\n{{"a": 3}}\n')
    sql = "CREATE TABLE t (a INT) WITH (path = 't.jsonl'); SELECT * FROM t"
    assert "t.jsonl, line 2" in tailrace.error(sql)
    assert tailrace.lines(sql, "--set=on_error=skip") == ["1", "3"]


@pytest.mark.parametrize("text", ['[{"a": 1}', '[{"a": 1},', '[{"a": 1}, {"a"'])
def test_an_array_that_was_cut_short(tailrace, write, text):
    write("t.json", text)
    assert "t.json" in tailrace.error("SELECT sum(a) FROM 't.json'")


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("NaN", "NaN"),
        ("Infinity", "Infinity"),
        ("-Infinity", "-Infinity"),
        ("007", "007"),
        (r'"a\ud800b"', "a\ufffdb"),
        (r'"\ude00\ud83d\ude00"', "\ufffd😀"),
        ('"a\tb"', "a\tb"),
        *((broken, None) for broken in ["nan", "+1", "1.", ".5", "'a'", r'"\x41"', r'"\u12"']),
    ],
)
def test_json_value_reads_what_a_file_may_hold(tailrace, write, written, value):
    write("t.jsonl", f'{{"a": {written}, "b": 1}}\n')
    tables = """CREATE TABLE parsed (a TEXT, b TEXT) WITH (path = 't.jsonl', on_error = 'skip');
        CREATE TABLE lines (line TEXT) WITH (path = 't.jsonl', format = 'raw');"""
    wanted = [{"a": value, "b": "1"}] if value else []
    assert tailrace.objects(tables + "SELECT * FROM parsed") == wanted
    calls = "SELECT json_value(line, '$.a') AS a, json_value(line, '$.b') AS b FROM lines"
    assert tailrace.objects(tables + calls) == (wanted or [{"a": None, "b": None}])
    assert tailrace.objects(tables + "SELECT json_value(line, '$.a') AS a FROM lines") == [{"a": value}]


@pytest.mark.parametrize("levels", [128, 129, 100_000])
def test_json_value_and_files_stop_at_the_same_depth(tailrace, write, levels):
    write("t.jsonl", '{"b": 1, "a": ' + "[" * (levels - 1) + "2" + "]" * (levels - 1) + "}\n")
    tables = """CREATE TABLE parsed (b INT) WITH (path = 't.jsonl', on_error = 'skip');
        CREATE TABLE lines (line TEXT) WITH (path = 't.jsonl', format = 'raw');"""
    deepest = "$.a" + "[0]" * (levels - 1)
    write("calls.sql", f"{tables} SELECT json_value(line, '$.b'), json_value(line, '{deepest}') FROM lines")
    assert tailrace.call("run", "calls.sql").stdout.splitlines()[1:] == ["1,2" if levels == 128 else ","]
    assert tailrace.lines(tables + "SELECT b FROM parsed") == (["1"] if levels == 128 else [])
