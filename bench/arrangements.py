"""What arrangements cost in time and memory, what sharing saves, and whether a dropped view leaves anything."""

import random
import statistics
from collections.abc import Iterator

import polars as pl
from check import compare
from data import Script, connect, numbers, sequence
from harness import Benchmark, Row, Run, mb, measure, ms
from session import Session

KEYS, VIEWS = 1000, 20
COMMIT_ROWS = 100_000


def sharing(run: Run) -> Iterator[Row]:
    """One load serves the three measures. Keys and values have 63 random bits, so no encoding can shorten them."""
    script, generator, count = Script("arrangements"), random.Random(0), run.scaled(10_000_000, KEYS)
    facts = pl.DataFrame({name: numbers(generator, count, 1 << 63) for name in ("key", "value")})
    with Session(run) as session:
        session.run(script.setup())
        empty = session.resident_bytes()
        for part in facts.iter_slices(COMMIT_ROWS):
            session.insert("facts", part.to_arrow())
        resident, reported = session.resident_bytes() - empty, session.arranged()[1]
        yield measure(
            f"bytes for each of {count:,} arranged rows of two BIGINTs",
            f"{reported / count:.1f} reported, {resident / count:.1f} resident",
            "under 40",
        )

        def install(number: int) -> float:
            chosen, keys, view = facts.sample(KEYS, seed=number), f"wanted_{number}", f"found_{number}"
            session.run(script.tables["wanted"].replace("wanted", keys))
            session.insert(keys, chosen.select("key").to_arrow())
            query = script.views["found"].replace("wanted", keys)
            seconds, rows = session.timed(f"CREATE MATERIALIZED VIEW {view} AS {query}; SELECT * FROM {view}")
            compare(rows, chosen, view)
            return seconds

        shared = [install(0)]
        one, reported_one = session.resident_bytes(), session.arranged()[1]
        shared += map(install, range(1, VIEWS))
        many, reported_many = session.resident_bytes(), session.arranged()[1]
        session.run("SET share_state = false")
        unshared = []
        for number in range(VIEWS, VIEWS + run.runs):
            unshared.append(install(number))
            session.run(f"DROP MATERIALIZED VIEW found_{number}")

    fast, slow = statistics.median(shared), statistics.median(unshared)
    yield measure(
        f"a new view that joins {KEYS:,} keys with {count:,} indexed rows, from SQL text to its answer",
        f"{ms(fast)} ms (the first: {ms(shared[0])}), and {ms(slow)} ms unshared: {slow / fast:,.0f}x",
        "under 20 ms, and 100x",
    )
    yield measure(
        f"resident memory with {VIEWS} such views, against one",
        f"{mb(many)} against {mb(one)}: {many / one - 1:+.1%} ({reported_many / reported_one - 1:+.1%} reported)",
        "under +10%",
    )


def churn(run: Run) -> Iterator[Row]:
    """A round creates a view, changes a row, checks the view and drops it. The first tenth of the rounds warm up."""
    script, generator, rounds = Script("churn"), random.Random(0), run.scaled(1000, 10)
    tables = {
        "customers": {"id": sequence(1000), "region": numbers(generator, 1000, 100)},
        "sales": {
            "id": sequence(10_000),
            "customer": numbers(generator, 10_000, 1000),
            "amount": numbers(generator, 10_000, 100_000),
        },
    }
    with Session(run) as session, connect() as duckdb:
        session.run(script.setup())
        for name, columns in tables.items():
            rows = pl.DataFrame(columns).to_arrow()
            session.insert(name, rows)
            duckdb.from_arrow(rows).create(name)
        resident, before = {}, session.arranged()[0]
        for number in range(1, rounds + 1):
            query = script.views["by_region"].replace("1000", str(number))
            change = f"UPDATE sales SET amount = amount + 100000 WHERE id = {number}"
            duckdb.execute(change)
            with session.view("by_region", query):
                session.run(change)
                compare(session.rows("by_region"), duckdb.sql(query).pl())
            if number in (rounds // 10, rounds // 2, rounds):
                resident[f"{number:,}"] = mb(session.resident_bytes())
        after = session.arranged()[0]
    yield measure(
        f"resident memory after {', '.join(resident)} rounds of create and drop",
        f"{', '.join(resident.values())}; {before} arrangements before, and {after} after",
        "flat",
    )


BENCHMARKS: dict[str, Benchmark] = {"sharing": sharing, "churn": churn}
