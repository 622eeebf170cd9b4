"""ORDER BY over several runs, in memory and on disk, and Top-N over enough rows that its prefilter rests."""

import pytest

# A run has 131,072 rows at most, and fewer under a memory limit.
ROWS = """SELECT range AS id, sometimes(range, 1, pick(range, 1, 5)) AS few,
    sometimes(range, 2, (hash(range) >> 1)::BIGINT - 4611686018427387904) AS wide,
    sometimes(range, 3, word(pick(range, 3, 1 + pick(range, 4, 50000)))) AS name,
    sometimes(range, 5, CASE range % 50 WHEN 0 THEN 'NaN'::DOUBLE WHEN 1 THEN '-inf'::DOUBLE
        ELSE pick(range, 5, 2000) / 8 - 100 END) AS ratio,
    ((pick(range, 6, 99) - 50)::HUGEINT * 4611686018427387904)::DECIMAL(38, 0) AS amount
    FROM range({})"""
LOW = "--set=memory_limit=6MB"


def check_order(reference, columns, order, *arguments, limit=""):
    """Rows that tie must stay in the order of the input."""
    query = f"SELECT {columns} FROM t ORDER BY {order}"
    reference.check(f"{query} {limit}", *arguments, model=f"{query}, id {limit}", ordered=True)


@pytest.mark.parametrize(
    "order",
    [
        "few NULLS FIRST",
        "wide DESC NULLS LAST",
        "name NULLS LAST",
        "few DESC NULLS FIRST, name DESC NULLS LAST",
        "amount, ratio DESC NULLS FIRST",
        "id - id % 1000 DESC",
    ],
)
def test_several_runs_are_merged(reference, order):
    reference.table("t", ROWS.format(150_000))
    check_order(reference, "id", order)


@pytest.mark.parametrize("limit", ["LIMIT 1", "LIMIT 3000 OFFSET 129", "LIMIT 10 OFFSET 269995"])
def test_a_limit_cuts_through_ties(reference, limit):
    reference.table("t", ROWS.format(270_000))
    check_order(reference, "id, name", "few NULLS LAST, name DESC NULLS LAST", limit=limit)


@pytest.mark.parametrize(
    ("order", "limit"), [("name DESC NULLS FIRST", ""), ("-id", ""), ("few NULLS LAST", "LIMIT 50000 OFFSET 20000")]
)
def test_runs_on_disk_are_merged(reference, order, limit):
    reference.table("t", ROWS.format(100_000))
    check_order(reference, "*", order, LOW, limit=limit)
    assert "spilled" in reference.plan(f"EXPLAIN ANALYZE SELECT * FROM t ORDER BY {order} {limit}", LOW, "--threads=3")


def test_runs_in_memory_are_merged_early_under_a_limit(reference):
    reference.table("t", ROWS.format(150_000))
    check_order(reference, "*", "ratio NULLS LAST", "--set=memory_limit=30MB", limit="LIMIT 9000")


def test_texts_that_are_prefixes_of_each_other_or_very_long(reference):
    reference.table(
        "t",
        """SELECT range AS id, repeat('a', CASE WHEN range % 500 = 0 THEN 100000 ELSE pick(range, 1, 30) END)
            || repeat(chr(0), pick(range, 2, 3)) || ['', 'a', 'é'][range % 3 + 1] AS name FROM range(30000)""",
    )
    for order in ["name", "name DESC"]:
        check_order(reference, "id, name", order, "--set=memory_limit=30MB")


@pytest.mark.parametrize("rank", ["row_number", "rank"])
def test_top_n_while_its_prefilter_works_rests_and_works_again(reference, rank):
    # The scores rise at first, so the prefilter drops nothing. It is judged after 262,144 rows of a worker, and then
    # rests for four times as many. Each third of the keys has its best rows in another of those phases.
    reference.table(
        "t",
        """SELECT range AS id, sometimes(range, 1, range % 30) AS k, CASE
            WHEN range < 280000 THEN range // 60
            WHEN range % 3 >= (CASE WHEN range < 1250000 THEN 1 ELSE 2 END) THEN range // 60 + pick(range, 2, 500)
            ELSE sometimes(range, 3, pick(range, 2, 4000)) END AS score
        FROM range(1500000)""",
    )
    query = "SELECT * FROM t QUALIFY {}() OVER (PARTITION BY k ORDER BY score DESC NULLS LAST{}) <= 3"
    reference.check(query.format(rank, ""), model=query.format(rank, ", id" if rank == "row_number" else ""))
