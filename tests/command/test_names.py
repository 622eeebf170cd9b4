"""Columns and the fields of a ROW match by name in every format, and the exact spelling comes first."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv, feather

NESTING = ["jsonl", "parquet", "arrow"]


@pytest.fixture
def save(tmp_path):
    def save(name, *rows):
        path = tmp_path / name
        if path.suffix == ".jsonl":
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            writers = {".csv": csv.write_csv, ".parquet": pq.write_table, ".arrow": feather.write_feather}
            writers[path.suffix](pa.Table.from_pylist(rows), path)

    return save


@pytest.mark.parametrize("kind", ["csv", *NESTING])
@pytest.mark.parametrize("row", [{"t": 1, "T": "x"}, {"T": "x", "t": 1}])
def test_the_exact_spelling_wins(tailrace, save, kind, row):
    save(f"a.{kind}", row)
    assert tailrace.lines(f"CREATE TABLE a (t INT) WITH (path = 'a.{kind}'); SELECT * FROM a") == ["1"]
    assert tailrace.lines(f"""SELECT "t", "T" FROM 'a.{kind}'""") == ["1,x"]


@pytest.mark.parametrize("kind", NESTING)
def test_the_exact_spelling_wins_at_any_depth(tailrace, save, kind):
    save(f"a.{kind}", {"r": {"t": 1, "T": 2}, "l": [{"T": "x", "t": 3}]})
    table = f"CREATE TABLE a (r ROW<t INT>, l ARRAY<ROW<t INT>>) WITH (path = 'a.{kind}')"
    assert tailrace.objects(f"{table}; SELECT * FROM a") == [{"r": {"t": 1}, "l": [{"t": 3}]}]
    assert tailrace.lines(f"""SELECT r."t", r."T", l[1]."T" FROM 'a.{kind}'""") == ["1,2,x"]


@pytest.mark.parametrize("kind", ["csv", *NESTING])
def test_a_column_does_not_take_the_values_of_its_twin(tailrace, save, kind):
    save(f"1.{kind}", {"t": 1})
    save(f"2.{kind}", {"T": 2, "t": 3})
    assert tailrace.objects(f"SELECT * FROM '*.{kind}'") == [{"t": 1, "T": None}, {"t": 3, "T": 2}]


@pytest.mark.parametrize("kind", ["csv", *NESTING])
def test_two_inexact_spellings_are_ambiguous(tailrace, save, kind):
    save(f"a.{kind}", {"Id": 1, "ID": 2})
    assert '"Id" or "ID"' in tailrace.error(f"CREATE TABLE a (id INT) WITH (path = 'a.{kind}'); SELECT * FROM a")


def test_a_json_key_in_another_case_counts_unless_it_is_known_to_be_another(tailrace, save):
    sql = "CREATE TABLE a (p INT) WITH (path = 'a.jsonl'); SELECT * FROM a"
    save("a.jsonl", {"p": 1}, {"P": 2})
    assert tailrace.lines(sql) == ["1", "2"]
    save("a.jsonl", {"p": 1, "P": 9}, {"P": 2})
    assert tailrace.lines(sql) == ["1", ""]


def test_twins_that_the_sample_missed(tailrace):
    text = '{"p": 1}\n' * 30_000 + '{"p": 2, "P": 9}\n{"P": "x", "p": 3}\n'
    sql = "CREATE TABLE a (p INT) WITH (path = '-'); SELECT p FROM a WHERE p > 1"
    assert tailrace.lines(sql, stdin=text) == ["2", "3"]


def test_a_folder_hides_only_the_column_with_its_spelling(tailrace, write):
    write("in/t=1/a.csv", "t,T\n5,6\n")
    assert tailrace.objects("SELECT * FROM 'in'") == [{"T": 6, "t": 1}]
    write("other/day=1/a.jsonl", '{"n": 5, "Day": 1}')
    assert tailrace.objects("SELECT * FROM 'other'") == [{"n": 5, "day": 1}]


@pytest.mark.parametrize("kind", NESTING)
def test_the_fields_of_a_row_match_by_name_across_files(tailrace, save, kind):
    save(f"1.{kind}", {"at": {"lat": 1, "lon": 2}, "path": [{"lat": 1, "lon": 2}]})
    save(f"2.{kind}", {"at": {"lon": 4.5, "alt": 9, "lat": 3}, "path": [{"lon": 4, "lat": 3}]})
    expected = ["1,2.0,1", "3,4.5,3"]
    query = "SELECT t.at.lat, t.at.lon, t.path[1].lat FROM {} t"
    assert tailrace.lines(query.format(f"'*.{kind}'")) == expected
    assert tailrace.lines(query.format(f"(SELECT * FROM '1.{kind}' UNION ALL SELECT * FROM '2.{kind}')")) == expected
    columns = "at ROW<lon DOUBLE, LAT INT>, path ARRAY<ROW<lat INT>>"
    assert tailrace.lines(f"CREATE TABLE d ({columns}) WITH (path = '*.{kind}'); {query.format('d')}") == expected


def test_a_row_is_inserted_and_cast_by_name(tailrace, save):
    save("a.jsonl", {"at": {"lon": 2, "lat": 1}})
    sql = "CREATE TABLE s (at ROW<lat INT, lon INT>); INSERT INTO s SELECT * FROM 'a.jsonl'; SELECT * FROM s"
    assert tailrace.objects(sql) == [{"at": {"lat": 1, "lon": 2}}]
    assert "cannot convert" in tailrace.error("SELECT CAST(a.at AS ROW<lat INT, x INT>) FROM 'a.jsonl' a")


def test_a_declared_row_with_none_of_the_stored_fields_is_refused(tailrace, save):
    save("a.parquet", {"at": {"lat": 1, "lon": 2}})
    sql = "CREATE TABLE a (at ROW<x INT, y INT>) WITH (path = 'a.parquet'); SELECT * FROM a"
    assert "it has lat, lon" in tailrace.error(sql)
