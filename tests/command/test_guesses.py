"""Input that invites a wrong guess gets the right one, a warning or an error; never silence."""

import pyarrow as pa
import pytest


def test_files_with_different_decimal_signs_are_refused(tailrace, write):
    write("1.csv", "k;x\na;1,5\n")
    write("2.csv", "k,x\nb,1.234\n")
    assert "decimal_separator" in tailrace.error("SELECT x FROM '*.csv'")


def test_a_column_with_both_decimal_signs_is_text_with_a_warning(tailrace, write):
    write("t.csv", "k;x\na;1,5\nb;2.5\n")
    done = tailrace.run("SELECT x FROM 't.csv'")
    assert done.stdout == 'x\n"1,5"\n2.5\n'
    assert "is read as TEXT" in done.stderr


def test_a_quoted_list_does_not_change_other_columns(tailrace, write):
    write("t.csv", 'lat,ids\n59.913,"1,2"\n10.752,"3,4"\n')
    assert "decimal_separator" in tailrace.error("SELECT lat FROM 't.csv'")


@pytest.mark.parametrize("first", ['{"a":', "[INFO] start"])
def test_a_broken_first_line_costs_only_itself(tailrace, write, first):
    write("t.jsonl", first + '\n{"a":2}\n{"a":3}\n')
    assert tailrace.lines("SELECT * FROM 't.jsonl'", "--set=on_error=skip") == ["2", "3"]


@pytest.mark.parametrize("first", ["alice,", "alice,NA", "city,2024"])
def test_a_doubtful_header_names_the_option(tailrace, write, first):
    write("t.csv", f"{first}\nbob,40\ncarl,5\n")
    assert "set the option header" in tailrace.run("SELECT count(*) FROM 't.csv'").stderr


def test_one_comma_makes_no_second_column(tailrace, write):
    write("t.csv", "name\nJohn Smith\nSmith, John\nAl\n")
    assert "line 3" in tailrace.error("SELECT * FROM 't.csv'")


def test_telephone_numbers_keep_their_plus(tailrace, write):
    write("t.csv", "phone,change\n+4712345678,+5\n")
    assert tailrace.lines("SELECT * FROM 't.csv'") == ["+4712345678,5"]


def test_a_folder_does_not_hide_a_column_in_silence(tailrace, write):
    write("in/k=folder/t.csv", "n,k\n1,cell\n")
    assert "taken from the folders" in tailrace.run("SELECT * FROM 'in'").stderr


def test_utf16_that_was_cut_short(tailrace, write):
    write("t.csv", "a,s\n1,Zürich\n".encode("utf-16")[:-3])
    assert "UTF-16" in tailrace.error("SELECT * FROM 't.csv'")


@pytest.mark.parametrize("encoding", ["utf-16le", "utf-16be"])
def test_utf16_with_no_mark_needs_its_option(tailrace, write, encoding):
    write("t.csv", "a,s\n1,Zürich\n".encode(encoding))
    assert "set the option encoding" in tailrace.error("SELECT * FROM 't.csv'")
    table = f"CREATE TABLE t WITH (path = 't.csv', encoding = '{encoding}');"
    assert tailrace.lines(f"{table} SELECT * FROM t") == ["1,Zürich"]


def test_utf32_is_refused(tailrace, write):
    write("t.csv", "a,s\n1,Zürich\n".encode("utf-32"))
    assert "UTF-32" in tailrace.error("SELECT * FROM 't.csv'")


def test_text_with_an_invalid_byte_is_utf8_only_if_the_table_says_so(tailrace, write):
    write("t.csv", "a,s\n1,Zürich\n2,Genève\n".encode() + b"3,\xff\n")
    assert "the text is not UTF-8" in tailrace.run("SELECT * FROM 't.csv'").stderr
    table = "CREATE TABLE t WITH (path = 't.csv', encoding = 'utf-8', on_error = 'skip');"
    assert tailrace.lines(f"{table} SELECT s FROM t") == ["Zürich", "Genève"]


def test_arrow_on_standard_input_is_not_taken_for_text(tailrace):
    sink, table = pa.BufferOutputStream(), pa.table({"n": [1, 2]})
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    _, errors = tailrace.start("SELECT sum(n) FROM stdin").communicate(sink.getvalue().to_pybytes(), timeout=60)
    assert b"this is Arrow" in errors


def test_a_hint_names_only_the_column_at_fault(tailrace, write):
    write("t.csv", "city,x\nOslo,1\nRome,about 2\n")
    error = tailrace.error("SELECT city, sum(x) FROM 't.csv' GROUP BY city")
    assert 'line 3 has "about 2"' in error
    assert 'column "city"' not in error


def test_a_nested_number_gets_its_unit(tailrace, write):
    write("t.json", '{"items": [{"at": {"ms": 1772323201000}}, {"at": {"ms": 1772323202000}}]}')
    items = "(SELECT item.at.ms FROM 't.json', UNNEST(items) AS item)"
    done = tailrace.run(f"SELECT window_start, count(*) FROM TUMBLE({items}, ms, INTERVAL '1 day') GROUP BY 1")
    assert done.stdout.splitlines()[1:] == ["2026-03-01 00:00:00,2"]
    assert "milliseconds" in done.stderr
