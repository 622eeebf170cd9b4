"""Many groups by hashed and dictionary-encoded keys, and the aggregates that keep a group's first row."""

import pyarrow.parquet as pq
import pytest

STRATEGIES = [["--threads=1"], ["--threads=3"]] + [
    ["--threads=3", f"--set=grouping={strategy}"] for strategy in ["local", "partitioned", "shared"]
]


@pytest.mark.parametrize("keys", ["name", "wide, flag", "name, other, wide % 3"])
def test_hashed_groups_outgrow_their_table_and_its_room_for_text(reference, keys):
    reference.table(
        "t",
        """SELECT id, sometimes(id, 1, CASE WHEN n % 5000 = 9 THEN repeat('long', 40000) || n ELSE word(n) END) AS name,
            repeat('z', n % 50) AS other, sometimes(id, 2, n * 1000000007) AS wide, sometimes(id, 3, n % 2 = 0) AS flag
        FROM (SELECT range AS id, CASE WHEN range % 4 = 0 THEN range % 3 ELSE pick(range, 1, 20000) END AS n
            FROM range(50000))""",
        options="DICTIONARY_SIZE_LIMIT 0",
    )
    reference.check(f"SELECT {keys}, count(*), sum(id), min(id), max(other) FROM t GROUP BY ALL", settings=STRATEGIES)


def test_a_hashed_group_with_many_aggregates_starts_blank(reference):
    reference.table("t", "SELECT word(pick(range, 1, 3000)) AS k, sometimes(range, 2, range) AS v FROM range(9000)")
    aggregates = ", ".join(f"{name}(v + {n}) AS {name}{n}" for name in ["min", "max", "sum"] for n in range(12))
    reference.check(f"SELECT k, {aggregates} FROM t GROUP BY k")


@pytest.mark.parametrize("keys", ["name", "kind, small, name"])
def test_groups_by_text_whose_dictionary_changes_with_each_row_group(reference, tmp_path, keys):
    reference.table(
        "t",
        """SELECT range AS id, sometimes(range, 1, word(range // 5000 * 300 + pick(range, 1, 900))) AS name,
            word(pick(range, 2, 4)) AS kind, range % 3 AS small FROM range(60000)""",
    )
    # PyArrow gives up on a dictionary that outgrows its page, so some row groups change to plain text midway.
    rows = pq.read_table(tmp_path / "t.parquet")
    for page_bytes in [1 << 20, 24_000]:
        pq.write_table(rows, tmp_path / "t.parquet", row_group_size=10_000, dictionary_pagesize_limit=page_bytes)
        reference.check(f"SELECT {keys}, count(*), sum(id) FROM t GROUP BY ALL", settings=STRATEGIES)


def test_groups_by_the_text_of_a_joined_table(reference):
    reference.table("names", "SELECT range AS n, sometimes(range, 1, word(range)) AS name FROM range(9000)")
    reference.table("t", "SELECT range AS id, pick(range, 1, 10000) AS n FROM range(100000)")
    query = "SELECT name, count(*), sum(id) FROM t LEFT JOIN names USING (n) GROUP BY name"
    reference.check(query, settings=STRATEGIES)


# Each has few values, so that rows tie.
ORDERS = {
    "bigint": "[-9223372036854775807, -1, 0, 1, 9223372036854775807][n % 5 + 1]",
    "smallint": "(n - 20)::SMALLINT",
    "double": "['-inf', '-2.5', '-1e-300', '0', '1.5', 'inf', 'NaN'][n % 7 + 1]::DOUBLE",
    "float": "((n - 20) / 4)::FLOAT",
    "short decimal": "((n - 20) / 4)::DECIMAL(9, 2)",
    "long decimal": "((n - 20)::HUGEINT * 4611686018427387904)::DECIMAL(38, 0)",
    "text": "word(n)",
    "date": "DATE '1970-01-20' - n::INT",
    "boolean": "n % 2 = 0",
}


@pytest.mark.parametrize("kind", ORDERS)
def test_the_first_and_last_rows_by_each_type(reference, kind):
    reference.table(
        "t",
        f"""SELECT id, pick(id, 1, 1 + pick(id, 2, 1500)) AS k, sometimes(id, 3, {ORDERS[kind]}) AS x,
            sometimes(id, 4, word(id)) AS name
        FROM (SELECT range AS id, pick(range, 5, 40) AS n FROM range(12000))""",
    )
    reference.check(
        """SELECT k, arg_min(id, x), arg_max(id, x), first_value(name ORDER BY x DESC NULLS LAST, id),
            last_value(name ORDER BY x NULLS FIRST, id DESC), first_value(x ORDER BY name NULLS LAST, id)
        FROM t GROUP BY k""",
        "--set=batch_rows=1000",
        model="""SELECT k, first(id ORDER BY x, id) FILTER (x IS NOT NULL),
            first(id ORDER BY x DESC, id) FILTER (x IS NOT NULL),
            first(name ORDER BY x DESC NULLS LAST, id) FILTER (name IS NOT NULL),
            last(name ORDER BY x NULLS FIRST, id DESC) FILTER (name IS NOT NULL),
            first(x ORDER BY name NULLS LAST, id) FILTER (x IS NOT NULL)
        FROM t GROUP BY k""",
    )


@pytest.mark.parametrize("key", ["NULL", "k", "word"])
def test_the_first_and_last_rows_in_input_order(reference, key):
    reference.table(
        "t",
        """SELECT range AS id, pick(range, 1, 700) AS k, word(pick(range, 2, 5000)) AS word, range % 4 AS divisor,
            sometimes(range, 3, repeat(word(range), range % 9)) AS name FROM range(20000)""",
    )
    ending = "FROM t" if key == "NULL" else f"FROM t GROUP BY {key}"
    reference.check(
        f"""SELECT first_value(name), last_value(name), last_value(name) RESPECT NULLS,
            last_value(1000 / divisor) FILTER (WHERE divisor <> 0), first_value(name) FILTER (WHERE id < 0), count(*)
        {ending}""",
        "--set=batch_rows=1000",
        model=f"""SELECT first(name ORDER BY id) FILTER (name IS NOT NULL),
            last(name ORDER BY id) FILTER (name IS NOT NULL), last(name ORDER BY id),
            last(1000 // nullif(divisor, 0) ORDER BY id) FILTER (divisor <> 0), NULL::TEXT, count(*)
        {ending}""",
        settings=STRATEGIES,
    )


def test_first_rows_that_spill(reference):
    reference.table("t", "SELECT range AS id, pick(range, 1, 60000) AS k, word(range) AS name FROM range(100000)")
    query = "SELECT k, arg_max(name, id), arg_min(id, name) FROM t GROUP BY k"
    reference.check(query, "--set=memory_limit=8MB")
    assert "spilled" in reference.plan(f"EXPLAIN ANALYZE {query}", "--set=memory_limit=8MB", "--threads=3")


def test_calendar_fields_of_days_that_come_in_any_order(reference):
    time = "TIMESTAMP '1965-01-01' + to_minutes(pick(range, 1, 9000) * 1024 * 60 // 43)"
    reference.table("t", f"SELECT range AS id, sometimes(range, 2, {time}) AS ts FROM range(30000)")
    units = ", ".join(f"date_trunc('{unit}', ts)::TIMESTAMP AS {unit}_start" for unit in ["week", "month", "quarter"])
    reference.check(f"SELECT id, year(ts), month(ts), day(ts::DATE), week(ts), date_part('doy', ts), {units} FROM t")


def test_doubles_become_the_decimals_that_they_are_printed_as(reference):
    value = "(pick(range, 1, 2000000) - 1000000) * 10 ** (pick(range, 2, 18) - 6)"
    reference.table("t", f"SELECT x, x::TEXT AS text FROM (SELECT round({value}, 5) AS x FROM range(30000))")
    differs = " OR ".join(f"x::DECIMAL(38, {scale}) <> text::DECIMAL(38, {scale})" for scale in [0, 2, 5, 16])
    reference.check(f"SELECT count(*) FILTER (WHERE {differs}), count(*) FROM t", model="SELECT 0, 30000")


@pytest.mark.parametrize("keys", ["name", "name, small", "day, small, wide", "nothing, name", "small, huge"])
def test_medians_by_keys_in_small_ranges(reference, keys):
    reference.table(
        "t",
        """SELECT pick(id, 1, 1000) AS v, sometimes(id, 2, word(pick(id, 2, 9))) AS name, NULL::INT AS nothing,
            sometimes(id, 3, pick(id, 3, 5) - 2)::SMALLINT AS small, DATE '2026-01-01' + (id // 5000)::INT AS day,
            9223372036854775807 - pick(id, 4, 3) AS wide, (pick(id, 5, 3) - 1) * 9223372036854775807 AS huge
        FROM (SELECT range AS id FROM range(30000))""",
    )
    reference.check(f"SELECT {keys}, median(v), count(*) FROM t GROUP BY {keys}")
