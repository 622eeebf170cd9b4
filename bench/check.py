"""Compares results."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl


class Failure(Exception):
    """A benchmark gave no result that counts."""


def check(reference: Path, others: Iterable[Path]) -> None:
    """Fails unless each Arrow file has the reference's rows, with floats equal to nine digits.

    Rows may come in any order, unless they have nothing but floats to tell them apart.
    """
    schema = pl.scan_ipc(reference).collect_schema()
    exact = [name for name, kind in schema.items() if not kind.is_float()]

    def read(path: Path) -> pl.DataFrame:
        rows = pl.read_ipc(path).select(pl.col(name).cast(kind) for name, kind in schema.items())
        return rows.sort(pl.struct(exact).hash()) if exact else rows

    wanted = read(reference)
    for path in others:
        got = read(path)
        if got.height != wanted.height or got.is_empty():
            raise Failure(f"{path.stem} has {got.height} rows and {reference.stem} {wanted.height}")
        for name in schema:
            if differing := got.height - agree(got[name], wanted[name]).sum():
                raise Failure(f"{path.stem} and {reference.stem} differ in {differing} rows of {name}")


def agree(got: pl.Series, wanted: pl.Series) -> pl.Series:
    if not wanted.dtype.is_float():
        return got.eq_missing(wanted)
    # A value that has cancelled to almost nothing keeps the rounding error of the column's usual ones.
    usual = wanted.abs().sum() / wanted.len()
    return ((got - wanted).abs() <= 1e-9 * wanted.abs() + 1e-12 * float(usual)).fill_null(False) | got.eq_missing(
        wanted
    )
