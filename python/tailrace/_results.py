"""The results of statements."""

from __future__ import annotations

import html
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

from ._errors import QueryError
from ._native import Batches, Reader

if TYPE_CHECKING:
    import pandas
    import polars
    import pyarrow

    from ._connection import Connection

SHOWN_ROWS = 20
SHOWN_CHARACTERS = 200
NUMBERS = ("TINYINT", "SMALLINT", "INT", "BIGINT", "FLOAT", "DOUBLE", "DECIMAL")


class _Table:
    """The ways to collect and show rows, which a batch and a result share."""

    _empty: Batches

    def _all(self) -> Batches:
        raise NotImplementedError

    def _preview(self) -> tuple[Batches, str]:
        """Returns the first rows, and the line to show under them."""
        raise NotImplementedError

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return [name for name, _ in self._empty.columns()]

    def fetchall(self) -> list[tuple[Any, ...]]:
        """The rows, as tuples of Python's values. Nanoseconds are cut off, and an interval's month is 30 days."""
        return self._all().rows()

    def to_arrow(self) -> pyarrow.Table:
        """The rows as a PyArrow table. They are not copied."""
        import pyarrow

        return pyarrow.table(self)

    def to_polars(self) -> polars.DataFrame:
        """The rows as a Polars frame. This needs no PyArrow."""
        import polars

        return polars.DataFrame(Batch(self._all().with_durations()))

    def to_pandas(self) -> pandas.DataFrame:
        """The rows as a pandas frame. This needs PyArrow."""
        frame: pandas.DataFrame = Batch(self._all().with_durations()).to_arrow().to_pandas()
        return frame

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._all().capsule()

    def __repr__(self) -> str:
        rows, footer = self._preview()
        return (rows.drawn() if self.columns else "") + footer

    def _repr_html_(self) -> str:
        (rows, footer), columns = self._preview(), self._empty.columns()
        styles = [f' style="text-align: {"right" if kind.split("(")[0] in NUMBERS else "left"}"' for _, kind in columns]

        def line(tag: str, cells: list[str]) -> str:
            cells = [f"<{tag}{style}>{cell}</{tag}>" for style, cell in zip(styles, cells, strict=True)]
            return f"<tr>{''.join(cells)}</tr>"

        def cell(text: str | None) -> str:
            if text is None:
                return "<i>NULL</i>"
            return html.escape(text[:SHOWN_CHARACTERS]) + "…" * (len(text) > SHOWN_CHARACTERS)

        head = line("th", [f"{cell(name)}<br><small>{cell(kind)}</small>" for name, kind in columns])
        body = "".join(line("td", [cell(text) for text in row]) for row in rows.texts())
        # A notebook would otherwise take what is between dollar signs for mathematics.
        table = f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>'
        return f"{table if columns else ''}<small>{footer}</small>"


def counted(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"


class Batch(_Table):
    """Some rows of a result. Iterating gives tuples. Any library that reads Arrow streams takes it as it is."""

    __module__ = "tailrace"

    def __init__(self, rows: Batches) -> None:
        self._rows = self._empty = rows

    def _all(self) -> Batches:
        return self._rows

    def _preview(self) -> tuple[Batches, str]:
        return self._rows.head(SHOWN_ROWS), f"the first {SHOWN_ROWS} of " * (len(self) > SHOWN_ROWS) + counted(
            len(self)
        )

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return iter(self.fetchall())


class Result(_Table):
    """What a statement gives: rows, the number of rows that it wrote, or a job that runs on.

    Iterating, with `for` or `async for`, gives each `Batch` as it comes, and keeps none. A result that ends can be
    collected instead, any number of times. One that updates is a changelog, whose first column, `op`, is `+` or `-`.
    """

    __module__ = "tailrace"

    def __init__(self, connection: Connection, reader: Reader, timeout: float | None = None) -> None:
        self._connection, self._reader, self._timeout, self._empty = connection, reader, timeout, reader.empty()
        self._fetched: deque[Batches] = deque()
        self._has_ended = self._has_given = False
        self._failure: Exception | None = None

    @property
    def rowcount(self) -> int | None:
        """The number of rows that an `INSERT`, `UPDATE`, `DELETE` or `COPY` has written."""
        return self._reader.written

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for its job, if it has one, and says whether that has ended. It raises the job's failure."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._reader.job_runs():
            if deadline is not None and time.monotonic() >= deadline:
                return False
            time.sleep(0.01)
        return True

    def cancel(self) -> None:
        """Stops its query, or its job as `STOP JOB` does. No open window closes. It raises a job's failure."""
        if self._reader.job_runs():
            try:
                self._connection.execute(f"STOP JOB {self._reader.job_id}")
            except QueryError:
                if self._reader.job_runs():
                    raise
            self.wait()
        elif not self._has_ended:
            self._has_given = True
            self._reader.close()
            self._connection._warn()

    def __enter__(self) -> Result:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _fetch(self) -> None:
        """Fetches the rows that come within a short wait."""
        if self._failure:
            raise self._failure
        try:
            has_ended = self._reader.poll(self._fetched.append)
        except Exception as failure:
            self._failure = failure
            raise
        # A reader that another thread has closed meanwhile ends as if it were whole.
        if self._failure:
            raise self._failure
        self._has_ended = has_ended
        self._connection._warn()

    def _all(self) -> Batches:
        if self._reader.is_unbounded:
            raise QueryError(
                "the result never ends, so it cannot be collected\n  hint: iterate over it, or add a LIMIT"
            )
        while not (self._has_ended or self._has_given):
            self._fetch()
        if self._has_given:
            raise QueryError("some of the result has been iterated over, or cancelled\n  hint: run the query again")
        return self._empty.joined(list(self._fetched))

    def _preview(self) -> tuple[Batches, str]:
        if not self.columns:
            return self._empty, "done" if self.rowcount is None else f"{counted(self.rowcount)} written"
        if self._reader.is_unbounded or self._has_given:
            return self._empty, "it never ends: iterate over it" if self._reader.is_unbounded else "it has been read"
        while not self._has_ended and sum(map(len, self._fetched)) <= SHOWN_ROWS:
            self._fetch()
        rows = self._empty.joined(list(self._fetched))
        return Batch(rows)._preview() if self._has_ended else (rows.head(SHOWN_ROWS), f"the first {SHOWN_ROWS} rows")

    def _steps(self) -> Iterator[Batch | None]:
        """Yields each batch, or `None` when the caller should fetch more."""
        if self._has_ended and not self._has_given:
            yield from map(Batch, list(self._fetched))
            return
        since = time.monotonic()
        while self._fetched or not self._has_ended:
            if self._fetched:
                self._has_given = True
                yield Batch(self._fetched.popleft())
                since = time.monotonic()
                continue
            yield None
            if not self._fetched and self._timeout is not None and time.monotonic() - since >= self._timeout:
                return

    def __iter__(self) -> Iterator[Batch]:
        for step in self._steps():
            if step is None:
                self._fetch()
            else:
                yield step

    async def __aiter__(self) -> AsyncIterator[Batch]:
        import asyncio

        for step in self._steps():
            if step is None:
                await asyncio.to_thread(self._fetch)
            else:
                yield step
