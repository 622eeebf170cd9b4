"""Windows that overlap, and long frames. DuckDB gives the answers, from a copy of each row for each of its windows."""

import signal
from collections import Counter

import pyarrow as pa
import pytest

START = "TIMESTAMP '2026-01-01'"
SETTINGS = [["--threads=1", "--set=batch_rows=300"], ["--threads=3"]]
PLAIN = "count(*), sum(v), min(v), max(name), sum(v / 4.0)::DOUBLE"
DISTINCT = "count(DISTINCT v), count(DISTINCT name), count(DISTINCT v % 7) FILTER (WHERE v > 0), sum(v)"
PERCENTILES = "median(v), quantile_cont(v, 0.25), quantile_disc(v, 0.9), quantile_disc(name, 0.5), count(DISTINCT name)"


def make_events(reference, rows=6000, seconds=300, key="pick(id, 1, 1 + pick(id, 2, 12))", disorder=1, delay=0):
    """Makes `t`, whose times have a long gap. A row is behind its place by less than `disorder` seconds."""
    reference.table(
        "t",
        f"""SELECT id, second, {START} + to_seconds(second) AS ts, sometimes(id, 1, {key}) AS k,
            sometimes(id, 3, pick(id, 3, 200) - 100 + second) AS v,
            sometimes(id, 4, word(pick(id, 4, 1 + pick(id, 5, 400)))) AS name
        FROM (SELECT range AS id, 1000 + range * {seconds} // {rows} + (range > {rows} * 0.7)::INT * 90
            - (range > {rows} * 0.1)::INT * pick(range, 6, {disorder}) AS second FROM range({rows}))""",
        watermark_delay=f"{delay} seconds",
    )


def windowed(function, slide, size, aggregates, delay=0):
    """Returns a query of `t` by window and key, and its model. Lengths are in seconds, and divide a day."""
    lengths = ", ".join(f"INTERVAL '{length} seconds'" for length in ([size] if slide == size else [slide, size]))
    query = f"SELECT window_end, k, {aggregates} FROM {function}(t, ts, {lengths}) GROUP BY window_start, window_end, k"
    if function == "CUMULATE":
        ends = f"range(second // {slide} * {slide} + {slide}, second // {size} * {size} + {size} + 1, {slide})"
    else:
        ends = f"range(second // {slide} * {slide} + {size}, second, -{slide})"
    model = f"""SELECT {START} + to_seconds(last), k, {aggregates}
        FROM (SELECT *, unnest({ends}) AS last FROM (SELECT *, max(second) OVER (ORDER BY id) AS latest FROM t))
        WHERE last > latest - {delay} GROUP BY last, k"""
    return query, model


def check_windows(reference, *window, delay=0, settings=SETTINGS):
    query, model = windowed(*window, delay)
    reference.check(query, model=model, settings=settings)


@pytest.mark.parametrize("disorder", [1, 50], ids=["in order", "with late rows"])
@pytest.mark.parametrize(
    ("function", "slide", "size", "aggregates"),
    [
        *(pytest.param("HOP", 1, size, PLAIN, id=f"flip of {size} panes") for size in [15, 17, 33, 60]),
        pytest.param("HOP", 3, 64, PLAIN, id="flip with a size that is no multiple"),
        pytest.param("HOP", 10, 20, DISTINCT, id="distinct in 2 panes"),
        pytest.param("HOP", 2, 41, DISTINCT, id="distinct in many panes"),
        pytest.param("CUMULATE", 5, 60, DISTINCT, id="distinct in cumulating windows"),
        pytest.param("TUMBLE", 100, 100, DISTINCT, id="distinct in one pane"),
        pytest.param("HOP", 10, 40, PERCENTILES, id="percentiles in 4 panes"),
        pytest.param("HOP", 3, 60, PERCENTILES, id="percentiles in many panes"),
        pytest.param("CUMULATE", 5, 60, PERCENTILES, id="percentiles in cumulating windows"),
    ],
)
def test_overlapping_windows(reference, function, slide, size, aggregates, disorder):
    make_events(reference, disorder=disorder, delay=5)
    check_windows(reference, function, slide, size, aggregates, delay=5)


@pytest.mark.parametrize("aggregates", [DISTINCT, "median(v), count(DISTINCT name)"])
def test_keys_that_die_are_forgotten_while_others_slide(reference, aggregates):
    make_events(reference, rows=20_000, seconds=600, key="CASE WHEN id % 4 = 0 THEN id % 3 ELSE id END")
    check_windows(reference, "HOP", 1, 18, aggregates)


def test_panes_spill_during_a_flip(reference):
    make_events(reference, rows=120_000, seconds=60, key="pick(id, 1, 3000)")
    window = ("HOP", 2, 40, "sum(v), max(name), count(DISTINCT v % 3)")
    low = ["--threads=2", "--set=memory_limit=6MB"]
    check_windows(reference, *window, settings=[low])
    assert "spilled" in reference.plan(f"EXPLAIN ANALYZE {windowed(*window)[0]}", *low)


@pytest.mark.parametrize("aggregates", [f"{PLAIN}, {DISTINCT}", PERCENTILES], ids=["stacks", "percentiles"])
def test_a_query_resumes_at_any_point_of_a_flip(tailrace, reference, write, tmp_path, aggregates):
    make_events(reference, rows=3000, seconds=150)
    query, model = windowed("HOP", 1, 40, aggregates)
    names = ", ".join(f"c{at}" for at in range(len(reference.duckdb.sql(model).columns)))
    script = f"""CREATE TABLE t (ts TIMESTAMP, k BIGINT, v BIGINT, name TEXT, WATERMARK FOR ts AS ts)
        WITH (path = 'in.jsonl', follow = true);
        COPY (SELECT * FROM ({query}) AS windows ({names})) TO 'out/' (FORMAT parquet)"""

    def has_closed(second):
        if not list(tmp_path.glob("out/part-*")):
            return False
        latest = f"SELECT max(c0) >= {START} + to_seconds({second}) FROM 'out/part-*.parquet'"
        return reference.duckdb.execute(latest).fetchone()[0]

    first = 0
    for turn, last in enumerate([1025, 1047, 1068, 1081, 1099, 1235]):
        rows = f"SELECT to_json(t) FROM t WHERE second BETWEEN {first} AND {last}"
        write("in.jsonl", "".join(f"{line}\n" for (line,) in reference.duckdb.execute(rows).fetchall()))
        threads = f"--threads={1 + turn % 3}"
        run = tailrace.start(script, "--state=state", "--set=checkpoint_interval=20 milliseconds", threads)
        run.until(lambda last=last: has_closed(last))
        run.finish(signal.SIGTERM)
        first = last + 1
    closed = f"(FROM ({model}) AS windows ({names}) WHERE c0 <= {START} + to_seconds({last}))"
    reference.compare("'out/part-*.parquet'", closed)


def check_together(reference, aggregates):
    """Checks three kinds of windows in one statement, each with its own two aggregates. Returns the plan."""
    windows = [("TUMBLE", 10, 10), ("HOP", 5, 100), ("CUMULATE", 10, 60)]
    pairs = [windowed(*window, own, delay=5) for window, own in zip(windows, aggregates, strict=True)]
    query, model = (
        " UNION ALL ".join(f"SELECT {number} AS number, * FROM ({part})" for number, part in enumerate(parts))
        for parts in zip(*pairs, strict=True)
    )
    reference.check(query, model=model, settings=SETTINGS)
    return reference.plan(f"EXPLAIN {query}")


@pytest.mark.parametrize(
    "aggregates",
    [
        ["sum(v), count(*)", "max(v), sum(v)", "min(v), min(id)"],
        ["max(v), min(name)", "count(name), max(name)", "count(v), min(name)"],
        ["count(DISTINCT name), count(*)", "quantile_disc(v, 0.5), count(DISTINCT v)", "count(*), count(DISTINCT v)"],
    ],
    ids=["numbers", "text", "holistic"],
)
def test_windows_with_different_aggregates_share_their_panes(reference, aggregates):
    make_events(reference, disorder=30, delay=5)
    assert "shared by operators 1, 2, 3" in check_together(reference, aggregates)


def test_an_aggregate_that_fails_costs_another_window_no_row(reference):
    make_events(reference)
    counts, model = windowed("HOP", 5, 20, "count(*)")
    ratios, _ = windowed("TUMBLE", 10, 10, "sum(100 / (id % 2))")
    reference.check(
        f"SELECT * FROM ({counts} UNION ALL SELECT * FROM ({ratios}) AS ratios (e, k, total) WHERE total < 0)",
        "--set=on_error=skip",
        model=model,
    )


def over(functions, frames, partition=""):
    """Returns a query of `t` with each function over each number of preceding rows, and its model."""
    calls = [
        f"{function} OVER ({partition} ORDER BY {{0}} ROWS {frame} PRECEDING)"
        for function in functions
        for frame in frames
    ]
    query = "SELECT id, " + ", ".join(f"{call} AS c{at}" for at, call in enumerate(calls)) + " FROM t"
    return query.format("ts"), query.format("id")


@pytest.mark.parametrize(
    "frames",
    [[0, 1, 7, 15, 16, 1023, 1024], [1025, 2047, 2048, 5000, 40_000], [3, 3000], [1500, 33_000, 2_000_000]],
    ids=["short", "long", "one long", "longer than the input"],
)
def test_frames_of_several_sizes_in_one_query(reference, frames):
    # Workers take 32,768 rows in turn, and a frame is long from 1,026 rows.
    make_events(reference, rows=70_000, seconds=5000)
    query, model = over(["sum(v)", "min(v)", "count(*)"], frames)
    reference.check(query, model=model, settings=SETTINGS)


def test_long_frames_of_text_and_floats(reference):
    make_events(reference, rows=40_000, seconds=5000)
    query, model = over(["max(name)", "sum(v::DOUBLE / 4)", "max(v) FILTER (WHERE id % 3000 = 0)"], [20, 1100, 2500])
    reference.check(query, model=model, settings=SETTINGS)


@pytest.mark.parametrize("partition", ["", "PARTITION BY id % 2"])
@pytest.mark.parametrize("frame", [5, 1500, "UNBOUNDED"])
def test_running_percentiles_and_distinct_counts(reference, frame, partition):
    # Sorted values are kept in blocks of up to 512. The values rise, so that the first blocks empty.
    make_events(reference, rows=7000, seconds=2000)
    functions = ["median(v)", "quantile_disc(v, 0.9)", "quantile_disc(name, 0.5)", "count(DISTINCT v)"]
    query, model = over(functions, [frame], partition)
    reference.check(query, model=model, settings=SETTINGS)


@pytest.mark.parametrize("column", ["v", "name"])
@pytest.mark.parametrize("frame", [3, 700, 10_000])
def test_a_running_mode_is_the_least_of_the_most_frequent_values(reference, frame, column):
    make_events(reference, rows=2500, seconds=600)
    values = [value for (value,) in reference.duckdb.execute(f"SELECT {column} FROM t").fetchall()]
    counts = Counter()
    modes = []
    for at, value in enumerate(values):
        counts[value] += 1
        if at > frame:
            counts[values[at - frame - 1]] -= 1
        ranked = ((-count, value) for value, count in counts.items() if count and value is not None)
        modes.append(min(ranked, default=(0, None))[1])
    reference.duckdb.register("modes", pa.table({"id": range(len(modes)), "mode": modes}))
    reference.check(over([f"mode({column})"], [frame])[0], model="FROM modes", settings=SETTINGS)


@pytest.mark.parametrize("value", ["v", "name"])
def test_a_distinct_count_with_no_key_adds_up_slices_of_the_values(reference, value):
    make_events(reference, rows=510_000, seconds=12)
    aggregates = f"""count(DISTINCT {value}), count(*), sum(v), avg(v), sum(v / 4.0)::DOUBLE, max(name),
        min(name) FILTER (WHERE id = 77), min(v::DOUBLE) FILTER (WHERE id % 100000 = 5), count(k)"""
    by_key = [windowed(*window, aggregates, delay=0) for window in [("HOP", 4, 8), ("CUMULATE", 5, 10)]]
    windows = [[sql.replace(", k,", ",").removesuffix(", k") for sql in pair] for pair in by_key]
    for query, model in [*windows, (f"SELECT {aggregates} FROM t", None)]:
        assert "slice_of" in reference.plan(f"EXPLAIN {query}")
        reference.check(query, model=model, settings=[["--threads=3"]])
    reference.check(f"SELECT {aggregates} FROM t WHERE id::TEXT || name = 'none' OR id + 0 < 0")
