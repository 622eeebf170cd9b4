"""The optimiser's choices, on tables large enough to call for them. DuckDB gives the answers."""

import itertools
import random

import duckdb
import pytest

TABLES = {
    "regions": "SELECT range AS r, 'region ' || range AS r_name FROM range(5)",
    "users": """SELECT range * 7 AS u, range % 5 AS u_r, 'user ' || range AS u_name, (hash(range) % 100)::INT AS age
        FROM range(9000)""",
    "items": """SELECT range AS i, 'kind ' || range % 40 AS kind, (range % 90 / 4)::DECIMAL(9, 2) AS price
        FROM range(800)""",
    "sales": """SELECT range AS s, (hash(range) % 9100 * 7)::BIGINT AS s_u,
        nullif(hash(range + 1) % 820, 3)::INT AS s_i, (hash(range + 2) % 50)::INT AS amount,
        DATE '2026-01-01' + (range % 365)::INT AS day FROM range(60000)""",
}


class Shop:
    """Parquet files of a star schema, with both engines over them."""

    def __init__(self, tailrace):
        self.tailrace, self.duckdb, self.declarations = tailrace, duckdb.connect(), ""
        for name, query in TABLES.items():
            self.duckdb.execute(f"CREATE TABLE {name} AS {query}")
            self.duckdb.execute(f"COPY {name} TO '{tailrace.folder / name}.parquet'")
            self.declarations += f"CREATE TABLE {name} WITH (path = '{name}.parquet');"

    def plan(self, query, *arguments):
        return "\n".join(
            line.strip('"') for line in self.tailrace.lines(f"{self.declarations} EXPLAIN {query}", *arguments)
        )

    def check(self, query):
        """Compares the rows, which the query must put in order."""
        rows = self.duckdb.execute(query).fetchall()
        assert rows
        wanted = [",".join("" if value is None else str(value) for value in row) for row in rows]
        assert self.tailrace.lines(self.declarations + query) == wanted, query

    def streamed(self, query, *arguments):
        """The tables that the main job reads, as opposed to those of its build sides."""
        return [line.split()[1] for line in self.plan(query, *arguments).splitlines() if line.startswith("read ")]


@pytest.fixture
def shop(tailrace):
    return Shop(tailrace)


def test_the_order_of_tables_changes_neither_the_answer_nor_the_joins(shop):
    plans = set()
    for tables in random.Random(0).sample(list(itertools.permutations(TABLES)), 6):
        query = f"""SELECT r_name, count(*), sum(amount * price) FROM {", ".join(tables)}
            WHERE s_u = u AND s_i = i AND u_r = r AND kind = 'kind 3' AND r < 2 GROUP BY r_name ORDER BY r_name"""
        shop.check(query)
        plans.add(tuple(line.split(" (")[0] for line in shop.plan(query).splitlines() if "read " in line))
    assert len(plans) == 1


def test_a_table_that_a_filter_leaves_small_is_the_build_side(shop):
    query = "SELECT count(*), sum(age) FROM sales JOIN users ON s_u = u WHERE day = DATE '2026-03-01'"
    shop.check(query)
    assert shop.streamed(query) == ["users"]
    assert shop.streamed(query, "--set", "memory_limit=2MB") == ["sales"]


def test_rows_keep_the_order_of_the_largest_table(shop):
    query = "SELECT s FROM users, sales, items WHERE s_u = u AND s_i = i AND day = DATE '2026-03-01' AND price > 5"
    numbers = [int(line) for line in shop.tailrace.lines(shop.declarations + query)]
    assert numbers == [row[0] for row in shop.duckdb.execute(query + " ORDER BY s").fetchall()]


@pytest.mark.parametrize(
    "condition",
    [
        "EXISTS (SELECT * FROM sales WHERE s_u = u AND amount > 10)",
        "NOT EXISTS (SELECT * FROM sales WHERE s_u = u AND amount > 30)",
        "EXISTS (SELECT * FROM sales WHERE s_u = u AND amount > age * 9)",
        "NOT EXISTS (SELECT * FROM sales WHERE s_u = u AND amount > age * 9)",
        "age * 30 < (SELECT sum(amount) FROM sales WHERE s_u = u)",
        "(SELECT count(*) FROM sales WHERE s_u = u AND amount > 5) < 3",
        "u IN (SELECT s_u FROM sales GROUP BY s_u HAVING count(*) > 7)",
    ],
)
def test_a_subquery_is_computed_only_for_the_few_keys_that_are_asked_for(shop, condition):
    query = f"SELECT u_name FROM users WHERE age = 4 AND {condition} ORDER BY u"
    shop.check(query)
    assert "compute shared result 1" in shop.plan(query)


def test_an_aggregate_that_is_named_twice_is_computed_once(shop):
    query = """WITH totals AS (SELECT s_i, sum(amount) AS total FROM sales GROUP BY s_i)
        SELECT s_i, total FROM totals WHERE total + 500 > (SELECT max(total) FROM totals) ORDER BY s_i"""
    shop.check(query)
    assert shop.plan(query).count("read sales") == 1


def test_a_join_still_guards_what_can_fail(shop):
    ratios = "(SELECT s_u, day, 100 / amount AS ratio FROM sales) AS ratios"
    keys = "(SELECT u FROM users WHERE u NOT IN (SELECT s_u FROM sales WHERE amount = 0)) AS known"
    query = f"SELECT count(ratio) FROM {ratios} JOIN {keys} ON s_u = u WHERE day < DATE '2026-01-09'"
    shop.check(query)
    shop.check(f"SELECT count(*) FROM sales JOIN {keys} ON s_u = u WHERE 100 / amount >= 4")


def test_filters_reach_the_tables(shop):
    query = """SELECT * FROM (SELECT day, s_i, sum(amount) AS total FROM sales GROUP BY day, s_i) AS daily
        LEFT JOIN items ON s_i = i WHERE day < DATE '2026-01-01' + INTERVAL 1 DAY AND price > 10 + 1 ORDER BY s_i"""
    shop.check(query)
    plan = shop.plan(query)
    assert "day < '2026-01-02'" in plan
    assert "price > 11" in plan
    assert "keeping rows with no match" not in plan


@pytest.mark.parametrize(
    "condition",
    ["a.s_i IS NOT DISTINCT FROM b.s_i", "(a.s_i = b.s_i OR (a.s_i IS NULL AND b.s_i IS NULL))"],
)
@pytest.mark.parametrize("join", ["JOIN", "LEFT JOIN", "FULL JOIN"])
def test_a_null_safe_equality_is_a_key(shop, join, condition):
    sides = [f"(SELECT s_i FROM sales WHERE amount = {amount}) AS {name}" for amount, name in enumerate("ab")]
    query = f"SELECT count(*), count(a.s_i), count(b.s_i) FROM {sides[0]} {join} {sides[1]} ON {condition}"
    shop.check(query)
    assert "s_i IS NULL)" in shop.plan(query)


def test_a_streams_outer_join_calls_a_function_of_both_sides(tailrace):
    (tailrace.folder / "patterns.csv").write_text("k,pattern,label\n1,/a%,A\n1,%z,Z\n2,/b%,B\n")
    (tailrace.folder / "visits.csv").write_text("k,url\n1,/az\n2,/x\n3,/b\n2,/bb\n")
    lines = tailrace.lines(
        """CREATE TABLE visits WITH (path = 'visits.csv', follow = 'true');
        SELECT url, label FROM visits v LEFT JOIN 'patterns.csv' p ON v.k = p.k AND url LIKE pattern LIMIT 5"""
    )
    assert sorted(lines) == ["/az,A", "/az,Z", "/b,", "/bb,B", "/x,"]


def test_a_join_that_may_be_many_to_many_is_no_build_side(shop):
    rows = "SELECT range AS id, range % 3 * 1000000007 AS h, 'tag ' || range AS tag FROM range(3000)"
    shop.duckdb.execute(f"COPY ({rows}) TO '{shop.tailrace.folder}/x.parquet' (DICTIONARY_SIZE_LIMIT 0)")
    query = """SELECT count(*), sum(x.id + y.id) > 0 FROM sales JOIN 'x.parquet' x ON s = x.id
        JOIN 'x.parquet' y ON x.h = y.h WHERE y.tag LIKE 't%'"""
    assert shop.tailrace.lines(shop.declarations + query, "--set", "memory_limit=20MB") == ["3000000,true"]


def test_long_text_is_streamed_whatever_its_filter_is_expected_to_keep(shop):
    rows = "SELECT range AS id, repeat(md5(range::TEXT), 100) || 'y' AS body FROM range(12000)"
    shop.duckdb.execute(f"COPY ({rows}) TO '{shop.tailrace.folder}/wide.parquet'")
    query = "SELECT max(length(body)) FROM 'wide.parquet' JOIN users ON id = u WHERE body LIKE '%y' AND body > '0'"
    assert shop.streamed(query, "--set", "memory_limit=50MB") == ["wide.parquet"]
