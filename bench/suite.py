"""Runs the benchmarks, checks every answer against DuckDB's, and writes a table and a chart."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

THREADS = 2
# Polars reads this when it is imported.
os.environ["POLARS_MAX_THREADS"] = str(THREADS)

import duckdb  # noqa: E402
import peers  # noqa: E402
import pyarrow as pa  # noqa: E402
from report import Comparison, draw_chart, markdown  # noqa: E402
from workloads import WORKLOADS, Workload  # noqa: E402

ROOT = Path(__file__).resolve().parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
YSB = WORKLOADS[0]
FILE_ROWS = {"parquet": 54_000_000, "csv": 20_000_000, "json": 10_000_000}


def sql_path(name: str) -> Path:
    return ROOT / "bench" / "workloads" / f"{name}.sql"


def read_arrow(path: Path) -> pa.Table:
    with pa.OSFile(str(path)) as file:
        return pa.ipc.open_file(file).read_all()


def check(workload: Workload, name: str, got: pa.Table, wanted: pa.Table) -> None:
    """Fails unless the two results have the same rows, with floats equal to nine digits."""
    keys = ", ".join(["window_end", *workload.keys])
    close = " AND ".join(
        f"abs(got.{column} - wanted.{column}) <= 1e-9 * abs(wanted.{column})" for column in workload.results
    )
    database = peers.connect(THREADS)
    database.register("got", got)
    database.register("wanted", wanted)
    differing = database.execute(
        f"SELECT count(*) FROM got FULL JOIN wanted USING ({keys}) WHERE ({close}) IS NOT TRUE"
    ).fetchall()[0][0]
    if differing or got.num_rows != wanted.num_rows or not got.num_rows:
        sys.exit(f"{workload.name}: {name} has {got.num_rows} rows and DuckDB {wanted.num_rows}; {differing} differ")


@dataclass
class Suite:
    """One run of the benchmarks, with `scale` times the usual rows, and its files in `folder`."""

    scale: float
    runs: int
    folder: Path

    def tailrace(self, rows: int, sql: str, wrapper: Iterable[str] = ()) -> str:
        """Runs the command with `rows` as the generators' count, and returns what it prints."""
        command = [*wrapper, str(TARGET / "release" / "tailrace"), "run", "--threads", str(THREADS), "-c", sql]
        done = subprocess.run(command, env=os.environ | {"ROWS": str(rows)}, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return done.stdout

    def in_process(self, name: str, rows: int, tables: dict[str, str], *arguments: str) -> dict[str, tuple[float, int]]:
        """The median seconds and the rows out of each contender that tailrace-bench runs."""
        command = [str(TARGET / "release" / "tailrace-bench"), str(sql_path(name)), f"--runs={self.runs}", *arguments]
        command += [f"--table={table}:{columns}" for table, columns in tables.items()]
        output = subprocess.run(
            command, env=os.environ | {"ROWS": str(rows)}, check=True, stdout=subprocess.PIPE
        ).stdout
        return {
            name: (statistics.median(measure["seconds"]), measure["rows_out"])
            for name, measure in json.loads(output).items()
        }

    def best(self, ways: Iterable[peers.Run]) -> tuple[float, pa.Table]:
        """The median seconds and the result of the way that was faster when each was tried."""

        def timed(run: peers.Run) -> tuple[float, pa.Table]:
            began = time.perf_counter()
            result = run()
            return time.perf_counter() - began, result

        def warm(run: peers.Run) -> float:
            """Only a short run gains much from the one before it."""
            first = timed(run)[0]
            return min(first, timed(run)[0]) if first < 2 else first

        tried = [(warm(run), run) for run in ways]
        fastest = min(tried, key=lambda pair: pair[0])[1]
        seconds = [timed(fastest)[0] for _ in range(self.runs - 1)]
        last, result = timed(fastest)
        return statistics.median([*seconds, last]), result

    def compare(self, workload: Workload, file_format: str | None = None) -> Comparison:
        rows = int((FILE_ROWS[file_format] if file_format else workload.rows) * self.scale)
        file = self.ysb_file(rows, file_format) if file_format else None
        held = {name: columns for name, columns in workload.tables().items() if not (file and name == "events")}
        ours = self.in_process(
            workload.name,
            rows,
            held,
            f"--threads={THREADS},1",
            f"--export={self.folder}",
            f"--events={file}" if file else "--limits",
        )
        tables = {name: read_arrow(self.folder / f"{name}.arrow") for name in held}
        seconds = {name: measure[0] for name, measure in ours.items()}
        seconds["duckdb"], wanted = self.best(peers.duckdb_runs(workload, tables, file, THREADS))
        seconds["polars"], theirs = self.best(peers.polars_runs(workload, tables, file))
        check(workload, "Polars", theirs, wanted)
        for result in self.folder.glob("result-*.arrow"):
            check(workload, result.stem, read_arrow(result), wanted)
        size = file.stat().st_size if file else tables["events"].nbytes
        for path in self.folder.iterdir():
            path.unlink()
        name = f"{workload.name} from {file_format}" if file_format else workload.name
        return Comparison(name, rows, wanted.num_rows, size, seconds)

    def ysb_file(self, rows: int, file_format: str) -> Path:
        """ysb's events, all six columns. DuckDB writes Parquet again, so that its layout suits the peer."""
        path, setup = self.folder / f"events.{file_format}", sql_path("ysb").read_text().rsplit("SELECT", 1)[0]
        self.tailrace(rows, f"{setup} COPY events TO '{path}'")
        if file_format == "parquet":
            duckdb.execute(f"COPY (FROM '{path}') TO '{path}.again' (FORMAT parquet)")
            Path(f"{path}.again").replace(path)
        return path

    def sliding(self) -> list[str]:
        """sg2 with a short window and a long one, over more than the long one's length."""
        rows, sizes = int(400_000_000 * self.scale), [60, 3600]
        measures = self.in_process(
            "sg2",
            rows,
            {"events": "*"},
            f"--threads={THREADS}",
            *(f"--replace=128 seconds:{size} seconds" for size in sizes),
        )
        (short, short_out), (long, long_out) = (measures[f"{size} seconds/{THREADS}"] for size in sizes)
        return [
            f"| sg2 at 3600/1 against 60/1, {rows:,} rows "
            f"| {long:.3f} s for {long_out:,} rows out, "
            f"against {short:.3f} s for {short_out:,}: {long / short - 1:+.0%} |"
        ]

    def startup(self) -> list[str]:
        file = ROOT / "examples" / "visits.csv"
        query = f"SELECT window_start, page, count(*) FROM TUMBLE('{file}', ts, INTERVAL '1 minute') GROUP BY ALL"
        seconds = statistics.median(timeit.repeat(lambda: self.tailrace(0, query), number=1, repeat=4 * self.runs))
        return [f"| process start to exit, on a tiny file | {seconds * 1000:.0f} ms |"]

    def memory(self) -> list[str]:
        setup, query = sql_path("ysb").read_text().rsplit("SELECT", 1)
        lines = []
        for file_format, rows in [
            (name, int(rows * self.scale)) for name in ("parquet", "csv") for rows in (10_000_000, 100_000_000)
        ]:
            path = self.ysb_file(rows, file_format)
            table = f"CREATE OR REPLACE TABLE events (WATERMARK FOR ts AS ts) WITH (path = '{path}');"
            peak = self.peak_bytes(rows, f"{setup} {table} SELECT {query}")
            lines.append(f"| peak resident memory of ysb on {rows:,} rows of {file_format} | {peak / 1e6:.0f} MB |")
            path.unlink()
        return lines

    def peak_bytes(self, rows: int, sql: str) -> int:
        """A process starts with its parent's peak, so a small one of its own runs the command."""
        parent = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        peaks = [int(self.tailrace(rows, sql, [sys.executable, "-c", parent])) for _ in range(min(3, self.runs))]
        return max(peaks) * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    comparisons = {workload.name: (workload, None) for workload in WORKLOADS} | {
        f"ysb-{name}": (YSB, name) for name in FILE_ROWS
    }
    others = {"startup": Suite.startup, "memory": Suite.memory, "sliding": Suite.sliding}
    parser = argparse.ArgumentParser(prog="bench/run", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join([*comparisons, *others])}; all by default")
    parser.add_argument(
        "--quick", action="store_true", help="a hundredth of the rows, once: checks the answers, and measures little"
    )
    arguments = parser.parse_args()
    names = arguments.names or [*comparisons, *others]
    if unknown := [name for name in names if name not in comparisons and name not in others]:
        parser.error(f"no benchmark is named {unknown[0]}")

    output = TARGET / "bench"
    output.mkdir(parents=True, exist_ok=True)
    compared, lines = [], []
    with tempfile.TemporaryDirectory(dir=output) as folder:
        suite = Suite(0.01, 1, Path(folder)) if arguments.quick else Suite(1, 5, Path(folder))
        for name in names:
            print(f"running {name}", file=sys.stderr, flush=True)
            if name in comparisons:
                compared.append(suite.compare(*comparisons[name]))
            else:
                lines += others[name](suite)
    text = markdown(compared, lines, THREADS)
    (output / "results.md").write_text(text)
    if compared:
        draw_chart(compared, THREADS, output / "results.svg")
    print(f"{text}\nWritten to {output}")


if __name__ == "__main__":
    main()
