"""What every benchmark is given, and the rows of tables that it may give back."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from check import Failure
from peer import MAXRSS_UNIT
from workloads import THREADS

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
OUTPUT = TARGET / "bench"
TAILRACE = os.path.abspath(os.environ.get("TAILRACE", TARGET / "release" / "tailrace"))
TAILRACE_BENCH = str(TARGET / "release" / "tailrace-bench")


@dataclass
class Run:
    """A benchmark runs with `scale` times the usual rows, and its files in `folder`."""

    scale: float
    runs: int
    folder: Path

    def scaled(self, usual: int, least: int = 1) -> int:
        return max(least, round(usual * self.scale))


@dataclass
class Row:
    """A row of the table that has this heading, by column."""

    heading: str
    cells: dict[str, str]
    # Tailrace's speed over the better peer's. A table of such rows ends in their geometric mean and their least.
    ratio: float | None = None

    def all_cells(self) -> dict[str, str]:
        return self.cells if self.ratio is None else self.cells | {"ratio": f"{self.ratio:.2f}x"}


Benchmark = Callable[[Run], Iterator[Row]]


def table(heading: str, rows: list[dict[str, str]]) -> list[str]:
    header, *body = (f"| {' | '.join(cells)} |" for cells in [list(rows[0]), *(list(row.values()) for row in rows)])
    return ["", heading, "", header, "|---|" + "--:|" * (len(rows[0]) - 1), *body]


def tables(rows: list[Row]) -> list[str]:
    """The lines of a table for each heading."""
    lines = []
    for heading in dict.fromkeys(row.heading for row in rows):
        body = [row for row in rows if row.heading == heading]
        if ratios := [row.ratio for row in body if row.ratio is not None]:
            first, *others = body[0].cells
            summary = {f"geometric mean of {len(ratios)}": statistics.geometric_mean(ratios), "least": min(ratios)}
            body += [Row(heading, {first: name} | dict.fromkeys(others, ""), ratio) for name, ratio in summary.items()]
        lines += table(heading, [row.all_cells() for row in body])
    return lines


def parser_with_sizes(description: str, prog: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=prog, description=description)
    parser.add_argument(
        "--quick", action="store_true", help="a hundredth of the rows, once: checks the answers, and measures little"
    )
    parser.add_argument("--scale", type=float, help="this many times the usual rows, such as 0.2")
    parser.add_argument("--runs", type=int, help="time each so many times, and not five")
    return parser


def sizes(arguments: argparse.Namespace) -> tuple[float, int]:
    """The scale and the number of runs that the command line asks for."""
    scale, runs = (0.01, 1) if arguments.quick else (1, 5)
    return arguments.scale or scale, arguments.runs or runs


def report_rows(benchmark: Benchmark, run: Run) -> Iterator[Row]:
    """Runs a benchmark, and shows each row as it comes."""
    for row in benchmark(run):
        say(f"  {' | '.join(row.all_cells().values())}")
        yield row


def run_alone(benchmarks: Mapping[str, Benchmark], scale: float, runs: int) -> None:
    """Runs benchmarks without the rest of the suite, and prints their tables. If some fail, the others still run."""
    OUTPUT.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    failed = []
    for name, benchmark in benchmarks.items():
        with tempfile.TemporaryDirectory(dir=OUTPUT) as folder:
            try:
                rows += report_rows(benchmark, Run(scale, runs, Path(folder)))
            except Failure as failure:
                say(f"{name} failed: {failure}")
                failed.append(name)
    print("\n".join(tables(rows)))
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


def take_turns(systems: Mapping[str, Callable[[], object]], turns: int, calls: int = 1) -> dict[str, float]:
    """The median seconds of a call to each system, which is called `calls` times in each of its turns."""
    seconds: dict[str, list[float]] = {name: [] for name in systems}
    for _ in range(turns):
        for name, call in systems.items():
            for _ in range(calls):
                began = time.perf_counter()
                result = call()
                seconds[name].append(time.perf_counter() - began)
                # The result is freed outside the timing.
                del result
    return {name: statistics.median(times) for name, times in seconds.items()}


def measure(name: str, result: str, target: str = "") -> Row:
    return Row("Views.", {"measure": name, "result": result, "target": target})


def each_query(heading: str, names: Iterable[str], cells: Callable[[str], dict[str, str]]) -> Iterator[Row]:
    """A row for each query. If some fail, the others still run."""
    failed = []
    for name in names:
        try:
            yield Row(heading, {"query": name} | cells(name))
        except Failure as failure:
            say(f"  {name}: {failure}")
            failed.append(name)
    if failed:
        raise Failure(", ".join(failed))


def tailrace_bench(*arguments: object, environment: dict[str, str] | None = None) -> bytes:
    """Runs one of its commands, and returns what it prints."""
    command = [TAILRACE_BENCH, *map(str, arguments)]
    done = subprocess.run(command, env=os.environ | (environment or {}), stdout=subprocess.PIPE)
    if done.returncode:
        raise Failure(f"tailrace-bench ended with status {done.returncode}")
    return done.stdout


# A process starts with its parent's peak, so a small one of its own runs the command.
PARENT = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def command(sql: str, rows: int, *arguments: str) -> tuple[float, int, list[str]]:
    """The seconds of the command with `rows` as the generators' count, its peak resident bytes, and its lines."""
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", PARENT, TAILRACE, "run", "--threads", str(THREADS), "-c", sql, *arguments],
        env=os.environ | {"ROWS": str(rows)},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise Failure(done.stderr)
    *lines, peak = done.stdout.splitlines()
    return time.perf_counter() - began, int(peak) * MAXRSS_UNIT, lines


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def ms(seconds: float) -> str:
    """Milliseconds, to three digits or more."""
    return f"{seconds * 1000:,.{(seconds < 0.1) + (seconds < 0.01) + (seconds < 0.001)}f}"


def mb(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.1f} MB"
