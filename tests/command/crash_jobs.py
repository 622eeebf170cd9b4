"""What the crash test runs: seeded inputs, and scripts with every kind of operator and file sink."""

import gzip
import json
from datetime import datetime, timedelta
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

START = datetime(2026, 3, 1)
KINDS = ["buy", "sell", "view"]


def events(rng, count, first_id):
    """Rows over ten minutes. Most are out of order within the watermark's delay, and a few are late or have no time."""
    for number in range(count):
        behind = rng.uniform(20, 90) if rng.random() < 0.005 else rng.uniform(0, 4)
        ts = START + timedelta(milliseconds=round(1000 * (600 * number / count - behind), -1))
        yield {
            "id": first_id + number,
            "ts": None if rng.random() < 0.002 else ts,
            "k": int(200 * rng.random() ** 2),
            "kind": rng.choice(KINDS),
            "v": None if rng.random() < 0.02 else rng.randrange(-100, 1000),
            "price": Decimal(rng.randrange(100_000)).scaleb(-2),
            "note": f"{'a text too long to be inline ' * rng.randrange(2)}{rng.randrange(300)}",
        }


EVENT = """id BIGINT, ts TIMESTAMP, k INT, kind TEXT, v BIGINT, price DECIMAL(9, 2), note TEXT,
    WATERMARK FOR ts AS ts - INTERVAL '5' SECOND"""


SOURCES = f"""
CREATE TABLE a ({EVENT}) WITH (path = '../../a/', format = 'csv', on_error = 'skip', rejects = 'out/rejects.jsonl');
CREATE TABLE b ({EVENT}) WITH (path = '../../b/', format = 'json', on_error = 'skip');
CREATE TABLE c ({EVENT}) WITH (path = '../../c/', format = 'parquet');
CREATE TABLE names (k INT, name TEXT) WITH (path = '../../names.csv');
"""
TEN = "INTERVAL '10' SECOND"
MINUTE = "INTERVAL '1' MINUTE"
BY_KEY = "PARTITION BY k ORDER BY ts"
NEAR = "a.k = b.k AND b.ts BETWEEN a.ts - INTERVAL '1' SECOND AND a.ts + INTERVAL '2' SECOND"

# Each job's queries run together, so one kill hits them all. A query has its result's columns before it. The first
# query of a job goes into partition folders by `kind`.
JOBS = {
    "windows": {
        "tumbling": (
            "kind TEXT, e TIMESTAMP, k INT, n BIGINT, total DECIMAL(38, 2), least TEXT",
            f"""SELECT kind, window_end, k, count(*), sum(price), min(note) FROM TUMBLE(a, ts, {MINUTE})
            GROUP BY kind, window_end, k""",
        ),
        "hopping": (
            "e TIMESTAMP, k INT, total BIGINT, most BIGINT",
            f"SELECT window_end, k, sum(v), max(v) FROM HOP(b, ts, {TEN}, INTERVAL '45' SECOND) GROUP BY window_end, k",
        ),
        "growing": (
            "s TIMESTAMP, e TIMESTAMP, kind TEXT, total BIGINT",
            f"""SELECT window_start, window_end, kind, sum(v) FROM CUMULATE(c, ts, {TEN}, INTERVAL '2' MINUTE)
            GROUP BY window_start, window_end, kind""",
        ),
        "panes_short": (
            "e TIMESTAMP, note TEXT, n BIGINT",
            f"SELECT window_end, note, count(*) FROM TUMBLE(c, ts, {MINUTE}) GROUP BY window_end, note",
        ),
        "panes_long": (
            "e TIMESTAMP, note TEXT, n BIGINT",
            f"""SELECT window_end, note, count(*) FROM HOP(c, ts, {MINUTE}, INTERVAL '3' MINUTE)
            GROUP BY window_end, note""",
        ),
        "window_of_window": (
            "e TIMESTAMP, k INT, most BIGINT",
            f"""SELECT window_end, k, max(n) FROM TUMBLE((
                SELECT window_time AS t, k, count(*) AS n FROM TUMBLE(a, ts, {TEN}) GROUP BY window_time, k
            ), t, {MINUTE}) GROUP BY window_end, k""",
        ),
        "fill": (
            "e TIMESTAMP, k INT, n BIGINT",
            f"SELECT window_end, k, count(*) FROM TUMBLE(b, ts, {TEN}, FILL => {MINUTE}) GROUP BY window_end, k",
        ),
    },
    "groups": {
        "group_by": (
            "kind TEXT, k INT, n BIGINT, total DECIMAL(38, 2), notes BIGINT",
            "SELECT kind, k, count(*), sum(price), count(DISTINCT note) FROM a GROUP BY kind, k",
        ),
        "sessions": (
            "k INT, s TIMESTAMP, e TIMESTAMP, n BIGINT, total BIGINT",
            f"""SELECT k, window_start, window_end, count(*), sum(v) FROM SESSION(a PARTITION BY k, ts, {TEN})
            GROUP BY k, window_start, window_end""",
        ),
        "session_rows": (
            "id BIGINT, s TIMESTAMP, e TIMESTAMP",
            f"SELECT id, window_start, window_end FROM SESSION(b PARTITION BY k, ts, {TEN})",
        ),
        "counted": (
            "k INT, e BIGINT, total BIGINT",
            "SELECT k, window_end, sum(v) FROM COUNT_WINDOW(c PARTITION BY k, 10, 4) GROUP BY k, window_end",
        ),
        "counted_in_turn": (
            "k INT, e BIGINT, total BIGINT, notes BIGINT",
            """SELECT k, window_end, sum(v), count(DISTINCT note) FROM COUNT_WINDOW(c PARTITION BY k, 7)
            GROUP BY k, window_end""",
        ),
        "exact_values": (
            "e TIMESTAMP, kind TEXT, middle DOUBLE, notes BIGINT, usual INT, oldest BIGINT, newest TEXT, best BIGINT",
            f"""SELECT window_end, kind, median(v), count(DISTINCT note), mode(k), first_value(id), last_value(note),
                arg_max(id, v)
            FROM HOP(a, ts, {MINUTE}, INTERVAL '2' MINUTE) GROUP BY window_end, kind""",
        ),
        "sketches": (
            "e TIMESTAMP, ids BIGINT, high DOUBLE",
            """SELECT window_end, approx_count_distinct(id), approx_percentile(v, 0.9)
            FROM TUMBLE(b, ts, INTERVAL '4' MINUTE) GROUP BY window_end""",
        ),
        "lists": (
            "e TIMESTAMP, k INT, kinds TEXT",
            f"SELECT window_end, k, string_agg(kind, '-') FROM TUMBLE(c, ts, {MINUTE}) GROUP BY window_end, k",
        ),
    },
    "frames": {
        "deduplication": (
            "kind TEXT, id BIGINT",
            "SELECT kind, id FROM a QUALIFY row_number() OVER (PARTITION BY kind, note ORDER BY ts) = 1",
        ),
        "rows_frame": (
            "id BIGINT, total BIGINT, previous TEXT",
            f"SELECT id, sum(v) OVER ({BY_KEY} ROWS 5 PRECEDING), lag(note, 2) OVER ({BY_KEY}) FROM a",
        ),
        "lags": (
            "id BIGINT, previous BIGINT, earlier BIGINT, since TIMESTAMP",
            f"SELECT id, lag(v) OVER w, lag(v, 3, 0) OVER w, lag(ts) OVER w FROM a WINDOW w AS ({BY_KEY})",
        ),
        "range_frame": (
            "id BIGINT, total DECIMAL(38, 2), most BIGINT",
            f"""SELECT id, sum(price) OVER w, max(v) OVER w FROM b
            WINDOW w AS ({BY_KEY} RANGE BETWEEN {MINUTE} PRECEDING AND CURRENT ROW)""",
        ),
        "one_key_frame": ("id BIGINT, total BIGINT", "SELECT id, sum(v) OVER (ORDER BY ts ROWS 200 PRECEDING) FROM c"),
        "looks_ahead": ("id BIGINT, following BIGINT", f"SELECT id, lead(id) OVER ({BY_KEY}) FROM c"),
        "window_top": (
            "e TIMESTAMP, id BIGINT",
            f"""SELECT window_end, id FROM TUMBLE(b, ts, {MINUTE})
            QUALIFY row_number() OVER (PARTITION BY window_end, kind ORDER BY k) <= 3""",
        ),
        "top": (
            "k INT, id BIGINT",
            "SELECT k, id FROM c QUALIFY row_number() OVER (PARTITION BY k ORDER BY price DESC) <= 2",
        ),
    },
    "joins": {
        "look_up": ("kind TEXT, id BIGINT, name TEXT", "SELECT kind, id, name FROM a LEFT JOIN names ON a.k = names.k"),
        "window_join": (
            "x BIGINT, y BIGINT",
            """SELECT x.id, y.id
            FROM TUMBLE(a, ts, INTERVAL '2' SECOND) x FULL JOIN TUMBLE(c, ts, INTERVAL '2' SECOND) y
            ON x.window_end = y.window_end AND x.k = y.k""",
        ),
        "interval_inner": ("x BIGINT, y BIGINT, note TEXT", f"SELECT a.id, b.id, b.note FROM a JOIN b ON {NEAR}"),
        "interval_outer": ("x BIGINT, y BIGINT", f"SELECT a.id, b.id FROM a FULL JOIN b ON {NEAR}"),
        "interval_anti": ("x BIGINT", f"SELECT id FROM a WHERE NOT EXISTS (SELECT 1 FROM b WHERE {NEAR})"),
        "asof_join": ("x BIGINT, y BIGINT", "SELECT b.id, c.id FROM b ASOF LEFT JOIN c ON b.k = c.k AND b.ts >= c.ts"),
        "temporal_join": (
            "x BIGINT, y BIGINT",
            "SELECT b.id, c.id FROM b JOIN c FOR SYSTEM_TIME AS OF b.ts ON b.k = c.k",
        ),
    },
    "rows": {
        "filtered": ("kind TEXT, id BIGINT, ts TIMESTAMP, v BIGINT", "SELECT kind, id, ts, v FROM a WHERE v % 3 <> 0"),
        "united": ("id BIGINT, note TEXT", "SELECT id, note FROM b UNION ALL SELECT id, upper(note) FROM c"),
        "sorted": ("id BIGINT, v BIGINT", "SELECT id, v FROM b ORDER BY v"),
        "sorted_top": ("id BIGINT, k INT", "SELECT id, k FROM c ORDER BY k DESC LIMIT 500"),
        "limited": ("id BIGINT", "SELECT id FROM c LIMIT 3000 OFFSET 700"),
        "different": ("k INT, kind TEXT", "SELECT DISTINCT k, kind FROM b"),
        "full_join": ("x BIGINT, y BIGINT", "SELECT b.id, c.id FROM b FULL JOIN c ON b.price = c.price"),
    },
}
SINKS = ["/csv", "/json", "/parquet", "/arrow", ".csv", ".csv.gz", ".parquet"]


def write_inputs(folder, rng, rows):
    def csv_line(row):
        return ",".join("" if value is None else str(value) for value in row.values())

    def json_line(row):
        return json.dumps(row, default=str)

    names = ["a/0.csv", "a/1.csv.gz", "a/2.csv", "b/0.jsonl", "b/1.jsonl.gz", "c/0.parquet", "c/1.parquet"]
    for number, name in enumerate(names):
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = list(events(rng, rows, number * rows))
        if path.suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(content), path, row_group_size=rows // 7)
            continue
        for row in rng.sample(content, 5):
            row["ts"] = "soon"
        lines = [",".join(content[0]), *map(csv_line, content)] if ".csv" in name else map(json_line, content)
        text = "".join(line + "\n" for line in lines).encode()
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    (folder / "names.csv").write_text("k,name\n" + "".join(f"{k},name {k}\n" for k in range(0, 200, 2)))


def files_script(queries, rng):
    tables, inserts = [], []
    sinks = ["/" + rng.choice(["csv", "json", "parquet"]), *rng.sample(SINKS, len(SINKS))]
    for (name, (columns, query)), sink in zip(queries.items(), sinks, strict=False):
        options = f"path = 'out/{name}{sink}'"
        if sink.startswith("/"):
            rolling = ["", "", ", 'sink.rolling-policy.file-size' = '8KB'"]
            if sink in ("/csv", "/json"):
                rolling.append(", 'sink.rolling-policy.rollover-interval' = '100 milliseconds'")
            options = f"path = 'out/{name}/', format = '{sink[1:]}'{rng.choice(rolling)}"
        partitions = "" if tables else "PARTITIONED BY (kind)"
        tables.append(f"CREATE TABLE {name} ({columns}) {partitions} WITH ({options});\n")
        inserts.append(f"INSERT INTO {name} {query};\n")
    together = rng.choice(["{}", "EXECUTE STATEMENT SET BEGIN\n{}END;\n"]).format("".join(inserts))
    # A second statement, so that some restarts find the first one finished.
    return SOURCES + "".join(tables) + together + "COPY (SELECT id, price FROM c) TO 'out/copied.csv';\n"
