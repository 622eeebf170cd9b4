"""Seeded random queries and writes, whose results must be those of a real PostgreSQL.

Any error is a failure too, since `random_sql` writes only what the docs promise. `DIFFERENTIAL_ROUNDS=50` runs more
seeds, and `DIFFERENTIAL_SEED=7` starts from that one, to replay it. A failure lists its shortest queries first, and
names a script that makes its tables.
"""

import csv
import os
from collections import Counter
from decimal import Decimal

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from random_sql import COLUMNS, Generator, row_literal, spell

FIRST_SEED = int(os.environ.get("DIFFERENTIAL_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("DIFFERENTIAL_ROUNDS", 3)))
# A query with more rows is passed over, since comparing them would take the time of many others.
MOST_ROWS = 2000
ARROW_TYPES = {
    "BIGINT": pa.int64(),
    "INT": pa.int32(),
    "DECIMAL(9, 2)": pa.decimal128(9, 2),
    "DOUBLE PRECISION": pa.float64(),
    "TEXT": pa.string(),
    "DATE": pa.date32(),
}


def comparable(rows):
    """Returns the rows with every number as a float, which holds all those that the queries give."""
    return [tuple(float(value) if isinstance(value, int | Decimal) else value for value in row) for row in rows]


def difference(found, wanted, is_ordered):
    """Describes how two results differ, if they do."""
    extra, missing = Counter(found) - Counter(wanted), Counter(wanted) - Counter(found)
    if extra or missing:
        return f"extra {list(extra.elements())[:5]}, missing {list(missing.elements())[:5]}, of {len(wanted)} rows"
    return "the rows are in another order" if is_ordered and found != wanted else None


class Comparison:
    """Runs statements in Tailrace and in PostgreSQL, and collects the differences."""

    def __init__(self, seed, ours, theirs, folder):
        self.seed, self.ours, self.theirs, self.folder = seed, ours, theirs, folder
        self.random = Generator(seed)
        self.tables = self.random.make_tables()
        self.script, self.faults, self.results = [], [], Counter()
        self.run(f"SET batch_rows = {self.random.choice([3, 10_000])}")
        for table in self.tables:
            theirs.execute(table.declaration(with_key=True).replace("TABLE", "TEMP TABLE"))
            for insert in self.inserts(table):
                theirs.execute(insert)
            theirs.execute(f"ANALYZE {table.name}")

    def inserts(self, table):
        return [f"INSERT INTO {table.name} VALUES {', '.join(map(row_literal, table.rows))}"] * bool(table.rows)

    def run(self, sql):
        """Runs a statement in Tailrace, and adds it to the script that replays the round."""
        self.script.append(sql)
        return self.ours.execute(sql)

    def store_tables(self):
        for table in self.tables:
            for sql in [table.declaration(with_key=True), *self.inserts(table)]:
                self.run(sql)
            if self.random.chance(0.4):
                self.run(f"CREATE INDEX ON {table.name} ({self.random.choice('abcs')})")

    def write_files(self):
        """Saves each table as CSV, as Parquet with tiny row groups, or as Parquet in partition folders."""
        schema = pa.schema([(name, ARROW_TYPES[sql_type]) for name, _, sql_type in COLUMNS])
        layouts = self.random.sample(["csv", "csv", "parquet", "parquet", "folders"], len(self.tables))
        for table, layout in zip(self.tables, layouts, strict=True):
            rows = pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in table.rows], schema)
            if layout == "csv":
                path = self.folder / f"{table.name}.csv"
                with path.open("w", newline="", encoding="utf-8") as file:
                    csv.writer(file).writerows([schema.names, *table.rows])
            elif layout == "folders" and table.rows:
                pq.write_to_dataset(rows, self.folder / table.name, partition_cols=[self.random.choice("as")])
                path = self.folder / table.name / "*" / "*.parquet"
            else:
                path = self.folder / f"{table.name}.parquet"
                pq.write_table(rows.sort_by(self.random.choice(schema.names)), path, row_group_size=3)
            self.run(f"{table.declaration(with_key=False)} WITH (path = '{path}')")

    def queries(self, purpose, count):
        """Yields queries that have few enough rows, each with its number, whether its order is fixed, and its rows."""
        for number in range(count):
            sql, is_ordered = Generator(f"{self.seed} {purpose} {number}", self.tables).statement()
            if len(wanted := self.wanted(sql)) <= MOST_ROWS:
                yield number, sql, is_ordered, wanted

    def wanted(self, sql):
        return comparable(self.theirs.execute(spell(sql, True)).fetchmany(MOST_ROWS + 1))

    def check(self, sql, wanted, is_ordered=False, definition=""):
        """Returns true if Tailrace gives the wanted rows for a query."""
        try:
            fault = difference(comparable(self.ours.execute(spell(sql, False)).fetchall()), wanted, is_ordered)
        except psycopg.DatabaseError as error:
            fault = f"error: {error.diag.message_primary or error}"
        self.results[bool(wanted)] += 1
        if fault:
            self.faults.append(f"{spell(sql + definition, False)};\n-- {fault}")
        return not fault

    def write(self, sql):
        counts = self.run(spell(sql, False)).rowcount, self.theirs.execute(spell(sql, True)).rowcount
        assert counts[0] == counts[1], f"these changed {counts} rows: {spell(sql, False)}"

    def finish(self):
        script = self.folder / "replay.sql"
        script.write_text("".join(f"{sql};\n" for sql in self.script), encoding="utf-8")
        if self.faults:
            faults = "\n\n".join(sorted(self.faults, key=len)[:10])
            pytest.fail(f"{len(self.faults)} faults with seed {self.seed}, after {script}:\n\n{faults}", pytrace=False)


@pytest.fixture(params=SEEDS)
def comparison(request, tailrace, postgres, tmp_path):
    server = tailrace.serve("--allow", tmp_path)
    with server.connect() as ours, postgres.connect() as theirs:
        ours.prepare_threshold = theirs.prepare_threshold = None
        theirs.execute("SET jit = off")
        yield Comparison(request.param, ours, theirs, tmp_path)


@pytest.mark.parametrize("load", [Comparison.store_tables, Comparison.write_files], ids=["stored", "files"])
def test_queries(comparison, load):
    load(comparison)
    for _, sql, is_ordered, wanted in comparison.queries(load.__name__, 100):
        comparison.check(sql, wanted, is_ordered)
    comparison.finish()
    assert comparison.results[True] >= 25, "too few queries have any rows"


def test_views_after_each_write(comparison):
    comparison.store_tables()
    views = {table.name: f"SELECT * FROM {table.name}" for table in comparison.tables}
    for number, sql, _, _ in comparison.queries("views", 25):
        create = f"CREATE MATERIALIZED VIEW v{number} AS {spell(sql, False)}"
        try:
            comparison.run(create)
            views[f"v{number}"] = sql
        except psycopg.DatabaseError as error:
            comparison.faults.append(f"{comparison.script.pop()};\n-- error: {error.diag.message_primary or error}")
    for step in range(12):
        writes = Generator(f"{comparison.seed} write {step}", comparison.tables)
        if writes.chance(0.25):
            statements = ["BEGIN", *writes.some(2, 3, writes.write), writes.choice(["COMMIT", "COMMIT", "ROLLBACK"])]
        else:
            statements = [writes.write()] * bool(step)
        for sql in statements:
            comparison.write(sql)
        for name, sql in list(views.items()):
            wanted = comparison.wanted(sql)
            note = f" -- after {len(comparison.script)} statements, where it is\n{sql}"
            if len(wanted) > MOST_ROWS or not comparison.check(f"SELECT * FROM {name}", wanted, definition=note):
                del views[name]
    comparison.finish()
