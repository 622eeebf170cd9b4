"""Every workload: its SQL, its input, and the same query in the peers."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

import queries
from panes import Panes
from queries import VALUE, Queries

THREADS = 2


@dataclass(frozen=True)
class Workload:
    # Variants of one workload are named like `sm/32`.
    name: str
    sql: str
    # The rows of each generator: enough for a gigabyte of the columns that the query reads.
    rows: int
    queries: Queries
    # The tables to hold in memory, with their columns.
    tables: dict[str, str] = field(default_factory=lambda: {"events": "*"})
    # If set, `events` is a file of this format.
    file_format: str | None = None
    peer_threads: int = THREADS
    # Whether the peers are timed, or only check the result.
    peers_race: bool = True
    # Another workload whose cost for a row this one's is compared with.
    against: str | None = None


def script(name: str) -> str:
    return (Path(__file__).parent / "workloads" / f"{name}.sql").read_text()


def from_file(name: str, rows: int, peers: Queries, **tables: str) -> Workload:
    return Workload(name, script(name), rows, peers, {"events": "*"} | tables)


def variant(name: str, file: str, old: str, new: str, rows: int, peers: Queries) -> Workload:
    """A file's workload, with one text in its query replaced."""
    setup, query = split(script(file))
    assert old in query, f"{file}.sql has no {old}"
    return Workload(name, f"{setup}{query.replace(old, new)};\n", rows, peers)


def split(sql: str) -> tuple[str, str]:
    """All but the last statement, and the last without its semicolon."""
    setup, query, _ = sql.rsplit(";", 2)
    return f"{setup};", query


def plain(*columns: str) -> dict[str, tuple[str, int]]:
    return {column: (column, 1) for column in columns}


def windows() -> list[Workload]:
    segment = plain("highway", "direction") | {"segment": ("position", 5280)}
    trips = {"trips": "count", "miles": "avg"}
    described = [
        ("nyt", 45, Panes(2, 2, plain("region"), trips, "distance", {"vendor": "VTS"}, exceeds={"distance": 5})),
        ("cm1", 54, Panes(1, 60, plain("category"), {"cpu": "sum"}, "cpu")),
        ("cm2", 40, Panes(1, 60, plain("job"), {"cpu": "avg"}, "cpu", {"event_type": 3})),
        ("sg1", 68, Panes(1, 3600, {}, {"load": "avg"}, "load")),
        ("sg2", 40, Panes(1, 128, plain("plug", "household", "house"), {"load": "avg"}, "load")),
        ("lrb1", 45, Panes(1, 300, segment, {"speed": "avg"}, "speed", mean_below=40)),
        ("lrb2", 40, Panes(1, 30, plain("vehicle") | segment, {"reports": "count"})),
    ]
    return [from_file(name, millions * 1_000_000, panes.queries()) for name, millions, panes in described]


def ysb() -> list[Workload]:
    panes = Panes(10, 10, plain("campaign_id"), {"views": "count"}, equals={"event_type": "view"}, looks_up_ads=True)
    in_memory = from_file("ysb", 54_000_000, panes.queries(), events="ts, ad_id, event_type", ads="*")

    def with_ids(name: str, rows: int, spread: str) -> Workload:
        setup, query = split(re.sub(r"TABLE (events|ads)", r"TABLE numbered_\1", in_memory.sql))
        setup += f"\nCREATE VIEW events AS SELECT ts, {spread} AS ad_id, event_type FROM numbered_events;"
        setup += f"\nCREATE VIEW ads AS SELECT {spread} AS ad_id, campaign_id FROM numbered_ads;"
        return replace(in_memory, name=name, sql=f"{setup}{query};\n", rows=rows)

    late = in_memory.sql.replace("'0 seconds'", "'5 seconds'")
    late = late.replace("'fields.user_id", "'fields.ts.max-past' = '5 seconds', 'fields.user_id")
    variants = [
        with_ids("ysb-sparse", 54_000_000, "ad_id * 2654435761 % 4294967311 * 1000000007"),
        with_ids("ysb-text", 22_000_000, "md5(CAST(ad_id AS TEXT))"),
        replace(in_memory, name="ysb-disorder", sql=late),
    ]
    return [in_memory, *variants] + [
        replace(in_memory, name=f"ysb-{kind}", rows=rows, tables={"ads": "*"}, file_format=kind)
        for kind, rows in {"parquet": 54_000_000, "csv": 20_000_000, "json": 10_000_000}.items()
    ]


def streambox() -> list[Workload]:
    uniques = queries.per_key("count(DISTINCT value)", VALUE, VALUE.list.n_unique().alias("uniques"))
    return [
        from_file("top-k", 50_000_000, queries.top_k()),
        from_file("sum", 50_000_000, queries.per_key("sum(value)::BIGINT", VALUE.sum())),
        from_file("median", 50_000_000, queries.per_key("median(value::DOUBLE)", VALUE.median())),
        from_file("avg", 50_000_000, queries.per_key("avg(value)", VALUE.mean())),
        from_file("avg-all", 70_000_000, queries.avg_all(), events="ts, value"),
        from_file("unique", 50_000_000, uniques),
        from_file("temporal-join", 30_000_000, queries.temporal_join(), others="*"),
        from_file("windowed-filter", 30_000_000, queries.windowed_filter(), events="ts, value", others="*"),
        from_file("power-grid", 40_000_000, queries.power_grid()),
    ]


def kinds() -> list[Workload]:
    rows = 40_000_000
    # Of several modes DuckDB's function gives any, and so cannot be compared.
    least_mode = """SELECT cell, arg_min(value, value - (n << 32))
        FROM (SELECT cell, value, count(*) AS n FROM cells GROUP BY ALL) GROUP BY cell"""
    aggregates = {
        "stddev": queries.per_campaign("SELECT cell, stddev(value) FROM cells GROUP BY cell", VALUE.std()),
        "median": queries.per_campaign("SELECT cell, median(value) FROM cells GROUP BY cell", VALUE.median()),
        "mode": queries.per_campaign(least_mode, VALUE.mode().min()),
    }

    def overlap(size: int) -> Workload:
        panes = Panes(1, size, plain("campaign_id"), {"value": "sum"}, "value", {"event_type": "view"})
        return variant(f"kinds/overlap-{size}", "kinds-overlap", "10 seconds", f"{size} seconds", rows, panes.queries())

    def count(size: int) -> Workload:
        return variant(f"kinds/count-{size}", "kinds-count", "100", str(size), rows, queries.count_windows(size))

    return [
        *(
            variant(f"kinds/{name}", "kinds-aggregate", "stddev", name, rows, peers)
            for name, peers in aggregates.items()
        ),
        *map(overlap, [1, 10, 100]),
        *map(count, [1, 100, 100_000]),
        from_file("sessions", rows, queries.sessions(700_000)),
    ]


def holistic(name: str, aggregate: str, size: int, check: Queries) -> Workload:
    """An aggregate that needs all of a window's values, at an overlap of `size`. Its check is slow, so rows are few."""
    setup, query = split(script("kinds-holistic"))
    query = query.replace("count(DISTINCT value)", aggregate).replace("100 seconds", f"{size} seconds")
    return Workload(
        f"kinds/{name}-{size}",
        f"{setup}{query};\n",
        4_000_000,
        check,
        peers_race=False,
        against=f"kinds/{name}-1" if size > 1 else None,
    )


def sm(size: int) -> Workload:
    workload = variant(f"sm/{size}", "sm", "1023", str(size - 1), 68_000_000, queries.sm(size))
    return replace(workload, peer_threads=1, against="sm/1024" if size > 1 << 20 else None)


def sm_windows(count: int) -> Workload:
    """sm with sizes evenly spaced up to 128 K, and each result summed. The work is per window, so rows are few."""
    sizes = [(1 << 17) * step // count for step in range(1, count + 1)]
    results = {
        f"{name}_{size}": f"{function}(value) OVER (ORDER BY ts ROWS BETWEEN {size - 1} PRECEDING AND CURRENT ROW)"
        for size in sizes
        for name, function in [("total", "sum"), ("least", "min")]
    }
    outer = ", ".join(f"sum({name}) AS {name}" for name in results)
    inner = ",\n".join(f"{result} AS {name}" for name, result in results.items())
    sql = f"{split(script('sm'))[0]}\nSELECT {outer} FROM (SELECT\n{inner}\nFROM events);\n"
    return Workload(f"sm-windows/{count}", sql, 4_000_000, queries.sm_windows(sizes), peer_threads=1)


def hop_sizes() -> list[Workload]:
    setup, query = split(script("hop-sizes"))

    def united(name: str, count: int, rows: int, setting: str = "", against: str | None = None) -> Workload:
        branches = "\nUNION ALL".join(query.replace("1 seconds", f"{size} seconds") for size in range(1, count + 1))
        sql = f"{setting}{setup}{branches};\n"
        return Workload(f"hop-sizes/{name}", sql, rows, queries.hop_sizes(count), peers_race=False, against=against)

    return [
        united("1", 1, 300_000_000),
        united("100", 100, 300_000_000, against="hop-sizes/1"),
        united("100-unshared", 100, 10_000_000, "SET share_state = false;\n", against="hop-sizes/1"),
    ]


WORKLOADS = {
    workload.name: workload
    for workload in [
        *ysb(),
        *windows(),
        from_file("lrb-tolls", 36_000_000, queries.tolls()),
        *streambox(),
        *kinds(),
        *(holistic("distinct", "count(DISTINCT value)", size, queries.sliding_distinct(size)) for size in (1, 100)),
        *(
            holistic("percentile", "quantile_cont(value, 0.99)", size, queries.sliding_percentile(size))
            for size in (1, 100)
        ),
        *map(sm, [1, 32, 1024, 32_768, 4_194_304]),
        *map(sm_windows, [1, 10, 100]),
        *hop_sizes(),
    ]
}
