"""A column or a field that the sample missed is in the result, or else its row is a bad one."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

USUAL = '{"id": 0, "user": {"name": "Al"}, "items": [{"n": 1}]}'
RARE = {"id": 1, "user": {"name": "Bo", "age": 7}, "items": [{"n": 2, "gift": True}], "coupon": 1.5}
RECORDS = [USUAL] * 32_000 + [json.dumps(RARE)] + [USUAL] * 30_000
LINES = "\n".join(RECORDS) + "\n"
FILES = {"t.jsonl": LINES, "t.json": "[" + ",".join(RECORDS) + "]", "t.jsonl.gz": gzip.compress(LINES.encode(), 1)}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_searched_for_the_fields_that_a_query_wants(tailrace, write, name):
    write(name, FILES[name])
    assert tailrace.objects(f"SELECT * FROM '{name}' WHERE id = 1") == [RARE]
    assert tailrace.lines(f"SELECT sum(coupon) FROM '{name}'") == ["1.5"]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT t.user.age FROM t WHERE id = 1", {"age": 7}),
        ("SELECT t.user FROM t WHERE id = 1", {"user": RARE["user"]}),
        ("SELECT item FROM t, UNNEST(items) AS item WHERE id = 1", {"item": RARE["items"][0]}),
        ("SELECT * EXCLUDE (items) FROM t WHERE id = 1", {"id": 1, "user": RARE["user"], "coupon": 1.5, "next": 2}),
        ("CREATE VIEW v AS SELECT * FROM t; SELECT sum(coupon) AS c FROM v", {"c": 1.5}),
        ("CREATE TABLE u (c AS coupon * 2) WITH (path = 't.jsonl'); SELECT sum(c) AS c FROM u", {"c": 3}),
    ],
)
def test_a_named_table_has_them_too(tailrace, write, query, expected):
    write("t.jsonl", LINES)
    assert tailrace.objects(f"CREATE TABLE t (next AS id + 1) WITH (path = 't.jsonl'); {query}") == [expected]


def test_a_large_file_is_searched_in_parts(tailrace, write):
    line = json.dumps({"id": 0, "pad": "x" * 1000}) + "\n"
    before = (16 << 20) // len(line)
    write("t.jsonl", line * before + f'{{"a": 1, "pad": "{"y" * 2000}"}}\n{{"a": 2.5, "b": "x"}}\n' + line * 9000)
    assert tailrace.lines("SELECT sum(a), count(b) FROM 't.jsonl'", "--threads=2") == ["3.5,1"]


def test_the_first_rows_need_no_search_of_the_rest(tailrace, write):
    write("t.jsonl", LINES)
    assert tailrace.objects("SELECT * FROM 't.jsonl' LIMIT 1") == [json.loads(USUAL)]
    assert tailrace.objects("SELECT * FROM 't.jsonl' LIMIT 32001")[-1] == RARE


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_one_file_of_many_has_another_column(tailrace, tmp_path, kind):
    for n in range(60):
        row = {"n": n, "extra": 2.5} if n == 1 else {"n": n}
        if kind == "csv":
            (tmp_path / f"{n:02}.csv").write_text(",".join(row) + "\n" + ",".join(map(str, row.values())) + "\n")
        else:
            pq.write_table(pa.Table.from_pylist([row]), tmp_path / f"{n:02}.parquet")
    assert tailrace.lines(f"SELECT * FROM '*.{kind}' WHERE n < 3") == ["0,", "1,2.5", "2,"]
    assert tailrace.lines(f"SELECT sum(extra) FROM '*.{kind}'") == ["2.5"]


def test_on_a_pipe_the_row_is_bad_and_the_declaration_takes_it(tailrace):
    error = tailrace.error("SELECT * FROM stdin WHERE id = 1", stdin=LINES)
    assert "stdin, line 32001" in error
    columns = error.partition("declare the table's columns: ")[2].splitlines()[0]
    sql = f"CREATE TABLE t {columns} WITH (path = '-'); SELECT * FROM t WHERE id = 1"
    assert tailrace.objects(sql, stdin=LINES) == [RARE]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id, s.user.name, items[1].n FROM stdin s WHERE id = 1",
        "SELECT id, s.user.name, item.n FROM stdin s, UNNEST(items) AS item WHERE id = 1",
    ],
)
def test_a_query_that_names_what_it_needs_is_not_disturbed(tailrace, query):
    assert tailrace.lines(query, stdin=LINES) == ["1,Bo,2"]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_new_file_with_another_column_has_bad_rows(tailrace, tmp_path, kind):
    def add(name, row):
        if kind == "csv":
            (tmp_path / "draft").write_text(",".join(row) + "\n" + ",".join(map(str, row.values())) + "\n")
        else:
            pq.write_table(pa.Table.from_pylist([row]), tmp_path / "draft")
        (tmp_path / "draft").rename(tmp_path / f"{name}.{kind}")

    add("a", {"n": 1})
    run = tailrace.start(
        f"CREATE TABLE t WITH (path = '*.{kind}', 'source.monitor-interval' = '20ms'); SELECT * FROM t"
    )
    run.expect("n", "1")
    add("b", {"n": 2, "extra": 3})
    assert "(n BIGINT, extra BIGINT)" in run.finish(status=1)[1]
