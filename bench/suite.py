"""Runs the benchmarks, checks every answer against a peer's, and writes a table and a chart."""

import json
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import adaptation
import arrangements
import cluster
import duckdb
import durability
import everyday
import frontends
import graphs
import ideas
import network
import nexmark
import rivals
import serving
import soak
import spill
import tpch
import wire
from check import Failure, check
from harness import (
    OUTPUT,
    ROOT,
    TAILRACE,
    Row,
    Run,
    command,
    parser_with_sizes,
    report_rows,
    say,
    sizes,
    tailrace_bench,
)
from peer import WAYS
from report import Comparison, draw_chart, markdown
from workloads import THREADS, WORKLOADS, Workload, script, split

VIEWS = tpch.BENCHMARKS | nexmark.BENCHMARKS | graphs.BENCHMARKS | arrangements.BENCHMARKS | wire.BENCHMARKS
TABLES = VIEWS | adaptation.BENCHMARKS | spill.BENCHMARKS | durability.BENCHMARKS | frontends.BENCHMARKS
TABLES |= cluster.BENCHMARKS | network.BENCHMARKS | ideas.BENCHMARKS | soak.BENCHMARKS | rivals.BENCHMARKS
TABLES |= everyday.BENCHMARKS | serving.BENCHMARKS


class Suite(Run):
    """Runs the benchmarks of windows."""

    def tailrace(self, rows: int, sql: str) -> str:
        """Runs the command with `rows` as the generators' count, and returns what it prints."""
        arguments = [TAILRACE, "run", "--threads", str(THREADS), "-c", sql]
        done = subprocess.run(arguments, env=os.environ | {"ROWS": str(rows)}, capture_output=True, text=True)
        if done.returncode:
            raise Failure(done.stderr)
        return done.stdout

    def in_process(self, workload: Workload, rows: int, *arguments: str) -> dict[str, tuple[float, int]]:
        """The median seconds and the rows out of each contender that tailrace-bench runs. Its SQL is kept."""
        sql = OUTPUT / "sql" / f"{workload.name.replace('/', '-')}.sql"
        sql.write_text(workload.sql)
        tables = [f"--table={table}:{columns}" for table, columns in workload.tables.items()]
        printed = tailrace_bench(
            "query", sql, f"--runs={self.runs}", *arguments, *tables, environment={"ROWS": str(rows)}
        )
        return {
            name: (statistics.median(measure["seconds"]), measure["rows_out"])
            for name, measure in json.loads(printed).items()
        }

    def peer(self, workload: Workload, peer: str, rival: float) -> float:
        """The seconds of the peer's better way, or infinity if neither ended. `rival` is the other peer's."""
        ways, runs, best = WAYS[peer], self.runs, math.inf
        if self.runs == 1 or not workload.peers_race:
            # Only the answer matters, so one try of the way that loads soonest will do.
            ways, runs = ["arrow" if peer == "duckdb" else ways[0]], 0
        elif workload.file_format and peer == "duckdb":
            ways = ways[:1]
        for way in ways:
            arguments = [ROOT / "bench" / "peer.py", workload.name, peer, way, runs, best, min(best, rival)]
            done = subprocess.run(
                [sys.executable, *map(str, arguments)],
                cwd=self.folder,
                env=os.environ | {"POLARS_MAX_THREADS": str(workload.peer_threads)},
                capture_output=True,
                text=True,
            )
            if done.returncode == 0:
                best, outcome = min(best, float(done.stdout)), f"{float(done.stdout):.3f} s"
            elif done.returncode == -signal.SIGALRM:
                outcome = "out of time"
            else:
                outcome = done.stderr.strip() or f"ended with status {done.returncode}"
            say(f"  {peer}, {way}: {outcome}")
        return best

    def compare(self, workload: Workload) -> Comparison:
        rows = int(workload.rows * self.scale)
        file = self.ysb_file(rows, workload.file_format) if workload.file_format else None
        source = f"--events={file}" if file else "--limits"
        ours = self.in_process(workload, rows, f"--threads={THREADS},1", f"--export={self.folder}", source)
        # A bare read of `events` is no limit for two streams.
        streams = [self.folder / f"{name}.arrow" for name in workload.tables if name != "ads"]
        seconds = {name: measure[0] for name, measure in ours.items() if len(streams) < 2 or "read" not in name}
        peers: dict[str, float] = {}
        for peer in WAYS:
            if getattr(workload.queries, peer):
                peers[peer] = self.peer(workload, peer, min(peers.values(), default=math.inf))
        finished = [self.folder / f"result-{peer}.arrow" for peer in sorted(peers) if peers[peer] < math.inf]
        if not finished:
            raise Failure("no peer gave a result to check against")
        check(finished[0], (path for path in self.folder.glob("result-*.arrow") if path != finished[0]))
        return Comparison(
            workload,
            rows_in=rows * max(1, len(streams)),
            rows_out=ours[f"tailrace/{THREADS}"][1],
            size_bytes=sum(path.stat().st_size for path in ([file] if file else streams)),
            seconds=seconds | (peers if workload.peers_race else {}),
        )

    def ysb_file(self, rows: int, file_format: str) -> Path:
        """ysb's events, all six columns. DuckDB writes Parquet again, so that its layout suits the peer."""
        path, setup = self.folder / f"events.{file_format}", split(script("ysb"))[0]
        self.tailrace(rows, f"{setup} COPY events TO '{path}'")
        if file_format == "parquet":
            duckdb.execute(f"COPY (FROM '{path}') TO '{path}.again' (FORMAT parquet)")
            Path(f"{path}.again").replace(path)
        return path

    def sliding(self) -> list[str]:
        """sg2 with a short window and a long one, over more than the long one's length."""
        rows, lengths = int(400_000_000 * self.scale), [60, 3600]
        measures = self.in_process(
            WORKLOADS["sg2"],
            rows,
            f"--threads={THREADS}",
            *(f"--replace=128 seconds:{size} seconds" for size in lengths),
        )
        (short, short_out), (long, long_out) = (measures[f"{size} seconds/{THREADS}"] for size in lengths)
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
        setup, query = split(script("ysb"))
        lines = []
        for file_format, rows in [
            (name, int(rows * self.scale)) for name in ("parquet", "csv") for rows in (10_000_000, 100_000_000)
        ]:
            path = self.ysb_file(rows, file_format)
            table = f"CREATE OR REPLACE TABLE events (WATERMARK FOR ts AS ts) WITH (path = '{path}');"
            peak = self.peak_bytes(rows, f"{setup} {table} {query}")
            lines.append(f"| peak resident memory of ysb on {rows:,} rows of {file_format} | {peak / 1e6:.0f} MB |")
            path.unlink()
        return lines

    def operators(self) -> list[str]:
        """Each operator's memory, over 20 seconds of event time and over 200."""
        setup, rows, lines = script("operators"), int(2_000_000 * self.scale), []
        for view in re.findall(r"CREATE VIEW (\w+)", setup):
            sql = f"{setup} SELECT count(*), max(value) FROM {view}"
            few, many = (self.peak_bytes(count, sql) / 1e6 for count in (rows, 10 * rows))
            lines.append(
                f"| peak resident memory of {view.replace('_', ' ')} on {rows:,} and {10 * rows:,} rows "
                f"| {few:.0f} MB and {many:.0f} MB |"
            )
        return lines

    def peak_bytes(self, rows: int, sql: str) -> int:
        return max(command(sql, rows)[1] for _ in range(min(3, self.runs)))


def main() -> None:
    others = {"startup": Suite.startup, "memory": Suite.memory, "operators": Suite.operators, "sliding": Suite.sliding}
    known = [*WORKLOADS, *others, *TABLES]
    parser = parser_with_sizes(__doc__, prog="bench/run")
    parser.add_argument(
        "names",
        nargs="*",
        help=f"any of {', '.join(known)}, the part before a slash, or views; all but rivals by default",
    )
    arguments = parser.parse_args()
    names = []
    for wanted in arguments.names or [name for name in known if name not in rivals.BENCHMARKS]:
        matching = [name for name in known if wanted in (name, name.split("/")[0])]
        if not (matching := list(VIEWS) if wanted == "views" else matching):
            parser.error(f"no benchmark is named {wanted}")
        names += matching

    (OUTPUT / "sql").mkdir(parents=True, exist_ok=True)
    scale, runs = sizes(arguments)
    compared: list[Comparison] = []
    rows: list[Row] = []
    lines, failed = [], []
    for name in names:
        say(f"running {name}")
        with tempfile.TemporaryDirectory(dir=OUTPUT) as folder:
            suite = Suite(scale, runs, Path(folder))
            try:
                if name in WORKLOADS:
                    compared.append(suite.compare(WORKLOADS[name]))
                    say(markdown(compared[-1:], [], []))
                elif name in TABLES:
                    rows += report_rows(TABLES[name], suite)
                else:
                    lines += (measured := others[name](suite))
                    say(markdown([], measured, []))
            except Failure as failure:
                say(f"{name} failed: {failure}")
                failed.append(name)
                lines.append(f"| {name} | failed |")
        (OUTPUT / "results.md").write_text(markdown(compared, lines, rows))
    draw_chart(compared, OUTPUT / "results.svg")
    print(f"{markdown(compared, lines, rows)}\nWritten to {OUTPUT}")
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
