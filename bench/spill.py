"""Gigabytes of state under a low memory_limit, against the same query with none, by the command."""

import statistics
from collections.abc import Iterator
from functools import partial

from check import Failure
from data import connect
from harness import Benchmark, Row, Run, command, mb
from workloads import script

PLAIN = "count(*) + sum(value) + max(value) - min(value) AS value"
# The rows of each view's generators, and the view in DuckDB.
VIEWS = {
    "groups": (35_000_000, f"SELECT key, {PLAIN} FROM events GROUP BY key"),
    "medians": (200_000_000, "SELECT id % 100000 AS key, (2 * median(value))::BIGINT AS value FROM events GROUP BY 1"),
    "sliding": (
        220_000_000,
        """WITH panes AS (
            SELECT epoch_us(ts) // 1000000 AS second, id % 200000 AS key, count(*) + sum(value) AS total,
                max(value) AS most, min(value) AS least FROM events GROUP BY ALL),
        grid AS (
            SELECT * FROM (SELECT DISTINCT key FROM panes),
                (SELECT unnest(range(min(second), max(second) + 200)) AS second FROM panes))
        SELECT key, sum(total) OVER w + max(most) OVER w - min(least) OVER w AS value
        FROM grid LEFT JOIN panes USING (key, second)
        WINDOW w AS (PARTITION BY key ORDER BY second ROWS 199 PRECEDING) QUALIFY count(total) OVER w > 0""",
    ),
    "joined": (42_000_000, "SELECT id AS key, a.value + b.value AS value FROM events a JOIN others b USING (id)"),
}
# Any wrong, lost or doubled row changes one of these.
DIGEST = "SELECT count(*), sum(value), sum(key % 1000003 * (value % 1009) % 1000003) FROM"


def spill(view: str, run: Run) -> Iterator[Row]:
    usual_rows, twin = VIEWS[view]
    rows, setup, limit = run.scaled(usual_rows), script("spill"), f"{max(8, run.scaled(256))}MB"
    sql = f"{setup} {DIGEST} {view}"
    rounds = [[command(sql, rows), command(sql, rows, "--set", f"memory_limit={limit}")] for _ in range(run.runs)]
    with connect() as database:
        database.execute(f"SET memory_limit = '9GB'; SET temp_directory = '{run.folder}'")
        for table in ["events", "others"] if "others" in twin else ["events"]:
            command(f"{setup} COPY {table} TO '{run.folder / table}.parquet'", rows)
            database.execute(f"CREATE VIEW {table} AS FROM '{run.folder / table}.parquet'")
        wanted = ",".join(map(str, database.sql(f"{DIGEST} ({twin})").fetchall()[0]))
    if wrong := [lines for pair in rounds for _, _, lines in pair if lines[1:] != [wanted]]:
        raise Failure(f"the digest is {wrong[0]}, and should be {wanted}")
    free, limited = (statistics.median(pair[at][0] for pair in rounds) for at in (0, 1))
    peaks = [mb(max(pair[at][1] for pair in rounds)) for at in (0, 1)]
    yield Row(
        f"With no memory_limit, and with '{limit}'.",
        {"state": view, "rows": f"{rows:,}", "resident with none": peaks[0], "resident": peaks[1]}
        | {"seconds with none": f"{free:.1f}", "seconds": f"{limited:.1f}", "slower": f"{limited / free:.2f}x"},
    )


BENCHMARKS: dict[str, Benchmark] = {f"spill/{view}": partial(spill, view) for view in VIEWS}
