"""Long records, much text in one batch, and the rarer ways to join records and frames."""

import json
import struct

import pyarrow as pa
import pytest


@pytest.mark.parametrize("name", ["t.jsonl", "t.csv"])
def test_lines_of_nine_megabytes(tailrace, write, name):
    text = "x" * 9_000_000
    lines = [json.dumps({"n": n, "s": text}) if name == "t.jsonl" else f"{n},{text}" for n in range(3)]
    write(name, "\n".join(["n,s"] * (name == "t.csv") + lines))
    assert tailrace.lines(f"SELECT sum(n), sum(length(s)) FROM '{name}'") == ["3,27000000"]


def test_more_text_in_one_batch_than_an_array_holds(tailrace, write):
    write("t.csv", "n\n" + "".join(f"{n}\n" for n in range(3000)))
    sql = "SELECT sum(octet_length(repeat('0123456789', 75000 + n))), sum(n) FROM 't.csv'"
    assert tailrace.lines(sql) == [f"{sum(750_000 + 10 * n for n in range(3000))},{sum(range(3000))}"]


def test_skippable_frames_of_zstd(tailrace, write):
    def skippable(number):
        return struct.pack("<2I", 0x184D2A50 + number, 4) + b"1,2\n"

    first, second = (pa.compress(text, "zstd", asbytes=True) for text in (b"n\n1\n", b"2\n"))
    write("t.csv.zst", skippable(0) + first + skippable(15) + second + skippable(14))
    assert tailrace.lines("SELECT * FROM 't.csv.zst'") == ["1", "2"]


@pytest.mark.parametrize(
    "text",
    [
        '{"n":1}{"n":2} {"n":3}',
        '{"n":1}\n{"n":2}{"n":3}\n',
        '{\n"n":1\n}{\n"n":2\n}{"n":3}',
        '[{"n":1}]\n[][{"n":2},{"n":3}]',
    ],
)
def test_objects_back_to_back(tailrace, write, text):
    write("t.json", text)
    assert tailrace.lines("SELECT * FROM 't.json'") == ["1", "2", "3"]


def test_a_bad_object_among_those_of_a_line_costs_only_itself(tailrace, write):
    write("t.json", '{"n":1}\n{"n":"x"}{"n":2}{"n":\n{"n":3}\n{"n":"y"}\n')
    sql = "CREATE TABLE t (n INT) WITH (path = 't.json', on_error = 'skip', rejects = 'bad'); SELECT * FROM t"
    assert tailrace.lines(sql) == ["1", "2", "3"]
    rejects = [json.loads(line) for line in (tailrace.folder / "bad").read_text().splitlines()]
    assert [(row["line"], row["text"]) for row in rejects] == [(2, '{"n":"x"}'), (2, '{"n":'), (4, '{"n":"y"}')]
