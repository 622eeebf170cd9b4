"""Converts frames, rows and iterators to batches."""

import queue
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from ._errors import Error, of_kind
from ._native import Batches, Database
from ._values import json_lines, type_name

# How far a thread runs ahead of the query, in dicts; and what a frame or a list counts as.
MOST_AHEAD = 8192
FRAME_WEIGHT = MOST_AHEAD // 2
# Python cannot end while the engine's thread waits in it for an item.
LONGEST_WAIT_SECONDS = 0.1
# The least scale of a decimal column whose later values are not known yet.
LEAST_SCALE = 9


def is_frame(source: object) -> bool:
    return hasattr(source, "__arrow_c_stream__")


def of_frame(frame: Any) -> Batches:
    if hasattr(frame, "iloc") and not any(frame.index.names):
        # An index with no name would become a column.
        frame = frame.reset_index(drop=True)
    elif (polars := sys.modules.get("polars")) and isinstance(frame, polars.DataFrame):
        # Polars exports a column of nothing but nulls in a form that Arrow refuses.
        frame = frame.with_columns(polars.col(polars.Null).cast(polars.String))
    return Batches.of_stream(frame)


def typed(database: Database, columns: Iterable[tuple[str, str]]) -> Batches:
    """Returns an empty table with columns of these names and SQL types."""
    casts = []
    for name, kind in columns:
        if not isinstance(kind, str):
            raise TypeError(f'give a type by its name in SQL, such as "BIGINT", and not as {kind!r}')
        casts.append('CAST(NULL AS {}) AS "{}"'.format(kind, name.replace('"', '""')))
    return database.run(f"SELECT {', '.join(casts)}", []).empty()


def inferred(database: Database, rows: list[Any], are_all: bool) -> Batches:
    """Returns an empty table with the columns of some dicts. Python's types take precedence over JSON's."""
    if not rows:
        raise of_kind("Data", "there are no rows, so their columns are unknown\n  hint: give columns=", "22000")
    lines, kinds = json_lines(rows), {}
    for name in dict.fromkeys(name for row in rows for name in row):
        names = {type_name(row[name]) for row in rows if row.get(name) is not None}
        if not names and not are_all:
            message = f'"{name}" is None in the first item, so its type is unknown\n  hint: give columns='
            raise of_kind("Data", message, "22000")
        if not names or any(not kind or kind.endswith("[]") for kind in names):
            continue
        scales = [int(kind.split()[1]) for kind in names if kind.startswith("DECIMAL")]
        if "DOUBLE" in names:
            kinds[name] = "DOUBLE"
        elif scales:
            kinds[name] = f"DECIMAL(38, {max(*scales, 0 if are_all else LEAST_SCALE)})"
        elif len(names) == 1 and not names & {"INT", "BIGINT"}:
            kinds[name] = names.pop()
    if kinds:
        lines = json_lines({name: None if name in kinds else value for name, value in row.items()} for row in rows)
    return typed(database, ((name, kinds.get(name, kind)) for name, kind in database.decode(lines, None).columns()))


def batches(database: Database, source: Any, like: Batches | None, are_all: bool = True) -> Batches:
    """Converts a frame or dicts to batches. Dicts get the columns of `like`, if that is given."""
    if is_frame(source):
        return of_frame(source)
    if isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
        raise TypeError(f"give a frame, an Arrow stream or dicts in a list, and not a {type(source).__name__}")
    rows = list(source)
    return database.decode(json_lines(rows), inferred(database, rows, are_all) if like is None else like)


def gathered(items: Iterator[Any]) -> Iterator[list[Any]]:
    """Yields lists of the items that are ready. A thread iterates, since `next` may block."""
    waiting: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()
    room, stopped = threading.Semaphore(2), threading.Event()

    def produce() -> None:
        try:
            weight = 0
            for item in items:
                waiting.put((dict(item) if isinstance(item, Mapping) else item, None))
                weight += 1 if isinstance(item, Mapping) else FRAME_WEIGHT
                if weight >= FRAME_WEIGHT:
                    weight = 0
                    waiting.put((room, None))
                    room.acquire()
                if stopped.is_set():
                    return
            waiting.put((None, StopIteration()))
        except BaseException as error:
            waiting.put((None, error))

    threading.Thread(target=produce, name="tailrace-source", daemon=True).start()
    try:
        while True:
            try:
                taken = [waiting.get(timeout=LONGEST_WAIT_SECONDS), *(waiting.get() for _ in range(waiting.qsize()))]
            except queue.Empty:
                taken = []
            yield [item for item, ending in taken if ending is None and item is not room]
            for item, ending in taken:
                if item is room:
                    room.release()
                elif isinstance(ending, StopIteration):
                    return
                elif ending:
                    raise ending
    finally:
        stopped.set()
        room.release()


def pulled(database: Database, items: Iterator[Any], like: Batches) -> Iterator[Batches]:
    for some in gathered(items):
        if not some:
            yield like.head(0)
        for is_row, same in groupby(some, lambda item: isinstance(item, Mapping)):
            for source in [list(same)] if is_row else same:
                try:
                    yield from [batches(database, source, like)] if is_frame(source) or source else []
                except Error as error:
                    raise ValueError(f"{str(error).splitlines()[0]}; columns= gives the names and types") from None
