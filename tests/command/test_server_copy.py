"""The server's COPY FROM STDIN, beside PostgreSQL's."""

import random

import psycopg
import pytest


def load(db, options, pieces):
    db.execute("DELETE FROM copied")
    try:
        with db.cursor().copy(f"COPY copied FROM STDIN {options}") as copy:
            for piece in pieces:
                copy.write(piece)
    except psycopg.DataError as error:
        return error.sqlstate
    return sorted(db.execute("SELECT * FROM copied"), key=repr)


CSV = [b"a", b" ", b'""', b'"x,\n"', b'" "" "', b"\\", b"N", b"\t", b'"\r"', b"'", b"';\\''", "é".encode()]
TEXT = [b"a", b" ", b"\\N", b"\\\\", b"\\t", b"\\\t", b"\\\n", b"\\101", b"\\x41", b"\\q", b'"', b",", "é".encode()]


@pytest.mark.parametrize(
    ("options", "delimiter", "parts"),
    [
        ("", b"\t", TEXT),
        ("(DELIMITER '|', NULL '')", b"|", TEXT),
        ("(FORMAT csv)", b",", CSV),
        ("(FORMAT csv, HEADER, NULL 'N', ESCAPE '\\')", b",", [*CSV, b'"\\"\\\\\\a"']),
        ("(FORMAT csv, DELIMITER ' ')", b" ", [b"a", b'" "', b'""', b"\t"]),
    ],
)
def test_rows_are_split_as_postgresql_splits_them(db, postgres, options, delimiter, parts):
    rng, outcomes = random.Random(1), set()

    def cell():
        return b"".join(rng.choices(parts, k=rng.randrange(4)))

    db.execute("CREATE TABLE copied (a TEXT, b TEXT)")
    with postgres.connect() as reference:
        reference.execute("CREATE TEMPORARY TABLE copied (a text, b text)")
        for _ in range(40):
            end = rng.choice([b"\n", b"\r\n"])
            lines = [delimiter.join(cell() for _ in range(rng.choice([2] * 20 + [1, 3]))) for _ in range(4)]
            data = end.join(lines) + rng.choice([b"", end, end + b"\\." + end + b"ignored"])
            cut = rng.randrange(len(data))
            expected = load(reference, options, [data])
            assert load(db, options, [data[:cut], data[cut:]]) == expected, data
            outcomes.add(type(expected))
    assert outcomes == {list, str}


def test_a_row_past_the_limit_is_refused(db):
    db.execute("CREATE TABLE copied (a TEXT)")
    with pytest.raises(psycopg.errors.ProgramLimitExceeded, match="longer than the limit of 64 MB"):
        load(db, "CSV", [b'"', *[b"x" * 2**16] * 1030])
