"""A loop over many columns keeps its values in memory. It must give what narrow loops over a few at a time give."""

import random

import pytest

GROUPS = 40
COLUMNS = ", ".join(f"i{n} BIGINT, f{n} DOUBLE, b{n} BOOLEAN, s{n} TEXT, d{n} DECIMAL(20, 2)" for n in range(GROUPS))
OPTIONS = "connector = 'filesystem', path = 't.csv', header = true"
DECLARE = f"CREATE TABLE t (id BIGINT, k BIGINT, {COLUMNS}) WITH ({OPTIONS});"

ROW_VALUES = ["i# * 2 + k", "f# / 4", "NOT b#", "coalesce(s#, 'none')", "d# + 1", "s# IS NULL", "nullif(s#, 'pear')"]
AGGREGATES = ["sum(i#)", "sum(i# * 3)", "avg(f#)", "max(s#)", "min(d# + 1)", "count(s#)", "count_if(b#)"]


@pytest.fixture(autouse=True)
def table(write):
    generator = random.Random(7)
    pools = [
        range(-50, 50),
        [0.5, -2.25, 8.0],
        ["true", "false"],
        ["fig", "pear", "a rather long name"],
        ["1.25", "-7"],
    ]
    lines = ["id,k," + ",".join(f"{letter}{n}" for n in range(GROUPS) for letter in "ifbsd")]
    for row in range(200):
        # Some columns have NULLs and some have none, since each kind has code of its own.
        values = [
            "" if n % 2 and generator.random() < 0.2 else str(generator.choice(pool))
            for n in range(GROUPS)
            for pool in pools
        ]
        lines.append(f"{row},{row % 5}," + ",".join(values))
    write("t.csv", "\n".join(lines) + "\n")


def select(templates, groups):
    return ", ".join(template.replace("#", str(n)) for n in groups for template in templates)


@pytest.mark.parametrize(
    ("templates", "rest"),
    [
        (ROW_VALUES, "FROM t WHERE id % 3 > 0 ORDER BY id"),
        (ROW_VALUES, "FROM 't.parquet' WHERE id % 3 > 0 ORDER BY id"),
        (
            ["a.i# + b.i#", "coalesce(a.s#, b.s#)", "a.b# OR b.b#"],
            "FROM t AS a LEFT JOIN t AS b ON a.id % 7 = b.k AND b.id < 15 ORDER BY a.id, b.id",
        ),
        (AGGREGATES, "FROM t"),
        (AGGREGATES, "FROM 't.parquet' GROUP BY k ORDER BY k"),
        (AGGREGATES, "FROM t GROUP BY s0, k ORDER BY s0, k"),
    ],
)
def test_a_wide_loop_gives_what_narrow_loops_give(tailrace, templates, rest):
    tailrace.lines(DECLARE + "COPY t TO 't.parquet'")

    def query(groups):
        return tailrace.lines(f"{DECLARE} SELECT {select(templates, groups)} {rest}")

    narrow = [query(range(first, first + 5)) for first in range(0, GROUPS, 5)]
    assert narrow[0]
    assert query(range(GROUPS)) == [",".join(parts) for parts in zip(*narrow, strict=True)]


@pytest.mark.parametrize(
    ("templates", "last", "rest"),
    [(ROW_VALUES, "100 / k", "ORDER BY id"), (AGGREGATES, "sum(100 / k)", "GROUP BY id % 2 ORDER BY id % 2")],
)
def test_a_row_that_fails_in_the_last_column_leaves_no_trace(tailrace, templates, last, rest):
    query = f"SELECT {select(templates, range(GROUPS))}, {last} FROM t"
    assert "division by zero in 100 / k" in tailrace.error(f"{DECLARE} {query} {rest}")
    skipping = tailrace.run(f"{DECLARE} SET on_error = 'skip'; {query} {rest}")
    assert "40 rows skipped" in skipping.stderr
    assert skipping.stdout == tailrace.run(f"{DECLARE} {query} WHERE k > 0 {rest}").stdout


def test_an_overflow_in_a_long_chain_shows_its_end(tailrace):
    chain = " + ".join(f"abs(i{n % GROUPS // 2 * 2})" for n in range(300))
    error = tailrace.error(f"{DECLARE} SELECT {chain} + 9223372036854775807 FROM t")
    assert "overflow: " in error
    assert "(… + " in error
