"""A query that would have ended fails for its client when it is stopped."""

import http.client
import signal
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from conftest import DEADLINE_SECONDS

LONG = "CREATE TABLE g (n BIGINT) WITH (connector = 'generator', 'number-of-rows' = 1000000000000000);"
ENDLESS = "CREATE TABLE e (n BIGINT) WITH (connector = 'generator');"
# The first gives rows as it goes, the second none until its end, and the third ends by its limit.
QUERIES = ["SELECT n FROM g", "SELECT sum(n) FROM g", "SELECT n FROM e LIMIT 1000000000"]


def stop_job(db, text):
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not (ids := [row[0] for row in db.execute("SHOW QUERIES") if any(text in str(cell) for cell in row)]):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    db.execute(f"STOP JOB {ids[0]}")


@pytest.mark.parametrize("sql", [*QUERIES, "COPY g TO 'out.parquet'"])
@pytest.mark.parametrize(("how", "state"), [(signal.SIGINT, []), (signal.SIGTERM, ["--state=state"])])
def test_the_command_fails(tailrace, tmp_path, sql, how, state):
    with (tmp_path / "output").open("w") as output:
        run = tailrace.start(f"{LONG} {ENDLESS} SELECT 'begun'; {sql}", *state, stdout=output)
    run.until(lambda: (tmp_path / "output").stat().st_size)
    time.sleep(0.05)
    assert "stopped before its end" in run.finish(how, status=1)[1]
    assert not (tmp_path / "out.parquet").exists()


@pytest.mark.parametrize(
    ("sql", "status"),
    [
        ("SELECT count(*) FROM t", 1),
        ("SELECT count(*) FROM TUMBLE(t, ts, INTERVAL '1 minute') GROUP BY window_end", 0),
        ("SELECT count(*) FROM TUMBLE(t, ts, INTERVAL '1 minute') GROUP BY window_end ORDER BY 1", 1),
    ],
)
def test_only_results_by_a_watermark_on_a_pipe_are_endless(tailrace, sql, status):
    table = "CREATE TABLE t (ts TIMESTAMP, WATERMARK FOR ts AS ts) WITH (path = '-', format = 'csv');"
    run = tailrace.start(table + sql)
    # This is more than a pipe holds, so the query is reading by the time that it has been sent.
    run.send("ts\n" + "2026-03-01 00:00:00\n" * 10_000)
    run.finish(signal.SIGTERM, status=status)


@pytest.mark.parametrize("sql", [*QUERIES, "COPY (SELECT n FROM g) TO STDOUT"])
def test_a_client_of_the_server_gets_57014(server, db, sql):
    db.execute(LONG + ENDLESS)
    command = ["psql", "-Xw", "-vVERBOSITY=verbose", "-o/dev/null", server.address(), "-c", sql]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as psql:
        stop_job(db, sql.removeprefix("COPY (").partition(")")[0])
        assert "57014" in psql.communicate(timeout=DEADLINE_SECONDS)[1]
    assert psql.returncode == 1


def test_a_cursor_that_is_stopped_between_fetches_fails(server, db):
    db.execute(LONG)
    with server.connect(autocommit=False) as other, other.cursor(name="c") as cursor:
        cursor.execute(QUERIES[0])
        cursor.fetchmany(10)
        stop_job(db, QUERIES[0])
        with pytest.raises(psycopg.errors.QueryCanceled):
            other.execute("MOVE ALL FROM c")
        other.rollback()


@pytest.mark.parametrize("sql", QUERIES)
def test_an_http_response_is_an_error_or_is_cut_short(server, db, sql):
    db.execute(LONG + ENDLESS)

    def ask():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(server.url + "sql", sql.encode(), DEADLINE_SECONDS) as response:
            response.read()

    with ThreadPoolExecutor() as pool:
        asked = pool.submit(ask)
        stop_job(db, sql)
        failure = asked.exception(DEADLINE_SECONDS)
    if isinstance(failure, urllib.error.HTTPError):
        assert b"57014" in failure.read()
    else:
        assert isinstance(failure, http.client.IncompleteRead)
