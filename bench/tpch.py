"""TPC-H's queries as views and as one-off queries, with DuckDB's answers."""

import itertools
import random
import re
import statistics
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq
from check import Failure, compare
from data import Script, generated, over_files, slices
from duckdb import DuckDBPyConnection
from harness import Benchmark, Row, Run, each_query, mb, measure, ms
from session import Session
from workloads import script

SCRIPT = Script("tpch")
# Below this scale factor, some queries have no answer.
LEAST_FACTOR = 0.02
# The share of the size at which the benchmarks run that hold every lineitem, or only check answers.
SMALL = 0.1
# The rows of a commit, unless that would make fewer commits than the least.
COMMIT_ROWS, LEAST_COMMITS = 100_000, 4
VIEWS_AT_ONCE = 10


class Tpch:
    """The tables and the queries at one scale factor."""

    def __init__(self, factor: float) -> None:
        self.factor = round(max(LEAST_FACTOR, factor), 6)
        self.files = generated("tpch", self.factor)
        fraction = f"{0.0001 / max(0.1, self.factor):.10f}"
        self.queries = SCRIPT.views | {"q11": SCRIPT.views["q11"].replace("0.0001", fraction)}

    def load(self, session: Session, *but: str) -> None:
        for name in SCRIPT.tables:
            if name not in but:
                rows = pq.read_table(self.files[name])
                for part in slices(rows, 1 + len(rows) // COMMIT_ROWS):
                    session.insert(name, part)


def check_answer(got: pl.DataFrame, wanted: pl.DataFrame, ordered: bool = False) -> str:
    """The count of rows, if they are right and prove something."""
    if wanted.drop_nulls().is_empty():
        raise Failure("DuckDB has no answer to compare with")
    compare(got, wanted, ordered=ordered)
    return f"{got.height:,}"


def declare(files: dict[str, Path]) -> str:
    return "".join(f"CREATE TABLE {name} WITH (path = '{path}');" for name, path in files.items())


def stream(run: Run) -> Iterator[Row]:
    """One view at a time over the seven tables, and every lineitem pushed through it."""
    tpch = Tpch(run.scale)
    with Session(run) as session, over_files(tpch.files) as duckdb:
        session.run(SCRIPT.setup())
        tpch.load(session, "lineitem")
        items, pushes = pq.read_table(tpch.files["lineitem"]), []
        for index, part in enumerate(slices(items, max(LEAST_COMMITS, len(items) // COMMIT_ROWS))):
            session.register(f"items_{index}", part)
            pushes.append(f"INSERT INTO lineitem SELECT * FROM items_{index}")

        def cells(name: str) -> dict[str, str]:
            query = tpch.queries[name]
            with session.view(name, query) as install:
                rate = f"{len(items) / sum(session.each(pushes)) / 1e6:.2f}" if "lineitem" in query else ""
                rows = check_answer(session.rows(name), duckdb.sql(query).pl())
            return {"rows out": rows, "install, ms": ms(install), "M lineitems a second": rate}

        yield from each_query(f"TPC-H at scale {tpch.factor:g}, with lineitem a stream.", tpch.queries, cells)


def tables(run: Run) -> Iterator[Row]:
    """All the views at once over eight tables, which then change. Each query is also asked once, with no view."""
    tpch, changes = Tpch(run.scale * SMALL), script("tpch-changes")
    with Session(run) as session, over_files(tpch.files, "TABLE") as duckdb:
        keyed = "l_comment TEXT, PRIMARY KEY (l_orderkey, l_linenumber)"
        session.run(SCRIPT.setup().replace("STREAM", "TABLE").replace("l_comment TEXT", keyed))
        tpch.load(session)
        installs = {
            name: session.run(f"CREATE MATERIALIZED VIEW {name} AS {query}") for name, query in tpch.queries.items()
        }
        seconds = session.run(changes)
        duckdb.execute(changes)

        def cells(name: str) -> dict[str, str]:
            wanted = duckdb.sql(tpch.queries[name]).pl()
            rows = check_answer(session.rows(name), wanted)
            session.run(f"DROP MATERIALIZED VIEW {name}")
            once, answer = session.timed(tpch.queries[name])
            check_answer(answer, wanted, ordered=True)
            return {"rows out": rows, "install, ms": ms(installs[name]), "one-off, ms": ms(once)}

        yield from each_query(f"TPC-H at scale {tpch.factor:g}, with eight tables.", tpch.queries, cells)
        yield measure(f"deletes and updates under all of TPC-H's views, at scale {tpch.factor:g}", f"{seconds:.2f} s")


def race(session: Session, duckdb: DuckDBPyConnection, query: str, runs: int) -> tuple[float, float, str]:
    """The median seconds of Tailrace and of DuckDB, which take turns, and the count of rows.

    A first turn only warms up, unless it is the only one.
    """
    ours, theirs = [], []
    for _ in range(runs + (runs > 1)):
        seconds, got = session.timed(query)
        ours.append(seconds)
        began = time.perf_counter()
        wanted = duckdb.sql(query).to_arrow_table()
        theirs.append(time.perf_counter() - began)
    rows = check_answer(got, pl.DataFrame(wanted), ordered="ORDER BY" in query)
    return statistics.median(ours[-runs:]), statistics.median(theirs[-runs:]), rows


def shuffle_tables(query: str, generator: random.Random) -> str:
    """The query with each list of tables in its FROM clauses in a random order."""
    table = rf"(?:{'|'.join(SCRIPT.tables)})\b(?: [a-z]\d)?"

    def shuffled(found: re.Match[str]) -> str:
        tables = found[0].split(", ")
        return ", ".join(generator.sample(tables, len(tables)))

    return re.sub(rf"(?<=FROM ){table}(?:, {table})+", shuffled, query)


def files(run: Run) -> Iterator[Row]:
    """Each query on Parquet files, as it is written and with its tables in other orders. The worst order counts."""
    tpch, generator = Tpch(run.scale), random.Random(0)
    with Session(run) as session, over_files(tpch.files) as duckdb:
        session.run(declare(tpch.files))

        def cells(name: str) -> dict[str, str]:
            query = tpch.queries[name]
            orders = dict.fromkeys([query, *(shuffle_tables(query, generator) for _ in range(run.runs - 1))])
            races = [race(session, duckdb, order, run.runs) for order in orders]
            ours, theirs, rows = max(races, key=lambda result: result[0] / result[1])
            return {
                "rows out": rows,
                "Tailrace, ms": ms(ours),
                "DuckDB, ms": ms(theirs),
                "ratio": f"{ours / theirs:.2f}",
            }

        yield from each_query(f"TPC-H at scale {tpch.factor:g}, on Parquet files.", tpch.queries, cells)


def parquet(run: Run) -> Iterator[Row]:
    tpch = Tpch(run.scale)
    with Session(run) as session, over_files(tpch.files) as duckdb:
        session.run(declare(tpch.files))
        ours, theirs, _ = race(session, duckdb, script("parquet"), run.runs)
    yield measure(
        f"a one-off filter, join and group on Parquet files, at TPC-H's scale {tpch.factor:g}",
        f"{ms(ours)} ms, against DuckDB's {ms(theirs)}: {ours / theirs:.2f}x",
        "within 2x",
    )


def mix(run: Run) -> Iterator[Row]:
    """Ten views at once. After each part of the orders and their lineitems, the oldest view makes way for another."""
    tpch = Tpch(run.scale)
    order = random.Random(0).sample(list(tpch.queries), len(tpch.queries))
    orders, items = slices(pq.read_table(tpch.files["orders"]), len(order)), pq.read_table(tpch.files["lineitem"])
    # Both tables are in order of their key, so each part's lineitems start with those of its first order.
    keys = pl.Series(items["l_orderkey"])
    starts = [keys.search_sorted(int(part["o_orderkey"][0].as_py()), "left") for part in orders] + [len(items)]
    answers: dict[str, pl.DataFrame] = {}

    def play(shared: bool) -> tuple[int, list[float], float]:
        with Session(run) as session, over_files(tpch.files) as duckdb:
            session.run(f"SET share_state = {str(shared).lower()}; {SCRIPT.setup()}")
            tpch.load(session, "orders", "lineitem")
            # Each view, with the first lineitem that it sees.
            live: deque[tuple[str, int]] = deque()
            arrivals, installs, loading = itertools.cycle(order), [], 0.0
            for part, (start, end) in zip(orders, itertools.pairwise(starts), strict=True):
                if live:
                    session.run(f"DROP MATERIALIZED VIEW {live.popleft()[0]}")
                for name in itertools.islice(arrivals, VIEWS_AT_ONCE - len(live)):
                    installs.append(session.run(f"CREATE MATERIALIZED VIEW {name} AS {tpch.queries[name]}"))
                    live.append((name, start))
                loading += session.insert("orders", part) + session.insert("lineitem", items[start:end])
            peak = session.peak_bytes()
            for name, start in live:
                if name not in answers:
                    duckdb.register("lineitem", items[start:])
                    answers[name] = duckdb.sql(tpch.queries[name]).pl()
                compare(session.rows(name), answers[name], name)
            return peak, installs, loading

    (peak, installs, loading), (own_peak, own_installs, own_loading) = play(True), play(False)
    name = f"TPC-H mix at scale {tpch.factor:g}, shared and unshared"
    memory = f"{mb(peak)} and {mb(own_peak)}: {peak / own_peak:.2f}x"
    yield measure(f"{name}: peak resident memory", memory, "0.5x or less")
    usual, own_usual = statistics.median(installs), statistics.median(own_installs)
    yield measure(f"{name}: median install", f"{ms(usual)} ms and {ms(own_usual)} ms")
    yield measure(f"{name}: longest install", f"{ms(max(installs))} ms and {ms(max(own_installs))} ms")
    yield measure(f"{name}: all commits", f"{loading:.2f} s and {own_loading:.2f} s")


BENCHMARKS: dict[str, Benchmark] = {
    "tpch/stream": stream,
    "tpch/tables": tables,
    "tpch/files": files,
    "tpch/mix": mix,
    "parquet": parquet,
}
