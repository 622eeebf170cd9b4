"""A lone time far ahead moves no watermark, and a real gap is crossed."""

import json
import random
import signal
from datetime import datetime, timedelta

import pytest
from servers import Message

COLUMNS = "ts TIMESTAMP, n BIGINT, WATERMARK FOR ts AS ts"
SUMS = "SELECT window_start, sum(n) AS n FROM TUMBLE(t, ts, INTERVAL '1 minute') GROUP BY window_start"
HEADER = "window_start,n"
STRAY = "9999-12-31 00:00:00"
FRIDAY, MONDAY = "2026-03-06 17:0{}:00".format, "2026-03-09 08:0{}:00".format
LIMITED = ", max_time_jump = '1 day'"
MODES = [["--threads=1"], ["--threads=2", "--set=batch_rows=1"], ["--threads=3", "--set=batch_rows=2"]]


def query(options="", path="t.csv", select=SUMS):
    return f"CREATE TABLE t ({COLUMNS}) WITH (path = '{path}', format = 'csv', header = false {options}); {select}"


def lines(*times):
    return "".join(f"{time},1\n" for time in times)


@pytest.mark.parametrize("strays", [[STRAY], [STRAY, STRAY], ["2026-03-20 00:00:00"], ["", STRAY, ""]], ids=str)
@pytest.mark.parametrize("place", range(4))
def test_a_stray_time_makes_no_row_late(tailrace, write, strays, place):
    times = [FRIDAY(minute) for minute in range(3)]
    write("t.csv", lines(*times[:place], *strays, *times[place:]))
    stray = max(strays)
    for mode in MODES:
        done = tailrace.run(query(), *mode)
        assert done.stdout.splitlines()[1:] == [*(f"{time},1" for time in times), f"{stray},{strays.count(stray)}"]
        assert "late" not in done.stderr


@pytest.mark.parametrize("mode", MODES)
def test_a_confirmed_gap_moves_the_watermark(tailrace, write, mode):
    write("t.csv", lines(FRIDAY(0), FRIDAY(1), MONDAY(5), MONDAY(0), FRIDAY(2)))
    done = tailrace.run(query(), *mode)
    assert done.stdout.splitlines()[1:] == [f"{time},1" for time in (FRIDAY(0), FRIDAY(1), MONDAY(5))]
    assert "2 late rows" in done.stderr
    assert f"line 3, at {MONDAY(5)}, had moved the watermark" in done.stderr


@pytest.mark.parametrize("mode", MODES)
def test_max_time_jump_keeps_every_row_after_a_weekend(tailrace, write, mode):
    times = [FRIDAY(0), FRIDAY(1), MONDAY(0), MONDAY(1)]
    write("t.csv", lines(*times))
    assert tailrace.lines(query(LIMITED), *mode) == [f"{time},1" for time in times]
    write("t.csv", lines(STRAY))
    assert "t.csv, line 5" in tailrace.error(query(LIMITED), *mode)


@pytest.mark.parametrize("seed", range(4))
def test_max_time_jump_skips_just_the_lone_strays(tailrace, write, tmp_path, seed):
    rng, now, times, strays = random.Random(seed), datetime.fromisoformat(FRIDAY(0)), [], []
    for _ in range(40):
        now += timedelta(days=rng.choice([0, 0, 3, 500]))
        for _ in range(rng.randint(2, 4)):
            times.append(str(now := now + timedelta(minutes=1)))
        if rng.random() < 0.4:
            times.append(rng.choice([STRAY, str(now + timedelta(days=1000))]))
            strays.append(len(times))
    write("t.csv", lines(*times))
    options = LIMITED + ", on_error = 'skip', rejects = 'rejects.jsonl'"
    kept = [time for line, time in enumerate(times, 1) if line not in strays]
    for mode in MODES:
        assert tailrace.lines(query(options), *mode) == [f"{time},1" for time in kept]
        rejects = map(json.loads, (tmp_path / "rejects.jsonl").read_text().splitlines())
        assert sorted((row["line"], row["text"]) for row in rejects) == [(n, f"{times[n - 1]},1") for n in strays]


@pytest.mark.parametrize("options", ["", LIMITED + ", on_error = 'skip'"])
def test_a_jump_waits_across_a_restart(tailrace, write, options):
    sql = query(", follow = true" + options)
    steps = [
        ([FRIDAY(0), FRIDAY(1), STRAY], [FRIDAY(0)]),
        ([FRIDAY(2), MONDAY(0)], [FRIDAY(1)]),
        ([MONDAY(1)], [FRIDAY(2), MONDAY(0)]),
    ]
    for times, closed in steps:
        write("t.csv", lines(*times))
        run = tailrace.start(sql, "--state=state")
        run.expect(HEADER, *(f"{time},1" for time in closed))
        output, errors = run.finish(signal.SIGTERM)
        assert output == ""
        assert "late" not in errors


def test_a_live_stray_is_named_and_windows_go_on_closing(tailrace, write):
    write("t.csv", lines(STRAY, FRIDAY(0), FRIDAY(1)))
    run = tailrace.start(query(", follow = true"))
    run.expect(HEADER, f"{FRIDAY(0)},1")
    assert "line 1" in run.warning(STRAY)
    write("t.csv", lines(FRIDAY(2)))
    run.expect(f"{FRIDAY(1)},1")


def test_an_idle_partition_does_not_trust_a_time_in_the_future(tailrace, write):
    write("logs/a.csv", lines(STRAY))
    write("logs/b.csv", lines("2020-03-06 17:00:59", STRAY))
    run = tailrace.start(query(", follow = true, idle_timeout = '50 milliseconds'", "logs/*.csv"))
    run.expect(HEADER, "2020-03-06 17:00:00,1")
    write("logs/a.csv", lines("2020-03-06 18:00:59"))
    run.expect("2020-03-06 18:00:00,1")


def test_partitions_of_one_row_confirm_each_other(tailrace, write, tmp_path):
    def land(name, time):
        tailrace.run(f"COPY (SELECT TIMESTAMP '{time}' AS ts, 1::BIGINT AS n) TO '{name}.parquet'")
        (tmp_path / f"{name}.parquet").rename(tmp_path / "in" / f"{name}.parquet")

    (tmp_path / "in").mkdir()
    for name, time in enumerate([FRIDAY(0), FRIDAY(1), STRAY]):
        land(name, time)
    run = tailrace.start(f"CREATE TABLE t ({COLUMNS}) WITH (path = 'in/*.parquet', follow = true); {SUMS}")
    run.expect(HEADER, f"{FRIDAY(0)},1")
    land(3, FRIDAY(2))
    run.expect(f"{FRIDAY(1)},1")


def test_a_key_with_a_jump_lasts_its_state_ttl(tailrace, write):
    write("t.csv", "")
    select = "SET state_ttl = '1 hour'; SELECT n, count(*) AS c FROM t GROUP BY n"
    run = tailrace.start(query(", follow = true", select=select))
    for n, day in [(1, FRIDAY), (2, MONDAY)]:
        write("t.csv", f"{day(0)},{n}\n")
        run.expect(*["op,n,c"][: 2 - n], f"+,{n},1")
        write("t.csv", f"{day(1)},{n}\n")
        run.expect(f"-,{n},1", f"+,{n},2")


@pytest.mark.parametrize("place", range(3))
def test_a_stray_time_does_not_empty_a_view_with_retention(db, place):
    db.execute(f"CREATE STREAM t ({COLUMNS})")
    db.execute("CREATE MATERIALIZED VIEW recent WITH (retention = '5 minutes') AS SELECT n FROM t")
    rows = [(FRIDAY(0), 1), (FRIDAY(4), 2)]
    for row in [*rows[:place], (STRAY, 99), *rows[place:]]:
        db.execute("INSERT INTO t VALUES ('{}', {})".format(*row))
    assert sorted(db.execute("SELECT n FROM recent")) == [(1,), (2,), (99,)]
    db.execute(f"INSERT INTO t VALUES ('{FRIDAY(6)}', 3)")
    assert sorted(db.execute("SELECT n FROM recent")) == [(2,), (3,), (99,)]


def test_a_stray_time_in_a_partition_of_a_topic_makes_no_row_late(tailrace, kafka):
    def send(partition, *times):
        kafka.send(topic, [Message({"ts": time, "n": 1}, None, partition) for time in times])

    topic = kafka.topic(2)
    send(0, STRAY)
    send(1, FRIDAY(0), FRIDAY(1), FRIDAY(2), STRAY)
    options = f"topic = '{topic}', 'properties.bootstrap.servers' = '{kafka.address}', format = 'json'"
    run = tailrace.start(f"CREATE TABLE t ({COLUMNS}) WITH (connector = 'kafka', {options}); {SUMS}")
    send(0, FRIDAY(0), FRIDAY(1))
    run.expect(HEADER, f"{FRIDAY(0)},2")
    for partition in (0, 1):
        send(partition, FRIDAY(3))
    run.expect(f"{FRIDAY(1)},2", f"{FRIDAY(2)},1")
