"""The durable server under pgbench, beside PostgreSQL; and writes beside a slow view, a large update or many views."""

import re
import statistics
import subprocess
import sys
import time
import tomllib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
from check import Failure
from harness import ROOT, Benchmark, Row, Run, measure, ms
from wire import WARM_UP, Connection, latency, server

sys.path.append(str(ROOT / "tests" / "command"))
from receivers import Postgres  # noqa: E402

JOBS = tomllib.loads((ROOT / "bench" / "workloads" / "serving.toml").read_text())
ORDERS_PER_CUSTOMER = 20
UPDATE = "UPDATE big SET total = total + 1"
SCAN = "SELECT total, count(*), max(customer) FROM orders GROUP BY total"


def load(db: Connection, orders: int) -> None:
    customers = orders // ORDERS_PER_CUSTOMER
    db.execute(JOBS["setup"])
    with db.cursor().copy("COPY orders FROM STDIN") as copy:
        copy.write("".join(f"{n}\t{n * 7919 % customers}\t{n % 1000}\tnote {n % 5000}\n" for n in range(orders)))
    with db.cursor().copy("COPY customers FROM STDIN") as copy:
        copy.write("".join(f"{n}\tname {n}\t0\n" for n in range(customers)))


def pgbench(program: Path, address: str, job: str, orders: int, clients: int, transactions: int) -> float:
    """Transactions in a second. A job whose name ends with `as text` has its values written into its SQL."""
    name, mode = job.removesuffix(" as text"), "simple" if job.endswith(" as text") else "prepared"
    values = f"\\set id random(0, {orders - 1})\n\\set customer random(0, {orders // ORDERS_PER_CUSTOMER - 1})\n"
    options = ["-n", "-M", mode, "-c", clients, "-t", transactions // clients, "--random-seed=1", "-f", "-", address]
    done = subprocess.run(
        [program, *map(str, options)], input=values + JOBS["scripts"][name], capture_output=True, text=True
    )
    if done.returncode or not (rate := re.search(r"tps = ([\d.]+)", done.stdout)):
        raise Failure(done.stderr)
    return float(rate[1])


def beside_postgres(run: Run) -> Iterator[Row]:
    orders, heading = run.scaled(2_000_000, 1000), "Transactions in a second, with both servers durable."
    with (
        Postgres("shared_buffers=1GB", "max_wal_size=8GB") as postgres,
        postgres.connect() as theirs,
        server("--state", str(postgres.folder / "tailrace")) as (address, _),
        psycopg.connect(address, autocommit=True) as ours,
    ):
        login = f"{postgres.user}:{postgres.password}"
        addresses = [address, f"postgresql://{login}@127.0.0.1:{postgres.port}/postgres?sslmode=disable"]

        def row(name: str, rates: list[float]) -> Row:
            cells = {"job": name, "Tailrace": f"{rates[0]:,.0f}", "PostgreSQL": f"{rates[1]:,.0f}"}
            return Row(heading, cells, rates[0] / rates[1])

        def race(job: str, clients: int, remark: str = "") -> Row:
            arguments = job, orders, clients, run.scaled(1500 if clients == 1 else 8000, clients)
            program = postgres.programs / "pgbench"
            turns = [[pgbench(program, to, *arguments) for to in addresses] for _ in range(run.runs)]
            return row(f"{job}, {clients}{remark}", [statistics.median(rates) for rates in zip(*turns, strict=True)])

        def scans(db: Connection) -> float:
            began = time.perf_counter()
            db.execute(SCAN)
            return 1 / (time.perf_counter() - began)

        for db in (ours, theirs):
            load(db, orders)
        theirs.execute("VACUUM ANALYZE")
        yield row("grouped scan", [statistics.median(scans(db) for _ in range(run.runs)) for db in (ours, theirs)])
        basic = ["insert", "update", "select"]
        yield from (race(job, clients) for job in basic for clients in (1, 16))
        for db in (ours, theirs):
            db.execute(JOBS["index"])
        yield from (race(job, 16) for job in [*JOBS["scripts"], "select as text", "update as text"] if job not in basic)
        for number, query in enumerate(JOBS["views"]):
            ours.execute(f"CREATE MATERIALIZED VIEW v{number} AS {query}")
        yield from (race(job, 16, ", two views") for job in basic[:2])
        if (got := ours.execute(JOBS["digest"]).fetchall()) != theirs.execute(JOBS["digest"]).fetchall():
            raise Failure(f"the tables differ from PostgreSQL's: {got}")


def write_and_read(db: Connection, view: str) -> float:
    """The seconds of inserting a row and reading a view that counts it."""
    [(before,)] = db.execute(f"SELECT n FROM {view}")
    began = time.perf_counter()
    db.execute("INSERT INTO small VALUES (%s)", [before])
    [(after,)] = db.execute(f"SELECT n FROM {view}")
    if after == before:
        raise Failure(f"{view} lacks a write")
    return time.perf_counter() - began


SMALL = "CREATE TABLE small (id BIGINT); CREATE MATERIALIZED VIEW size AS SELECT count(*) AS n FROM small"
LATENCY_TARGET = "99th percentile under 20 ms"


def large_update(run: Run) -> Iterator[Row]:
    rows = run.scaled(5_000_000)
    with (
        server("--state", str(run.folder / "state")) as (address, _),
        psycopg.connect(address, autocommit=True) as db,
        psycopg.connect(address, autocommit=True) as other,
        ThreadPoolExecutor(1) as thread,
    ):
        db.execute(f"""{SMALL}; CREATE TABLE big (id BIGINT PRIMARY KEY, total BIGINT);
            INSERT INTO big SELECT n, n FROM UNNEST(range(0, {rows})) AS ids (n);
            CREATE MATERIALIZED VIEW totals AS SELECT id % 1000 AS k, sum(total) FROM big GROUP BY 1""")
        update = thread.submit(lambda: [other.execute(sql) for sql in (UPDATE, "SELECT * FROM totals")])
        seconds: list[float] = []
        while not update.done() or len(seconds) < 2 * WARM_UP:
            seconds.append(write_and_read(db, "size"))
        update.result()
    yield measure(
        f"a write and a read of its view, beside an `UPDATE` of {rows:,} rows", latency(seconds), LATENCY_TARGET
    )


def slow_view(run: Run) -> Iterator[Row]:
    with server("--state", str(run.folder / "state")) as (address, _), psycopg.connect(address, autocommit=True) as db:
        db.execute(
            f"{SMALL}; CREATE MATERIALIZED VIEW pairs AS SELECT count(*) FROM small a JOIN small b ON a.id < b.id"
        )
        db.execute("INSERT INTO small SELECT n FROM UNNEST(range(0, 300000)) AS ids (n)")
        seconds = [write_and_read(db, "size") for _ in range(WARM_UP + run.scaled(1000, WARM_UP))]
    yield measure(
        "a write and a read of its view, beside a view that is minutes behind", latency(seconds), LATENCY_TARGET
    )


def many_views(run: Run) -> Iterator[Row]:
    views, state = run.scaled(1000), ["--state", str(run.folder / "state")]
    with server(*state) as (address, _), psycopg.connect(address, autocommit=True) as db:
        db.execute("CREATE TABLE small (id BIGINT); INSERT INTO small SELECT n FROM UNNEST(range(0, 1000)) AS ids (n)")
        for number in range(views):
            db.execute(f"CREATE MATERIALIZED VIEW v{number} AS SELECT count(*) AS n FROM small WHERE id >= -{number}")
        seconds = []
        for number in range(WARM_UP + run.scaled(3000, WARM_UP)):
            began = time.perf_counter()
            db.execute("INSERT INTO small VALUES (%s)", [number])
            seconds.append(time.perf_counter() - began)
        yield measure(f"a write under {views:,} views of its table", latency(seconds), "10 ms")
        seconds = [write_and_read(db, f"v{number % views}") for number in range(WARM_UP + run.scaled(200, WARM_UP))]
        yield measure("the same, with a read of one of them", latency(seconds))
    began = time.perf_counter()
    with server(*state) as (address, _), psycopg.connect(address, autocommit=True) as db:
        listening = time.perf_counter() - began
        if len({db.execute(f"SELECT n FROM v{number}").fetchone() for number in range(views)}) != 1:
            raise Failure("the views differ after the restart")
        result = (
            f"{ms(listening)} ms to the first connection, and {ms(time.perf_counter() - began)} ms to have read all"
        )
        yield measure("a restart with those views, after a kill", result, "5 s")


BENCHMARKS: dict[str, Benchmark] = {
    "serving/postgres": beside_postgres,
    "serving/large-update": large_update,
    "serving/slow-view": slow_view,
    "serving/many-views": many_views,
}
