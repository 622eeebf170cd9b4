"""Compares results."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl


class Failure(Exception):
    """A benchmark gave no result that counts."""


def check(reference: Path, others: Iterable[Path]) -> None:
    """Fails unless each Arrow file has the reference's rows, and it has some."""
    wanted = pl.read_ipc(reference)
    if wanted.is_empty():
        raise Failure(f"{reference.stem} has no rows")
    for path in others:
        compare(pl.read_ipc(path), wanted, path.stem)


def compare(got: pl.DataFrame, wanted: pl.DataFrame, name: str = "the result", ordered: bool = False) -> None:
    """Fails unless the rows are the same: floats to nine digits, and a decimal with a float to its last place.

    They may come in any order, unless they are `ordered` or have nothing but floats to tell them apart.
    """
    if got.height != wanted.height:
        raise Failure(f"{name} has {got.height} rows, and should have {wanted.height}")
    if missing := set(wanted.columns) - set(got.columns):
        raise Failure(f"{name} has no column {', '.join(missing)}")
    last_places = {column: 0.1**kind.scale for column, kind in got.schema.items() if isinstance(kind, pl.Decimal)}
    got = got.select(pl.col(column).cast(kind) for column, kind in wanted.schema.items())
    exact = [column for column, kind in wanted.schema.items() if not kind.is_float()]
    if exact and not ordered:
        got, wanted = (rows.sort(pl.struct(exact).hash()) for rows in (got, wanted))
    for column in wanted.columns:
        if differing := got.height - agree(got[column], wanted[column], last_places.get(column, 0)).sum():
            raise Failure(f"{name} differs in {differing} rows of {column}")


def agree(got: pl.Series, wanted: pl.Series, slack: float) -> pl.Series:
    if not wanted.dtype.is_float():
        return got.eq_missing(wanted)
    # A value that has cancelled to almost nothing keeps the rounding error of the column's usual ones.
    usual = float(wanted.abs().sum()) / max(1, wanted.len())
    return ((got - wanted).abs() <= 1e-9 * wanted.abs() + 1e-12 * usual + slack).fill_null(False) | got.eq_missing(
        wanted
    )
