"""Tables and views from the command line: plans, subscriptions, live inputs and messages."""

import signal

import pytest

TABLES = """CREATE TABLE a (id INT PRIMARY KEY, k INT); CREATE TABLE b (k INT PRIMARY KEY, v INT);
    CREATE TABLE c (k INT PRIMARY KEY, w INT);"""
INDEX = "CREATE INDEX a_k ON a (k);"
TWO = "SELECT id, v FROM a JOIN b ON a.k = b.k"
THREE = "SELECT id, v, w FROM a, b, c WHERE a.k = b.k AND b.k = c.k"
REACH = "WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT id FROM r JOIN a ON k = n) SELECT * FROM r"
FOLLOW = "CREATE TABLE t WITH (path = 't.csv', follow = true);"


def explain(tailrace, setup, query):
    return tailrace.run(f"{TABLES} {setup} EXPLAIN CREATE MATERIALIZED VIEW v AS {query}").stdout


def reuses(plan, name):
    return any("reuse" in line and name in line for line in plan.splitlines())


@pytest.mark.parametrize("query", [TWO, TWO + " WHERE id > 5", THREE, REACH])
def test_explain_names_the_index_that_is_reused(tailrace, query):
    assert reuses(explain(tailrace, INDEX, query), "a_k")
    assert not reuses(explain(tailrace, INDEX + "SET share_state = false;", query), "a_k")


def test_three_indexed_inputs_make_a_delta_join(tailrace):
    assert "delta join" in explain(tailrace, INDEX, THREE)
    assert "delta join" not in explain(tailrace, INDEX, TWO)


def test_explain_creates_nothing(tailrace):
    sql = f"{TABLES} EXPLAIN CREATE MATERIALIZED VIEW v AS {TWO}; SELECT * FROM v"
    assert '"v" does not exist' in tailrace.error(sql)


def test_subscribe_gives_the_contents_and_then_the_changes(tailrace, write):
    write("t.csv", "k,n\na,1\n")
    view = "CREATE MATERIALIZED VIEW v AS SELECT k, sum(n) AS total FROM t GROUP BY k;"
    run = tailrace.start(FOLLOW + view + "SUBSCRIBE v")
    run.expect("op,k,total", "+,a,1")
    write("t.csv", "a,2\n")
    run.expect("-,a,1", "+,a,3")
    assert run.finish(signal.SIGINT)[0] == ""


def test_the_last_row_of_each_key_of_a_followed_file_is_a_changelog(tailrace, write):
    write("t.csv", "k,n\na,1\n")
    run = tailrace.start(FOLLOW + "SELECT * FROM t QUALIFY row_number() OVER (PARTITION BY k ORDER BY n DESC) = 1")
    run.expect("op,k,n", "+,a,1")
    write("t.csv", "a,0\na,2\n")
    run.expect("-,a,1", "+,a,2")


def test_emit_on_update_shows_a_window_as_it_fills(tailrace, write):
    write("t.csv", "ts\n2026-03-01 00:00:10\n")
    sql = "SELECT window_start, count(*) AS n FROM TUMBLE(t, ts, INTERVAL '1 minute') GROUP BY 1 EMIT ON UPDATE"
    run = tailrace.start(FOLLOW + sql, "--set=watermark_delay=0 seconds")
    run.expect("op,window_start,n", "+,2026-03-01 00:00:00,1")
    write("t.csv", "2026-03-01 00:00:20\n")
    run.expect("-,2026-03-01 00:00:00,1", "+,2026-03-01 00:00:00,2")


def test_a_followed_file_looks_up_a_table(tailrace, write):
    write("t.csv", "k\n1\n")
    run = tailrace.start(
        f"{TABLES} {FOLLOW} INSERT INTO b VALUES (1, 10), (2, 20); SELECT t.k, v FROM t JOIN b ON t.k = b.k"
    )
    run.expect("k,v", "1,10")
    write("t.csv", "3\n2\n")
    run.expect("2,20")


def test_a_view_is_copied_to_a_file_and_back(tailrace):
    tailrace.run(
        f"{TABLES} CREATE MATERIALIZED VIEW v AS {TWO}; INSERT INTO a VALUES (1, 5), (2, 5), (3, 6);"
        "INSERT INTO b VALUES (5, NULL); COPY v TO 'v.parquet'"
    )
    sql = "CREATE TABLE t (v INT, id INT PRIMARY KEY); COPY t FROM 'v.parquet'; SELECT * FROM t"
    assert tailrace.lines(sql) == [",1", ",2"]


def test_a_late_row_of_a_pushed_stream_is_counted(tailrace):
    done = tailrace.run(
        """CREATE STREAM s (ts TIMESTAMP, WATERMARK FOR ts AS ts);
        CREATE MATERIALIZED VIEW v AS SELECT count(*) FROM TUMBLE(s, ts, INTERVAL '1 minute') GROUP BY window_end;
        INSERT INTO s VALUES ('2026-03-01 00:05:00'), ('2026-03-01 00:00:00')"""
    )
    assert "1 late row" in done.stderr


@pytest.mark.parametrize(
    ("sql", "parts"),
    [
        ("INSERT INTO a VALUES (41, 1), (41, 2)", ["duplicate key", '"a"', "41"]),
        (f"CREATE MATERIALIZED VIEW pairs AS {TWO}; DROP TABLE a", ['"pairs"', "CASCADE"]),
        ("WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT n + 1 FROM r) SELECT max(n) FROM r", ["recursion_limit"]),
    ],
)
def test_an_error_says_what_to_mend(tailrace, sql, parts):
    message = tailrace.error(TABLES + sql)
    assert all(part in message for part in parts), message
