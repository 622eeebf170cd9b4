"""Exceptions and warnings. Their messages are the command's."""


class Error(Exception):
    """Any failure of Tailrace's. `sqlstate` is its code, as PostgreSQL's clients would get it."""

    __module__ = "tailrace"
    sqlstate: str = "42000"


class QueryError(Error):
    """The SQL, a setting or an option is wrong."""

    __module__ = "tailrace"


class UnsupportedError(Error):
    """The SQL is right, but Tailrace cannot run it."""

    __module__ = "tailrace"


class DataError(Error):
    """A row cannot be read or written, or an expression fails on it."""

    __module__ = "tailrace"


class IoError(Error, OSError):
    """Reading or writing has failed."""

    __module__ = "tailrace"


class InternalError(Error):
    """A bug in Tailrace."""

    __module__ = "tailrace"


class Warning(UserWarning):
    """Something that the command would print on standard error, such as the count of late rows."""

    __module__ = "tailrace"


def of_kind(kind: str, message: str, sqlstate: str) -> Error:
    kinds = {
        "Query": QueryError,
        "Unsupported": UnsupportedError,
        "Data": DataError,
        "Io": IoError,
        "Internal": InternalError,
    }
    error = kinds.get(kind, Error)(message)
    error.sqlstate = sqlstate
    return error
