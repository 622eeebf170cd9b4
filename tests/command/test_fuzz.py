"""Seeded mutations of good input. Any may be refused; none may crash or hang the command, or go uncounted.

`FUZZ_ROUNDS=50` runs fifty times as many, with other seeds.
"""

import gzip
import json
import os
import random
import re
import shutil
import struct
import subprocess
import zlib
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
from conftest import BINARY, DEADLINE_SECONDS
from make_fixture import BEFORE, FIXTURES
from test_kafka import BOUNDED, filled, table
from test_kafka_formats import (
    EVENTS,
    KEYED,
    MOMENT,
    ORDER,
    confluent,
    protoc,  # noqa: F401 (a fixture)
    record,
    to_avro,
    to_protobuf,
)

SPLICES = [
    b"\xff" * 9 + b"\x01",
    b"\xfe\xff\xff\xff\x0f",
    b"\0",
    b'"',
    b"\\u",
    b"\n",
    b"[" * 300,
    b"1e999",
    b"\xc3",
    b",",
]
COLUMNS = "id BIGINT, note TEXT, ts TIMESTAMP, price DECIMAL(9, 2), sizes ARRAY<INT>, best ROW<item TEXT>, counts TEXT"
ROW = {"id": -5, "note": 'né "so"', "price": Decimal("12.50"), "sizes": [1, 300], "best": {"item": "a"}}
JSON = json.dumps(ROW | {"ts": "2026-03-01T12:00:00.25Z", "counts": {"a": 1}}, default=float).encode()
CSV = b'-5,"n\xc3\xa9 ""so""",2026-03-01 12:00:00.25,12.50,,,x'


@pytest.fixture(params=range(int(os.environ.get("FUZZ_ROUNDS", 1))))
def rng(request):
    return random.Random(request.param)


def mutated(rng, content, keep=0):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 5])):
        start = rng.randint(min(keep, len(content)), len(content))
        other = rng.randint(0, len(content))
        new = rng.choice([b"", rng.randbytes(1), rng.randbytes(1), rng.choice(SPLICES), content[other : other + 20]])
        content[start : start + rng.choice([0, 1, 1, 1, 4, 1000])] = new
    return bytes(content)


def survives(folder, *arguments):
    done = subprocess.run(
        [BINARY, *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=DEADLINE_SECONDS
    )
    said = done.stderr.decode()
    assert done.returncode in (0, 1) and "internal error" not in said, said
    return done.returncode == 0


@pytest.mark.parametrize("form", ["json", "csv", "avro", "protobuf", "debezium"])
def test_each_message_is_a_row_or_a_reject(tailrace, kafka, registry, protoc, rng, form):  # noqa: F811
    schema = record(
        "Row",
        id="long",
        note=["null", "string"],
        ts={"type": "long", "logicalType": "timestamp-micros"},
        price={"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
        sizes={"type": "array", "items": "int"},
        nothing={"type": "array", "items": "null"},
        best=record("Line", item="string", rest=["null", "Line"]),
        counts={"type": "map", "values": "long"},
    )
    row = ROW | {"ts": MOMENT, "counts": {"a": 1}}
    order = protoc(ORDER)(**{name: value for name, value in row.items() if name != "price"}, parts=[{"amount": 1}])
    good, options, keep = {
        "json": (JSON, {}, 0),
        "csv": (CSV, {"format": "csv"}, 0),
        "avro": (to_avro(registry, schema, row | {"nothing": [None]}), confluent("avro", registry), 5),
        "protobuf": (to_protobuf(registry, ORDER, order), confluent("protobuf", registry), 5),
        "debezium": (json.dumps(EVENTS[3]).encode(), {"format": "debezium-json"}, 0),
    }[form]
    messages = [good, *(mutated(rng, good, keep) for _ in range(5000))]
    options = BOUNDED | options | {"on_error": "skip", "rejects": "rejects.jsonl"}
    declared = table(kafka, filled(kafka, messages), KEYED if form == "debezium" else COLUMNS, options)
    rows = tailrace.run(declared + "SELECT * FROM t", "--format=json").stdout.count("\n")
    rejects = (tailrace.folder / "rejects.jsonl").read_bytes().count(b"\n")
    assert rows > 0 and rejects > 0
    assert form == "debezium" or rows + rejects == len(messages)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.csv.gz", "t.parquet", "t.arrow"])
def test_files(tailrace, rng, name):
    (tailrace.folder / "good.jsonl").write_bytes((JSON + b"\n") * 20)
    tailrace.run(f"COPY (SELECT * FROM 'good.jsonl') TO '{name}'")
    path = tailrace.folder / name
    good, outcomes = path.read_bytes(), set()
    for _ in range(40):
        is_within = path.suffix == ".gz" and rng.random() < 0.5
        path.write_bytes(gzip.compress(mutated(rng, gzip.decompress(good))) if is_within else mutated(rng, good))
        declared = f"CREATE TABLE t {rng.choice(['', f'({COLUMNS})'])} WITH (path = '{name}');"
        outcomes.add(survives(tailrace.folder, "run", "-c", declared + "SELECT * FROM t"))
    assert False in outcomes


def test_statements(tailrace, rng):
    """They are only planned, or else defined, since a mutated query may never end."""
    tests = "".join(path.read_text() for path in sorted((Path(__file__).parents[1] / "sql").rglob("*.slt")))
    statements = [own for own in BEFORE.split(";")[:-1] if "filler" not in own]
    queries = re.findall(r"^query.*\n((?:.+\n)+?)----", tests, re.MULTILINE)
    seeds = [own for own in statements if own.strip().startswith(("CREATE", "ALTER"))]
    words = re.findall(r"'[^']*'|\w+|\S", "".join(statements + queries[::10]))
    with tailrace.serve("--state=state").connect() as db:
        for statement in statements:
            db.execute(statement)
        for number in range(1500):
            sql = rng.choice(seeds) if number % 2 else f"EXPLAIN {rng.choice(queries)}"
            tokens = re.findall(r"'[^']*'|\w+|\S", sql.replace("CREATE ", "CREATE OR REPLACE "))
            for _ in range(rng.choice([1, 1, 2, 4])):
                start = rng.randrange(1, len(tokens) + 1)
                tokens[start : start + rng.randrange(3)] = rng.choices(rng.choice([words, tokens]), k=rng.randrange(3))
            try:
                db.execute(" ".join(tokens))
            except psycopg.Error as error:
                assert error.sqlstate not in (None, "XX000"), " ".join(tokens)
        assert db.execute("SELECT 1").fetchall() == [(1,)]


def unpack_state(folder):
    subprocess.run(["tar", "--extract", "--file", max(FIXTURES.glob("state-*"))], cwd=folder, check=True)


def frames(content):
    position = 12
    while position + 20 <= len(content):
        head, body = struct.unpack_from("<IQ", content, position)
        position += 20 + head + body
        if position <= len(content):
            yield [content[position - body - head : position - body], content[position - body : position]]


def framed(head, body):
    header = struct.pack("<IQI", len(head), len(body), zlib.crc32(head + body))
    return header + struct.pack("<I", zlib.crc32(header)) + head + body


def changed(rng, value):
    """JSON with one value left out, or replaced."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        place = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.05:
            del value[place]
        else:
            value[place] = changed(rng, value[place])
        return value
    return rng.choice([0, 1, 2, -1, 2**63 - 1, -(2**63), 2**40] if type(value) is int else [None, "", [], 0, not value])


def test_state_whose_checksums_hold(tmp_path, rng):
    unpack_state(tmp_path)
    jobs, folder, outcomes = sorted(tmp_path.glob("jobs/*")), tmp_path / "jobs" / "copy", set()
    for _ in range(30):
        shutil.copytree(rng.choice(jobs), folder)
        paths = sorted(folder.glob(rng.choice(["state/log-*", "state/segment-*"])))
        path = rng.choice([own for own in paths if any(frames(own.read_bytes()))])
        content = path.read_bytes()
        parts = list(frames(content))
        checkpoints = [part for part in parts if b'"manifest"' in part[0]]
        part = checkpoints[-1] if checkpoints and rng.random() < 0.7 else rng.choice(parts)
        if part[1] and rng.random() < 0.5:
            place = rng.randrange(len(part[1]))
            part[1] = part[1][:place] + rng.randbytes(1) + part[1][place + 1 :]
        else:
            part[0] = json.dumps(changed(rng, json.loads(part[0]))).encode()
        path.write_bytes(content[:12] + b"".join(framed(*part) for part in parts))
        outcomes.add(survives(folder, "run", "job.sql", "--state=state"))
        shutil.rmtree(folder)
    assert outcomes == {True, False}


@pytest.mark.parametrize(
    ("job", "old", "new", "message"),
    [
        ("joins", rb'(?<="waiting":\[0,\[1,2,)0', b"1", "two columns have one place"),
        ("windows", rb'("groups":\[\[\d+,)\d+', rb"\g<1>%d" % 2**62, "a pane counts in too many windows"),
    ],
)
def test_a_part_that_makes_no_sense_is_damage(tailrace, tmp_path, job, old, new, message):
    unpack_state(tmp_path)
    tailrace.folder = tmp_path / "jobs" / job
    for path in tailrace.folder.glob("state/segment-*"):
        content = path.read_bytes()
        path.write_bytes(
            content[:12] + b"".join(framed(re.sub(old, new, head), body) for head, body in frames(content))
        )
    assert message in tailrace.call("run", "job.sql", "--state=state", status=1).stderr
