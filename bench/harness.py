"""What every benchmark is given, and the rows of tables that it may give back."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from check import Failure
from peer import MAXRSS_UNIT
from workloads import THREADS

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
OUTPUT = TARGET / "bench"
TAILRACE, TAILRACE_BENCH = (str(TARGET / "release" / name) for name in ("tailrace", "tailrace-bench"))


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


Benchmark = Callable[[Run], Iterator[Row]]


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
