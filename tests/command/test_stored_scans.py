"""Scans of a stored table, which are cut into ranges of keys. DuckDB makes the same changes to a table of its own."""

import pytest

COLUMNS = "id, k, name"
CHANGES = [
    f"INSERT INTO stored SELECT {COLUMNS} FROM t WHERE id % 4 > 0",
    f"INSERT INTO stored SELECT {COLUMNS} FROM t WHERE id % 4 = 0 AND id < 9000",
    "DELETE FROM stored WHERE id BETWEEN 20000 AND 31000",
    "UPDATE stored SET name = 'changed' WHERE id % 50 = 1",
    f"INSERT INTO stored SELECT {COLUMNS} FROM t WHERE id BETWEEN 25000 AND 25100",
    "DELETE FROM stored WHERE id % 1000 = 2",
]
SETTINGS = [["--threads=1"], ["--threads=3", "--set=batch_rows=300"]]


def check_scan(reference, columns, changes, before=""):
    """Compares what the table has after some changes. `before` runs ahead of the last three."""
    create = f"CREATE TABLE stored ({columns});"
    reference.duckdb.execute(create + ";".join(changes))
    script = create + ";".join([*changes[:-3], *filter(None, [before]), *changes[-3:]])
    for settings in SETTINGS:
        reference.run(f"{script}; COPY (SELECT * FROM stored) TO 'result.parquet'", *settings)
        reference.compare("'result.parquet'", "stored", note=settings)


@pytest.fixture(autouse=True)
def rows(reference):
    reference.table(
        "t",
        """SELECT range AS id, CASE WHEN range % 2 = 0 THEN 5 ELSE pick(range, 1, 300) END AS k,
            sometimes(range, 2, word(pick(range, 2, 9000))) AS name FROM range(50000)""",
    )


@pytest.mark.parametrize("key", ["", ", PRIMARY KEY (id)", ", PRIMARY KEY (k, id)"])
@pytest.mark.parametrize("before", ["", "BEGIN"], ids=["committed", "in a transaction"])
def test_a_scan_sees_each_change_once(reference, key, before):
    check_scan(reference, f"id BIGINT, k BIGINT, name TEXT {key}", CHANGES, before)


def test_rows_that_repeat_a_few_times_or_very_often(reference):
    changes = [
        "INSERT INTO stored SELECT id / 3, 'few' FROM t",
        "INSERT INTO stored SELECT id % 3 * 7000, 'many' FROM t",
        "INSERT INTO stored SELECT 9000 + id / 9, 'nine' FROM t WHERE id < 900",
        "DELETE FROM stored WHERE n = 7000 OR n % 100 = 1",
        "INSERT INTO stored SELECT id / 3, 'few' FROM t WHERE id % 70 = 0",
    ]
    # Both engines must divide as integers do.
    reference.duckdb.execute("SET integer_division = true")
    check_scan(reference, "n BIGINT, name TEXT", changes)


def test_wide_rows_make_smaller_ranges(reference):
    changes = [
        "INSERT INTO stored SELECT id, repeat(name, 200) FROM t WHERE id < 3000",
        "INSERT INTO stored VALUES (-1, repeat('é', 3000000))",
        "DELETE FROM stored WHERE id % 7 = 0",
    ]
    check_scan(reference, "id BIGINT PRIMARY KEY, name TEXT", changes)
