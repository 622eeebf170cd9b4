"""Parquet and Arrow IPC as PyArrow writes them."""

from datetime import date, datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

NOON = 1_772_366_400
# The type, a value and what is printed for it.
COLUMNS = [
    (pa.bool_(), True, True),
    (pa.int8(), -128, -128),
    (pa.uint8(), 255, 255),
    (pa.uint32(), 2**32 - 1, 2**32 - 1),
    (pa.int64(), -(2**63), -(2**63)),
    (pa.uint64(), 2**64 - 1, 2**64 - 1),
    (pa.float32(), 0.1, 0.1),
    (pa.float64(), 1e300, 1e300),
    (pa.decimal128(8, 2), Decimal("-1.25"), -1.25),
    (pa.string(), "é", "é"),
    (pa.large_string(), "", ""),
    (pa.dictionary(pa.int8(), pa.string()), "a", "a"),
    (pa.binary(), b"\xff", "\\xff"),
    (pa.date32(), date(2026, 3, 1), "2026-03-01"),
    (pa.date64(), date(1969, 12, 31), "1969-12-31"),
    (pa.timestamp("s"), NOON, "2026-03-01 12:00:00"),
    (pa.timestamp("ns"), NOON * 10**9 + 1, "2026-03-01 12:00:00.000000001"),
    (pa.timestamp("ms", "Asia/Tokyo"), NOON * 1000, "2026-03-01 12:00:00+00:00"),
    (pa.list_(pa.int32()), [1, None], [1, None]),
    (pa.struct({"a": pa.string()}), {"a": "x"}, {"a": "x"}),
    (pa.null(), None, None),
]


@pytest.fixture(params=["t.parquet", "t.arrow", "t.arrows"])
def save(request, tmp_path):
    """Writes batches in each of the formats, and returns the file's name."""

    def save(*batches):
        writers = {"t.parquet": pq.ParquetWriter, "t.arrow": pa.ipc.new_file, "t.arrows": pa.ipc.new_stream}
        with writers[request.param](tmp_path / request.param, batches[0].schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        return request.param

    return save


def test_types_and_nulls(tailrace, save):
    name = save(pa.record_batch({str(kind): pa.array([value, None], kind) for kind, value, _ in COLUMNS}))
    values, nulls = tailrace.objects(f"SELECT * FROM '{name}'")
    assert values == {str(kind): printed for kind, _, printed in COLUMNS}
    assert nulls == dict.fromkeys(values)


@pytest.mark.parametrize("name", ["t.parquet", "t.arrows"])
def test_each_batch_has_its_own_dictionary(tailrace, tmp_path, name):
    keys = [["a", "b", None], ["b", "c", "b"], [None, "c", "a"]]
    batches = [pa.record_batch({"k": pa.array(part * 1000).dictionary_encode()}) for part in keys]
    new = pq.ParquetWriter if name == "t.parquet" else pa.ipc.new_stream
    with new(tmp_path / name, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    sql = f"SELECT k, count(*) FROM '{name}' GROUP BY k ORDER BY k"
    assert tailrace.lines(sql) == ["a,2000", "b,3000", "c,2000", ",2000"]


def test_windows_over_several_batches(tailrace, save):
    times = pa.array(range(NOON, NOON + 150), pa.timestamp("s"))
    name = save(*pa.table({"ts": times, "n": range(150)}).to_batches(40))
    sql = f"SELECT window_start, sum(n) FROM TUMBLE('{name}', ts, INTERVAL '1 minute') GROUP BY window_start"
    assert tailrace.lines(sql) == ["2026-03-01 12:00:00,1770", "2026-03-01 12:01:00,5370", "2026-03-01 12:02:00,4035"]


def test_declared_columns_convert_or_refuse(tailrace, save):
    name = save(pa.record_batch({"N": [1, 300], "other": ["x", "y"], "s": ["7", "8"]}))
    sql = f"CREATE TABLE t (s INT, n TINYINT) WITH (path = '{name}'); SELECT * FROM t"
    assert f'{name}, row 2, column "n"' in tailrace.error(sql)
    assert tailrace.lines(sql, "--set=on_error=skip") == ["7,1"]


@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_parquet_codecs(tailrace, tmp_path, codec):
    pq.write_table(pa.table({"n": range(100)}), tmp_path / "t.parquet", compression=codec)
    assert tailrace.lines("SELECT sum(n) FROM 't.parquet'") == ["4950"]


@pytest.mark.parametrize("kept", [0, 500, -30])
def test_a_file_that_was_cut_short(tailrace, save, tmp_path, kept):
    path = tmp_path / save(pa.record_batch({"n": range(1000)}))
    path.write_bytes(path.read_bytes()[:kept])
    assert f"cannot read {path.name}" in tailrace.error(f"SELECT sum(n) FROM '{path.name}'")


@pytest.mark.parametrize(
    ("condition", "groups"),
    [
        ("n = 250", 1),
        ("n >= 899 AND n < 900", 1),
        ("n > 899", 1),
        ("n <= 100 AND x > 0", 2),
        ("name = 'name 0500'", 1),
        ("hundred <> 3", 9),
        ("day = DATE '2026-01-04'", 1),
        ("ts < TIMESTAMP '2026-01-01 00:03:20'", 2),
        ("x > 5000", 10),
        ("n = 5 OR n = 995", 2),
    ],
)
def test_row_groups_are_skipped_by_their_statistics(tailrace, tmp_path, condition, groups):
    numbers, start = range(1000), datetime(2026, 1, 1)
    columns = {
        "n": [None if n % 10 == 3 else n for n in numbers],
        "hundred": pa.array([n // 100 for n in numbers], pa.int32()),
        "name": [f"name {n:04}" for n in numbers],
        "day": [start.date() + timedelta(n // 100) for n in numbers],
        "ts": pa.array([start + timedelta(seconds=n) for n in numbers], pa.timestamp("ms")),
        "x": [float("nan") if n == 7 else float(n) for n in numbers],
    }
    pq.write_table(pa.table(columns), tmp_path / "with.parquet", row_group_size=100)
    pq.write_table(pa.table(columns), tmp_path / "without.parquet", row_group_size=100, write_statistics=False)
    for query in ("SELECT * FROM '{}' WHERE {}", "SELECT count(*), sum(n) FROM '{}' WHERE {}"):
        fast, plain = (tailrace.run(query.format(f"{name}.parquet", condition)) for name in ("with", "without"))
        assert fast.stdout == plain.stdout and len(plain.stdout.splitlines()) > 1
        assert f"rows: {100 * groups:,} in" in fast.stderr and "rows: 1,000 in" in plain.stderr


def test_no_row_group_is_skipped_under_a_watermark(tailrace, tmp_path):
    times = [datetime(2026, 1, 1, hour) for hour in (5, 1)]
    pq.write_table(pa.table({"ts": times, "n": [1, 2]}), tmp_path / "t.parquet", row_group_size=1)
    sql = "SELECT count(*) FROM TUMBLE('t.parquet', ts, INTERVAL '1 hour') WHERE n = 2 GROUP BY window_end"
    assert tailrace.lines(sql) == ["1"]
    assert tailrace.lines(sql, "--set=watermark_delay=0 seconds") == []
