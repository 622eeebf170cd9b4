"""What each paper's idea is worth: a workload as it is, and with that idea switched off. And ten times the rows."""

import statistics
from collections.abc import Iterator
from functools import partial

import polars as pl
from adaptation import AUTO, check_results, contenders
from harness import Benchmark, Row, Run, command
from workloads import THREADS, WORKLOADS, script, split

# The idea, a workload with a share of its rows, and the hints with and without it.
SWITCHES = [
    ("SIMD", "ysb", 1, AUTO, "simd=scalar"),
    ("SIMD", "sg1", 1, AUTO, "simd=scalar"),
    ("late merging", "ysb", 1, AUTO, "grouping=partitioned"),
    ("late merging", "lrb1", 1, AUTO, "grouping=partitioned"),
    ("shared sliding state", "hop-sizes/100", 0.03, AUTO, "share_state=false"),
    ("adaptation", "nyt", 1, AUTO, "adaptive=false"),
]


def switch(run: Run, sql: str, tables: dict[str, str], on: str, off: str, **environment: int) -> str:
    arguments = [f"--table={table}:{columns}" for table, columns in tables.items()]
    arguments += [f"--hint={hint}" for hint in (on, off) if hint != AUTO]
    measures = contenders(run, sql, run.runs, f"--export={run.folder}", *arguments, **environment)
    check_results(run.folder, pl.read_ipc(run.folder / f"result-{AUTO}-{THREADS}.arrow"))
    for path in run.folder.glob("*.arrow"):
        path.unlink()
    fast, slow = (statistics.median(measures[hint]["seconds"]) for hint in (on, off))
    return f"{slow / fast:.2f}x"


def ideas(run: Run) -> Iterator[Row]:
    def row(idea: str, workload: str, off: str, gain: str) -> Row:
        return Row("What each idea gains.", {"idea": idea, "workload": workload, "against": off, "gain": gain})

    for idea, name, share, on, off in SWITCHES:
        workload = WORKLOADS[name]
        rows = run.scaled(int(workload.rows * share))
        yield row(idea, name, off, switch(run, workload.sql, workload.tables, on, off, ROWS=rows))
    tables, off = {"events": "ts, sparse AS key, event_type"}, "grouping=local"
    gain = switch(run, script("keys"), tables, "grouping=sort", off, ROWS=run.scaled(100_000_000), KEYS=10**7)
    yield row("sorted key/pointer arrays", "10 M sparse keys", off, gain)


def tenfold(name: str, run: Run) -> Iterator[Row]:
    """Ten times the usual rows would not fit in memory, so both runs take theirs from the generator."""
    (setup, query), rows = split(WORKLOADS[name].sql), run.scaled(WORKLOADS[name].rows)
    few, many = (command(f"{setup} SELECT count(*) FROM ({query})", count) for count in (rows, 10 * rows))
    cells = {"seconds": f"{few[0]:.2f} and {many[0]:.2f}", "ratio": f"{many[0] / few[0]:.1f}x"}
    cells["peak MB"] = f"{few[1] / 1e6:.0f} and {many[1] / 1e6:.0f}"
    yield Row("At the usual size, and at ten times that.", {"workload": name} | cells)


BENCHMARKS: dict[str, Benchmark] = {"ideas": ideas}
BENCHMARKS |= {f"tenfold/{name}": partial(tenfold, name) for name in "ysb cm2 sg1 sg2 lrb1 median sessions".split()}  # noqa: SIM905
