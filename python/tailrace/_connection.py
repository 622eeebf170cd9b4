"""An engine in this process."""

from __future__ import annotations

import atexit
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from . import _errors, _sources
from ._native import Database, await_threads
from ._results import Result
from ._values import json_lines, parameter

_open: weakref.WeakSet[Connection] = weakref.WeakSet()


def connect(state: str | os.PathLike[str] | None = None, threads: int | None = None, **settings: object) -> Connection:
    """Starts an engine.

    `state` is a folder that keeps its tables, views and checkpoints; without it nothing is kept. `threads` is by
    default the number of cores. Other keywords are settings, as in `connect(watermark_delay="5 seconds")`.
    """
    if threads is not None and threads < 1:
        raise ValueError("threads must be at least 1")
    connection = Connection(Database(threads, state))
    try:
        for name, value in settings.items():
            connection._database.set(name, str(value))
    except BaseException:
        connection.close()
        raise
    connection._warn()
    return connection


@atexit.register
def _close_all() -> None:
    try:
        for connection in list(_open):
            connection.close()
    finally:
        await_threads()


class Connection:
    """An engine, with its tables, settings and transaction. Threads may share it. It is a context manager."""

    __module__ = "tailrace"

    def __init__(self, database: Database) -> None:
        self._database = database
        self._results: weakref.WeakSet[Result] = weakref.WeakSet()
        _open.add(self)

    def sql(self, query: str, parameters: Sequence[object] = ()) -> Result:
        """Runs statements, and gives the result of the last, whose rows come as they are asked for.

        `$1`, `$2` and so on stand for the parameters.
        """
        return self._run(query, parameters)

    def execute(self, query: str, parameters: Sequence[object] = ()) -> Result:
        """Runs statements as `sql` does, and waits for the end of a query that ends.

        An `INSERT` from input that never ends runs on as a job, and its result can `wait()` and `cancel()`.
        """
        result = self._run(query, parameters)
        if not result._reader.is_unbounded:
            result._all()
        return result

    def subscribe(self, name: str, timeout: float | None = None) -> Result:
        """The rows of a table, a stream or a view, and then their changes, with `op` first.

        Each batch brings the rows up to some commit. Iteration ends once nothing has come for `timeout` seconds.
        """
        return self._run('SUBSCRIBE "{}"'.format(name.replace('"', '""')), (), timeout)

    def insert(self, table: str, rows: Any) -> int:
        """Writes a frame, or dicts, to a table or a stream as one statement, and returns the number of rows.

        Columns are matched by name. One that no row has gets its default.
        """
        try:
            if _sources.is_frame(rows):
                return self._database.insert(table, _sources.of_frame(rows))
            return self._database.insert_json(table, json_lines([rows] if isinstance(rows, Mapping) else rows))
        finally:
            self._warn()

    def register(self, name: str, source: Any, columns: Mapping[str, str] | None = None) -> None:
        """Makes something a table, in the place of any with that name.

        A frame of pandas, Polars, PyArrow or DuckDB, or any other Arrow stream, is not copied. A list of dicts is.

        A generator, or another iterator, of dicts, lists of dicts or frames is read as a pipe is: once, by the query,
        as its items come. Its first item is taken at once, for its columns, unless `columns` gives their SQL types.
        """
        like = None if columns is None else _sources.typed(self._database, columns.items())
        if not isinstance(source, Iterator):
            self._database.register(name, _sources.batches(self._database, source, like))
            return
        first = []
        if like is None:
            item: Any = next((item for item in source if _sources.is_frame(item) or item), [])
            like = _sources.batches(self._database, [item] if isinstance(item, Mapping) else item, None, are_all=False)
            first = [like]
        self._database.register_iterator(name, like, chain(first, _sources.pulled(self._database, source, like)))

    def create_function(
        self, name: str, function: Callable[..., Any], parameters: Sequence[str], return_type: str
    ) -> None:
        """Makes a function callable in SQL. The types are SQL's names, such as `"DOUBLE"`. This needs PyArrow.

        It gets a PyArrow array for each parameter, NULLs and all, and gives as many values: an array, a series or a
        list. It may be called again with some of the same rows, and must give the same values for them. If it raises
        an exception, the row that it fails on is a bad row.
        """
        import pyarrow

        def call(*arrays: Any) -> Any:
            values = function(*arrays)
            if _sources.is_frame(values) and not hasattr(values, "iloc"):
                values = pyarrow.chunked_array(values)
            values = values if isinstance(values, pyarrow.Array | pyarrow.ChunkedArray) else pyarrow.array(values)
            return values.combine_chunks() if isinstance(values, pyarrow.ChunkedArray) else values

        if isinstance(parameters, str):
            raise TypeError("give the parameters' types as a list")
        types = _sources.typed(self._database, ((str(at), kind) for at, kind in enumerate([*parameters, return_type])))
        self._database.create_function(name, types, call)

    def close(self) -> None:
        """Stops its queries and jobs. With `state`, jobs and views take a last checkpoint."""
        for result in list(self._results):
            if not result._has_ended:
                result._failure = _errors.of_kind("Query", "the connection is closed", "08003")
            result._reader.close()
        self._database.close()
        self._warn()

    def __enter__(self) -> Connection:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, query: str, parameters: Sequence[object], timeout: float | None = None) -> Result:
        if isinstance(parameters, str | bytes | Mapping):
            raise TypeError("give the parameters as a list")
        try:
            result = Result(self, self._database.run(query, [parameter(value) for value in parameters]), timeout)
        finally:
            self._warn()
        self._results.add(result)
        return result

    def _warn(self) -> None:
        """Issues the engine's warnings, attributed to the line that called this package."""
        for message in self._database.take_warnings():
            frame, level = sys._getframe(), 1
            while frame.f_back and frame.f_globals.get("__package__") == __package__:
                frame, level = frame.f_back, level + 1
            warnings.warn(message, _errors.Warning, stacklevel=level)
