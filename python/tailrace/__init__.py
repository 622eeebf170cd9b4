"""A streaming SQL engine that compiles queries to machine code.

>>> import tailrace
>>> tailrace.connect().sql("SELECT 6 * $1", [7]).fetchall()
[(42,)]
"""

from ._connection import Connection, connect
from ._errors import DataError, Error, InternalError, IoError, QueryError, UnsupportedError, Warning
from ._native import VERSION as _VERSION
from ._results import Batch, Result

__version__: str = _VERSION
__all__ = [
    "Batch",
    "Connection",
    "DataError",
    "Error",
    "InternalError",
    "IoError",
    "QueryError",
    "Result",
    "UnsupportedError",
    "Warning",
    "connect",
]
