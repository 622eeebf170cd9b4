"""CSV with other quotes, escapes, comments and NULLs is read right, and our own reads back."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

TEXTS = [
    "",
    " a ",
    'say "hi"',
    "it's",
    "a,b;c|d\te",
    "two\nlines\r\n",
    "# no comment",
    "NULL",
    "\\N",
    "C:\\new\\",
    '\\"',
]
DIALECTS = [
    "",
    ", delimiter = ';'",
    ", quote = ''''",
    ", escape = '\\'",
    ", comment = '#'",
    ", null = 'NULL'",
    ", 'csv.escape-character' = '\\', 'csv.null-literal' = '\\N', 'csv.allow-comments' = 'true'",
    ", 'csv.field-delimiter' = U&'\\0001', 'csv.quote-character' = '|'",
    ", quote = '', escape = '\\', null = '\\N', comment = '#'",
]


def rows(tailrace, sql, *arguments):
    return [tuple(row.values()) for row in tailrace.objects(sql, *arguments)]


@pytest.mark.parametrize("options", DIALECTS)
def test_what_is_written_reads_back(tailrace, tmp_path, options):
    values = [(None, None), *((text, n) for n, text in enumerate(TEXTS)), ("", None), (None, None)]
    pq.write_table(pa.table({"s": [s for s, _ in values], "n": [n for _, n in values]}), tmp_path / "t.parquet")
    tailrace.run(f"COPY (SELECT * FROM 't.parquet') TO 't.csv' (format 'csv'{options})")
    sql = f"CREATE TABLE t WITH (path = 't.csv'{options}); SELECT * FROM t"
    assert rows(tailrace, sql) == rows(tailrace, sql, "--set=batch_rows=1") == values


@pytest.mark.parametrize("header", ["true", "false"])
@pytest.mark.parametrize("values", [[None, "a;b", None, "c;d", None], [None, None]])
def test_a_lone_column_reads_back_with_its_nulls(tailrace, tmp_path, values, header):
    pq.write_table(pa.table({"s": pa.array(values, pa.string())}), tmp_path / "t.parquet")
    tailrace.run(f"COPY (SELECT * FROM 't.parquet') TO 't.csv' (header {header})")
    sql = "CREATE TABLE t (s TEXT) WITH (path = 't.csv'); SELECT * FROM t"
    assert rows(tailrace, sql) == [(value,) for value in values]


@pytest.mark.parametrize(
    ("value", "options", "message"),
    [("'a,b'", "quote ''", "with no quote"), ("-999", "null '-999'", "would read back as NULL")],
)
def test_a_value_that_would_not_read_back_is_refused(tailrace, tmp_path, value, options, message):
    assert message in tailrace.error(f"COPY (SELECT {value} AS v) TO 't.csv' ({options})")
    assert not (tmp_path / "t.csv").exists()


def test_a_lone_column_with_spaces_reads_back(tailrace):
    sql = """COPY (SELECT 'Room 1' AS "room name") TO 't.csv'; SELECT * FROM 't.csv'"""
    assert tailrace.objects(sql) == [{"room name": "Room 1"}]


def test_rows_and_arrays_read_back_if_they_are_declared(tailrace, write):
    objects = [{"r": {"s": 'a,"b"', "n": 1}, "a": [1, None]}, {"r": None, "a": []}, {"r": None, "a": None}]
    write("t.json", json.dumps(objects))
    tailrace.run("COPY (SELECT * FROM 't.json') TO 't.csv'")
    write("t.csv", '{},[3]x\n,"[4,5]"\n')
    sql = "CREATE TABLE t (r ROW<s TEXT, n INT>, a ARRAY<INT>) WITH (path = 't.csv'); SELECT * FROM t"
    assert 'line 5, column "a"' in tailrace.error(sql)
    assert tailrace.objects(sql, "--set=on_error=skip") == [*objects, {"r": None, "a": [4, 5]}]


def test_an_empty_log_leaves_the_format_to_the_next(tailrace, write):
    write("a.log", "")
    write("b.log", '{"n": 1}\n')
    assert tailrace.objects("SELECT * FROM '*.log'") == [{"n": 1}]


def test_the_empty_rows_of_a_spreadsheet_are_left_out_with_a_warning(tailrace, write):
    write("t.csv", "a,b\r\n1,x\r\n,\r\n")
    done = tailrace.run("SELECT count(*) AS n FROM 't.csv'")
    assert done.stdout == "n\n1\n"
    assert "skip_empty_rows" in done.stderr
    sql = "CREATE TABLE t WITH (path = 't.csv', skip_empty_rows = false); SELECT * FROM t"
    assert rows(tailrace, sql) == [(1, "x"), (None, None)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('n,s\n1,"5\\" nail, bent"\n2,"a\\\\"\n3,C:\\\\x\n', [(1, '5" nail, bent'), (2, "a\\"), (3, "C:\\\\x")]),
        ('n,s\n1,"C:\\"\n2,"a ""b"""\n', [(1, "C:\\"), (2, 'a "b"')]),
        ('# by "Al\n# at 5, or so\nn,s\n1,a\n#\n2,"b\n# c"\n# end', [(1, "a"), (2, "b\n# c")]),
        ("s,n\n#fff,1\n#000,2\n", [("#fff", 1), ("#000", 2)]),
        ("# colours\ns,n\n#fff,1\nred,2\n", [("#fff", 1), ("red", 2)]),
        ("# by Al, today\nn,m\n1,2\n# 3,4\n", [(1, 2)]),
        ("# one column\nn\n1\n# more\n2\n", [(1,), (2,)]),
        ("# from Excel\nn,m\n1,2\n#N/A,4\n", [("1", 2), ("#N/A", 4)]),
        ('n\ts\n1\t"Blue\n2\t12"\n3\t"Heroes" live\n', [(1, '"Blue'), (2, '12"'), (3, '"Heroes" live')]),
        ('n\ts\n1\t"two\nlines"\n', [(1, "two\nlines")]),
        ("s,n\n,\nx,\ny,1\n", [(None, None), ("x", None), ("y", 1)]),
        ("tag\n#rust\nsql\n", [("#rust",), ("sql",)]),
    ],
)
def test_quotes_escapes_and_comments_are_inferred_only_where_they_are_needed(tailrace, write, text, expected):
    write("t.csv", text)
    assert rows(tailrace, "SELECT * FROM 't.csv'") == expected


def test_a_comment_that_could_be_a_row_needs_the_option(tailrace, write):
    write("t.csv", "s,n\n#fff,1\n# note\nred,2\n")
    assert "comment = '#'" in tailrace.error("SELECT * FROM 't.csv'")
    assert rows(tailrace, "CREATE TABLE t WITH (path = 't.csv', comment = '#'); SELECT * FROM t") == [("red", 2)]


@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        ("null = '-9'", 'n,s\n-9,-9\n"-9","-9"\n1,\n', [(None, None), (None, "-9"), (1, "")]),
        ("quote = '', delimiter = '\\t'", 'n\ts\n1\t"a\n2\tb"\n', [(1, '"a'), (2, 'b"')]),
        ("escape = '\\'", 'n,s\n1,"C:\\tmp\\""\n', [(1, 'C:\\tmp"')]),
        ("'csv.escape-character' = '\\'", "n,s\n1,a\\,b\\tc\\\nd\n2,\\ \n", [(1, "a,b\tc\nd"), (2, " ")]),
        ("'csv.ignore-first-line' = 'true'", "s,n\n1,a\n", [(1, "a")]),
    ],
)
def test_options_say_how_a_file_is_spelt(tailrace, write, options, text, expected):
    write("t.csv", text)
    assert (
        rows(tailrace, f"CREATE TABLE t (n INT, s TEXT) WITH (path = 't.csv', {options}); SELECT * FROM t") == expected
    )


def test_escapes_and_comments_across_morsels(tailrace, write):
    records = (f'# it\'s "{n}\n{n},a\\\n{n}\\,"\n{n},"\\"\n#"\n' for n in range(12_000))
    assert write("t.csv", "n,s\n" + "".join(records)).stat().st_size > 1 << 18
    sql = "CREATE TABLE t WITH (path = 't.csv', 'csv.escape-character' = '\\', comment = '#'); SELECT * FROM t"
    expected = [row for n in range(12_000) for row in [(n, f'a\n{n},"'), (n, '"\n#')]]
    assert rows(tailrace, sql, "--set=batch_rows=500", "--threads=2") == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("app.log", "starting up\nready\n"),
        ("app.log.1", "2026-03-01 12:00:00,123 INFO start\n2026-03-01 12:00:01,500 WARN slow\n"),
        ("app.log", "{main} started\n[] ready\n"),
        ("app.log", "INFO|main|started\nWARN|db|slow, again\n"),
        ("messages", "Mar  1 12:00:00 host sshd[7]: hello\nMar  1 12:00:05 host cron[9]: job, done\n"),
    ],
)
def test_a_plain_log_is_read_as_lines(tailrace, write, name, text):
    write(name, text)
    assert tailrace.objects(f"SELECT * FROM '{name}'") == [{"line": line} for line in text.splitlines()]


@pytest.mark.parametrize("text", ["n,s\n1,a\n", '{"n": 1, "s": "a"}\n'])
def test_a_log_that_is_plainly_a_table_is_one(tailrace, write, text):
    write("app.log", text)
    assert tailrace.objects("SELECT * FROM 'app.log'") == [{"n": 1, "s": "a"}]
