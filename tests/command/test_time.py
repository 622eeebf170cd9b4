"""Windows and joins on input that never ends: when their results come, and what they keep."""

import signal

import pytest

ENDLESS = "".join(
    f"CREATE TABLE {name} (ts TIMESTAMP, k INT, v INT, WATERMARK FOR ts AS ts) WITH (connector = 'generator');"
    for name in "ab"
)
TEN = "INTERVAL '10' SECOND"
WINDOW_JOIN = (
    f"SELECT a.v AS x, b.v AS y FROM TUMBLE(a, ts, {TEN}) a {{}} JOIN TUMBLE(b, ts, {TEN}) b"
    " ON a.k = b.k AND a.window_end = b.window_end"
)
NEAR = f"a.k = b.k AND b.ts BETWEEN a.ts AND a.ts + {TEN}"
UNBOUNDED = "state grows without end"


def rows(*rows):
    """CSV lines from rows like `5,k,1`, whose time is in seconds."""
    cells = (row.split(",", 1) for row in rows)
    return "".join(f"2026-03-01 00:{int(time) // 60:02}:{int(time) % 60:02},{rest}\n" for time, rest in cells)


@pytest.fixture(params=[["--threads=1"], ["--threads=3", "--set=batch_rows=1"]], ids=["one thread", "three threads"])
def follow(request, tailrace, write):
    """Starts a query over the followed tables `a` and `b`, with the given rows and further options."""

    def follow(sql, a=(), b=(), a_options="", b_options=""):
        tables = ""
        for name, first, options in [("a", a, a_options), ("b", b, b_options)]:
            write(f"{name}.csv", "ts,k,v\n" + rows(*first))
            tables += f"""CREATE TABLE {name} (ts TIMESTAMP, k TEXT, v INT, WATERMARK FOR ts AS ts)
                WITH (path = '{name}.csv', follow = true {options});"""
        return tailrace.start(tables + sql, *request.param)

    return follow


def stop(run):
    """Presses Ctrl-C, which must bring out no more rows. Returns standard error."""
    output, errors = run.finish(signal.SIGINT)
    assert output == ""
    return errors


def test_a_session_closes_when_the_watermark_has_passed_its_end(follow, write):
    run = follow(
        f"SELECT k, sum(v) AS s FROM SESSION(a PARTITION BY k, ts, {TEN}) GROUP BY k, window_start, window_end",
        a=["0,p,1", "1,q,2", "11,r,4"],
    )
    run.expect("k,s", "p,1")
    write("a.csv", rows("11,q,8", "10,p,16", "20,q,32", "22,s,64"))
    run.expect("r,4")
    write("a.csv", rows("31,s,128"))
    run.expect("q,42")
    assert "1 late row" in stop(run)


def test_a_session_gives_its_rows_when_it_closes(follow):
    run = follow(f"SELECT v, window_end FROM SESSION(a, ts, {TEN})", a=["0,p,1", "5,q,2", "16,p,4"])
    run.expect("v,window_end", "1,2026-03-01 00:00:15", "2,2026-03-01 00:00:15")
    stop(run)


def test_cumulate_gives_each_step_as_it_closes(follow, write):
    run = follow(
        f"SELECT window_end, sum(v) AS s FROM CUMULATE(a, ts, {TEN}, INTERVAL '30' SECOND) GROUP BY window_end",
        a=["1,p,1", "10,p,2"],
    )
    run.expect("window_end,s", "2026-03-01 00:00:10,1")
    write("a.csv", rows("2,p,4", "40,p,8"))
    run.expect("2026-03-01 00:00:20,7", "2026-03-01 00:00:30,7")
    stop(run)


def test_a_count_window_waits_for_the_watermark(follow, write):
    run = follow("SELECT sum(v) AS s FROM COUNT_WINDOW(a, 2) GROUP BY window_end", a=["1,p,1", "2,p,2", "3,p,4"])
    run.expect("s", "3")
    write("a.csv", rows("4,p,8", "5,p,16"))
    run.expect("12")
    stop(run)


def test_a_count_window_with_no_watermark_closes_when_it_is_full(tailrace):
    run = tailrace.start("SELECT k, sum(v) AS s FROM COUNT_WINDOW(stdin PARTITION BY k, 2) GROUP BY k, window_end")
    run.send("k,v\np,1\nq,2\np,4\n")
    run.expect("k,s", "p,5")
    assert run.finish()[0] == "q,2\n"


def test_fill_reports_a_silent_key_for_a_while(follow):
    run = follow(
        f"SELECT window_end, k, count(*) AS n FROM TUMBLE(a, ts, {TEN}, FILL => {TEN}) GROUP BY window_end, k",
        a=["1,p,1", "41,q,1", "50,q,1"],
    )
    run.expect("window_end,k,n", "2026-03-01 00:00:10,p,1", "2026-03-01 00:00:20,p,0", "2026-03-01 00:00:50,q,1")
    stop(run)


def test_a_window_join_waits_for_both_sides(follow, write):
    run = follow(WINDOW_JOIN.format("LEFT"), a=["1,p,1", "11,p,2", "21,q,3", "30,p,4"], b=["2,p,5", "10,r,6"])
    run.expect("x,y", "1,5")
    write("b.csv", rows("19,p,7", "30,p,8"))
    run.expect("2,7", "3,")
    stop(run)


def test_an_outer_interval_join_gives_a_row_when_no_match_can_come(follow, write):
    run = follow(
        f"SELECT a.v AS x, b.v AS y FROM a LEFT JOIN b ON {NEAR}",
        a=["0,p,1", "1,q,2", "2,r,3", "60,p,4"],
        b=["5,p,5", "11,s,6"],
    )
    run.expect("x,y", "1,5")
    write("b.csv", rows("11,q,7", "13,r,8"))
    run.expect("2,7", "3,")
    stop(run)


def test_not_exists_finds_what_had_no_answer_in_time(follow):
    run = follow(
        f"SELECT v FROM a WHERE NOT EXISTS (SELECT 1 FROM b WHERE {NEAR})",
        a=["0,p,1", "1,q,2", "15,r,3"],
        b=["5,p,5", "20,q,6"],
    )
    run.expect("v", "2")
    stop(run)


@pytest.mark.parametrize(
    "join", ["ASOF JOIN b ON a.k = b.k AND a.ts >= b.ts", "JOIN b FOR SYSTEM_TIME AS OF a.ts ON a.k = b.k"]
)
def test_a_row_waits_until_its_version_is_certain(follow, write, join):
    run = follow(f"SELECT a.v AS x, b.v AS y FROM a {join}", a=["2,p,1", "10,p,2", "60,p,3"], b=["1,p,5", "10,p,6"])
    run.expect("x,y", "1,5")
    write("b.csv", rows("10,p,7", "11,p,8"))
    run.expect("2,7")
    stop(run)


def test_asof_that_looks_ahead_waits_for_the_next_row(follow, write):
    run = follow(
        "SELECT a.v AS x, b.v AS y FROM a ASOF LEFT JOIN b ON a.k = b.k AND a.ts < b.ts",
        a=["1,p,1", "2,q,2", "3,r,3", "60,p,4"],
        b=["5,q,5", "6,s,6"],
    )
    run.expect("x,y", "2,5")
    write("b.csv", rows("30,p,7", "31,s,8"))
    run.expect("1,7")
    stop(run)


def test_a_join_passes_its_watermark_to_a_window(follow):
    run = follow(
        f"SELECT window_end, count(*) AS n FROM TUMBLE((SELECT a.ts FROM a JOIN b ON {NEAR}), ts, {TEN}) GROUP BY 1",
        a=["1,p,1", "9,p,2", "30,q,3"],
        b=["10,p,5", "19,p,6", "30,r,7"],
    )
    run.expect("window_end,n", "2026-03-01 00:00:10,3")
    stop(run)


@pytest.mark.parametrize(
    "source",
    [
        "TUMBLE(t, PROCTIME(), INTERVAL '50 milliseconds') GROUP BY window_end",
        "TABLE(TUMBLE(TABLE t, DESCRIPTOR(p), INTERVAL '50 milliseconds')) GROUP BY window_start, window_end",
        "SESSION(t, p, INTERVAL '50 milliseconds') GROUP BY window_end",
        "t GROUP BY TUMBLE(p, INTERVAL '50 milliseconds')",
    ],
)
@pytest.mark.parametrize("options", ["path = 't.csv', follow = true", "path = '-', format = 'csv'"])
def test_the_clock_closes_windows_on_processing_time(tailrace, write, source, options):
    write("t.csv", "")
    run = tailrace.start(f"CREATE TABLE t (v INT, p AS PROCTIME()) WITH ({options}); SELECT sum(v) AS s FROM {source}")
    send = (lambda text: write("t.csv", text)) if "follow" in options else run.send
    send("v\n1\n")
    run.expect("s", "1")
    send("2\n")
    run.expect("2")
    stop(run)


def test_an_idle_input_stops_holding_the_other_back(follow):
    run = follow(
        WINDOW_JOIN.format("LEFT"), a=["1,p,1", "11,p,2", "20,p,3"], b_options=", idle_timeout = '50 milliseconds'"
    )
    run.expect("x,y", "1,", "2,")
    stop(run)


def test_an_idle_input_wakes_at_the_watermark(follow, write):
    run = follow(
        f"SELECT sum(v) AS s FROM TUMBLE((SELECT * FROM a UNION ALL SELECT * FROM b), ts, {TEN}) GROUP BY window_end",
        a=["1,p,1", "10,p,2"],
        b_options=", idle_timeout = '50 milliseconds', rejects = 'late.jsonl'",
    )
    run.expect("s", "1")
    late = write("b.csv", rows("2,p,8", "15,p,4", "3,p,8")).with_name("late.jsonl")
    run.until(lambda: late.exists() and len(late.read_text().splitlines()) == 2)
    write("a.csv", rows("20,p,16"))
    run.expect("6")
    assert "2 late rows" in stop(run)


def test_the_clock_moves_the_watermark_when_all_inputs_are_idle(follow):
    run = follow(
        "SELECT count(*) AS n FROM TUMBLE(a, ts, INTERVAL '100 milliseconds', FILL => INTERVAL '200 milliseconds')"
        " GROUP BY window_end",
        a=["1,p,1"],
        a_options=", idle_timeout = '50 milliseconds'",
    )
    run.expect("n", "1", "0", "0")
    stop(run)


def test_state_ttl_lets_a_key_through_deduplication_again(follow, write):
    run = follow(
        "SET state_ttl = '10 seconds'; SELECT v FROM a QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts) = 1",
        a=["0,p,1", "5,p,2", "30,q,3", "31,q,0"],
    )
    run.expect("v", "1", "3")
    write("a.csv", rows("40,p,4", "41,p,5"))
    run.expect("4")
    assert UNBOUNDED not in stop(run)


def test_state_ttl_starts_a_group_anew(follow, write):
    run = follow("SET state_ttl = '10 seconds'; SELECT k, sum(v) AS s FROM a GROUP BY k", a=["0,p,1"])
    run.expect("op,k,s", "+,p,1")
    write("a.csv", rows("5,p,2"))
    run.expect("-,p,1", "+,p,3")
    write("a.csv", rows("60,q,4"))
    run.expect("+,q,4")
    write("a.csv", rows("61,p,8"))
    run.expect("+,p,8")
    stop(run)


def test_state_ttl_bounds_a_join(follow):
    run = follow(
        "SET state_ttl = '10 seconds'; SELECT a.v AS x, b.v AS y FROM a JOIN b ON a.k = b.k",
        a=["0,p,1", "40,p,2", "60,q,3"],
        b=["5,p,5", "45,p,6", "60,r,7"],
    )
    run.expect("x,y", "1,5", "2,6")
    stop(run)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT k, count(*) FROM a GROUP BY k",
        "SELECT a.v FROM a JOIN b ON a.k = b.k",
        "SELECT a.v FROM a ASOF JOIN b ON a.k = b.k AND a.ts >= b.ts",
        "SELECT v FROM a QUALIFY row_number() OVER (PARTITION BY k ORDER BY ts) = 1",
        "SELECT lag(v) OVER (PARTITION BY k ORDER BY ts) FROM a",
    ],
)
def test_state_with_no_bound_is_named_until_state_ttl_bounds_it(tailrace, sql):
    run = tailrace.start(ENDLESS + sql)
    run.line()
    assert UNBOUNDED in run.finish(signal.SIGINT)[1]
    assert "unbounded state" in tailrace.run(f"{ENDLESS} EXPLAIN {sql}").stdout
    assert "unbounded state" not in tailrace.run(f"{ENDLESS} EXPLAIN {sql}", "--set=state_ttl=1 hour").stdout


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT count(*) FROM SESSION(a PARTITION BY k, ts, {TEN}) GROUP BY k, window_end",
        f"SELECT a.v FROM a, b WHERE {NEAR}",
        WINDOW_JOIN.format("FULL"),
    ],
)
def test_state_that_the_watermark_bounds_is_not_named(tailrace, sql):
    done = tailrace.run(f"{ENDLESS} EXPLAIN {sql}")
    assert "unbounded state" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        (f"SELECT * FROM SESSION(plain, ts, {TEN})", "WATERMARK FOR ts"),
        ("SELECT * FROM a ASOF JOIN plain ON a.ts >= plain.ts", "WATERMARK FOR ts"),
        ("SELECT * FROM a MATCH_RECOGNIZE (ORDER BY ts MEASURES x.v AS v PATTERN (x) DEFINE x AS v > 0)", "LAG"),
    ],
)
def test_what_cannot_run_on_endless_input_is_refused(tailrace, sql, message):
    assert message in tailrace.error(
        f"{ENDLESS} CREATE TABLE plain (ts TIMESTAMP) WITH (connector = 'generator');{sql}"
    )


def test_inserts_share_their_panes(tailrace):
    windows = {"x": f"TUMBLE(t, ts, {TEN})", "y": f"HOP(t, ts, {TEN}, INTERVAL '20' SECOND)"}
    script = "CREATE TABLE t (ts TIMESTAMP, v INT, WATERMARK FOR ts AS ts) WITH (path = '-', format = 'csv');"
    script += "".join(f"CREATE TABLE {name} (s BIGINT) WITH (path = '{name}.csv');" for name in windows)
    script += "".join(f"INSERT INTO {n} SELECT sum(v) FROM {w} GROUP BY window_end;" for n, w in windows.items())
    for share in ["true", "false"]:
        done = tailrace.run(script, f"--set=share_state={share}", stdin=rows("1,1", "10,2", "9,4", "25,8", "2,16"))
        assert "2 late rows" in done.stderr
        for name, sums in [("x", "s 1 2 8"), ("y", "s 1 7 10 8")]:
            path = tailrace.folder / f"{name}.csv"
            assert path.read_text().split() == sums.split()
            path.unlink()


def test_explain_shows_shared_panes(tailrace):
    windows = [f"TUMBLE(a, ts, {TEN})", f"HOP(a, ts, {TEN}, INTERVAL '1' MINUTE)"]
    sql = ENDLESS + "EXPLAIN " + " UNION ALL ".join(f"SELECT sum(v) FROM {w} GROUP BY window_end" for w in windows)
    assert "shared by operators" in tailrace.run(sql).stdout
    assert "shared by operators" not in tailrace.run(sql, "--set=share_state=false").stdout
