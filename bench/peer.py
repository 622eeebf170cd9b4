"""Times one way of one peer, and prints its median seconds.

It is a process of its own, so that a hang or a lack of memory costs only this way, and Polars' threads can be set.
It reads the workload's tables from the current folder, and writes its result there.
"""

import os
import resource
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable

import polars as pl
import pyarrow as pa
from workloads import WORKLOADS, Workload

Run = Callable[[], pa.Table]

# The peer and the way that are more often the faster come first, so that the others can be cut short.
WAYS = {"polars": ["streaming", "in-memory"], "duckdb": ["table", "arrow"]}
MOST_SECONDS = 90
MOST_BYTES = 13e9
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
FILE_COLUMNS = {
    "ts": "TIMESTAMP",
    "user_id": "BIGINT",
    "page_id": "BIGINT",
    "ad_id": "BIGINT",
    "ad_type": "VARCHAR",
    "event_type": "VARCHAR",
}


def read_arrow(table: str) -> pa.Table:
    with pa.OSFile(f"{table}.arrow") as file:
        return pa.ipc.open_file(file).read_all()


def duckdb_run(workload: Workload, way: str) -> Run:
    """Over DuckDB's own tables, loaded beforehand, or over Arrow. A file has declared types."""
    # Imported here, so that Polars' processes start sooner.
    import duckdb

    query = workload.queries.duckdb
    assert query
    database = duckdb.connect(config={"threads": workload.peer_threads, "memory_limit": "9GB"})
    database.execute("SET preserve_insertion_order = false; SET enable_progress_bar = false")
    for name in workload.tables:
        if way == "arrow":
            database.register(name, read_arrow(name))
        else:
            database.from_arrow(read_arrow(name)).create(name)
    if kind := workload.file_format:
        options = {
            "parquet": "",
            "csv": f", header = true, auto_detect = false, columns = {FILE_COLUMNS}",
            "json": f", format = 'newline_delimited', columns = {FILE_COLUMNS}",
        }
        database.execute(f"CREATE VIEW events AS FROM read_{kind}('events.{kind}'{options[kind]})")
    return lambda: database.sql(query).to_arrow_table()


def polars_run(workload: Workload, way: str) -> Run:
    """By one of Polars' engines, over frames converted beforehand. A file has declared types."""
    frames = {name: pl.DataFrame(read_arrow(name)).rechunk().lazy() for name in workload.tables}
    if workload.file_format:
        types = {"TIMESTAMP": pl.Datetime("us"), "BIGINT": pl.Int64(), "VARCHAR": pl.String()}
        schema = {name: types[kind] for name, kind in FILE_COLUMNS.items()}
        frames["events"] = {
            "parquet": pl.scan_parquet("events.parquet"),
            "csv": pl.scan_csv("events.csv", schema=schema),
            "json": pl.scan_ndjson("events.json", schema=schema),
        }[workload.file_format]
    assert workload.queries.polars and pl.thread_pool_size() == workload.peer_threads
    query = workload.queries.polars(frames)
    return lambda: query.collect(engine="streaming" if way == "streaming" else "in-memory").to_arrow()


def watch_memory() -> None:
    while resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_UNIT < MOST_BYTES:
        time.sleep(0.05)
    print(f"over {MOST_BYTES / 1e9:.0f} GB", file=sys.stderr, flush=True)
    os._exit(1)


def measure(run: Run, runs: int, best: float, rival: float) -> tuple[float, pa.Table]:
    """The median of `runs` after one that warms up, or the best so far once it is clearly slower than `rival` seconds.

    That is the best of any peer, and `best` the best of this one.
    """
    seconds: list[float] = []
    while True:
        # With no handler, the alarm ends the process even inside a library.
        signal.setitimer(signal.ITIMER_REAL, MOST_SECONDS if seconds else min(MOST_SECONDS, 4 * best + 1))
        began = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - began)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if len(seconds) > runs:
            return statistics.median(seconds[1:] or seconds), result
        if sum(seconds) > 2 and min(seconds) > (1.5 if len(seconds) == 1 else 1.1) * rival:
            return min(seconds), result
        del result


def main(name: str, peer: str, way: str, runs: str, best: str, rival: str) -> None:
    threading.Thread(target=watch_memory, daemon=True).start()
    run = {"duckdb": duckdb_run, "polars": polars_run}[peer](WORKLOADS[name], way)
    seconds, result = measure(run, int(runs), float(best), float(rival))
    with pa.ipc.new_file(f"result-{peer}.arrow", result.schema) as writer:
        writer.write(result)
    print(seconds)


if __name__ == "__main__":
    main(*sys.argv[1:])
