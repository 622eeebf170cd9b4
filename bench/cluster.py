"""Two processes against one, and the bytes that cross between them."""

import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import polars as pl
from check import Failure, compare
from data import Script, generated
from harness import ROOT, TAILRACE, Benchmark, Row, Run, command, each_query
from workloads import THREADS, WORKLOADS, split

sys.path.append(str(ROOT / "tests" / "command"))
from servers import free_ports  # noqa: E402

GENERATED = re.compile(r"CREATE TABLE (?!ads)(\w+) \([^;]*;")
CROSSING = """ysb nyt cm1 cm2 sg1 sg2 lrb1 lrb2 lrb-tolls top-k sum median avg avg-all unique temporal-join
    windowed-filter power-grid kinds/stddev kinds/count-100 sessions sm/1024""".split()  # noqa: SIM905
NEXMARK_EVENTS = 10_000_000


def halve(rows: pl.DataFrame, folder: Path) -> str:
    """Writes two files that take the rows in turn, and gives a table's options for them."""
    folder.mkdir(exist_ok=True)
    for half in (0, 1):
        rows.gather_every(2, half).write_parquet(folder / f"{half}.parquet", compression="snappy")
    return f"WITH (path = '{folder}/');"


def on_files(name: str, rows: int, folder: Path) -> tuple[str, str, int]:
    """A workload's setup with each stream in two files, its query, and the rows in those."""
    setup, query = split(WORKLOADS[name].sql)

    def table(found: re.Match[str]) -> str:
        whole = folder / "whole.parquet"
        command(f"{setup} COPY {found[1]} TO '{whole}'", rows)
        return f"CREATE TABLE {found[1]} {halve(pl.read_parquet(whole), folder / found[1])}"

    on_halves, streams = GENERATED.subn(table, setup)
    return on_halves, query, streams * rows


def on_processes(count: int, setup: str, query: str, result: Path) -> tuple[float, int]:
    """With the threads shared among so many: the seconds from their start to the end, and the bytes that crossed."""
    # With two, node 0 is at one end of every connection.
    sql = f"{setup} COPY ({query}) TO '{result}'; SELECT sent_bytes + received_bytes FROM system.nodes WHERE node = 0"
    addresses = ",".join(f"127.0.0.1:{port}" for port in free_ports(count))
    arguments = [TAILRACE, "run", f"--threads={THREADS // count}", "-c", sql, f"--cluster={addresses}"]
    environment, began = os.environ | {"TAILRACE_CLUSTER_SECRET": "sesame"}, time.perf_counter()
    processes = [
        subprocess.Popen(
            [*arguments, f"--node={node}"], env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        for node in range(count)
    ]
    (output, errors), *_ = (process.communicate() for process in processes)
    if processes[0].returncode:
        raise Failure(errors)
    return time.perf_counter() - began, int(output.split()[-1])


def both(setup: str, query: str, runs: int, folder: Path) -> tuple[float, float, int]:
    """The median seconds of one process and of two, which take turns, and the bytes that crossed. The results agree."""
    results = [folder / f"result-{count}.parquet" for count in (1, 2)]
    rounds = [[on_processes(at + 1, setup, query, results[at]) for at in (0, 1)] for _ in range(runs)]
    wanted, got = map(pl.read_parquet, results)
    compare(got, wanted)
    one, two = (statistics.median(pair[at][0] for pair in rounds) for at in (0, 1))
    return one, two, rounds[-1][1][1]


def measure(name: str, result: str, target: str) -> Row:
    return Row("A cluster.", {"measure": name, "result": result, "target": target})


def speed_of(name: str, rows: int, one: float, two: float) -> Row:
    return measure(
        f"{name} on 2 processes of 1 thread, {rows:,} rows",
        f"{rows / two / 1e6:.1f} M rows/s against {rows / one / 1e6:.1f} on 1 of 2: {one / two:.0%}",
        "80%",
    )


def speed(run: Run) -> Iterator[Row]:
    setup, query, rows = on_files("ysb", run.scaled(100_000_000), run.folder)
    one, two, crossed = both(setup, query, run.runs, run.folder)
    yield speed_of("ysb", rows, one, two)
    # The three columns that it reads, as they are in memory. The files are larger.
    share = crossed / (20 * rows)
    yield measure("network bytes for ysb", f"{crossed / rows:.2f} for each row of 20: {share:.1%}", "under 5%")

    bids = pl.read_parquet(generated("nexmark", run.scaled(NEXMARK_EVENTS))["bid"], columns=["auction", "date_time"])
    setup = f"SET watermark_delay = '4 seconds'; CREATE TABLE bid {halve(bids, run.folder / 'bid')}"
    yield speed_of("nexmark q5", bids.height, *both(setup, Script("nexmark").views["q5"], run.runs, run.folder)[:2])


def traffic(run: Run) -> Iterator[Row]:
    def cells(name: str) -> dict[str, str]:
        setup, query, rows = on_files(name, run.scaled(WORKLOADS[name].rows // 4), run.folder)
        crossed = both(setup, query, 1, run.folder)[2]
        results = pl.read_parquet(run.folder / "result-2.parquet").estimated_size()
        return {"bytes for a row": f"{crossed / rows:.3f}", "bytes of results for a row": f"{results / rows:.3f}"}

    yield from each_query("What crosses between two processes.", CROSSING, cells)


BENCHMARKS: dict[str, Benchmark] = {"cluster/speed": speed, "cluster/traffic": traffic}
