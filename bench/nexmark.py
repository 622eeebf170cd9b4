"""Nexmark's queries as views over pushed streams, with DuckDB's answers."""

import itertools
import re
from collections.abc import Iterator
from datetime import timedelta

import polars as pl
from check import Failure, compare
from data import Script, generated, over_files, sequence
from duckdb import DuckDBPyConnection
from harness import Benchmark, Row, Run, each_query
from session import Session

SCRIPT = Script("nexmark")
# The queries on windows of event time, as DuckDB says them.
WINDOWED = Script("nexmark-duckdb").views
# Its answer depends on the clock.
UNCHECKED = "q12"
STREAMS = ["person", "auction", "bid"]
EVENTS, LEAST_EVENTS = 1_000_000, 10_000
COMMITS = 20
SIDE_KEYS = 10_000


def prepare(session: Session, duckdb: DuckDBPyConnection, streams: dict[str, pl.DataFrame]) -> None:
    """Makes the tables, and what commits push: a part for each equal span of time, and one that closes all windows."""
    side_input = pl.DataFrame({"key": sequence(SIDE_KEYS), "value": sequence(SIDE_KEYS).cast(pl.String)}).to_arrow()
    session.run(SCRIPT.setup())
    session.insert("side_input", side_input)
    duckdb.register("side_input", side_input)
    first, last = streams["person"]["date_time"][0], max(rows["date_time"][-1] for rows in streams.values())
    bounds = [first + (last - first) * index / COMMITS for index in range(COMMITS)] + [last + timedelta(hours=1)]
    for name, rows in streams.items():
        parts = [rows.filter(pl.col("date_time").is_between(*span, "left")) for span in itertools.pairwise(bounds)]
        for index, part in enumerate([*parts, rows.tail(1).with_columns(date_time=bounds[-1])]):
            session.register(f"{name}_{index}", part.to_arrow())


def commits(query: str) -> list[str]:
    """Those that push the streams that a query reads."""
    read = [name for name in STREAMS if re.search(rf"(FROM |JOIN |\(){name}\b", SCRIPT.views[query])]
    inserts = "".join(f"INSERT INTO {name} SELECT * FROM {name}_{{0}}; " for name in read)
    return [f"BEGIN; {inserts.format(index)}COMMIT" for index in range(COMMITS + (query in WINDOWED))]


def renew_streams(session: Session) -> None:
    """New streams, whose time has not moved on."""
    session.each([f"DROP STREAM {stream}; {SCRIPT.tables[stream]}" for stream in STREAMS])


def nexmark(run: Run) -> Iterator[Row]:
    events = run.scaled(EVENTS, LEAST_EVENTS)
    files = generated("nexmark", events)
    with Session(run) as session, over_files(files, "TABLE") as duckdb:
        prepare(session, duckdb, {name: pl.read_parquet(files[name]) for name in STREAMS})

        def cells(name: str) -> dict[str, str]:
            renew_streams(session)
            with session.view(name, SCRIPT.views[name]):
                seconds = sum(session.each(commits(name)))
                got = session.rows(name)
            if name != UNCHECKED:
                compare(got, duckdb.sql((SCRIPT.views | WINDOWED)[name]).pl())
                if got.is_empty():
                    raise Failure("DuckDB has no answer to compare with")
            return {"rows out": f"{got.height:,}", "M events a second": f"{events / seconds / 1e6:.2f}"}

        yield from each_query(f"Nexmark, on {events:,} events.", SCRIPT.views, cells)


BENCHMARKS: dict[str, Benchmark] = {"nexmark": nexmark}
