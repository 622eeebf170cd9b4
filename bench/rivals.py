"""Tailrace beside Flink and dbsp. They take long to fetch, build and run, so they run only when they are named."""

import json
import math
import os
import re
import statistics
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import nexmark
import polars as pl
from check import Failure
from data import generated, over_files
from harness import OUTPUT, ROOT, Benchmark, Row, Run, each_query, tailrace_bench
from session import Session
from workloads import THREADS, WORKLOADS

HERE = ROOT / "bench"
FLINK = dict(re.findall(r"VIEW (\w+) AS\s+([^;]*);", (HERE / "flink/queries.sql").read_text()))
# A query is timed no more once its runs add up to this.
ENOUGH_SECONDS = 20
# The share of a workload's usual rows, where Flink would take many minutes.
SHARES = {"lrb2": 0.1}


def export(tables: dict[str, pl.DataFrame], folder: Path) -> None:
    """Writes each column as 8-byte numbers. For text, those are where each value ends in a second file."""
    lines = []
    for name, column in ((name, column) for name, table in tables.items() for column in table):
        path, kind = folder / f"{name}.{column.name}", "BIGINT"
        if column.dtype.is_float() or column.dtype.is_temporal():
            kind, numbers = "DOUBLE" if column.dtype.is_float() else "TIMESTAMP", column.to_physical()
        elif column.dtype.is_integer():
            numbers = column.cast(pl.Int64)
        else:
            text = column.cast(pl.String).fill_null("")
            Path(f"{path}.text").write_text(text.str.join("").item())
            kind, numbers = "TEXT", text.str.len_bytes().cast(pl.Int64).cum_sum()
        path.write_bytes(numbers.rechunk().to_arrow().buffers()[1][: 8 * len(numbers)])
        lines.append(f"{name} {column.name} {kind}\n")
    (folder / "columns.txt").write_text("".join(lines))


class Rival:
    """A process that answers each line with its seconds, its rows and a sum."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def measure(self, query: str, runs: int) -> tuple[float, int, float]:
        """The median of the runs after the first, which counts only if there is no time for another."""
        assert self.process.stdin and self.process.stdout
        seconds: list[float] = []
        while len(seconds) <= runs and sum(seconds) < ENOUGH_SECONDS:
            print(*query.split(), file=self.process.stdin, flush=True)
            if not (line := self.process.stdout.readline()):
                raise Failure(f"the peer ended with status {self.process.wait()}")
            elapsed, rows, total = line.split()
            seconds.append(float(elapsed))
        return statistics.median(seconds[1:] or seconds), int(rows), float(total)


@contextmanager
def running(*command: object) -> Iterator[Rival]:
    with subprocess.Popen([*map(str, command)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Rival(process)
        finally:
            process.kill()


def flink(folder: Path, delay_seconds: float) -> list[object]:
    jars = OUTPUT / "flink"
    if not (jars / "Peer.class").exists():
        fetch = ["dependency:copy-dependencies", f"-DoutputDirectory={jars}"]
        subprocess.run(["mvn", "--batch-mode", "--quiet", "--file", HERE / "flink/pom.xml", *fetch], check=True)
    subprocess.run(["javac", "-proc:none", "-cp", f"{jars}/*", "-d", jars, HERE / "flink/Peer.java"], check=True)
    opened = (f"--add-opens=java.base/java.{package}=ALL-UNNAMED" for package in ("util", "lang", "time"))
    java = ["java", "-Xms10g", "-Xmx10g", "-XX:+UseParallelGC", *opened, "-cp", f"{jars}/*:{jars}"]
    return [*java, "Peer", folder, THREADS, delay_seconds]


def dbsp(folder: Path) -> list[object]:
    build: list[str | Path] = [
        ROOT / "scripts/cargo",
        "build",
        "--release",
        "--locked",
        "--manifest-path",
        HERE / "dbsp/Cargo.toml",
    ]
    subprocess.run(build, env=os.environ | {"CARGO_TARGET_DIR": str(OUTPUT / "dbsp")}, check=True)
    return [OUTPUT / "dbsp/release/dbsp-peer", folder, THREADS, nexmark.COMMITS]


def window(name: str, run: Run) -> Iterator[Row]:
    workload, sql = WORKLOADS[name], run.folder / "workload.sql"
    rows = run.scaled(int(workload.rows * SHARES.get(name, 1)))
    sql.write_text(workload.sql)
    tables = (f"--table={table}:{columns}" for table, columns in workload.tables.items())
    arguments = [f"--runs={run.runs}", f"--threads={THREADS}", f"--export={run.folder}", *tables]
    measured = json.loads(tailrace_bench("query", sql, *arguments, environment={"ROWS": str(rows)}))
    ours = statistics.median(measured[f"tailrace/{THREADS}"]["seconds"])
    export({table: pl.read_ipc(run.folder / f"{table}.arrow") for table in workload.tables}, run.folder)
    # Flink's times are milliseconds, and its watermark promises that no more will come with that very time.
    with running(*flink(run.folder, 0.001)) as rival:
        theirs, count, total = rival.measure(FLINK[name], run.runs)
    wanted = pl.read_ipc(run.folder / f"result-tailrace-{THREADS}.arrow")[:, -1]
    if count != len(wanted) or not math.isclose(total, wanted.sum(), rel_tol=1e-9):
        raise Failure(f"Flink has {count} rows with the sum {total}, and Tailrace {len(wanted)} with {wanted.sum()}")
    cells = {
        "Tailrace": f"{rows / ours / 1e6:.1f}",
        "Flink": f"{rows / theirs / 1e6:.2f}",
        "ratio": f"{theirs / ours:.0f}x",
    }
    yield Row("Beside Flink, in millions of rows in a second.", {"workload": name, "rows": f"{rows / 1e6:g} M"} | cells)


def in_flinks_words(query: str) -> str:
    query = re.sub(r"strftime\((\w+), '%Y-%m-%d'\)", r"date_format(\1, 'yyyy-MM-dd')", query)
    query = re.sub(r"strftime\((\w+), '%H:%M'\)", r"date_format(\1, 'HH:mm')", query)
    query = query.replace("a.date_time AS", "CAST(a.date_time AS TIMESTAMP(3)) AS").replace("length(", "char_length(")
    return re.sub(r"AS (day|minute)\b", r"AS `\1`", query)


def on_nexmark(run: Run) -> Iterator[Row]:
    """Each runs a query on all the events, and only counts its results. `nexmark` checks Tailrace's values."""
    events, heading = run.scaled(nexmark.EVENTS, nexmark.LEAST_EVENTS), "Nexmark, in millions of events in a second."
    files = generated("nexmark", events)
    streams = {name: pl.read_parquet(files[name]) for name in nexmark.STREAMS}
    export(streams, run.folder)
    ratios: dict[str, list[float]] = {"Flink": [], "dbsp": []}
    with (
        Session(run) as session,
        over_files(files, "TABLE") as duckdb,
        running(*flink(run.folder, 4)) as by_flink,
        running(*dbsp(run.folder)) as by_dbsp,
    ):
        nexmark.prepare(session, duckdb, streams)

        def cells(name: str) -> dict[str, str]:
            query, is_checked = nexmark.SCRIPT.views[name], name != nexmark.UNCHECKED
            wanted = duckdb.sql(nexmark.WINDOWED.get(name, query)).pl().height if is_checked else 0
            commits = nexmark.commits(name)

            def once() -> float:
                nexmark.renew_streams(session)
                return session.request(follow=query, sql=commits, rows=wanted)[0]

            ours = statistics.median([once() for _ in range(run.runs + 1)][1:])
            row = {"Tailrace": f"{events / ours / 1e6:.2f}"}
            # Flink has no OVER on a result that updates.
            asked = {
                "Flink": (by_flink, name != "q6" and FLINK.get(name, in_flinks_words(query))),
                "dbsp": (by_dbsp, name),
            }
            for peer, (rival, text) in asked.items():
                row[peer] = row[f"to {peer}"] = ""
                if text:
                    seconds, rows, _ = rival.measure(text, run.runs)
                    # Flink's times are cut to milliseconds, which moves a few bids in or out.
                    if is_checked and not math.isclose(rows, wanted, rel_tol=0.01 if peer == "Flink" else 0):
                        raise Failure(f"{peer} has {rows} rows, and should have {wanted}")
                    ratios[peer].append(seconds / ours)
                    row |= {peer: f"{events / seconds / 1e6:.2f}", f"to {peer}": f"{seconds / ours:.1f}x"}
            return row

        yield from each_query(heading, nexmark.SCRIPT.views, cells)
    means = {peer: f"{statistics.geometric_mean(values):.1f}x" for peer, values in ratios.items()}
    cells_of_means = {name: text for peer in means for name, text in [(peer, ""), (f"to {peer}", means[peer])]}
    yield Row(heading, {"query": "geometric mean", "Tailrace": ""} | cells_of_means)


BENCHMARKS: dict[str, Benchmark] = {f"rivals/{name}": partial(window, name) for name in FLINK if name in WORKLOADS}
BENCHMARKS["rivals/nexmark"] = on_nexmark
