"""The graph and datalog workloads: loads and updates, against differential dataflow written by hand."""

import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import polars as pl
import shapes
from check import Failure, compare
from data import Script
from harness import Benchmark, Row, Run, ms, tailrace_bench
from session import Session, read_arrow, write_arrow
from workloads import THREADS

HEADING = f"Milliseconds for a commit, against differential dataflow by hand, on {THREADS} threads. The target is 2x."
BATCH_ROWS = 1000


@dataclass
class Commit:
    """Rows to insert, or to delete. Those of one label are timed together."""

    label: str
    table: str
    rows: pl.DataFrame
    diff: int
    # Whether the views are compared after it.
    checked: bool

    def sql(self, session: Session, number: int) -> str:
        """A single row is written out, and a batch is registered as a table."""
        if self.rows.height == 1:
            row = self.rows.row(0, named=True)
            if self.diff > 0:
                return f"INSERT INTO {self.table} VALUES ({', '.join(map(str, row.values()))})"
            return f"DELETE FROM {self.table} WHERE {' AND '.join(f'{name} = {row[name]}' for name in row)}"
        session.register(f"batch_{number}", self.rows.to_arrow())
        if self.diff > 0:
            return f"INSERT INTO {self.table} SELECT * FROM batch_{number}"
        same = " AND ".join(f"b.{name} = {self.table}.{name}" for name in self.rows.columns)
        return f"DELETE FROM {self.table} WHERE EXISTS (SELECT 1 FROM batch_{number} b WHERE {same})"


def updates(table: str, rows: pl.DataFrame, singles: int, batches: int) -> list[Commit]:
    """Random rows are deleted and put back: first one at a time, and then in batches."""
    chosen = list(rows.sample(min(singles, rows.height), seed=0).iter_slices(1))
    commits = [
        Commit(f"1 of {table}", table, row, diff, checked=row is chosen[-1] and diff < 0)
        for diff in (-1, 1)
        for row in chosen
    ]
    size = min(BATCH_ROWS, rows.height // 2)
    for seed in range(batches):
        batch, label = rows.sample(size, seed=seed), f"{size:,} of {table}"
        commits += [Commit(label, table, batch, diff, checked=seed == batches - 1) for diff in (-1, 1)]
    return commits


@dataclass
class Workload:
    script: str
    # The hand-written program. In datalog.sql, the one view that runs has its name.
    program: str
    tables: Callable[[float], shapes.Tables]
    changing: tuple[str, ...] = ("edges",)
    # For each of a benchmark's runs, how many rows are deleted singly.
    singles: int = 2

    def by_hand(self, run: Run, tables: shapes.Tables, commits: list[Commit]) -> list[float]:
        """The seconds of the load and of each commit. Each view's changes are left in a file."""
        for name, loaded in tables.items():
            changes = [(0, 1, loaded)]
            changes += [(number, it.diff, it.rows) for number, it in enumerate(commits, 1) if it.table == name]
            frames = [
                rows.select(pl.lit(number, pl.Int64).alias("commit"), pl.lit(diff, pl.Int64).alias("diff"), pl.all())
                for number, diff, rows in changes
            ]
            write_arrow(run.folder / f"{name}.arrow", pl.concat(frames).to_arrow())
        return list(json.loads(tailrace_bench("differential", self.program, THREADS, run.folder, *tables)))

    def measure(self, name: str, run: Run) -> Iterator[Row]:
        script = Script(self.script)
        views = {view: query for view, query in script.views.items() if self.program in (self.script, view)}
        tables = {
            table: rows.rename(dict(zip(rows.columns, script.columns(table), strict=True)))
            for table, rows in self.tables(run.scale).items()
        }
        singles, batches = self.singles * run.runs, (run.runs + 1) // 2
        commits = [commit for table in self.changing for commit in updates(table, tables[table], singles, batches)]
        theirs = self.by_hand(run, tables, commits)
        changes = {view: read_arrow(run.folder / f"{view}.arrow") for view in views}

        with Session(run) as session:
            session.run(script.setup())
            texts = [commit.sql(session, number) for number, commit in enumerate(commits)]
            ours = [sum(session.insert(table, rows.to_arrow()) for table, rows in tables.items())]
            ours[0] += sum(session.each([f"CREATE MATERIALIZED VIEW {view} AS {views[view]}" for view in views]))
            rows_out = [check_view(session, view, changes[view], 0) for view in views]
            if not all(rows_out):
                raise Failure("a view is empty after the load")
            for number, commit in enumerate(commits, 1):
                if commit.checked:
                    ours += session.each(texts[len(ours) - 1 : number])
                    for view in views:
                        check_view(session, view, changes[view], number)

        labels = [f"load {sum(rows.height for rows in tables.values()):,} rows", *(it.label for it in commits)]
        for label in dict.fromkeys(labels):
            in_sql, hand = (
                statistics.median(each for each, its in zip(seconds, labels, strict=True) if its == label)
                for seconds in (ours, theirs)
            )
            sizes = {"workload": name, "rows out": f"{sum(rows_out):,}", "commit": label}
            yield Row(HEADING, sizes | {"Tailrace": ms(in_sql), "by hand": ms(hand), "ratio": f"{in_sql / hand:.2f}x"})


def check_view(session: Session, view: str, changes: pl.DataFrame, commit: int) -> int:
    """The count of a view's rows, if they are the sum of the hand-written program's changes up to a commit."""
    got = session.rows(view)
    wanted = (
        changes.filter(pl.col("commit") <= commit)
        .group_by(pl.nth(2 + index).alias(name) for index, name in enumerate(got.columns))
        .agg(pl.sum("diff"))
        .filter(pl.col("diff") != 0)
    )
    compare(got.group_by(got.columns).len("diff"), wanted, f"{view} after commit {commit}")
    return got.height


def datalog(program: str, tables: Callable[[float], shapes.Tables], changing: str = "edges") -> Workload:
    return Workload("datalog", program, tables, (changing,))


# Where a result grows faster than its graph, the result is what follows the scale.
WORKLOADS = {
    "graph": Workload("graph", "graph", shapes.social, ("edges", "questions"), singles=20),
    "datalog/tc-tree": datalog("tc", lambda scale: shapes.tree(32_767 * scale)),
    "datalog/tc-grid": datalog("tc", lambda scale: shapes.grid(1024 * scale**0.5)),
    "datalog/tc-random": datalog("tc", lambda scale: shapes.uniform(700 * scale**0.5, 3)),
    "datalog/tc-from": datalog("tc_from", lambda scale: shapes.uniform(100_000 * scale, 5)),
    "datalog/sg-tree": datalog("sg", lambda scale: shapes.tree(2047 * scale**0.5)),
    "datalog/sg-grid": datalog("sg", lambda scale: shapes.grid(4900 * scale ** (2 / 3))),
    "datalog/sg-random": datalog("sg", lambda scale: shapes.uniform(1000 * scale**0.5, 2)),
    "datalog/sg-from": datalog("sg_from", lambda scale: shapes.tree(2047 * scale**0.5)),
    "datalog/reach": datalog("reach", lambda scale: shapes.uniform(100_000 * scale, 5)),
    "datalog/distances": datalog("distances", lambda scale: shapes.uniform(100_000 * scale, 5)),
    "datalog/components": datalog("components", lambda scale: shapes.uniform(50_000 * scale, 2)),
    "datalog/points-to": datalog("points_to", lambda scale: shapes.program(100_000 * scale), "copies"),
}
BENCHMARKS: dict[str, Benchmark] = {name: partial(workload.measure, name) for name, workload in WORKLOADS.items()}
