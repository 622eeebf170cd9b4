"""CSV as people save it gives the clean file's rows, or an error that names the cure."""

import pytest

HEADER = "ts,day,n,x,ok,city\n"
BODY = "2026-03-13 08:15:00,2026-02-27,1,1234.5,true,Zürich\n2026-03-01 20:00:00,2026-02-01,-20,0.25,false,Köln\n"
CLEAN = HEADER + BODY
DECLARED = "(ts TIMESTAMP, day DATE, n INT, x DOUBLE, ok BOOLEAN, city TEXT)"
SPELLINGS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no last newline": CLEAN.rstrip(),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "title": "Readings for March\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,,,\n"),
    "padded header": " TS , Day ,N,X,OK,City\n" + BODY,
    "iso times": CLEAN.replace(" ", "T"),
    "day first": CLEAN.replace("2026-03-13", "13/03/2026").replace("2026-03-01", "01/03/2026"),
    "month first": CLEAN.replace("2026-03-13", "03/13/2026").replace("2026-03-01", "03/01/2026"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16 le": ("\ufeff" + CLEAN).encode("utf-16-le"),
    "utf-16 be": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "latin-1": CLEAN.encode("latin-1"),
}


@pytest.mark.parametrize("columns", ["", DECLARED], ids=["inferred", "declared"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_the_clean_rows(tailrace, write, spelling, columns):
    write("t.csv", SPELLINGS[spelling])
    sql = f"CREATE TABLE t {columns} WITH (path = 't.csv'); SELECT ts, day, n + 0, x + 0, ok AND true, city FROM t"
    assert tailrace.lines(sql) == BODY.splitlines()


@pytest.mark.parametrize(
    ("cell", "option", "value", "read"),
    [
        ("1,234", "decimal_separator", ",", "1.234"),
        ("1.234", "decimal_separator", ".", "1.234"),
        ("01/02/2026 08:00", "timestamp_format", "%d/%m/%Y %H:%M", "2026-02-01 08:00:00"),
        ("01/02/2026 08:00", "timestamp_format", "%m/%d/%Y %H:%M", "2026-01-02 08:00:00"),
    ],
)
def test_an_ambiguous_value_names_the_option_that_settles_it(tailrace, write, cell, option, value, read):
    write("t.csv", f"v;k\n{cell};a\n")
    assert option in tailrace.error("SELECT v FROM 't.csv'")
    assert tailrace.lines(f"CREATE TABLE t WITH (path = 't.csv', {option} = '{value}'); SELECT v FROM t") == [read]


def test_nulls_and_codes(tailrace, write):
    write("t.csv", 'n,s,code\n1,,007\nNA,"",010\nNULL,NA,1\n\\N,NULL,2\n')
    assert [tuple(row.values()) for row in tailrace.objects("SELECT * FROM 't.csv'")] == [
        (1, None, "007"),
        (None, "", "010"),
        (None, "NA", "1"),
        (None, "NULL", "2"),
    ]


@pytest.mark.parametrize(
    ("text", "options"),
    [("B,extra,a\nx,0,1\n", ""), ("1,x\n", ""), ("p,q\n1,x\n", ", header = true")],
    ids=["by name", "by position", "another header"],
)
def test_declared_columns_find_their_cells(tailrace, write, text, options):
    write("t.csv", text)
    assert tailrace.lines(f"CREATE TABLE t (a INT, b TEXT) WITH (path = 't.csv'{options}); SELECT * FROM t") == ["1,x"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("3", "has 1 cell"),
        ("3,y,z", "has 3 cells"),
        ('3,"y', "never closed"),
        ('3,"y"z', "follows a closing quote"),
        ("3.5,y", "a DOUBLE"),
        ("3000000000,y", "a BIGINT"),
    ],
)
def test_a_bad_row_is_an_error_with_its_line(tailrace, write, row, message):
    write("t.csv", f"a,b\n1,x\n{row}\n2,x\n")
    error = tailrace.error("CREATE TABLE t (a INT, b TEXT) WITH (path = 't.csv'); SELECT * FROM t")
    assert message in error
    assert "t.csv, line 3" in error


@pytest.mark.parametrize(("threads", "batch_rows"), [(1, 100_000), (2, 7), (2, 1000), (4, 100_000)])
def test_quoted_newlines_across_morsels(tailrace, write, threads, batch_rows):
    notes = [f'{i},"looks like a row"\n{i},x' + "\n" * (i % 3) + "." * (i % 90) for i in range(20_000)]
    quoted = (note.replace('"', '""') for note in notes)
    path = write("t.csv", "id,note\n" + "".join(f'{i},"{note}"\n' for i, note in enumerate(quoted)))
    assert path.stat().st_size > 1 << 20
    hints = (f"--threads={threads}", f"--set=batch_rows={batch_rows}")
    assert tailrace.objects("SELECT * FROM 't.csv'", *hints) == [{"id": i, "note": n} for i, n in enumerate(notes)]

    line = path.read_text().count("\n") + 1
    write("t.csv", "1,2,3\n")
    assert f"t.csv, line {line}" in tailrace.error("SELECT max(id) FROM 't.csv'", *hints)


@pytest.mark.parametrize("zeros", ["", "000", "000000", "000000000"])
def test_the_unit_of_a_numeric_time_is_inferred_and_reported(tailrace, write, zeros):
    write("t.csv", f"ts\n1772366400{zeros}\n")
    done = tailrace.run("CREATE TABLE t (ts TIMESTAMP) WITH (path = 't.csv'); SELECT * FROM t")
    assert done.stdout == "ts\n2026-03-01 12:00:00\n"
    assert "timestamp_unit" in done.stderr


def test_raw_lines(tailrace, write):
    write("t.log", 'GET "/a", 200\r\nPUT /b 404')
    sql = "CREATE TABLE t (line TEXT) WITH (path = 't.log', format = 'raw'); SELECT * FROM t"
    assert tailrace.objects(sql) == [{"line": 'GET "/a", 200'}, {"line": "PUT /b 404"}]
