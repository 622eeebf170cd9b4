"""The types of Parquet that Arrow has none for, or that SQL has none for."""

import struct
import uuid
from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

ID = uuid.UUID("f81d4fae-7dec-11d0-a765-00a0c91e6bf6")


@pytest.mark.parametrize("has_dictionary", [True, False])
def test_int96_reaches_every_year(tailrace, tmp_path, has_dictionary):
    times = [datetime(9999, 12, 31, 23, 59, 59, 999999), datetime(1, 1, 1), None]
    table = pa.table({"ts": times, "rows": [[{"ts": time}] for time in times]})
    options = {"use_deprecated_int96_timestamps": True, "use_dictionary": has_dictionary}
    pq.write_table(table, tmp_path / "t.parquet", **options)
    shown = ["9999-12-31 23:59:59.999999", "0001-01-01 00:00:00", None]
    assert tailrace.objects("SELECT * FROM 't.parquet'") == [{"ts": ts, "rows": [{"ts": ts}]} for ts in shown]
    sql = "CREATE TABLE t (ts TIMESTAMP(9)) WITH (path = 't.parquet'); SELECT * FROM t"
    assert 't.parquet, row 1, column "ts"' in tailrace.error(sql)


def test_int96_keeps_the_zone_that_arrow_has_noted(tailrace, tmp_path):
    table = pa.table({"ts": pa.array([0], pa.timestamp("us", "Asia/Tokyo"))})
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    assert tailrace.lines("SELECT * FROM 't.parquet'") == ["1970-01-01 00:00:00+00:00"]


def test_int96_has_its_nanoseconds_if_they_are_declared(tailrace, tmp_path):
    table = pa.table({"ts": pa.array([10**9 + 1], pa.timestamp("ns"))})
    pq.write_table(table, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    sql = "CREATE TABLE t (ts TIMESTAMP(9)) WITH (path = 't.parquet'); SELECT * FROM t"
    assert tailrace.lines(sql) == ["1970-01-01 00:00:01.000000001"]


def test_intervals_are_written_as_the_format_says_and_read_back(tailrace, tmp_path):
    values = "(INTERVAL '14 months 3 days 4.5 seconds'), (NULL), (INTERVAL '2400 hours')"
    tailrace.run(f"COPY (SELECT i, ARRAY[i] AS a FROM (VALUES {values}) AS t (i)) TO 't.parquet'")
    stored = pq.ParquetFile(tmp_path / "t.parquet")
    assert stored.schema.column(0).converted_type == "INTERVAL"
    assert stored.read()["i"].to_pylist() == [struct.pack("<3I", 14, 3, 4500), None, struct.pack("<3I", 0, 100, 0)]
    shown = ["1 year 2 mons 3 days 00:00:04.5", None, "100 days"]
    assert tailrace.objects("SELECT * FROM 't.parquet'") == [{"i": i, "a": [i]} for i in shown]


@pytest.mark.parametrize("interval", ["-1 day", "0.0001 seconds"])
def test_an_interval_that_parquet_cannot_hold_is_refused(tailrace, interval):
    assert "cast it to TEXT" in tailrace.error(f"COPY (SELECT INTERVAL '{interval}' AS i) TO 't.parquet'")


@pytest.mark.parametrize("name", ["t.parquet", "t.arrow"])
def test_a_uuid_equals_its_text(tailrace, tmp_path, name):
    ids = pa.array([ID.bytes, None], pa.uuid())
    table = pa.table({"id": ids, "r": pa.StructArray.from_arrays([ids], ["id"])})
    (pq.write_table if name == "t.parquet" else feather.write_feather)(table, tmp_path / name)
    assert tailrace.objects(f"SELECT * FROM '{name}' WHERE id = '{ID}'") == [{"id": str(ID), "r": {"id": str(ID)}}]
    sql = f"CREATE TABLE t (id BYTES) WITH (path = '{name}'); SELECT * FROM t"
    assert tailrace.lines(sql) == ["\\x" + ID.hex, ""]


def test_a_map_is_json(tailrace, tmp_path):
    names = pa.array([[('a"b', [1, None]), ("c", None)], [], None], pa.map_(pa.string(), pa.large_list(pa.uint8())))
    numbers = pa.array([[(1, "x")], None, None], pa.map_(pa.int32(), pa.string()))
    pq.write_table(pa.table({"m": names, "n": numbers}), tmp_path / "t.parquet")
    expected = [{"m": {'a"b': [1, None], "c": None}, "n": {"1": "x"}}, {"m": {}, "n": None}, {"m": None, "n": None}]
    assert tailrace.objects("SELECT * FROM 't.parquet'") == expected
    sql = "CREATE TABLE t (m TEXT) WITH (path = 't.parquet'); SELECT m FROM t LIMIT 1"
    assert tailrace.objects(sql) == [{"m": '{"a\\"b":[1,null],"c":null}'}]
    assert tailrace.lines("""SELECT json_value(CAST(n AS TEXT), '$."1"') FROM 't.parquet' LIMIT 1""") == ["x"]


def test_a_decimal_with_more_than_38_digits(tailrace, tmp_path):
    values = [Decimal("12.5"), Decimal("-123456789012345678901234567890.25")]
    pq.write_table(pa.table({"d": pa.array(values, pa.decimal256(76, 38))}), tmp_path / "t.parquet")
    done = tailrace.run("SELECT d FROM 't.parquet'")
    assert [float(line) for line in done.stdout.split()[1:]] == [float(value) for value in values]
    assert "is read as DOUBLE" in done.stderr
    sql = "CREATE TABLE t (d {}) WITH (path = 't.parquet'); SELECT * FROM t"
    for exact in ("DECIMAL(38, 2)", "TEXT"):
        assert [Decimal(line) for line in tailrace.lines(sql.format(exact))] == values
    assert 'row 2, column "d"' in tailrace.error(sql.format("DECIMAL(10, 2)"))


def test_a_nested_value_that_does_not_fit_costs_only_its_row(tailrace, tmp_path):
    pq.write_table(pa.table({"a": [[{"n": 1}], [], [{"n": 2}, {"n": 300}], None]}), tmp_path / "t.parquet")
    sql = "CREATE TABLE t (a ARRAY<ROW<n TINYINT>>) WITH (path = 't.parquet'); SELECT * FROM t"
    assert 'row 3, column "a"' in tailrace.error(sql)
    assert tailrace.objects(sql, "--set=on_error=skip") == [{"a": [{"n": 1}]}, {"a": []}, {"a": None}]


def test_a_file_that_the_sample_missed_is_not_rounded_to_the_inferred_type(tailrace, tmp_path):
    for n in range(60):
        price = pa.array([Decimal("1.2345") if n == 1 else Decimal("1.25")])
        pq.write_table(pa.table({"price": price}), tmp_path / f"{n:02}.parquet")
    assert "01.parquet, row 1" in tailrace.error("SELECT sum(price) FROM '*.parquet'")


@pytest.mark.parametrize(
    ("written", "flawed"),
    [
        # In Thrift, the file's count of 3 rows, before its list of one row group.
        (b"\x16\x06\x19\x1c\x19", b"\x16\x00\x19\x1c\x19"),
        # The offset of a column's data page, and then no dictionary at 0, and Dremio's list of one struct in field 15.
        (b"\x26\x08\x49\x1c", b"\x26\x08\x26\x00\x49\x1c\x00\x09\x1a\x1c"),
    ],
)
def test_a_footer_with_a_known_flaw_of_its_writer(tailrace, tmp_path, written, flawed):
    path = tmp_path / "t.parquet"
    pq.write_table(pa.table({"n": [1, 2, 4]}), path, use_dictionary=False, write_statistics=False, store_schema=False)
    content = path.read_bytes()
    assert content.count(written) == 1
    length = struct.unpack("<I", content[-8:-4])[0] + len(flawed) - len(written)
    path.write_bytes(content.replace(written, flawed)[:-8] + struct.pack("<I", length) + b"PAR1")
    assert pq.read_table(path)["n"].to_pylist() == [1, 2, 4]
    assert tailrace.lines("SELECT n FROM 't.parquet'") == ["1", "2", "4"]
