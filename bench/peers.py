"""The workloads in DuckDB and Polars.

Neither has sliding windows, so each is given the fastest way that we know: group into panes, fill in
the panes that a key lacks, and take differences of running totals. Where there are two ways to run a
query, both are timed and the better counts.
"""

from collections.abc import Callable
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
from workloads import Workload

Run = Callable[[], pa.Table]

FILE_COLUMNS = {
    "ts": "TIMESTAMP",
    "user_id": "BIGINT",
    "page_id": "BIGINT",
    "ad_id": "BIGINT",
    "ad_type": "VARCHAR",
    "event_type": "VARCHAR",
}


def connect(threads: int) -> duckdb.DuckDBPyConnection:
    """By default DuckDB would count on most of the machine's memory, though the other contenders hold some."""
    return duckdb.connect(config={"threads": threads, "preserve_insertion_order": False, "memory_limit": "10GB"})


def duckdb_query(workload: Workload, events: str) -> str:
    ticks, panes = workload.slide * 1_000_000, workload.size // workload.slide
    keys = "".join(f"{name}, " for name in workload.keys)
    key_values = "".join(
        f"{column}{f' // {by}' if by > 1 else ''} AS {name}, " for name, (column, by) in workload.keys.items()
    )
    tests = [f"{column} = {value!r}" for column, value in workload.equals.items()]
    tests += [f"{column} > {value}" for column, value in workload.exceeds.items()]
    totals = {"n": "count(*)"} | ({"s": f"sum({workload.value})::DOUBLE"} if workload.value else {})
    total_values = ", ".join(f"{how} AS {name}" for name, how in totals.items())
    steps = [
        f"""panes AS MATERIALIZED (
            SELECT {key_values} epoch_us(ts) // {ticks} AS pane, {total_values}
            FROM {events} {"JOIN ads USING (ad_id)" if workload.looks_up_ads else ""}
            WHERE {" AND ".join(tests) or "true"} GROUP BY ALL)"""
    ]
    if panes > 1:
        frame = f"{f'PARTITION BY {keys[:-2]}' if keys else ''} ORDER BY pane"
        running = ", ".join(
            f"sum(coalesce({name}, 0)) OVER ({frame} ROWS UNBOUNDED PRECEDING)::DOUBLE AS {name}" for name in totals
        )
        differences = ", ".join(f"{name} - lag({name}, {panes}, 0) OVER ({frame}) AS {name}" for name in totals)
        steps += [
            f"numbers AS (SELECT unnest(range(min(pane), max(pane) + {panes})) AS pane FROM panes)",
            f"grid AS (SELECT {keys} pane FROM numbers, (SELECT DISTINCT {keys} 0 FROM panes))",
            f"running AS (SELECT {keys} pane, {running} FROM grid LEFT JOIN panes USING ({keys} pane))",
            f"windows AS (SELECT {keys} pane, {differences} FROM running)",
        ]
    results = ", ".join(
        f"{ {'count': 'n::BIGINT', 'sum': 's', 'avg': 's / n'}[how] } AS {name}"
        for name, how in workload.results.items()
    )
    below = f"AND s / n < {workload.mean_below}" if workload.mean_below else ""
    return f"""WITH {", ".join(steps)}
        SELECT make_timestamp((pane + 1) * {ticks}) AS window_end, {keys} {results}
        FROM {"windows" if panes > 1 else "panes"} WHERE n > 0 {below}"""


def duckdb_runs(workload: Workload, tables: dict[str, pa.Table], file: Path | None, threads: int) -> list[Run]:
    """Over Arrow and over DuckDB's own table, loaded beforehand; or over a file, with declared types."""
    database = connect(threads)
    for name, table in tables.items():
        database.register(f"arrow_{name}", table)
        database.execute(f"CREATE TABLE {name} AS SELECT * FROM arrow_{name}")
    sources = ["events", "arrow_events"]
    if file:
        options = {
            ".parquet": "",
            ".csv": f", header = true, auto_detect = false, columns = {FILE_COLUMNS}",
            ".json": f", format = 'newline_delimited', columns = {FILE_COLUMNS}",
        }
        sources = [f"read_{file.suffix[1:]}('{file}'{options[file.suffix]})"]

    def run(query: str) -> Run:
        return lambda: database.sql(query).to_arrow_table()

    return [run(duckdb_query(workload, source)) for source in sources]


def polars_query(workload: Workload, events: pl.LazyFrame, ads: pl.LazyFrame | None) -> pl.LazyFrame:
    ticks, panes, keys = workload.slide * 1_000_000, workload.size // workload.slide, list(workload.keys)
    for column, wanted in workload.equals.items():
        events = events.filter(pl.col(column) == wanted)
    for column, least in workload.exceeds.items():
        events = events.filter(pl.col(column) > least)
    if ads is not None:
        events = events.join(ads, on="ad_id")
    key_values = {
        name: pl.col(column) // by if by > 1 else pl.col(column) for name, (column, by) in workload.keys.items()
    }
    totals = {"n": pl.len().cast(pl.Int64)} | (
        {"s": pl.col(workload.value).sum().cast(pl.Float64)} if workload.value else {}
    )
    windows = (
        events.with_columns(pane=pl.col("ts").to_physical() // ticks, **key_values)
        .group_by("pane", *keys)
        .agg(**totals)
    )
    if panes > 1:
        windows = windows.cache()
        grid = windows.select(pane=pl.int_range(pl.col("pane").min(), pl.col("pane").max() + panes))
        if keys:
            grid = (
                windows.select(keys).unique().join(grid.select(pl.col("pane").implode()), how="cross").explode("pane")
            )
        # Each key ends in a window's worth of empty panes, so one running total serves all keys.
        running = pl.col(*totals).fill_null(0).cum_sum()
        filled = grid.join(windows, on=[*keys, "pane"], how="left", maintain_order="left")
        windows = filled.with_columns(running).with_columns(
            pl.col(*totals) - pl.col(*totals).shift(panes, fill_value=0)
        )
    values = {"count": pl.col("n"), "sum": pl.col("s"), "avg": pl.col("s") / pl.col("n")}
    windows = windows.filter(pl.col("n") > 0)
    if workload.mean_below:
        windows = windows.filter(values["avg"] < workload.mean_below)
    end = ((pl.col("pane") + 1) * ticks).cast(pl.Datetime("us")).alias("window_end")
    return windows.select(end, *keys, **{name: values[how] for name, how in workload.results.items()})


def polars_runs(workload: Workload, tables: dict[str, pa.Table], file: Path | None) -> list[Run]:
    """By the streaming engine and by the in-memory one, over frames converted beforehand or over a file."""
    frames = {name: pl.DataFrame(table).lazy() for name, table in tables.items()}
    if file:
        types = {"TIMESTAMP": pl.Datetime("us"), "BIGINT": pl.Int64(), "VARCHAR": pl.String()}
        schema = {name: types[kind] for name, kind in FILE_COLUMNS.items()}
        frames["events"] = {
            ".parquet": pl.scan_parquet(file),
            ".csv": pl.scan_csv(file, schema=schema),
            ".json": pl.scan_ndjson(file, schema=schema),
        }[file.suffix]
    query = polars_query(workload, frames["events"], frames.get("ads"))
    return [lambda: query.collect(engine="streaming").to_arrow(), lambda: query.collect(engine="in-memory").to_arrow()]
