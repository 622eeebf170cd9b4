"""What the Python package and the console cost."""

import json
import re
import shutil
import statistics
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle, product
from typing import Any

import duckdb
import polars as pl
import psycopg
import pyarrow as pa
import tailrace
from check import Failure, compare
from data import FRAMES, connect, fetch
from harness import TAILRACE, Benchmark, Row, Run, ms, parser_with_sizes, run_alone, sizes, tailrace_bench, take_turns
from workloads import THREADS, WORKLOADS, script, split

Database = tailrace.Connection | duckdb.DuckDBPyConnection

FIRST_QUERY = """
import time
began = time.perf_counter()
import tailrace
db = tailrace.connect()
db.register("t", [{"ts": "2026-03-01 00:00:01", "n": 2}])
assert db.sql("SELECT sum(n) FROM TUMBLE(t, ts, INTERVAL '1 minute') GROUP BY window_end").fetchall() == [(2,)]
print(time.perf_counter() - began)
"""
# The page's own measure of how long it has kept a timer waiting.
STALLS = """() => {
  let last = performance.now();
  window.stalls = [];
  setInterval(() => { const now = performance.now(); window.stalls.push(now - last - 20); last = now; }, 20);
}"""


def measure(name: str, result: str, target: str = "") -> Row:
    return Row("Python and the console.", {"measure": name, "result": result, "target": target})


def python(run: Run) -> Iterator[Row]:
    """The two take turns. Python gets the tables that Rust has exported, as they are."""
    workload, file = WORKLOADS["ysb"], run.folder / "ysb.sql"
    (setup, query), rows = split(workload.sql), run.scaled(workload.rows)
    file.write_text(workload.sql)
    arguments = [f"--table={table}:{columns}" for table, columns in workload.tables.items()]
    arguments += [f"--threads={THREADS}", f"--runs={run.runs}", f"--export={run.folder}"]
    rust, ours = [], []
    for _ in range(min(3, run.runs)):
        printed = tailrace_bench("query", file, *arguments, environment={"ROWS": str(rows)})
        rust += json.loads(printed)[f"tailrace/{THREADS}"]["seconds"]
        with tailrace.connect(threads=THREADS) as db:
            db.execute(setup.replace("{{ ROWS }}", "0"))
            for name in workload.tables:
                with pa.OSFile(str(run.folder / f"{name}.arrow")) as source:
                    db.register(name, pa.ipc.open_file(source).read_all())
            compare(db.sql(query).to_polars(), pl.read_ipc(run.folder / f"result-tailrace-{THREADS}.arrow"))
            for _ in range(run.runs):
                began = time.perf_counter()
                db.sql(query).to_arrow()
                ours.append(time.perf_counter() - began)
    limit, rate = (rows / statistics.median(seconds) / 1e6 for seconds in (rust, ours))
    yield measure(
        "ysb on a PyArrow table", f"{rate:.0f} M rows/s against {limit:.0f} in Rust: {rate / limit:.0%}", "90%"
    )
    starts = [float(subprocess.check_output([sys.executable, "-c", FIRST_QUERY])) for _ in range(2 * run.runs)]
    yield measure("import, connect and a first window query", f"{ms(statistics.median(starts))} ms", "under 200 ms")


@contextmanager
def beside_duckdb() -> Iterator[dict[str, Database]]:
    with tailrace.connect(threads=THREADS) as ours, connect() as theirs:
        yield {"Tailrace": ours, "DuckDB": theirs}


def sample(rows: int) -> pa.Table:
    """Text with seven values, ints, floats, times and decimals. The floats have exact sums."""
    columns = """['north', 'south', 'east', 'west', 'central', 'overseas territories', 'online'][1 + n % 7] AS k, n,
        n / 8 AS x, TIMESTAMP '2026-03-01' + to_milliseconds(n) AS ts, (n % 99991 / 100)::DECIMAL(10, 2) AS price"""
    with connect() as database:
        return database.sql(f"SELECT {columns} FROM range({rows}) AS numbers (n)").to_arrow_table()


def repeated(run: Run) -> Iterator[Row]:
    """A small query that is run again and again, beside DuckDB. The two take turns."""
    table = sample(1000).select(["k", "n", "x"])
    parquet, csv = run.folder / "small.parquet", run.folder / "small.csv"
    pl.DataFrame(table).write_parquet(parquet)
    pl.DataFrame(table).write_csv(csv)
    sources = {"a PyArrow table": "frame", "a stored table": "stored", "Parquet": f"'{parquet}'", "CSV": f"'{csv}'"}

    def ask(system: Database, query: str, values: Iterator[int]) -> list[tuple[Any, ...]]:
        return system.execute(query, [next(values)] if "$1" in query else []).fetchall()

    with beside_duckdb() as systems:
        for system in systems.values():
            system.register("frame", table)
            system.execute("CREATE TABLE stored AS SELECT * FROM frame")
        for (name, source), bound in product(sources.items(), ("10", "$1")):
            query = f"SELECT k, count(*), sum(x) FROM {source} WHERE n > {bound} GROUP BY k"
            calls = {who: partial(ask, system, query, cycle(range(900))) for who, system in systems.items()}
            seconds = take_turns(calls, run.runs, 100)
            assert sorted(calls["Tailrace"]()) == sorted(calls["DuckDB"]())
            yield measure(
                f"1,000 rows of {name}, filtered by `n > {bound}` and grouped, again",
                f"{seconds['Tailrace'] * 1000:.2f} ms against {seconds['DuckDB'] * 1000:.2f} in DuckDB",
                "faster",
            )


def frames(run: Run) -> Iterator[Row]:
    """Each library's frames as a query's input and as its result, beside DuckDB. The two take turns."""
    grouped = (
        "SELECT k, count(*) AS items, sum(n)::BIGINT AS n, avg(x) AS x, max(ts) AS ts FROM frame GROUP BY k ORDER BY k"
    )
    filtered = "SELECT * FROM frame WHERE n % 10 <> 0"

    def case(name: str, frame: Any, query: str, output: str, calls_in_turn: int) -> Row:
        with beside_duckdb() as systems:
            calls = {who: partial(fetch, system, {"frame": frame}, query, output) for who, system in systems.items()}
            ours, theirs = (call() for call in calls.values())
            if output:
                compare(pl.DataFrame(ours), pl.DataFrame(theirs), name, ordered=True)
            elif ours != theirs:
                raise Failure(f"{name} differs from DuckDB's")
            del ours, theirs
            seconds = take_turns(calls, run.runs, calls_in_turn)
        cells = {"case": name, "rows": f"{len(frame):,}"} | {who: ms(median) for who, median in seconds.items()}
        return Row(
            f"Frames in Python, in milliseconds on {THREADS} threads.", cells, seconds["DuckDB"] / seconds["Tailrace"]
        )

    for rows, calls_in_turn in [(1000, run.scaled(100)), (run.scaled(5_000_000), 1)]:
        table = sample(rows)
        for kind, convert in FRAMES.items():
            # In pandas a decimal is a Python object, which a frame of this size would seldom hold.
            yield case(f"from {kind}, grouped", convert(table.drop_columns("price")), grouped, "", calls_in_turn)
        for output in ["", *FRAMES]:
            yield case(f"to {output or 'tuples'}", table, filtered, output, calls_in_turn)


@contextmanager
def server() -> Iterator[tuple[str, str]]:
    """Its address for psycopg, and its URL."""
    command = [TAILRACE, "serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", f"--threads={THREADS}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            address, url = (process.stderr.readline().split()[-1] for _ in range(2))
            yield f"postgresql://bench@{address}/tailrace?sslmode=disable", url
        finally:
            process.kill()


@contextmanager
def requests(url: str) -> Iterator[None]:
    """Asks for what the page does, and draws nothing, as when the browser is on another machine."""
    stopped = threading.Event()

    def read() -> None:
        with urllib.request.urlopen(f"{url}console/run", b"SUBSCRIBE totals") as response:
            while not stopped.is_set() and response.read1(1 << 20):
                pass

    (thread := threading.Thread(target=read)).start()
    yield
    stopped.set()
    thread.join()


def console(run: Run) -> Iterator[Row]:
    from playwright.sync_api import sync_playwright

    seconds, stalls, changes = max(0.5, 4 * run.scale), [], []
    with server() as (address, url), psycopg.connect(address, autocommit=True) as db, sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)

        @contextmanager
        def page() -> Iterator[None]:
            with browser.new_page() as tab:
                tab.goto(url)
                tab.get_by_role("button", name="Preview totals").click()
                tab.get_by_role("gridcell").first.wait_for()
                tab.evaluate(STALLS)
                yield
                stalls.extend(tab.evaluate("window.stalls"))

        def rate() -> float:
            def read() -> tuple[int, float]:
                [(rows,)] = db.execute("SELECT rows_in FROM system.queries WHERE kind = 'view'")
                return rows, time.perf_counter()

            time.sleep(seconds / 4)
            first, began = read()
            time.sleep(seconds)
            last, ended = read()
            return (last - first) / (ended - began)

        db.execute(script("console"))
        rounds = []
        for _ in range(run.runs):
            rounds.append([rate()])
            for watcher in (requests(url), page()):
                with watcher:
                    rounds[-1].append(rate())
        with urllib.request.urlopen(f"{url}console/run", b"SUBSCRIBE totals") as response:
            for line in response:
                changes += [(int(count), time.perf_counter()) for count in re.findall(rb'"changes":(\d+)', line)]
                if len(changes) > 2 + 4 * seconds:
                    break
    pace = (changes[-1][0] - changes[2][0]) / (changes[-1][1] - changes[2][1])
    if not pace:
        raise Failure("the view does not change")
    for at, name in enumerate(["the page's requests alone", "Chromium on the same cores"], 1):
        loss = 1 - statistics.median(rates[at] / rates[0] for rates in rounds)
        yield measure(f"slowing of a view with {pace:,.0f} changes a second, by {name}", f"{loss:.1%}", "under 5%")
    waits = statistics.quantiles(stalls, n=100)
    yield measure(
        "how long that page keeps a timer waiting", f"median {waits[49]:.0f} ms, 99th percentile {waits[98]:.0f} ms"
    )


BENCHMARKS: dict[str, Benchmark] = {"python": python, "repeated": repeated, "frames": frames, "console": console}

if __name__ == "__main__":
    parser = parser_with_sizes("Runs these benchmarks with the interpreter's own package, and builds nothing.")
    parser.add_argument("names", nargs="+", choices=BENCHMARKS)
    arguments = parser.parse_args()
    run_alone({name: BENCHMARKS[name] for name in arguments.names}, *sizes(arguments))
