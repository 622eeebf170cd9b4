"""Counts, sums and means over sliding windows, in DuckDB and Polars.

Neither has sliding windows, so each is given the fastest way that we know: group into panes, fill in
the panes that a key lacks, and take differences of running totals.
"""

from dataclasses import dataclass, field
from functools import partial

import polars as pl
from queries import Frames, Queries


@dataclass(frozen=True)
class Panes:
    """A window query over `events`, with its slide and size in seconds."""

    slide: int
    size: int
    # Each key's name, and its column with what that is divided by.
    keys: dict[str, tuple[str, int]]
    # Each result's name, and whether it is the count, sum or avg of `value`.
    results: dict[str, str]
    value: str | None = None
    equals: dict[str, str | int] = field(default_factory=dict)
    exceeds: dict[str, float] = field(default_factory=dict)
    mean_below: float | None = None
    looks_up_ads: bool = False

    def queries(self) -> Queries:
        return Queries(duckdb_query(self), partial(polars_query, self))


def duckdb_query(query: Panes) -> str:
    ticks, panes = query.slide * 1_000_000, query.size // query.slide
    keys = "".join(f"{name}, " for name in query.keys)
    key_values = "".join(
        f"{column}{f' // {by}' if by > 1 else ''} AS {name}, " for name, (column, by) in query.keys.items()
    )
    tests = [f"{column} = {value!r}" for column, value in query.equals.items()]
    tests += [f"{column} > {value}" for column, value in query.exceeds.items()]
    totals = {"n": "count(*)"} | ({"s": f"sum({query.value})::DOUBLE"} if query.value else {})
    total_values = ", ".join(f"{how} AS {name}" for name, how in totals.items())
    steps = [
        f"""panes AS MATERIALIZED (
            SELECT {key_values} epoch_us(ts) // {ticks} AS pane, {total_values}
            FROM events {"JOIN ads USING (ad_id)" if query.looks_up_ads else ""}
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
        f"{ {'count': 'n::BIGINT', 'sum': 's', 'avg': 's / n'}[how] } AS {name}" for name, how in query.results.items()
    )
    below = f"AND s / n < {query.mean_below}" if query.mean_below else ""
    return f"""WITH {", ".join(steps)}
        SELECT make_timestamp((pane + 1) * {ticks}) AS window_end, {keys} {results}
        FROM {"windows" if panes > 1 else "panes"} WHERE n > 0 {below}"""


def polars_query(query: Panes, tables: Frames) -> pl.LazyFrame:
    events = tables["events"]
    ticks, panes, keys = query.slide * 1_000_000, query.size // query.slide, list(query.keys)
    for column, wanted in query.equals.items():
        events = events.filter(pl.col(column) == wanted)
    for column, least in query.exceeds.items():
        events = events.filter(pl.col(column) > least)
    if query.looks_up_ads:
        events = events.join(tables["ads"], on="ad_id")
    key_values = {name: pl.col(column) // by if by > 1 else pl.col(column) for name, (column, by) in query.keys.items()}
    totals = {"n": pl.len().cast(pl.Int64)} | ({"s": pl.col(query.value).sum().cast(pl.Float64)} if query.value else {})
    events = events.with_columns(pane=pl.col("ts").to_physical() // ticks, **key_values)
    windows = (events if keys else events.set_sorted("pane")).group_by("pane", *keys).agg(**totals)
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
    if query.mean_below:
        windows = windows.filter(values["avg"] < query.mean_below)
    end = ((pl.col("pane") + 1) * ticks).cast(pl.Datetime("us")).alias("window_end")
    return windows.select(end, *keys, **{name: values[how] for name, how in query.results.items()})
