"""The scripts of the workloads of views, seeded data, and frames."""

import random
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb
import polars as pl
import pyarrow as pa
from harness import OUTPUT, tailrace_bench
from workloads import THREADS, script

# Makes each library's frame from an Arrow table.
FRAMES: dict[str, Callable[[pa.Table], Any]] = {"pandas": pa.Table.to_pandas, "polars": pl.DataFrame, "arrow": pa.table}


class Script:
    """A file in `workloads` that creates tables, streams and views."""

    def __init__(self, name: str) -> None:
        sql = re.sub(r"--.*", "", script(name))
        # The statement that creates each table and stream.
        self.tables = {found[1]: found[0] for found in re.finditer(r"CREATE (?:TABLE|STREAM) (\w+) [^;]*;", sql)}
        # The query of each view.
        self.views: dict[str, str] = dict(re.findall(r"VIEW (\w+) AS\s+([^;]*);", sql))

    def setup(self) -> str:
        return "\n".join(self.tables.values())

    def columns(self, table: str) -> dict[str, str]:
        return dict(re.findall(r"(\w+) (BIGINT|INT|TEXT|DATE|TIMESTAMP|DECIMAL\(.*?\))", self.tables[table]))


def connect() -> duckdb.DuckDBPyConnection:
    database = duckdb.connect(config={"threads": THREADS})
    database.execute("SET enable_progress_bar = false")
    return database


def fetch(database: Any, frames: dict[str, Any], query: str, output: str) -> Any:
    """Registers frames in Tailrace or DuckDB, and gives a query's result as one of FRAMES, or else as tuples."""
    for name, frame in frames.items():
        database.register(name, frame)
    if not isinstance(database, duckdb.DuckDBPyConnection):
        return getattr(database.sql(query), f"to_{output}" if output else "fetchall")()
    if output == "polars":
        return database.sql(query).pl()
    return getattr(database.execute(query), {"pandas": "df", "arrow": "to_arrow_table", "": "fetchall"}[output])()


def generated(name: str, size: float) -> dict[str, Path]:
    """The Parquet file of each table that tailrace-bench generates. They are kept for later runs."""
    kept = OUTPUT / "data" / f"{name}-{size}"
    if not kept.exists():
        kept.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as scratch, connect() as database:
            tailrace_bench(name, size, scratch)
            (folder := Path(scratch) / "parquet").mkdir()
            for text in Path(scratch).glob("*.txt"):
                options = f"delim = '|', quote = '', auto_detect = false, columns = {Script(name).columns(text.stem)}"
                database.execute(f"COPY (FROM read_csv('{text}', {options})) TO '{folder / text.stem}.parquet'")
            folder.rename(kept)
    return {path.stem: path for path in kept.glob("*.parquet")}


def over_files(files: dict[str, Path], kind: str = "VIEW") -> duckdb.DuckDBPyConnection:
    """DuckDB with a view, or a table, for each file."""
    database = connect()
    for name, path in files.items():
        database.execute(f"CREATE {kind} {name} AS FROM '{path}'")
    return database


def slices(rows: pa.Table, count: int) -> list[pa.Table]:
    return [rows[len(rows) * part // count : len(rows) * (part + 1) // count] for part in range(count)]


def numbers(generator: random.Random, count: int, below: int) -> pl.Series:
    """Random BIGINTs from 0."""
    bits = pa.Array.from_buffers(pa.uint64(), count, [None, pa.py_buffer(generator.randbytes(8 * count))])
    return (pl.Series(bits) % below).cast(pl.Int64)


def sequence(count: int) -> pl.Series:
    return pl.int_range(count, eager=True)
