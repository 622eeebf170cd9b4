"""What every benchmark is given, and what those of views give back."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from check import Failure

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


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def ms(seconds: float) -> str:
    """Milliseconds, to three digits or more."""
    return f"{seconds * 1000:,.{(seconds < 0.1) + (seconds < 0.01) + (seconds < 0.001)}f}"


def mb(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.1f} MB"
