"""Python's values on their way in, as text, and times on their way out."""

import json
import math
from collections.abc import Iterable, Mapping
from datetime import date, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

MOST_DECIMAL_PLACES = 38


def to_zone(name: str) -> tzinfo | None:
    """Returns the zone of an IANA name, or of an offset such as `+05:30`."""
    if name.startswith(("+", "-")):
        return datetime.fromisoformat(f"1970-01-01T00:00{name}").tzinfo
    return timezone.utc if name == "UTC" else ZoneInfo(name)


def to_timedelta(months: int, days: int, nanos: int) -> timedelta:
    return timedelta(30 * months + days, microseconds=nanos // 1000)


def is_numpy_time(value: Any) -> bool:
    """Returns true for a NumPy time or duration, or an array of them, that `tolist` would turn into integers."""
    name = str(getattr(value, "dtype", "")) if hasattr(value, "tolist") else ""
    is_fine = name.startswith(("datetime64[", "timedelta64[")) and name.endswith(("ns]", "ps]", "fs]", "as]"))
    return is_fine or name in ("timedelta64[Y]", "timedelta64[M]")


def plain_numpy_time(value: Any) -> object:
    if value.ndim:
        return [plain(item) for item in value]
    if value != value:
        return None
    if value.dtype.kind == "M":
        return str(value.astype("datetime64[ns]")).replace("T", " ")
    if value.dtype.name.endswith("s]"):
        return f"{value.astype('timedelta64[ns]').tolist()} nanoseconds"
    return f"{value.astype('timedelta64[M]').tolist()} months"


def numpy_time_type(value: Any) -> str:
    return ("TIMESTAMP" if value.dtype.kind == "M" else "INTERVAL") + "[]" * int(value.ndim)


def plain(value: object) -> object:
    """Returns a value as JSON can hold it, in a form that its column reads back exactly."""
    match value:
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case Decimal():
            return f"{value:f}"
        case date():
            # pandas' missing time is unequal to itself.
            return str(value) if value == value else None
        case timedelta():
            return f"{value.days} days {value.seconds} seconds {value.microseconds} microseconds"
        case bytes() | bytearray() | memoryview():
            return f"\\x{value.hex()}"
        case UUID():
            return str(value)
        case Mapping():
            return {name: plain(item) for name, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
    # NumPy's numbers and arrays.
    if hasattr(value, "tolist") and not hasattr(value, "astimezone"):
        return plain_numpy_time(value) if is_numpy_time(value) else plain(value.tolist())
    raise TypeError(f"SQL has no value like a {type(value).__name__}")


def json_lines(rows: Iterable[object]) -> bytes:
    def line(row: object) -> str:
        if not isinstance(row, Mapping):
            raise TypeError(f"a row is a dict by column, and not a {type(row).__name__}")
        return json.dumps(plain(row))

    return "\n".join(map(line, rows)).encode()


def type_name(value: object) -> str:
    """Returns the name of a value's SQL type, or nothing if the value takes whatever type its place needs."""
    match value:
        case bool():
            return "BOOLEAN"
        case int():
            return "INT" if abs(value) < 2**31 else "BIGINT" if -(2**63) <= value < 2**63 else "DECIMAL 0"
        case float():
            return "DOUBLE"
        case Decimal():
            places = len(f"{value:f}".partition(".")[2])
            return f"DECIMAL {places}" if places <= MOST_DECIMAL_PLACES else "DOUBLE"
        case datetime():
            return "TIMESTAMPTZ" if value.tzinfo else "TIMESTAMP"
        case date():
            return "DATE"
        case timedelta():
            return "INTERVAL"
        case bytes() | bytearray() | memoryview():
            return "BYTES"
        case list() | tuple():
            names = [type_name(item) for item in value if item is not None]
            widest = max(names, key=lambda name: (name == "DOUBLE", name != "INT", len(name), name), default="")
            return f"{widest}[]"
    if is_numpy_time(value):
        return numpy_time_type(value)
    return type_name(value.tolist()) if hasattr(value, "tolist") else ""


def parameter(value: object) -> tuple[str | None, str]:
    """Returns the text of a parameter, and the name of its type."""
    simple = plain(value)
    return simple if simple is None or isinstance(simple, str) else json.dumps(simple), type_name(value)
