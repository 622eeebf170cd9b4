"""Everyday jobs on data shaped like users', beside DuckDB, ClickHouse and LaminarDB.

`bench/run everyday` builds Tailrace first. Run by itself, this file builds nothing, and uses the binary that the
variable TAILRACE names and the interpreter's own package:

    TAILRACE=target/release/tailrace python bench/everyday.py --runs 3 visits cohorts

Each file `bench/everyday/<topic>.toml` holds data and jobs:

    [data."sales.csv.gz"]     # A file that DuckDB writes. Its name gives the format and the compression.
    rows = 2_000_000          # Times --scale, this takes the place of {rows}.
    options = "HEADER false"  # Optional: those of DuckDB's COPY.
    sql = "SELECT 'shop-' || skewed(i, 1, 500) AS shop, uniform(i, 2) AS amount FROM range({rows}) AS t (i)"

    [jobs.takings]            # The name must differ from those in all other topics.
    about = "Each shop's takings"
    through = "command"       # Or "server", or "python".
    output = "takings.csv"    # Optional; see below.
    tailrace = "SELECT shop, sum(amount) AS takings FROM 'sales.csv.gz' GROUP BY shop"
    duckdb = "..."
    clickhouse = "..."        # Leave it out if ClickHouse cannot run the job.
    laminardb = "..."         # The same. It reads no files, so it can run only jobs through Python.

    through   input                                output
    command   files                                a .parquet, .csv or .jsonl file; by default CSV on standard output
    server    files                                tuples
    python    files, or frames = { t = "pandas" }  "pandas", "polars" or "arrow"; by default tuples

A frame `t` holds the data of `t.parquet`, as "pandas", "polars" or "arrow". ClickHouse calls it `Python(t)`.
LaminarDB's SQL starts with `CREATE SOURCE t (...);`, with the frame's columns in their order.

Jobs run in the folder of their topic's data, so they name a file by its name alone. A job's SQL is a query, with no
COPY and no final semicolon. Statements may come before it, each with a semicolon at the end of its last line. They
are part of every run, so in a connection that lasts, which is any but the command's, write CREATE OR REPLACE.

Every system must give DuckDB's columns, under the same names and in the same order, and the job must have one answer
with some rows, at a hundredth of the data too. The order of the rows is not checked. ClickHouse gives a DateTime to
Python as a number, so cast it to DateTime64.

Generators draw their values with three macros. Each gives the same value for the same row number `i` and the same
`draw`, which is a number under 1,000 that tells one column from another:

    uniform(i, draw)     a DOUBLE from 0 up to 1
    skewed(i, draw, n)   a BIGINT from 0 up to n; half of the values are in the first eighth
    pick(i, draw, list)  an element of the list, with that skew
"""

import hashlib
import importlib.util
import math
import shlex
import subprocess
import tomllib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import polars as pl
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
from check import Failure
from data import FRAMES, connect, fetch
from harness import OUTPUT, TAILRACE, Benchmark, Row, Run, parser_with_sizes, run_alone, sizes, take_turns
from wire import server
from workloads import THREADS

MACROS = """
CREATE MACRO uniform(i, draw) AS (hash(i::BIGINT * 1000 + draw) >> 11) / 9007199254740992;
CREATE MACRO skewed(i, draw, n) AS floor(pow(uniform(i, draw), 3) * n)::BIGINT;
CREATE MACRO pick(i, draw, choices) AS choices[1 + skewed(i, draw, len(choices))];
"""
CLICKHOUSE_SETTINGS = f"""SET max_threads = {THREADS}, max_parsing_threads = {THREADS}, session_timezone = 'UTC',
    use_query_condition_cache = 0, engine_file_truncate_on_insert = 1, format_csv_null_representation = '',
    output_format_parquet_compression_method = 'snappy'"""
CLICKHOUSE_FORMATS = {".parquet": "Parquet", ".csv": "CSVWithNames", ".jsonl": "JSONEachRow"}
# A job with no larger input takes milliseconds, so it runs many times in each turn.
SMALL_ROWS = 100_000
# A quotient of decimals has six places in Tailrace, and is a float in DuckDB.
TOLERANCE = 1e-6

Frames = dict[str, Any]
# Runs a job once, and gives its result: the path of a file, a frame or a list of tuples.
Call = Callable[[], Any]


@dataclass(frozen=True)
class Data:
    rows: int
    sql: str
    options: str = ""


@dataclass(frozen=True)
class Job:
    name: str
    topic: str
    # All the topic's files, by name.
    data: dict[str, Data]
    about: str
    through: str
    tailrace: str
    duckdb: str
    clickhouse: str = ""
    laminardb: str = ""
    output: str = ""
    frames: dict[str, str] = field(default_factory=dict)

    def inputs(self) -> dict[str, Data]:
        framed = [f"{name}.parquet" for name in self.frames]
        return {name: data for name, data in self.data.items() if name in self.tailrace or name in framed}

    def target(self, folder: Path, system: str) -> Path:
        """The file that a system writes in a job through the command."""
        return folder / f"{system}-{self.output or 'printed.csv'}"


def read_jobs() -> dict[str, Job]:
    jobs: dict[str, Job] = {}
    for path in sorted(Path(__file__).with_suffix("").glob("*.toml")):
        topic = tomllib.loads(path.read_text())
        data = {name: Data(**fields) for name, fields in topic["data"].items()}
        for name, fields in topic["jobs"].items():
            assert name not in jobs, f"two jobs are named {name}"
            assert fields["through"] in ("command", "server", "python"), f"{name} goes through {fields['through']}"
            jobs[name] = Job(name, path.stem, data, **fields)
    return jobs


def generate(job: Job, scale: float) -> Path:
    """Writes those of the job's inputs that no earlier run has left, and returns their folder."""
    digest = hashlib.sha256(f"{MACROS}{job.data}".encode()).hexdigest()[:8]
    folder = OUTPUT / "data" / f"{job.topic}-{scale:g}-{digest}"
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in job.inputs().items():
        if not (folder / name).exists():
            query = data.sql.replace("{rows}", str(max(1, round(data.rows * scale))))
            unfinished, options = folder / f"unfinished-{name}", f"({data.options})" if data.options else ""
            with connect() as database:
                database.execute(f"{MACROS} COPY ({query}) TO '{unfinished}' {options}")
            unfinished.rename(folder / name)
    return folder


def statements(sql: str) -> tuple[str, str]:
    """The statements before a job's query, and the query."""
    setup, semicolon, query = sql.strip().rpartition(";\n")
    return setup + semicolon, query


def copy_to(sql: str, path: Path) -> str:
    setup, query = statements(sql)
    return f"{setup}COPY ({query}) TO '{path}'"


def command_line(job: Job, folder: Path) -> list[str]:
    """The job as a command, which writes to `folder`. Frames are read from their files."""
    writes = job.through == "command" and job.output
    sql = copy_to(job.tailrace, job.target(folder, "tailrace")) if writes else job.tailrace
    tables = "".join(f"CREATE TABLE {name} WITH (path = '{name}.parquet');\n" for name in job.frames)
    return [TAILRACE, "run", "--threads", str(THREADS), "-c", tables + sql]


def deliver(table: pa.Table, output: str) -> Any:
    """An Arrow result as a frame or as tuples, for the peers whose own way to tuples is slower than Polars'."""
    if output:
        return FRAMES[output](table)
    return pl.DataFrame(table).with_columns(pl.col(pl.Datetime).dt.replace_time_zone(None)).rows()


@contextmanager
def tailrace_command(job: Job, _frames: Frames, folder: Path) -> Iterator[Call]:
    def call() -> Path:
        printed = folder / "tailrace-printed.csv"
        with printed.open("wb") as stdout:
            done = subprocess.run(command_line(job, folder), stdout=stdout, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            raise Failure(done.stderr or f"it ended with status {done.returncode}")
        return job.target(folder, "tailrace")

    yield call


@contextmanager
def tailrace_server(job: Job, _frames: Frames, _folder: Path) -> Iterator[Call]:
    setup, query = statements(job.tailrace)
    with server(f"--allow={Path.cwd()}") as (address, _), psycopg.connect(address, autocommit=True) as client:

        def call() -> list[tuple[Any, ...]]:
            if setup:
                client.execute(setup)
            return client.execute(query, binary=True).fetchall()

        yield call


@contextmanager
def tailrace_python(job: Job, frames: Frames, _folder: Path) -> Iterator[Call]:
    # Each library is imported where it is used, so that the other jobs run without it.
    import tailrace

    with tailrace.connect(threads=THREADS) as database:
        yield partial(fetch, database, frames, job.tailrace, job.output)


@contextmanager
def in_duckdb(job: Job, frames: Frames, folder: Path) -> Iterator[Call]:
    with connect() as database:
        database.execute("SET preserve_insertion_order = false; SET enable_external_file_cache = false")

        def call() -> Any:
            if job.through != "command":
                return fetch(database, frames, job.duckdb, job.output)
            database.execute(copy_to(job.duckdb, job.target(folder, "duckdb")))
            return job.target(folder, "duckdb")

        yield call


@contextmanager
def in_clickhouse(job: Job, frames: Frames, folder: Path) -> Iterator[Call]:
    import chdb

    (setup, query), target = statements(job.clickhouse), job.target(folder, "clickhouse")
    with closing(chdb.connect()) as database:
        database.query(CLICKHOUSE_SETTINGS)

        def call() -> Any:
            if setup:
                database.query(setup)
            if job.through == "command":
                database.query(f"INSERT INTO FUNCTION file('{target}', {CLICKHOUSE_FORMATS[target.suffix]}) {query}")
                return target
            if job.output == "pandas":
                return database.query(query, "DataFrame", tables=frames)
            return deliver(database.query(query, "ArrowTable", tables=frames), job.output)

        yield call


@contextmanager
def in_laminardb(job: Job, frames: Frames, _folder: Path) -> Iterator[Call]:
    import laminardb

    setup, query = statements(job.laminardb)
    with laminardb.open(":memory:") as database:

        def call() -> Any:
            for name in frames:
                database.execute(f"DROP SOURCE IF EXISTS {name}")
            database.execute(setup)
            for name, frame in frames.items():
                database.insert(name, pa.table(frame).cast(database.schema(name)))
            return deliver(database.sql(query).to_arrow(), job.output)

        yield call


FRONT_ENDS = {"command": tailrace_command, "server": tailrace_server, "python": tailrace_python}
# Each peer's key in a job, its package, and how it is run. DuckDB is first, since the others are checked against it.
PEERS = {
    "DuckDB": ("duckdb", "duckdb", in_duckdb),
    "ClickHouse": ("clickhouse", "chdb", in_clickhouse),
    "LaminarDB": ("laminardb", "laminardb", in_laminardb),
}


def result_types(job: Job, frames: Frames) -> dict[str, str]:
    """The name and the type of each column of DuckDB's result."""
    with connect() as database:
        for name, frame in frames.items():
            database.register(name, frame)
        result = database.sql(job.duckdb)
        return dict(zip(result.columns, map(str, result.types), strict=True))


def read_result(database: duckdb.DuckDBPyConnection, result: Any, types: dict[str, str]) -> duckdb.DuckDBPyRelation:
    if isinstance(result, Path):
        readers = {
            ".parquet": f"read_parquet('{result}')",
            ".csv": f"read_csv('{result}', columns = {types}, header = true, auto_detect = false, "
            "allow_quoted_nulls = false)",
            ".jsonl": f"read_json('{result}', columns = {types})",
        }
        return database.sql(f"FROM {readers[result.suffix]}")
    if isinstance(result, list):
        result = pa.table({name: [row[at] for row in result] for at, name in enumerate(types)})
    return database.from_arrow(pa.table(result))


def checksums(result: Any, types: dict[str, str]) -> dict[str, int | float]:
    """Sums over a result whose columns are cast to `types`, by what they cover. None depends on the order of rows.

    Floats are summed with weights that the rest of their row gives, so a right value in a wrong row shows too.
    """
    floats = [name for name, kind in types.items() if kind in ("FLOAT", "DOUBLE")]
    exact = [name for name in types if name not in floats]
    row = "hash(0" + "".join(f', "{name}"' for name in exact) + ")"
    sums = {"the number of rows": "count(*)"} | {name: f'sum(hash("{name}"))' for name in exact}
    for name in floats:
        sums[f"the NULLs of {name}"] = f'count("{name}")'
        # The signs are summed apart, so that no sum cancels to less than its rounding error.
        for sign, test in {"positive": ">", "negative": "<"}.items():
            weighted = f'sum("{name}" * (1000 + {row} % 1000)) FILTER (isfinite("{name}") AND "{name}" {test} 0)'
            sums[f"the {sign} values of {name}"] = f"coalesce({weighted}, 0)"
    sums["which values share a row"] = f"sum({row})"
    with connect() as database:
        database.execute("SET TimeZone = 'UTC'")
        casts = ", ".join(f'"{name}"::{kind} AS "{name}"' for name, kind in types.items())
        [values] = read_result(database, result, types).project(casts).aggregate(", ".join(sums.values())).fetchall()
    return dict(zip(sums, values, strict=True))


def check_answers(calls: dict[str, Call], types: dict[str, str]) -> int:
    """Runs each system once, fails unless all have the answer of the first, and returns its number of rows."""
    wanted: dict[str, int | float] = {}
    for system, call in calls.items():
        try:
            got = checksums(call(), types)
        except Exception as error:
            raise Failure(f"{system}: {error}") from error
        if not got["the number of rows"]:
            raise Failure(f"{system} gave no rows")
        wanted = wanted or got
        for what, value in wanted.items():
            close = isinstance(value, float) and math.isclose(got[what], value, rel_tol=TOLERANCE)
            if got[what] != value and not close:
                raise Failure(f"{system} differs from DuckDB in {what}: {got[what]} against {value}")
    return int(wanted["the number of rows"])


def measure(job: Job, run: Run) -> Iterator[Row]:
    cells = {"job": job.name, "through": job.through, "rows out": "", "Tailrace": ""} | dict.fromkeys(PEERS, "")
    with chdir(generate(job, run.scale)), ExitStack() as stack:
        frames = {name: FRAMES[kind](pq.read_table(f"{name}.parquet")) for name, kind in job.frames.items()}
        calls: dict[str, Call] = {}
        for peer, (key, package, start) in PEERS.items():
            if getattr(job, key) and importlib.util.find_spec(package):
                calls[peer] = stack.enter_context(start(job, frames, run.folder))
            elif getattr(job, key):
                cells[peer] = "not installed"
        calls["Tailrace"] = stack.enter_context(FRONT_ENDS[job.through](job, frames, run.folder))
        cells["rows out"] = f"{check_answers(calls, result_types(job, frames)):,}"
        is_small = all(data.rows <= SMALL_ROWS for data in job.inputs().values())
        seconds = take_turns(calls, run.runs, run.scaled(20) if is_small else 1)
    cells |= {system: f"{median:.{3 + (median < 0.1)}f}" for system, median in seconds.items()}
    ours = seconds.pop("Tailrace")
    yield Row(f"Everyday jobs, in seconds on {THREADS} threads.", cells, ratio=min(seconds.values()) / ours)


JOBS = read_jobs()
BENCHMARKS: dict[str, Benchmark] = {f"everyday/{name}": partial(measure, job) for name, job in JOBS.items()}


def main() -> None:
    parser = parser_with_sizes(description="Runs everyday jobs, and builds nothing. TAILRACE may name the binary.")
    parser.add_argument("names", nargs="*", help=f"topics, or any of {', '.join(JOBS)}; all by default")
    parser.add_argument("--command", action="store_true", help="write each job's data, and print it as a command")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*JOBS, *(job.topic for job in JOBS.values())}:
        parser.error(f"no job or topic is named {', '.join(sorted(unknown))}")
    jobs = [job for job in JOBS.values() if not arguments.names or {job.name, job.topic} & set(arguments.names)]
    scale, runs = sizes(arguments)
    if not arguments.command:
        run_alone({job.name: partial(measure, job) for job in jobs}, scale, runs)
        return
    for job in jobs:
        folder = generate(job, scale)
        print(f"# {job.about}\ncd {shlex.quote(str(folder))} && {shlex.join(command_line(job, folder))}")


if __name__ == "__main__":
    main()
