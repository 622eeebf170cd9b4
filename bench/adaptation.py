"""What adapting gains and costs: each grouping strategy by the count of keys, drifting data, and steady data."""

import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import duckdb
import matplotlib as mpl
import polars as pl
import pyarrow as pa
from check import Failure, check, compare
from data import connect
from harness import OUTPUT, Benchmark, Row, Run, tailrace_bench
from matplotlib.figure import Figure
from peer import measure, read_arrow
from workloads import THREADS, WORKLOADS, script

STRATEGIES = ["local", "partitioned", "shared", "sort"]
AUTO, FIXED = "tailrace", "adaptive=false"


def contenders(run: Run, sql: str, runs: int, *arguments: str, **environment: int) -> dict[str, dict[str, Any]]:
    """What tailrace-bench measures of the query as it is, and with each hint among the arguments."""
    (path := run.folder / "query.sql").write_text(sql)
    variables = {name: str(value) for name, value in environment.items()}
    printed = tailrace_bench("query", path, f"--runs={runs}", f"--threads={THREADS}", *arguments, environment=variables)
    return {name.removesuffix(f"/{THREADS}"): measures for name, measures in json.loads(printed).items()}


def check_results(folder: Path, wanted: pl.DataFrame) -> None:
    wanted.write_ipc(reference := folder / "wanted.arrow")
    check(reference, folder.glob("result-*.arrow"))


def in_duckdb(run: Run, query: str, is_timed: bool) -> tuple[float | None, pl.DataFrame]:
    """The seconds of the faster of its ways, over Arrow and over its own table, and the result."""
    with connect() as database:
        database.execute("SET preserve_insertion_order = false")
        database.register("events", read_arrow(str(run.folder / "events")))
        if not is_timed:
            return None, database.sql(query).pl()
        database.execute("CREATE TABLE loaded AS FROM events")
        best = math.inf
        for sql in [query.replace("FROM events", "FROM loaded"), query]:
            seconds, result = measure(partial(run_in, database, sql), run.runs, best, best)
            best = min(best, seconds)
        return best, pl.DataFrame(result)


def run_in(database: duckdb.DuckDBPyConnection, sql: str) -> pa.Table:
    return database.sql(sql).to_arrow_table()


def keys(column: str, run: Run) -> Iterator[Row]:
    rows = run.scaled(100_000_000)
    query = """SELECT time_bucket(INTERVAL 10 SECONDS, any_value(ts)) + INTERVAL 10 SECONDS AS window_end, key,
        count(*) AS views FROM events WHERE event_type = 'view' GROUP BY epoch_us(ts) // 10000000, key"""
    powers = [1, 6] if run.scale < 0.1 else range(8) if column.startswith("dense") else [3, 5, 6, 7]
    for count in (10**power for power in powers):
        arguments = [f"--table=events:ts, {column} AS key, event_type", f"--export={run.folder}", "--race"]
        arguments += [f"--hint=grouping={strategy}" for strategy in STRATEGIES]
        measures = contenders(run, script("keys"), run.runs, *arguments, ROWS=rows, KEYS=count)
        rates = {name: rows / statistics.median(measure["seconds"]) / 1e6 for name, measure in measures.items()}
        peer, wanted = in_duckdb(run, query, is_timed=count == 10 ** powers[-1] and "hot" not in column)
        check_results(run.folder, wanted)
        auto, forced = rates[AUTO], {name: rates[f"grouping={name}"] for name in STRATEGIES}
        yield Row(
            f"keys: millions of rows in a second, on {rows:,} rows and {THREADS} threads.",
            {"keys": f"{count:,} {column.replace('_', ', one ')}", "auto": f"{auto:,.0f}"}
            | {name: f"{rate:,.0f}" for name, rate in forced.items()}
            | {
                "to the best": f"{auto / max(forced.values()):.2f}x",
                "DuckDB": f"{rows / peer / 1e6:,.1f}" if peer else "",
            }
            | {"to DuckDB": f"{auto * 1e6 * peer / rows:.1f}x" if peer else ""},
        )


@dataclass
class Drift:
    """The shares of rows that the predicates pass, in percent, and the keys of the later phases."""

    some: int
    few: int
    many: int
    keys: int
    stride: int
    window_rows: int


DRIFTS = {
    # As in the paper, three predicates pass half. So few rows are left that the keys hardly matter.
    "drift/predicates": Drift(some=50, few=1, many=99, keys=100_000, stride=1, window_rows=1_000_000),
    # Here two fifths of the rows are left, and the keys are far apart.
    "drift/keys": Drift(some=95, few=50, many=95, keys=3_000_000, stride=922_337_203_679, window_rows=20_000_000),
}
PHASES = ["steady", "tenfold keys", "predicates swap", "skew"]
Trace = list[list[float]]


def moment(trace: Trace, rows: float) -> float:
    """When a run had read so many rows."""
    (before, fewer), (after, more) = next(two for two in pairwise([[0.0, 0.0], *trace]) if two[1][1] >= rows)
    return before + (after - before) * (rows - fewer) / max(1, more - fewer)


def recovery(trace: Trace, first: int, rows: int, steps: int) -> float:
    """The seconds from the start of a phase to that of its first step at 90% of the usual rate of its later half."""
    ends = [moment(trace, first + rows * step / steps) for step in range(steps + 1)]
    lengths = [after - before for before, after in pairwise(ends)]
    usual = statistics.median(lengths[steps // 2 :])
    return next(end for end, length in zip(ends, lengths, strict=False) if length <= usual / 0.9) - ends[0]


def draw_drift(traces: dict[str, Trace], phase_rows: int, steps: int, path: Path) -> None:
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    for (name, trace), colour in zip(traces.items(), ["#0b6fa4", "#8c8c8c"], strict=True):
        ends = [moment(trace, phase_rows * step / steps) for step in range(len(PHASES) * steps + 1)]
        rates = [phase_rows / steps / (after - before) / 1e6 for before, after in pairwise(ends)]
        axes.stairs(rates, ends, baseline=None, label=name, color=colour, linewidth=1.5)
        for phase in range(1, len(PHASES)):
            axes.plot(ends[phase * steps], rates[phase * steps], marker=f"${phase}$", markersize=9, color="black")
    changes = ", ".join(f"{number}: {phase}" for number, phase in enumerate(PHASES) if number)
    axes.set(xlabel=f"seconds ({changes})", ylabel="millions of rows a second", xlim=0, ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper right")
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def drift(name: str, run: Run) -> Iterator[Row]:
    """Each phase is a table of whole windows that comes eight times, with later times."""
    phases, sql, times = DRIFTS[name], script("drift"), 8
    for word in ["some", "few", "many", "stride"]:
        sql = sql.replace(word.upper(), str(getattr(phases, word)))
    rate, seconds = run.scaled(phases.window_rows // 10), 200_000_000 // phases.window_rows
    rows, tables = rate * seconds, [f"phase_{number + 1}" for number in range(len(PHASES))]
    arguments = [f"--chain={times}", "--trace", f"--hint={FIXED}", f"--export={run.folder}"]
    arguments += [f"--table={table}:*" for table in tables]
    measures = contenders(run, sql, run.runs, *arguments, ROWS=rows, RATE=rate, LAST_KEY=phases.keys - 1)
    wanted = []
    for number, table in enumerate(tables):
        counts = (
            pl.scan_ipc(run.folder / f"{table}.arrow")
            .filter(pl.col(column) < 0 for column in "abcxy")
            .group_by(pl.col("ts").dt.truncate("10s").alias("window_end"), "key")
            .len("views")
            .collect()
        )
        for turn in range(times * number, times * (number + 1)):
            wanted.append(counts.with_columns(pl.col("window_end") + pl.duration(seconds=10 + seconds * turn)))
    for path in run.folder.glob("result-*.arrow"):
        compare(pl.read_ipc(path), pl.concat(wanted), path.stem)

    def median_run(contender: str) -> Trace:
        traces: list[Trace] = sorted(measures[contender]["traces"], key=lambda trace: trace[-1][0])
        return traces[len(traces) // 2]

    def rate_of(contender: str, first: int, count: int) -> float:
        spans = [moment(trace, first + count) - moment(trace, first) for trace in measures[contender]["traces"]]
        return count / statistics.median(spans) / 1e6

    phase_rows = times * rows
    chart = {"adaptive": median_run(AUTO), "adaptive = false": median_run(FIXED)}
    draw_drift(chart, phase_rows, times, OUTPUT / f"{name.replace('/', '-')}.svg")
    parts = [(phase, number * phase_rows, phase_rows) for number, phase in enumerate(PHASES)]
    for phase, first, count in [*parts, ("whole run", 0, len(PHASES) * phase_rows)]:
        adaptive, fixed = (rate_of(contender, first, count) for contender in (AUTO, FIXED))
        slowest = max(recovery(trace, first, count, times) for trace in measures[AUTO]["traces"])
        yield Row(
            f"{name}: millions of rows in a second, on {phase_rows:,} rows in each phase.",
            {"phase": phase, "adaptive": f"{adaptive:,.0f}", "adaptive = false": f"{fixed:,.0f}"}
            | {"ratio": f"{adaptive / fixed:.2f}x", "at full speed after": f"{slowest:.2f} s" * (count == phase_rows)},
        )


def watching(run: Run) -> Iterator[Row]:
    """Steady workloads for which the generic code is the best. Each pair of runs is back to back."""
    for name in ["ysb", "cm1", "sg2"]:
        workload = WORKLOADS[name]
        arguments = [f"--hint={FIXED}", *(f"--table={table}:{columns}" for table, columns in workload.tables.items())]
        measures = contenders(run, workload.sql, run.runs**2 * 4 + 1, *arguments, ROWS=run.scaled(workload.rows))
        if measures[AUTO]["rows_out"] != measures[FIXED]["rows_out"]:
            raise Failure(f"{name} has other rows with {FIXED}")
        ratios = [on / off - 1 for on, off in zip(measures[AUTO]["seconds"], measures[FIXED]["seconds"], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        yield Row(
            "The time of a run that is watched, against one with adaptive = false.",
            {"workload": name, "median": f"{middle:+.1%}", "quartiles": f"{low:+.1%} to {high:+.1%}"},
        )


COLUMNS = ["dense", "dense_hot", "sparse", "sparse_hot"]
BENCHMARKS: dict[str, Benchmark] = {
    **{f"keys/{column.replace('_', '-')}": partial(keys, column) for column in COLUMNS},
    **{name: partial(drift, name) for name in DRIFTS},
    "watching": watching,
}
