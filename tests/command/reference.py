"""Compares large results with DuckDB's. Both engines read the same Parquet files, and no row passes through Python."""

import duckdb

# `pick(n, salt, count)` is a number below `count` that looks random. `word(n)` is a different text for each number:
# one is empty, some are not ASCII, and many share a prefix, whose length is around those at which the code branches.
MACROS = """
CREATE MACRO pick(n, salt, count) AS (hash(n::BIGINT * 101 + salt) % count)::BIGINT;
CREATE MACRO sometimes(n, salt, value) AS CASE WHEN pick(n, salt + 50, 11) > 0 THEN value END;
CREATE MACRO word(n) AS CASE WHEN n = 0 THEN '' ELSE
    ['', 'é', '日本語😀'][n % 3 + 1] || repeat('a', [0, 0, 1, 3, 6, 7, 13, 15, 31, 38, 70][n % 11 + 1]) || n END;
"""


class Reference:
    def __init__(self, tailrace):
        self.tailrace = tailrace
        self.declarations = ""
        self.duckdb = duckdb.connect(config={"threads": 1, "file_search_path": str(tailrace.folder)})
        self.duckdb.execute(MACROS)

    def table(self, name, query, watermark_delay=None, options="FORMAT parquet"):
        """Gives both engines a table with the rows of one of DuckDB's queries. A watermark is on the column `ts`."""
        self.duckdb.execute(f"CREATE TABLE {name} AS {query}")
        self.duckdb.execute(f"COPY {name} TO '{self.tailrace.folder / name}.parquet' ({options})")
        watermark = f"(WATERMARK FOR ts AS ts - INTERVAL '{watermark_delay}')" if watermark_delay else ""
        self.declarations += f"CREATE TABLE {name} {watermark} WITH (path = '{name}.parquet');"

    def run(self, sql, *arguments):
        return self.tailrace.run(self.declarations + sql, *arguments)

    def plan(self, sql, *arguments):
        """What an `EXPLAIN` prints."""
        return "\n".join(row["plan"] for row in self.tailrace.objects(self.declarations + sql, *arguments))

    def check(self, query, *arguments, model=None, ordered=False, settings=(["--threads=1"], ["--threads=3"])):
        """Under each of some settings, compares a query's rows with those that DuckDB gives for it, or for `model`."""
        self.duckdb.execute(f"CREATE OR REPLACE TABLE wanted AS {model or query}")
        for setting in settings:
            self.run(f"COPY ({query}) TO 'result.parquet'", *arguments, *setting)
            self.compare("'result.parquet'", "wanted", ordered, note=setting)

    def compare(self, found, wanted, ordered=False, note=""):
        """Asserts that two of DuckDB's tables have the same rows, and that there are some."""
        columns = "row_number() OVER (), *" if ordered else "*"
        counts = [self.duckdb.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in (found, wanted)]
        missing = f"SELECT {columns} FROM {wanted} EXCEPT ALL SELECT {columns} FROM {found} ORDER BY ALL LIMIT 3"
        assert self.duckdb.execute(missing).fetchall() == [], note
        assert counts[0] == counts[1] > 0, note
