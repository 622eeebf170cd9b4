"""What checkpoints cost, how long a resumption takes, reading from Kafka, and latency."""

import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import polars as pl
import psycopg
import pyarrow as pa
import pyarrow.compute as pc
from check import Failure
from harness import ROOT, TAILRACE, Benchmark, Row, Run, command, mb, ms, tailrace_bench
from wire import server
from workloads import THREADS, script, split

sys.path.append(str(ROOT / "tests" / "command"))
from servers import Kafka  # noqa: E402

RUN = [TAILRACE, "run", "--threads", str(THREADS)]
EVERY_SECOND = "--set=checkpoint_interval=1 second"
EVENTS = "ts TIMESTAMP, user_id BIGINT, page_id BIGINT, ad_id BIGINT, ad_type TEXT, event_type TEXT"
# The rows of each workload's generator, and what any wrong, lost or doubled row of its result changes.
DIGESTS = {
    "ysb": (1_000_000_000, "count(*), sum(views), sum(campaign_id * views)"),
    "lrb2": (150_000_000, "count(*), sum(reports), sum((vehicle + segment) * reports)"),
}
PARTITIONS = 4


def measure(name: str, result: str, target: str = "") -> Row:
    return Row("Durable state, Kafka and latency.", {"measure": name, "result": result, "target": target})


def digest(name: str, events: str = "") -> str:
    """A workload with one row as its result. `events` may declare that table anew."""
    setup, query = split(script(name))
    return f"{setup} {events} SELECT {DIGESTS[name][1]} FROM ({query})"


def agree(results: list[list[str]]) -> None:
    if len(results[0]) < 2 or any(lines != results[0] for lines in results):
        raise Failure(f"the results differ: {results}")


def checkpoints(name: str, run: Run) -> Iterator[Row]:
    rows, sql, state = run.scaled(DIGESTS[name][0]), digest(name), run.folder / "state"
    rounds = []
    for _ in range(run.runs):
        rounds.append([command(sql, rows), command(sql, rows, f"--state={state}", EVERY_SECOND)])
        shutil.rmtree(state)
    agree([lines for pair in rounds for _, _, lines in pair])
    plain, durable = (rows / statistics.median(pair[at][0] for pair in rounds) / 1e6 for at in (0, 1))
    yield measure(
        f"{name} with a checkpoint every second, {rows:,} rows",
        f"{durable:.1f} M rows/s against {plain:.1f}: {1 - durable / plain:.1%} less",
        "under 10%",
    )


def resume(run: Run) -> Iterator[Row]:
    rows, marks, state, kept = run.scaled(20_000_000), *(run.folder / name for name in ("marks.csv", "state", "kept"))

    @contextmanager
    def running(*arguments: str) -> Iterator[Iterator[str]]:
        """Gives the result's rows, and stops the command cleanly."""
        environment = os.environ | {"ROWS": str(rows), "MARKS": str(marks)}
        with subprocess.Popen(
            [*RUN, "-c", script("resume"), *arguments],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        ) as process:
            yield (line for line in process.stdout or [] if line[0].isdigit())
            process.send_signal(signal.SIGTERM)
        if process.returncode:
            raise Failure(f"the command ended with status {process.returncode}")

    def mark(closed: int) -> None:
        """Closes so many windows: two of one row, and then the large one."""
        times = ["2025-12-31 21:30", "2025-12-31 22:30", "2026-01-01 01:01", "2026-01-01 02:01", "2026-01-01 04:01"]
        marks.write_text("ts,id,value\n" + "".join(f"{minute}:00,1,1\n" for minute in times[: 2 + closed]))

    mark(3)
    with running() as lines:
        wanted = [next(lines) for _ in range(3)]
    mark(1)
    with running(f"--state={kept}") as lines:
        first = next(lines)
    size, seconds, results = sum(path.stat().st_size for path in kept.iterdir()), [], []
    for _ in range(run.runs):
        shutil.copytree(kept, state)
        os.sync()
        mark(2)
        began = time.perf_counter()
        with running(f"--state={state}") as lines:
            second = next(lines)
            seconds.append(time.perf_counter() - began)
            with marks.open("a") as file:
                file.write("2026-01-01 04:01:00,1,1\n")
            results.append([first, second, next(lines)])
        shutil.rmtree(state)
    agree([wanted, *results])
    name = f"from the start to the next result, with {mb(size)} of window state"
    yield measure(name, f"{statistics.median(seconds):.2f} s", "under 5 s")


def kafka(run: Run) -> Iterator[Row]:
    rows, setup = run.scaled(12_000_000), split(script("ysb"))[0]
    with Kafka(heap="1g", quick=False) as broker:
        topic = broker.topic(partitions=PARTITIONS)
        options = f"connector = 'kafka', topic = '{topic}', 'properties.bootstrap.servers' = '{broker.address}'"
        table = f"({EVENTS}) WITH ({options}, format = 'json', 'scan.bounded.mode' = 'latest-offset');"
        command(f"{setup} CREATE TABLE topic {table} INSERT INTO topic SELECT * FROM events", rows)
        os.sync()
        sql, results, rounds = digest("ysb", f"CREATE OR REPLACE TABLE events {table}"), [], []
        # The first round only warms the broker up.
        for _ in range(run.runs + 1):
            began = time.perf_counter()
            tailrace_bench("consume", broker.address, topic, PARTITIONS, rows)
            counting = time.perf_counter() - began
            seconds, _, lines = command(sql, rows)
            rounds.append((counting, seconds))
            results.append(lines)
    agree([command(digest("ysb"), rows)[2], *results])
    limit, ours = (rows / statistics.median(pair[at] for pair in rounds[1:]) / 1e6 for at in (0, 1))
    yield measure(
        f"ysb as JSON from Kafka, {rows:,} messages",
        f"{ours:.2f} M a second against {limit:.2f} for a consumer that only counts: {ours / limit:.0%}",
        "70%",
    )


def shared_topic(run: Run) -> Iterator[Row]:
    """The server's processor time for the messages that come while it has one window view of a topic, or ten."""
    rows, setup, seconds = run.scaled(6_000_000), split(script("ysb"))[0], []
    results = ["count(*)", "count(DISTINCT ad_type)", "max(user_id)", "sum(page_id)", "avg(page_id)"]
    with Kafka(heap="1g", quick=False) as broker:
        for count in (1, 10):
            options = f"topic = '{broker.topic(PARTITIONS)}', 'properties.bootstrap.servers' = '{broker.address}'"
            columns = f"{EVENTS}, WATERMARK FOR ts AS ts - INTERVAL '1 minute'"
            table = f"({columns}) WITH (connector = 'kafka', format = 'json', {options});"
            (first := run.folder / "first.sql").write_text(f"CREATE TABLE topic {table}")
            with server(str(first)) as (address, process), psycopg.connect(address, autocommit=True) as db:
                for n in range(count):
                    windows = f"TUMBLE(topic, ts, INTERVAL '{n + 1} minutes') GROUP BY window_end, ad_id % 100"
                    db.execute(f"CREATE MATERIALIZED VIEW v{n} AS SELECT {results[n % 5]} FROM {windows}")
                began = processor_seconds(process.pid)
                command(f"{setup} CREATE TABLE topic {table} INSERT INTO topic SELECT * FROM events", rows)
                progress = "SELECT count(*) FILTER (WHERE rows_in = %s), max(error) FROM system.queries"
                while (state := db.execute(progress, [rows]).fetchone()) != (count, None):
                    if state and state[1]:
                        raise Failure(state[1])
                    time.sleep(0.1)
                seconds.append(processor_seconds(process.pid) - began)
    result = f"{seconds[1]:.2f} s against {seconds[0]:.2f} s: {seconds[1] / max(seconds[0], 0.01):.1f}x"
    yield measure(f"processor time of ten window views of {rows:,} messages, against one", result, "under 2x")


def processor_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def latency(way: str, panes: int, run: Run) -> Iterator[Row]:
    """ysb with a window of so many panes of ten seconds. It tumbles if it has one, and otherwise slides by a pane."""
    rows, (setup, query), state = 1_000_000, split(script("ysb")), run.folder / "state"
    tumble = "TUMBLE(events, ts, INTERVAL '10 seconds')"
    assert tumble in query
    if panes > 1:
        query = query.replace(tumble, f"HOP(events, ts, INTERVAL '10 seconds', INTERVAL '{10 * panes} seconds')")
    text, batches = run.folder / "rows.csv", run.folder / "rows.arrow"
    command(f"{setup} COPY events TO '{text}'", rows)
    frame = pl.read_csv(text, try_parse_dates=True).select("ts", "ad_id", "event_type").to_arrow()
    views = pc.sum(pc.equal(frame["event_type"], "view")).as_py()
    frame = frame.set_column(2, "event_type", frame["event_type"].cast(pa.string()).dictionary_encode())
    with pa.ipc.new_file(str(batches), frame.schema) as writer:
        writer.write_table(frame.combine_chunks())
    sql = f"{setup} CREATE OR REPLACE TABLE events ({EVENTS}) WITH (path = '-', format = 'csv'); {query}"

    def feed(windows: int, rate: float) -> dict[str, list[float]]:
        arguments = {
            "memory": [batches, windows, rate, THREADS, "--", setup, query],
            "pipe": [text, windows, rate, "--", *RUN, f"--state={state}", EVERY_SECOND, "-c", sql],
        }[way]
        printed = tailrace_bench(f"{way}-latency", *arguments, environment={"ROWS": "0"})
        measured: dict[str, list[float]] = json.loads(printed)
        shutil.rmtree(state, ignore_errors=True)
        # The first sliding windows start before the input does, and the last ones end after it.
        wanted = [views * (min(end, windows) - max(end - panes, 0)) for end in range(1, windows + panes)]
        if measured["sums"] != wanted:
            raise Failure(f"the windows have {measured['sums']} views, and should have {wanted}")
        return measured

    windows = run.scaled(200 if way == "memory" else 20, 2)
    greatest = windows * rows / statistics.median(feed(windows, float("inf"))["seconds"][0] for _ in range(run.runs))
    measured = feed(run.scaled(306, 8), greatest / 2)
    for which in ("first", "last"):
        # The first windows also wait for the start.
        delays = sorted(measured[which][5:])
        yield measure(
            f"from the row that closes a {'sliding' if panes > 1 else 'tumbling'} window to its {which} result, "
            f"by {way}, at {greatest / 2e6:.1f} M rows/s",
            f"median {ms(statistics.median(delays))} ms, 99th percentile {ms(delays[len(delays) * 99 // 100])} ms",
            "1 ms and 10 ms",
        )


BENCHMARKS: dict[str, Benchmark] = {f"checkpoints/{name}": partial(checkpoints, name) for name in DIGESTS}
BENCHMARKS |= {"resume": resume, "kafka/read": kafka, "kafka/shared": shared_topic} | {
    f"latency/{way}{suffix}": partial(latency, way, panes)
    for suffix, panes in [("", 1), ("-sliding", 6)]
    for way in ("memory", "pipe")
}
