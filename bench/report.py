"""The benchmarks' tables and chart."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import matplotlib as mpl
from harness import Row, table, tables
from matplotlib.figure import Figure
from workloads import THREADS, Workload

OURS, ALONE, PEERS = f"tailrace/{THREADS}", "tailrace/1", ("duckdb", "polars")


@dataclass
class Comparison:
    """One workload's median seconds, by contender. Tailrace's own are named like `tailrace/2`, with their threads."""

    workload: Workload
    rows_in: int
    rows_out: int
    size_bytes: int
    # Infinite for a peer that failed.
    seconds: dict[str, float]

    def rate(self, contender: str) -> float:
        """Millions of rows in, a second; 0 if it has no figure."""
        return self.rows_in / self.seconds.get(contender, math.inf) / 1e6

    def rate_cell(self, contender: str) -> str:
        if contender not in self.seconds:
            return ""
        return f"{self.rate(contender):,.1f}" if self.rate(contender) else "failed"

    def ratio_cell(self, contender: str, *rivals: str) -> str:
        best = max(map(self.rate, rivals))
        return f"{self.rate(contender) / best:.2f}x" if best else ""

    def limit_cell(self, limit: str) -> str:
        rate = self.rate(f"{limit}/{THREADS}")
        return f"{rate:,.0f} ({self.rate(OURS) / rate:.0%})" if rate else ""


Columns = dict[str, Callable[[Comparison], str]]

SIZES: Columns = {"rows in": lambda each: f"{each.rows_in / 1e6:g} M", "rows out": lambda each: f"{each.rows_out:,}"}
# A table's heading and columns, by the peers' threads.
TABLES: dict[int, tuple[str, Columns]] = {
    THREADS: (
        f"Millions of rows in a second, on {THREADS} threads.",
        {
            **SIZES,
            "Tailrace": lambda each: each.rate_cell(OURS),
            "GB/s": lambda each: f"{each.size_bytes / each.seconds[OURS] / 1e9:.1f}",
            "DuckDB": lambda each: each.rate_cell("duckdb"),
            "Polars": lambda each: each.rate_cell("polars"),
            "to the better peer": lambda each: each.ratio_cell(OURS, *PEERS),
            "by hand": lambda each: each.limit_cell("hand"),
            "bare read": lambda each: each.limit_cell("read"),
            "to 1 thread": lambda each: each.ratio_cell(OURS, ALONE),
        },
    ),
    1: (
        "Millions of rows in a second, on one thread unless said.",
        {
            **SIZES,
            "Tailrace": lambda each: each.rate_cell(ALONE),
            "Polars": lambda each: each.rate_cell("polars"),
            "to Polars": lambda each: each.ratio_cell(ALONE, "polars"),
            f"Tailrace on {THREADS} threads": lambda each: each.rate_cell(OURS),
            "to 1 thread": lambda each: each.ratio_cell(OURS, ALONE),
        },
    ),
}


def markdown(comparisons: list[Comparison], other_lines: list[str], view_rows: list[Row]) -> str:
    lines = []
    for threads, (heading, columns) in TABLES.items():
        if rows := [each for each in comparisons if each.workload.peer_threads == threads]:
            cells = [
                {"workload": each.workload.name} | {name: cell(each) for name, cell in columns.items()} for each in rows
            ]
            lines += table(heading, cells)
    costs = [
        f"| cost of a row in {each.workload.name} against {base.workload.name} "
        f"| {base.rate(OURS) / each.rate(OURS):.2f}x on {THREADS} threads, "
        f"{base.rate(ALONE) / each.rate(ALONE):.2f}x on one |"
        for each in comparisons
        for base in comparisons
        if each.workload.against == base.workload.name
    ]
    if costs or other_lines:
        lines += ["", "| measure | result |", "|---|---|", *costs, *other_lines]
    return "\n".join(lines + tables(view_rows)).strip() + "\n"


def draw_chart(comparisons: list[Comparison], path: Path) -> None:
    comparisons = [each for each in comparisons if each.seconds.keys() >= set(PEERS)]
    if not comparisons:
        return
    contenders = {
        OURS: ("Tailrace", "#0b6fa4"),
        "duckdb": ("DuckDB", "#e0a800"),
        "polars": ("Polars", "#8c8c8c"),
    }
    figure = Figure(figsize=(8, 1 + 0.5 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    for index, (contender, (label, colour)) in enumerate(contenders.items()):
        places = [place + 0.28 * (index - 1) for place in range(len(comparisons))]
        bars = axes.barh(places, [each.rate(contender) for each in comparisons], 0.28, label=label, color=colour)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=7)
    axes.set_yticks(range(len(comparisons)), [each.workload.name for each in comparisons])
    axes.invert_yaxis()
    axes.set_xlabel(f"millions of rows a second, on {THREADS} threads")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
