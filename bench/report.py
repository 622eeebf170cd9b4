"""The benchmarks' table and chart."""

from dataclasses import dataclass
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure


@dataclass
class Comparison:
    """One workload's median seconds, by contender. Tailrace's own are named like `tailrace/2`, with their threads."""

    name: str
    rows_in: int
    rows_out: int
    size_bytes: int
    seconds: dict[str, float]

    def rate(self, contender: str) -> float:
        """Millions of rows in, a second."""
        return self.rows_in / self.seconds[contender] / 1e6


def markdown(comparisons: list[Comparison], other_lines: list[str], threads: int) -> str:
    ours, lines = f"tailrace/{threads}", []
    if comparisons:
        lines += [
            f"Millions of rows in a second, on {threads} threads.",
            "",
            "| workload | rows in | rows out | Tailrace | GB/s | DuckDB | Polars "
            "| to the better peer | by hand | bare read | to 1 thread |",
            "|---|" + "--:|" * 10,
        ]
    for each in comparisons:

        def limit(name: str, each: Comparison = each) -> str:
            return f"{each.rate(name):,.0f} ({each.rate(ours) / each.rate(name):.0%})" if name in each.seconds else ""

        cells = [
            each.name,
            f"{each.rows_in / 1e6:g} M",
            f"{each.rows_out:,}",
            f"{each.rate(ours):,.1f}",
            f"{each.size_bytes / each.seconds[ours] / 1e9:.1f}",
            f"{each.rate('duckdb'):,.1f}",
            f"{each.rate('polars'):,.1f}",
            f"{each.rate(ours) / max(each.rate('duckdb'), each.rate('polars')):.1f}x",
            limit(f"hand/{threads}"),
            limit(f"read/{threads}"),
            f"{each.rate(ours) / each.rate('tailrace/1'):.2f}x",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    if other_lines:
        lines += ["", "| measure | result |", "|---|---|", *other_lines]
    return "\n".join(lines).strip() + "\n"


def draw_chart(comparisons: list[Comparison], threads: int, path: Path) -> None:
    contenders = {
        f"tailrace/{threads}": ("Tailrace", "#0b6fa4"),
        "duckdb": ("DuckDB", "#e0a800"),
        "polars": ("Polars", "#8c8c8c"),
    }
    figure = Figure(figsize=(8, 1 + 0.5 * len(comparisons)), layout="constrained")
    axes = figure.subplots()
    for index, (contender, (label, colour)) in enumerate(contenders.items()):
        places = [place + 0.28 * (index - 1) for place in range(len(comparisons))]
        bars = axes.barh(places, [each.rate(contender) for each in comparisons], 0.28, label=label, color=colour)
        axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=7)
    axes.set_yticks(range(len(comparisons)), [each.name for each in comparisons])
    axes.invert_yaxis()
    axes.set_xlabel(f"millions of rows a second, on {threads} threads")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right")
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
