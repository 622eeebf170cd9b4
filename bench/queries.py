"""The workloads that panes do not serve, in DuckDB and Polars. Each query is the fastest of those that were tried.

Both peers group faster by one number than by two, so a window and its key are packed into a `cell`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import polars as pl

Frames = dict[str, pl.LazyFrame]

SECOND = 1_000_000
# More than any key.
KEYS = 1 << 24
TIME, VALUE, CELL = pl.col("ts").to_physical(), pl.col("value"), pl.col("cell")
VIEWS = "(FROM events WHERE event_type = 'view')"


@dataclass(frozen=True)
class Queries:
    """One workload in each peer that has a reasonable way to say it."""

    duckdb: str | None
    polars: Callable[[Frames], pl.LazyFrame] | None


def window_end(pane: pl.Expr, seconds: int) -> pl.Expr:
    return ((pane + 1) * (seconds * SECOND)).cast(pl.Datetime("us")).alias("window_end")


def views(tables: Frames) -> pl.LazyFrame:
    return tables["events"].filter(pl.col("event_type") == "view")


@dataclass(frozen=True)
class Cells:
    """How a tumbling window and a key are packed into one number, and taken apart again."""

    key: str
    seconds: int

    def pack_sql(self) -> str:
        return f"epoch_us(ts) // {self.seconds * SECOND} * {KEYS} + {self.key} AS cell"

    def unpack_sql(self) -> str:
        end = f"make_timestamp((cell // {KEYS} + 1) * {self.seconds * SECOND})"
        return f"{end} AS window_end, cell % {KEYS} AS {self.key}"

    def pack(self) -> pl.Expr:
        return (TIME // (self.seconds * SECOND) * KEYS + pl.col(self.key)).alias("cell")

    def unpack(self) -> list[pl.Expr]:
        return [window_end(CELL // KEYS, self.seconds), (CELL % KEYS).alias(self.key)]


BY_KEY, BY_CAMPAIGN = Cells("key", 1), Cells("campaign_id", 10)


def per_key(sql: str, aggregate: pl.Expr, result: pl.Expr = VALUE) -> Queries:
    """An aggregate for each key and second. Polars computes `result` from it."""
    return Queries(
        f"""SELECT {BY_KEY.unpack_sql()}, {result.meta.output_name()}
            FROM (SELECT {BY_KEY.pack_sql()}, {sql} AS {result.meta.output_name()} FROM events GROUP BY cell)""",
        lambda tables: tables["events"].group_by(BY_KEY.pack()).agg(aggregate).select(*BY_KEY.unpack(), result),
    )


def top_k() -> Queries:
    def polars(tables: Frames) -> pl.LazyFrame:
        tops = tables["events"].group_by(BY_KEY.pack()).agg(VALUE.sort(descending=True).head(3))
        return tops.select(*BY_KEY.unpack(), VALUE).explode("value")

    return Queries(
        f"""SELECT {BY_KEY.unpack_sql()}, unnest(top) AS value
            FROM (SELECT {BY_KEY.pack_sql()}, max(value, 3) AS top FROM events GROUP BY cell)""",
        polars,
    )


MEANS = "SELECT date_trunc('second', ts) AS start, avg(value::DOUBLE) AS mean FROM events GROUP BY start"


def means(tables: Frames) -> pl.LazyFrame:
    windows = tables["events"].set_sorted("ts").group_by_dynamic("ts", every="1s").agg(mean=VALUE.mean())
    return windows.select("mean", pane=TIME // SECOND)


def avg_all() -> Queries:
    return Queries(
        f"SELECT start + INTERVAL 1 SECOND AS window_end, mean AS value FROM ({MEANS})",
        lambda tables: means(tables).select(window_end(pl.col("pane"), 1), value="mean"),
    )


def windowed_filter() -> Queries:
    def polars(tables: Frames) -> pl.LazyFrame:
        joined = tables["others"].with_columns(pane=TIME // SECOND).join(means(tables), on="pane")
        return joined.filter(pl.col("mean") < VALUE).select(window_end(pl.col("pane"), 1), "key", "value")

    return Queries(
        f"""SELECT start + INTERVAL 1 SECOND AS window_end, key, value
            FROM others JOIN ({MEANS}) ON start = date_trunc('second', ts) WHERE value > mean""",
        polars,
    )


def temporal_join() -> Queries:
    def polars(tables: Frames) -> pl.LazyFrame:
        others = tables["others"].select(BY_KEY.pack(), other=VALUE)
        joined = tables["events"].select(BY_KEY.pack(), VALUE).join(others, on="cell")
        return joined.select(*BY_KEY.unpack(), "value", "other")

    return Queries(
        f"""SELECT {BY_KEY.unpack_sql()}, value, other FROM (SELECT {BY_KEY.pack_sql()}, value FROM events)
            JOIN (SELECT {BY_KEY.pack_sql()}, value AS other FROM others) USING (cell)""",
        polars,
    )


def power_grid() -> Queries:
    def polars(tables: Frames) -> pl.LazyFrame:
        total, samples, plugs = pl.col("total"), pl.col("samples"), pl.col("plugs")
        return (
            tables["events"]
            .with_columns(key=pl.col("house") * 128 + pl.col("plug"))
            .group_by(BY_KEY.pack())
            .agg(total=pl.col("load").sum(), samples=pl.len())
            .with_columns(BY_KEY.unpack())
            .filter(total / samples > (total.sum() / samples.sum()).over("window_end"))
            .group_by("window_end", house=pl.col("key") // 128)
            .agg(plugs=pl.len())
            .filter(plugs == plugs.max().over("window_end"))
        )

    return Queries(
        f"""WITH plugs AS MATERIALIZED (
                SELECT {BY_KEY.unpack_sql()}, total, samples FROM (
                    SELECT {BY_KEY.pack_sql()}, sum(load) AS total, count(*) AS samples
                    FROM (SELECT *, house * 128 + plug AS key FROM events) GROUP BY cell)),
            means AS (SELECT window_end, sum(total) / sum(samples) AS mean FROM plugs GROUP BY ALL)
            SELECT window_end, key // 128 AS house, count(*) AS plugs FROM plugs JOIN means USING (window_end)
            WHERE total / samples > mean GROUP BY 1, 2
            QUALIFY count(*) = max(count(*)) OVER (PARTITION BY window_end)""",
        polars,
    )


def per_campaign(groups: str, aggregate: pl.Expr) -> Queries:
    """An aggregate of each campaign's views in ten seconds. `groups` computes it from the table `cells`."""
    return Queries(
        f"""WITH cells AS (SELECT {BY_CAMPAIGN.pack_sql()}, value FROM {VIEWS})
            SELECT {BY_CAMPAIGN.unpack_sql()}, result AS value FROM ({groups}) AS groups(cell, result)""",
        lambda tables: views(tables).group_by(BY_CAMPAIGN.pack()).agg(aggregate).select(*BY_CAMPAIGN.unpack(), VALUE),
    )


def runs_of_views(tables: Frames, *columns: str) -> pl.LazyFrame:
    """Each campaign's views as lists in order of time. Grouping keeps that order, and is faster than a sort."""
    return views(tables).group_by("campaign_id").agg(*columns)


def since_last(total: pl.Expr) -> pl.Expr:
    return total - total.shift(fill_value=0)


def count_windows(size: int) -> Queries:
    def polars(tables: Frames) -> pl.LazyFrame:
        row, campaign = pl.col("row"), pl.col("campaign_id")
        return (
            runs_of_views(tables, "value")
            .with_columns(row=pl.int_ranges(VALUE.list.len()))
            .explode("value", "row")
            .with_columns(VALUE.cum_sum())
            .filter((row % size == size - 1) | campaign.ne_missing(campaign.shift(-1)))
            .select(campaign, since_last(VALUE), window_start=row // size * size)
        )

    return Queries(
        f"""SELECT row // {size} * {size} AS window_start, campaign_id, sum(value)::BIGINT AS value
            FROM (SELECT *, row_number() OVER (PARTITION BY campaign_id ORDER BY ts) - 1 AS row FROM {VIEWS})
            GROUP BY ALL""",
        polars,
    )


def sessions(gap: int) -> Queries:
    """`gap` is in microseconds. Rows in one span of that length share a session, so DuckDB sorts only the spans."""

    def polars(tables: Frames) -> pl.LazyFrame:
        starts = pl.col("starts")
        return (
            runs_of_views(tables, "ts", "value")
            .explode("ts", "value")
            .with_row_index("views", offset=1)
            .with_columns(VALUE.cum_sum(), starts=((TIME.diff() > gap) | (pl.col("campaign_id").diff() != 0)))
            .with_columns(starts.fill_null(True))
            .select(
                pl.col("ts", "campaign_id", "views", "value").filter(starts.shift(-1, fill_value=True)),
                window_start=pl.col("ts").filter(starts),
            )
            .select(
                "window_start",
                "campaign_id",
                since_last(pl.col("views", "value")),
                window_end=pl.col("ts") + pl.duration(microseconds=gap),
            )
        )

    return Queries(
        f"""WITH spans AS (
                SELECT campaign_id, min(epoch_us(ts)) AS first, max(epoch_us(ts)) AS last, count(*) AS n,
                    sum(value)::BIGINT AS total
                FROM {VIEWS} GROUP BY campaign_id, epoch_us(ts) // {gap}),
            marked AS (
                SELECT *, if(first - lag(last) OVER w <= {gap}, NULL, first) AS mark
                FROM spans WINDOW w AS (PARTITION BY campaign_id ORDER BY first)),
            named AS (
                SELECT *, max(mark) OVER (PARTITION BY campaign_id ORDER BY first ROWS UNBOUNDED PRECEDING) AS start
                FROM marked)
            SELECT make_timestamp(start) AS window_start, make_timestamp(max(last) + {gap}) AS window_end,
                campaign_id, sum(n)::BIGINT AS views, sum(total)::BIGINT AS value
            FROM named GROUP BY campaign_id, start""",
        polars,
    )


def tolls() -> Queries:
    def polars(tables: Frames) -> pl.LazyFrame:
        vehicle, position, excess = pl.col("vehicle"), pl.col("position"), pl.col("vehicles").cast(pl.Int64) - 50
        keys = ["pane", "highway", "direction", "segment"]
        events = tables["events"].with_columns(pane=TIME // (60 * SECOND), segment=position // 5280)
        minutes = events.group_by(keys).agg(pl.col("speed").sum(), n=pl.len(), vehicles=vehicle.n_unique()).cache()
        slow = (
            pl.concat([minutes.with_columns(pl.col("pane") + later) for later in range(5)])
            .group_by(keys)
            .agg(pl.col("speed", "n").sum())
            .filter(pl.col("speed") / pl.col("n") < 40)
        )
        accidents = (
            events.sort(vehicle, maintain_order=True)
            .filter(vehicle == vehicle.shift(3), *(position == position.shift(back) for back in (1, 2, 3)))
            .group_by(*keys, position)
            .agg(vehicle.n_unique())
            .filter(vehicle >= 2)
        )
        charged = minutes.filter(excess > 0).join(slow, on=keys, how="semi").join(accidents, on=keys, how="anti")
        return charged.select(window_end(pl.col("pane"), 60), *keys[1:], toll=2 * excess * excess)

    return Queries(
        f"""WITH reports AS NOT MATERIALIZED (
                SELECT *, epoch_us(ts) // {60 * SECOND} AS pane, position // 5280 AS segment FROM events),
            minutes AS MATERIALIZED (
                SELECT pane, highway, direction, segment, sum(speed) AS speed, count(*) AS n,
                    count(DISTINCT vehicle) AS vehicles
                FROM reports GROUP BY ALL),
            slow AS (
                SELECT pane + later AS pane, highway, direction, segment FROM minutes, range(5) AS steps(later)
                GROUP BY ALL HAVING sum(speed) / sum(n) < 40),
            stopped AS (
                FROM reports WINDOW w AS (PARTITION BY vehicle ORDER BY ts)
                QUALIFY position = lag(position) OVER w AND position = lag(position, 2) OVER w
                    AND position = lag(position, 3) OVER w),
            accidents AS (
                SELECT pane, highway, direction, segment, position FROM stopped
                GROUP BY ALL HAVING count(DISTINCT vehicle) >= 2)
            SELECT make_timestamp((pane + 1) * {60 * SECOND}) AS window_end, highway, direction, segment,
                2 * (vehicles - 50) * (vehicles - 50) AS toll
            FROM minutes SEMI JOIN slow USING (pane, highway, direction, segment)
            ANTI JOIN accidents USING (pane, highway, direction, segment) WHERE vehicles > 50""",
        polars,
    )


def rolling(size: int) -> dict[str, pl.Expr]:
    return {"total": VALUE.rolling_sum(size, min_samples=1), "least": VALUE.rolling_min(size, min_samples=1)}


def sm(size: int) -> Queries:
    return Queries(None, lambda tables: tables["events"].select(**rolling(size)))


def sm_windows(sizes: list[int]) -> Queries:
    totals = {f"{name}_{size}": result.sum() for size in sizes for name, result in rolling(size).items()}
    return Queries(None, lambda tables: tables["events"].select(**totals))


def hop_sizes(count: int) -> Queries:
    """Only for checking: each pane is added to each of its windows."""
    return Queries(
        f"""WITH panes AS (SELECT epoch_us(ts) // {SECOND} AS pane, key, sum(value) AS total FROM events GROUP BY ALL),
            places AS (SELECT size, unnest(range(size)) AS back FROM range(1, {count + 1}) AS sizes(size))
            SELECT make_timestamp((pane - back) * {SECOND}) AS window_start,
                make_timestamp((pane - back + size) * {SECOND}) AS window_end, key, sum(total)::BIGINT AS value
            FROM panes, places GROUP BY ALL""",
        None,
    )


def sliding_distinct(size: int) -> Queries:
    """Only for checking: a row with no value stands for each window, and its frame holds the window's panes."""
    return Queries(
        f"""WITH panes AS (SELECT epoch_us(ts) // {SECOND} AS pane, site, value FROM events),
            ends AS (SELECT unnest(range(min(pane), max(pane) + {size})) AS pane, site, NULL FROM panes GROUP BY site),
            framed AS (
                SELECT *, count(DISTINCT value) OVER w AS n FROM (FROM panes UNION ALL FROM ends)
                WINDOW w AS (PARTITION BY site ORDER BY pane RANGE {size - 1} PRECEDING))
            SELECT make_timestamp((pane + 1) * {SECOND}) AS window_end, site, n AS value
            FROM framed WHERE value IS NULL AND n > 0""",
        None,
    )


def sliding_percentile(size: int) -> Queries:
    """Only for checking: each row is added to each of its windows."""
    return Queries(
        f"""SELECT make_timestamp((pane + later) * {SECOND}) AS window_end, site, quantile_cont(value, 0.99) AS value
            FROM (SELECT epoch_us(ts) // {SECOND} AS pane, site, value::INT AS value FROM events),
                range(1, {size + 1}) AS steps(later)
            GROUP BY pane + later, site""",
        None,
    )
