"""Filters that sources apply. Each query also runs over a twin of its files from which nothing can be left out."""

import datetime as dt
import math
import random
import re
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ROWS = 8000
START = dt.datetime(1969, 12, 28)


def columns():
    """Each column rises with n, so that its statistics tell rows apart."""
    n = range(ROWS)
    times = [START + dt.timedelta(minutes=2 * i) for i in n]
    return {
        "n": pa.array(n, pa.int32()),
        "big": pa.array([2**63 - 4000 + i for i in n], pa.uint64()),
        "unsigned": pa.array([2**31 - 4000 + i for i in n], pa.uint32()),
        "price": pa.array([Decimal(i - 4000) / 100 for i in n], pa.decimal128(12, 2)),
        "x": pa.array([math.nan if i == 10 else -0.0 if i == 4000 else (i - 4000) / 4 for i in n]),
        "single": pa.array([i / 8 for i in n], pa.float32()),
        "sparse": pa.array([None if 2000 <= i < 4100 else i for i in n]),
        "flag": pa.array([i >= 7000 for i in n]),
        "name": pa.array([f"{'azäя'[i // 2000]}{i:05}" for i in n]),
        "long": pa.array([f"{i:05}" + "é" * 80 for i in n]),
        "day": pa.array([time.date() for time in times]),
        "millis": pa.array(times, pa.timestamp("ms")),
        "nanos": pa.array(times, pa.timestamp("ns")),
        "instant": pa.array(times, pa.timestamp("us", "UTC")),
        "nested": pa.array([{"list": [i] * (i % 3)} for i in n]),
    }


def write_twins(folder, **options):
    table = pa.table(columns())
    pq.write_table(table, folder / "fast.parquet", **options)
    pq.write_table(table, folder / "plain.parquet", write_statistics=False)


def write_paged(folder):
    write_twins(folder, row_group_size=4000, write_page_index=True, data_page_size=1, write_batch_size=100)


def rows_read(done):
    return int(re.search(r"rows: ([\d,]+) in", done.stderr)[1].replace(",", ""))


def summary(table, condition):
    return f"SELECT count(*), sum(n), min(name), sum(cardinality(nested.list)) FROM {table} WHERE {condition};"


@pytest.mark.parametrize(
    ("condition", "groups"),
    [
        ("n BETWEEN 900 AND 1100", 2),
        ("n NOT BETWEEN 1000 AND 6999", 2),
        ("n IN (5, 7500, NULL)", 2),
        (f"n IN ({', '.join(map(str, range(3000, 3100)))}, 7000)", 2),
        ("n = 1 OR name = 'я07000'", 2),
        ("n < 1000 AND (x > 0 OR n % 2 = 1)", 1),
        ("NOT (n >= 1000 AND n < 7000)", 2),
        ("n < 10000000000 AND n < 999.5", 1),
        ("n < 1e3", 1),
        ("n IS NOT DISTINCT FROM 17", 1),
        ("n <> 0 AND 10 / n = 1 AND n < 1000", 1),
        ("big >= 9223372036854775808", 4),
        ("unsigned < 2147483648", 4),
        ("price < -39.995", 1),
        ("x = 0", 1),
        ("x < -900", 1),
        ("x > 900", 8),
        ("sparse IS NULL", 3),
        ("sparse IS NOT NULL", 6),
        ("sparse > 0", 6),
        ("flag", 1),
        ("name LIKE 'ä04%'", 1),
        ("starts_with(name, 'z')", 2),
        ("name >= 'я'", 2),
        ("day < TIMESTAMP '1969-12-28 12:00:00'", 1),
        ("CAST(millis AS DATE) = DATE '1969-12-31'", 1),
        ("nanos < TIMESTAMP '1969-12-28 01:00:00'", 1),
        ("instant < TIMESTAMPTZ '1969-12-28 05:00:00+04'", 1),
        ("n = NULL", 0),
    ],
)
def test_row_groups_are_skipped(tailrace, tmp_path, condition, groups):
    write_twins(tmp_path, row_group_size=1000)
    fast, plain = (tailrace.run(summary(f"'{name}.parquet'", condition)) for name in ["fast", "plain"])
    assert fast.stdout == plain.stdout
    assert rows_read(fast) == 1000 * groups


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        ("n = 4250", 100),
        ("n = 150 OR name = 'z03950'", 200),
        ("sparse IS NULL", 2100),
        ("n > 7000 AND day < '1970-01-01'", 0),
    ],
)
def test_pages_are_skipped(tailrace, tmp_path, condition, rows):
    write_paged(tmp_path)
    fast, plain = (tailrace.run(f"SELECT * FROM '{name}.parquet' WHERE {condition}") for name in ["fast", "plain"])
    assert fast.stdout == plain.stdout
    assert rows_read(fast) == rows


def random_condition(rng, values, depth):
    if depth and rng.random() < 0.6:
        a, b = (random_condition(rng, values, depth - 1) for _ in "ab")
        forms = [f"({a} AND {b})", f"({a} OR {b})", f"(NOT {a})", f"({a} IS NOT TRUE)", f"coalesce({a}, {b})"]
        return rng.choice([*forms, f"CASE WHEN {a} THEN {b} ELSE n < 500 END"])
    column = rng.choice(list(values))

    def constant():
        value = values[column][rng.choice([0, 10, 99, 100, 3999, 4000, ROWS - 1, rng.randrange(ROWS)])]
        return "NULL" if value is None else f"'{value}'"

    if column in ["millis", "nanos", "instant"] and rng.random() < 0.3:
        return f"(CAST({column} AS DATE) {rng.choice(['=', '<>', '<', '<=', '>'])} DATE '{rng.choice(values['day'])}')"
    if column in ["name", "long"] and rng.random() < 0.3:
        return f"({column} LIKE '{rng.choice(values[column])[: rng.randrange(7)]}%')"
    members = ", ".join(constant() for _ in range(rng.choice([2, 30])))
    comparisons = [f"{op} {constant()}" for op in ["=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM"]]
    return f"({column} {rng.choice([*comparisons, 'IS NULL', f'IN ({members})', f'NOT IN ({members})'])})"


@pytest.mark.parametrize("writer", ["pyarrow", "tailrace"])
def test_random_filters_give_the_rows_of_the_plain_twin(tailrace, tmp_path, writer):
    write_paged(tmp_path)
    if writer == "tailrace":
        # Our writer shortens long text in its statistics, and counts NaNs.
        tailrace.run("COPY (SELECT * FROM 'plain.parquet') TO 'fast.parquet'")
    rng = random.Random(writer)
    values = {name: column.to_pylist() for name, column in columns().items() if name != "nested"}
    conditions = [random_condition(rng, values, 2) for _ in range(100)]
    results = []
    for name in ["fast", "plain"]:
        (tmp_path / "all.sql").write_text("".join(summary(f"'{name}.parquet'", each) for each in conditions))
        output = tailrace.call("run", "all.sql", "--format=json", "--set=timezone=Asia/Tokyo").stdout
        results.append(list(zip(conditions, output.splitlines(), strict=True)))
    assert results[0] == results[1]


def test_declared_types_and_missing_columns_are_pruned_too(tailrace, tmp_path):
    write_twins(tmp_path, row_group_size=1000)
    table = "CREATE TABLE t (n BIGINT, nanos TIMESTAMP, absent INT) WITH (path = 'fast.parquet');"
    for condition, count, rows in [("n < 5", 5, 1000), ("nanos < '1969-12-28 00:03'", 2, 1000), ("absent = 1", 0, 0)]:
        done = tailrace.run(f"{table} SELECT count(*) FROM t WHERE {condition}")
        assert (done.stdout.split()[1], rows_read(done)) == (str(count), rows)


def test_values_that_become_null_are_found(tailrace, tmp_path):
    write_twins(tmp_path, row_group_size=1000)
    table = "CREATE TABLE t (n TINYINT) WITH (path = 'fast.parquet', 'parquet.ignore-parse-errors' = true);"
    assert tailrace.lines(f"{table} SELECT count(*) FROM t WHERE n IS NULL") == [str(ROWS - 128)]


def test_a_table_that_several_pipelines_read_gets_all_their_filters(tailrace, tmp_path):
    write_twins(tmp_path, row_group_size=1000)
    branch = "SELECT n FROM 'fast.parquet' WHERE"
    done = tailrace.run(f"SELECT sum(n) FROM ({branch} n = 3 UNION ALL {branch} name = 'я07000')")
    assert (done.stdout.split()[1], rows_read(done)) == ("7003", 2000)
    done = tailrace.run(f"SELECT count(*) FROM ({branch} n = 3 UNION ALL {branch} n % 2 = 0)")
    assert (done.stdout.split()[1], rows_read(done)) == ("4001", ROWS)


def test_rows_keep_their_order_and_numbers_when_others_are_skipped(tailrace, tmp_path):
    write_paged(tmp_path)
    sql = "SELECT first_value(n), last_value(n), array_agg(n) FROM 'fast.parquet' WHERE n IN (7001, 150, 3500)"
    assert list(tailrace.objects(sql)[0].values()) == [150, 7001, [150, 3500, 7001]]
    table = "CREATE TABLE t (n INT, name INT) WITH (path = 'fast.parquet');"
    assert "row 4201" in tailrace.error(f"{table} SELECT name FROM t WHERE n = 4250")


def write_nested(folder):
    """Writes rows with ROW columns as Parquet, and as Arrow, of which whole columns are read."""
    inner = pa.struct([pa.field("id", pa.int32(), nullable=False), ("tags", pa.list_(pa.string()))])
    kind = pa.struct([("at", pa.timestamp("us")), ("User", inner), ("big", pa.int64()), ("text", pa.string())])
    user = [None if i % 3 == 0 else {"id": i, "tags": ["t"] * (i % 4)} for i in range(20)]
    rows = [{"at": START + dt.timedelta(hours=i), "User": user[i], "big": 10**i // 10, "text": "x"} for i in range(19)]
    table = pa.table({"n": range(20), "event": pa.array([*rows, None], kind), "other": pa.array(user, inner)})
    pq.write_table(table, folder / "t.parquet")
    with pa.ipc.new_file(folder / "t.arrow", table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize(
    "query",
    [
        "SELECT event.user.id, other FROM {}",
        'SELECT event."User", event."User".id, event.text FROM {} WHERE event.big > 10',
        "SELECT event IS NULL, event.text FROM {}",
        "SELECT event.big FROM {0} UNION ALL SELECT length(event.text) FROM {0} ORDER BY 1",
        'SELECT n, tag FROM {}, UNNEST(event."User".tags) AS tag',
        "SELECT first_value(event), max(event.big) FROM {}",
        "SELECT a.event.text, b.event.big FROM {0} a JOIN {0} b ON a.other.id = b.n ORDER BY 2",
        "SELECT max(big) FROM TUMBLE((SELECT event.at, event.big FROM {}), at, INTERVAL '1 day') GROUP BY window_end",
    ],
)
def test_reading_only_some_fields_of_a_row_changes_no_result(tailrace, tmp_path, query):
    write_nested(tmp_path)
    fast, plain = (tailrace.objects(query.format(f"'t.{format}'")) for format in ["parquet", "arrow"])
    assert fast == plain and plain


def test_unused_fields_are_not_decoded(tailrace, tmp_path):
    write_nested(tmp_path)
    table = "CREATE TABLE t (event ROW<big INT, text TEXT, absent INT>) WITH (path = 't.parquet');"
    assert "cannot read" in tailrace.error(f"{table} SELECT event FROM t")
    assert tailrace.lines(f"{table} SELECT count(event.text), count(event.absent) FROM t") == ["19,0"]
