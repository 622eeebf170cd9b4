"""The HTTP API: SQL, pushes, events, metrics, and who may ask."""

import base64
import gzip
import io
import json
import signal
import socket
import ssl
from contextlib import suppress
from http.client import HTTPConnection, HTTPSConnection, IncompleteRead
from urllib.parse import quote, urlsplit

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import DEADLINE_SECONDS
from prometheus_client.parser import text_string_to_metric_families

USERS = "CREATE TABLE users (id INT PRIMARY KEY, name TEXT, plan TEXT DEFAULT 'free')"
STREAM = "CREATE STREAM s (ts TIMESTAMP, n INT, WATERMARK FOR ts AS ts)"
NUMBERS = "CREATE TABLE g (n BIGINT) WITH (connector = 'generator', 'fields.n.kind' = 'sequence', {});"
ARROW = "application/vnd.apache.arrow.stream"


def ask(server, path, body=None, method=None, tls=None, **headers):
    address = urlsplit(server.url).netloc
    options = {"timeout": DEADLINE_SECONDS}
    connection = HTTPSConnection(address, context=tls, **options) if tls else HTTPConnection(address, **options)
    headers = {"Connection": "close"} | {name.replace("_", "-"): value for name, value in headers.items()}
    body = body.encode() if isinstance(body, str) else body
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
    return connection.getresponse()


def answer(server, path, body=None, status=200, **options):
    """The JSON of each line."""
    with ask(server, path, body, **options) as response:
        content = response.read()
    assert response.status == status, content
    return [json.loads(line) for line in content.splitlines()]


def sql(server, text, **options):
    return answer(server, "/sql", text, **options)


def events(response):
    assert response.headers["Content-Type"] == "text/event-stream"
    for line in response:
        if line.startswith(b"event: "):
            yield line[7:].strip().decode(), json.loads(response.readline().removeprefix(b"data: "))


def arrow(**columns):
    table, sink = pa.table(columns), io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := io.BytesIO())
    return sink.getvalue()


def test_sql_answers_with_its_last_statement_in_each_format(server):
    assert sql(server, f"{USERS}; INSERT INTO users (id) VALUES (1), (2)") == [{"command": "INSERT", "rows": 2}]
    query = "SELECT 0; SELECT id, name FROM users"
    assert sql(server, query) == [{"id": 1, "name": None}, {"id": 2, "name": None}]
    assert ask(server, "/sql", query, Accept="text/csv").read() == b"id,name\n1,\n2,\n"
    assert ask(server, "/sql?format=csv", query + " WHERE false").read() == b"id,name\n"
    assert pa.ipc.open_stream(ask(server, "/sql", query, Accept=ARROW).read()).read_all()["id"].to_pylist() == [1, 2]
    assert list(events(ask(server, "/sql?format=events", "SELECT 'a\nb' AS t"))) == [
        ("rows", [{"t": "a\nb"}]),
        ("done", {"command": "SELECT", "rows": 1}),
    ]


def test_an_error_has_its_status_and_its_place(server):
    [error] = sql(server, f"{USERS};\nSELECT nme FROM users", status=400)
    assert (error["sqlstate"], error["line"], error["column"], error["length"]) == ("42703", 2, 8, 3)
    assert "name" in error["hints"][0]
    assert sql(server, "SELECT * FROM nothing", status=404)[0]["sqlstate"] == "42P01"
    assert sql(server, "SELECT * FROM 'secret.csv'", status=403)[0]["sqlstate"] == "42501"
    assert "UTF-8" in sql(server, b"SELECT '\xff'", status=400)[0]["message"]
    assert "COMMIT" in sql(server, "BEGIN; INSERT INTO users (id) VALUES (1)", status=400)[0]["hints"][0]
    assert sql(server, "SELECT * FROM users") == []
    assert "--data-binary" in sql(server, "-- SELECT 1", status=400)[0]["hints"][0]
    assert "last" in sql(server, "SUBSCRIBE users; SELECT 1", status=400)[0]["message"]
    assert [ask(server, path).status for path in ("/sql", "/nowhere", "/subscribe/nothing")] == [405, 404, 404]
    assert ask(server, "/sql?fromat=csv", "SELECT 1").status == 400


def test_a_late_error_cuts_the_body_short(server):
    query = NUMBERS.format("'number-of-rows' = 3000000") + "SELECT n, 1 / (2999999 - n) FROM g"
    with ask(server, "/sql", query) as response, pytest.raises(IncompleteRead):
        response.read()


def test_rows_that_are_left_out_are_told_of(server):
    response = ask(server, "/sql", "SET on_error = 'skip'; SELECT 6 / n AS q FROM (VALUES (0), (2)) AS t(n)")
    assert response.read() == b'{"q":3}\n'
    assert "1 row skipped" in response.headers["Tailrace-Warning"]


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/json", '[{"id": 1, "name": "<né>"}, {"ID": 2}]'),
        ("application/x-ndjson", '{"name": "<né>", "id": 1}\n{"id": 2, "name": null}\n'),
        ("text/csv; charset=utf-8", "name,id\r\n<né>,1\r\n,2\r\n"),
        ("text/csv", gzip.compress("id;name\n1;<né>\n2;\n".encode())),
        (ARROW, arrow(name=["<né>", None], id=[1, 2])),
        ("application/vnd.apache.parquet", parquet(name=["<né>", None], id=[1, 2])),
    ],
    ids=["array", "lines", "csv", "gzip", "arrow", "parquet"],
)
def test_a_push_matches_columns_by_name(server, kind, body):
    sql(server, USERS.replace("users", '"my users"'))
    assert answer(server, f"/tables/{quote('my users')}", body, Content_Type=kind) == [{"rows": 2}]
    assert sql(server, 'SELECT * FROM "my users"') == [
        {"id": 1, "name": "<né>", "plan": "free"},
        {"id": 2, "name": None, "plan": "free"},
    ]


@pytest.mark.parametrize(
    ("form", "body", "status", "words"),
    [
        ("json", '{"id": 1}\n{"id": "two"}', 400, ["two", "the data, line 2"]),
        ("json", '{"id": 1}\n{"id": ', 400, ["the data"]),
        ("json", "".join(f'{{"id": {n}}}\n' for n in range(90_000)) + '{"id": -1, "nmae": "x"}', 400, ["nmae"]),
        ("json", '{"id": 1}\n{"id": 1}', 409, ["duplicate"]),
        ("csv", "id,age\n1,2\n", 400, ["age"]),
        ("csv", "name\nann\n", 400, ["NULL"]),
        ("arrow", "no arrow", 400, ["the data"]),
    ],
    ids=["value", "cut", "late key", "key", "column", "null", "arrow"],
)
def test_a_bad_push_writes_nothing(server, form, body, status, words):
    sql(server, USERS)
    [error] = answer(server, f"/tables/users?format={form}", body, status=status)
    assert all(word in str(error) for word in words) and "/tmp" not in str(error), error
    assert sql(server, "SELECT * FROM users") == []


def test_a_push_needs_a_format_and_may_be_empty(server):
    sql(server, USERS)
    answer(server, "/tables/users", "{}", status=415)
    for body in ("", "[]"):
        assert answer(server, "/tables/users?format=json", body) == [{"rows": 0}]


@pytest.mark.parametrize(("path", "megabytes"), [("/sql", 4), ("/tables/t?format=csv", 64)])
def test_a_body_past_the_limit_is_refused_before_it_is_read(server, path, megabytes):
    [error] = answer(server, path, b"", status=413, Content_Length=str((megabytes << 20) + 1))
    assert f"{megabytes} MB" in error["message"]


def test_a_subscription_gets_changes_and_ends_with_its_client(server):
    sql(server, f"{STREAM}; CREATE MATERIALIZED VIEW v AS SELECT sum(n) AS total FROM s")
    with ask(server, "/subscribe/v") as response:
        changes = events(response)
        assert next(changes) == ("rows", [{"op": "+", "total": None}])
        answer(server, "/tables/s?format=csv", "ts,n\n2026-03-01 00:00:00,5\n")
        assert next(changes) == ("rows", [{"op": "-", "total": None}, {"op": "+", "total": 5}])
    server.until(lambda: not any("SUBSCRIBE" in row["sql"] for row in sql(server, "SHOW QUERIES")))
    changes = events(ask(server, "/subscribe/s"))
    sql(server, "DROP STREAM s CASCADE")
    assert next(changes)[0] == "error"


def test_a_server_ends_while_results_are_sent(server):
    response = ask(server, "/sql?format=csv", NUMBERS.format("'rows-per-second' = 100") + "SELECT n FROM g")
    assert [response.readline(), response.readline()] == [b"n\n", b"0\n"]
    server.finish(signal.SIGTERM)
    with pytest.raises(IncompleteRead):
        response.read()


def test_metrics_count_rows_and_keep_names_as_text(server):
    name = 'a"b\\\nc'
    windows = "SELECT count(*) AS n FROM TUMBLE(s, ts, INTERVAL '1 minute') GROUP BY window_end"
    sql(server, f'{STREAM}; CREATE MATERIALIZED VIEW "{name.replace(chr(34), chr(34) * 2)}" AS {windows}')
    sql(server, "INSERT INTO s VALUES ('2026-03-01 00:01:00', 1), ('2026-03-01 00:02:00', 1), ('2026-03-01', 1)")
    families = text_string_to_metric_families(ask(server, "/metrics").read().decode())
    samples = {(own.name, own.labels.get("name")): own.value for family in families for own in family.samples}
    assert samples["tailrace_query_rows_in_total", None] == 3
    assert samples["tailrace_query_late_rows_total", None] == samples["tailrace_rejected_rows_total", None] == 1
    assert samples["tailrace_query_watermark_lag_seconds", None] > 0
    assert samples["tailrace_arrangement_rows", name] == 1


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://example.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec_Fetch_Site": "same-site"},
        {"Host": "example.test", "Origin": "http://example.test"},
        {"Host": "localhost.example.test"},
    ],
    ids=str,
)
def test_another_sites_page_runs_nothing(server, headers):
    for path, body in [("/sql", USERS), ("/console/run", USERS), ("/metrics", None)]:
        answer(server, path, body, status=403, **headers)
    assert sql(server, "SHOW TABLES", Origin=server.url.rstrip("/"), Sec_Fetch_Site="same-origin") == []


def test_the_password_and_the_certificate_are_those_of_the_other_port(tailrace, certificate):
    server = tailrace.serve("--tls-cert", "cert.pem", "--tls-key", "key.pem", password="ouvre:toi")
    tls = ssl.create_default_context(cafile=certificate)
    assert server.url.startswith("https://")
    assert ask(server, "/healthz", tls=tls).read() == b"ok\n"
    assert ask(server, "/", tls=tls).headers["WWW-Authenticate"].startswith("Basic")
    for wrong in ("", "Bearer ouvre", "Basic !", "Bearer "):
        sql(server, "SELECT 1", tls=tls, status=401, Authorization=wrong)
    for right in ("Bearer ouvre:toi", "Basic " + base64.b64encode(b"ann:ouvre:toi").decode()):
        assert sql(server, "SELECT 1 AS n", tls=tls, Authorization=right, Host="db.example.test") == [{"n": 1}]
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as plain:
        plain.sendall(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n")
        with suppress(ConnectionResetError):
            assert b"ok" not in plain.recv(1000)


def test_an_address_that_cannot_be_had_is_an_error(tailrace, server):
    serve = ["serve", "--listen=127.0.0.1:0", "--http"]
    assert "cannot listen" in tailrace.call(*serve, urlsplit(server.url).netloc, status=1).stderr
    assert "needs a password" in tailrace.call(*serve, "0.0.0.0:0", status=2).stderr
