"""NOT NULL on tables with options, and the codes of constraint errors."""

import json

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from servers import Message

ROWS = [
    {"ts": "2026-03-01 00:00:01", "id": 1},
    {"ts": "2026-03-01 09:00:00", "id": None},
    {"ts": "2026-03-01 00:00:02", "id": 3},
]


def table(path, options=""):
    return f"CREATE TABLE t (ts TIMESTAMP, id INT NOT NULL, WATERMARK FOR ts AS ts) WITH (path = '{path}'{options});"


@pytest.fixture(params=["t.csv", "t.jsonl", "t.parquet"])
def path(request, write, tmp_path):
    write("t.csv", "ts,id\n" + "".join(f"{row['ts']},{row['id'] or ''}\n" for row in ROWS))
    write("t.jsonl", "".join(json.dumps(row) + "\n" for row in ROWS))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "t.parquet")
    return request.param


def test_a_null_fails_a_query_even_if_it_does_not_name_the_column(tailrace, path):
    error = tailrace.error(table(path) + "SELECT count(*) FROM t")
    assert 'column "id" of "t" cannot be NULL' in error
    assert {"t.csv": "t.csv, line 3", "t.jsonl": "t.jsonl, line 2", "t.parquet": "t.parquet, row 2"}[path] in error


def test_a_skipped_row_is_kept_and_does_not_move_the_watermark(tailrace, path, tmp_path):
    query = "SELECT count(*) FROM TUMBLE(t, ts, INTERVAL '1 minute') GROUP BY window_start"
    assert tailrace.lines(table(path, ", on_error = 'skip', rejects = 'bad.jsonl'") + query) == ["2"]
    [rejected] = map(json.loads, (tmp_path / "bad.jsonl").read_text().splitlines())
    assert (rejected["reason"], rejected["message"]) == ("error", 'column "id" of "t" cannot be NULL')


def test_windows_on_processing_time_pass_over_a_skipped_row(tailrace, path):
    declared = f"CREATE TABLE t (id INT NOT NULL, pt AS PROCTIME()) WITH (path = '{path}', on_error = 'skip');"
    query = "SELECT sum(n) FROM (SELECT sum(id) AS n FROM TUMBLE(t, pt, INTERVAL '1 hour') GROUP BY window_start)"
    assert tailrace.lines(declared + query) == ["4"]


def test_a_sink_takes_no_null(tailrace, write, tmp_path):
    write("in.csv", "id,name\n1,a\n,b\n")
    sink = "CREATE TABLE t (id INT NOT NULL, name TEXT) WITH (path = 'out.csv');"
    for insert in ["INSERT INTO t SELECT * FROM 'in.csv'", "INSERT INTO t (name) VALUES ('c')"]:
        assert 'column "id" of "t" cannot be NULL' in tailrace.error(sink + insert)
    (tmp_path / "out.csv").unlink(missing_ok=True)
    done = tailrace.run(sink + "SET on_error = 'skip'; INSERT INTO t SELECT * FROM 'in.csv'")
    assert "cannot be NULL" in done.stderr
    assert (tmp_path / "out.csv").read_text() == "id,name\n1,a\n"


def test_copy_names_the_line_of_a_value_that_is_too_long(tailrace, write):
    write("in.csv", "code\nab\nabc\n")
    error = tailrace.error("CREATE TABLE t (code VARCHAR(2)); COPY t FROM 'in.csv'")
    assert "value too long" in error
    assert "in.csv, line 3" in error


def test_clients_get_the_codes_of_postgresql(db):
    db.execute("CREATE TABLE t (code VARCHAR(2) NOT NULL)")
    with pytest.raises(psycopg.errors.StringDataRightTruncation):
        db.execute("INSERT INTO t VALUES (%s)", ["abc"])
    with pytest.raises(psycopg.errors.StringDataRightTruncation), db.cursor().copy("COPY t FROM STDIN") as copy:
        copy.write_row(["abc"])
    with pytest.raises(psycopg.errors.NotNullViolation):
        db.execute("INSERT INTO t VALUES (NULL)")


def test_a_change_that_deletes_needs_only_its_key(tailrace, kafka):
    topic = kafka.topic()
    changes = [("1", '{"id":1,"name":"ann"}'), ("2", '{"id":2,"name":"bo"}'), ("1", None), ("3", '{"id":3}')]
    kafka.send(topic, [Message(value and value.encode(), f'{{"id":{key}}}'.encode()) for key, value in changes])
    done = tailrace.run(f"""CREATE TABLE t (id INT, name TEXT NOT NULL, PRIMARY KEY (id) NOT ENFORCED) WITH (
        connector = 'upsert-kafka', topic = '{topic}', 'properties.bootstrap.servers' = '{kafka.address}',
        'key.format' = 'json', 'value.format' = 'json', 'scan.bounded.mode' = 'latest-offset', on_error = 'skip');
        SELECT * FROM t""")
    assert done.stdout == "id,name\n2,bo\n"
    assert "offset 3" in done.stderr
