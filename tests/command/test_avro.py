"""Avro as writers really produce it, and as it arrives when it is damaged."""

import json
import random
import uuid
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import pytest
from servers import Message, unique
from test_kafka import BOUNDED, UPSERT, filled, table
from test_kafka_formats import KEYED, MOMENT, MOMENT_TEXT, confluent, event, frame, read, record, to_avro

SKIP = {"on_error": "skip", "rejects": "rejects.jsonl"}


def logical(kind, name, /, **more):
    return {"type": kind, "logicalType": name} | more


def rejects(tailrace):
    return [json.loads(line) for line in (tailrace.folder / "rejects.jsonl").read_text().splitlines()]


def test_values_of_another_kind_than_their_column(tailrace, kafka, registry):
    identifier, cents = uuid.UUID(int=0x1234 << 100), logical("bytes", "decimal", precision=100, scale=3)
    cases = {
        "epoch": ("long", 1772366400250, "TIMESTAMP", MOMENT_TEXT),
        "iso": ("string", "2026-03-01T13:00:00.25+01:00", "TIMESTAMP", MOMENT_TEXT),
        "spelt": ("string", "31/1/2026", "DATE", "2026-01-31"),
        "digits": ("string", "12.50", "DECIMAL(9, 2)", 12.5),
        "tenth": ("float", 0.1, "DOUBLE", 0.1),
        "rounded": (cents, Decimal("1.005"), "DECIMAL(9, 2)", 1.01),
        "exact": (cents, Decimal("1e60"), "TEXT", f"1{'0' * 60}.000"),
        "clock": (logical("int", "time-millis"), time(12, 34, 56, 789000), "TEXT", "12:34:56.789"),
        "day": (logical("long", "timestamp-micros"), MOMENT, "DATE", "2026-03-01"),
        "id": (logical("fixed", "uuid", name="Id", size=16), identifier.bytes, "TEXT", str(identifier)),
        "span": (
            logical("fixed", "duration", name="D", size=12),
            b"\1\0\0\0\2\0\0\0\0\0\0\0",
            "INTERVAL",
            "1 mon 2 days",
        ),
        "unknown": (logical("long", "no such type"), 7, "INT", 7),
        "either": (["null", "long", "string"], "8", "INT", 8),
        "shape": ([record("A", a="int"), record("B", b="int")], {"b": 2}, "ROW<a INT, b INT>", {"a": None, "b": 2}),
        "pairs": ({"type": "map", "values": "int"}, {"y": 2, "x": 1}, "ROW<x INT>", {"x": 1}),
        "nothing": ("null", None, "INT", None),
        "nothings": ({"type": "array", "items": "null"}, [None], "ARRAY<INT>", [None]),
        "absent": (["null", record("C", n="null", u=["int", "string"])], None, "ROW<u TEXT>", None),
    }
    kinds, sent, declared, expected = ({name: case[i] for name, case in cases.items()} for i in range(4))
    columns = ", ".join(f'"{name}" {kind}' for name, kind in declared.items())
    message = to_avro(registry, record("Odd", **kinds), sent)
    assert read(tailrace, kafka, [message], columns, confluent("avro", registry)) == [expected]


@pytest.mark.parametrize("zone", ["UTC", "America/St_Johns"])
def test_whole_arrays_convert_as_single_values_do(tailrace, kafka, registry, zone):
    """A union of three types is converted value by value, and so is the plain twin of a union of two."""
    rng = random.Random(1)

    def moment():
        return datetime(1700, 1, 1) + timedelta(microseconds=rng.randrange(2**54))

    def cents():
        return Decimal(rng.randrange(-(10**9) + 1, 10**9)).scaleb(-2)

    cases = [
        ("long", lambda: rng.randrange(-(2**63), 2**63), ["BIGINT", "DOUBLE", "FLOAT", "DECIMAL(30, 4)"]),
        ("long", lambda: rng.randrange(10**12, 2 * 10**12), ["TIMESTAMP", "TIMESTAMPTZ"]),
        (logical("int", "date"), lambda: date.fromordinal(rng.randrange(1, 3652059)), ["DATE"]),
        (logical("long", "timestamp-millis"), lambda: rng.randrange(-(2**42), 2**42), ["TIMESTAMP", "TIMESTAMPTZ(9)"]),
        (logical("long", "local-timestamp-micros"), moment, ["TIMESTAMP", "TIMESTAMPTZ"]),
        (logical("long", "timestamp-nanos"), lambda: rng.randrange(-(2**62), 2**62), ["TIMESTAMP", "TIMESTAMP(9)"]),
        ("string", lambda: moment().isoformat(), ["TIMESTAMPTZ", "DATE"]),
        (logical("bytes", "decimal", precision=9, scale=2), cents, ["DECIMAL(9, 2)", "DECIMAL(38, 20)"]),
        ("bytes", lambda: rng.randbytes(rng.randrange(4)), ["BYTES"]),
    ]
    columns = {f"c{i}_{j}": (*case[:2], kind) for i, case in enumerate(cases) for j, kind in enumerate(case[2])}
    rows = [{name: rng.choice([make(), make(), None]) for name, (_, make, _) in columns.items()} for _ in range(200)]
    declared = ", ".join(f"{name} {kind}" for name, (_, _, kind) in columns.items())

    def result(*more):
        schema = record("R", **{name: ["null", kind, *more] for name, (kind, _, _) in columns.items()})
        topic = filled(kafka, [to_avro(registry, schema, row) for row in rows])
        sql = table(kafka, topic, declared, BOUNDED | confluent("avro", registry)) + "SELECT * FROM t"
        return tailrace.lines(sql, f"--set=timezone={zone}", "--set=batch_rows=64")

    assert result() == result("boolean")


def test_references_unions_of_events_and_recursion(tailrace, kafka, registry):
    subject, node = unique("node"), record("tree.Node", n="int", next=["null", "Node"])
    registry.register(subject, node)
    events = ["null", record("Chain", n="int", head="tree.Node"), "tree.Node"]
    references = [{"name": "tree.Node", "subject": subject, "version": 1}]
    number = registry.register(unique("subject"), json.dumps(events), references=references)
    bodies = [b"\2\2\4\0", b"\4" + b"\6\2" * 20 + b"\6\0", b"\2\x08\2\2\4\0", b"\0", b"\4" + b"\6\2" * 5000 + b"\6\0"]
    messages = [frame(number, body) for body in bodies]
    assert read(tailrace, kafka, messages, "n INT, head TEXT", confluent("avro", registry) | SKIP) == [
        {"n": 1, "head": '{"n":2,"next":null}'},
        {"n": 3, "head": None},
        {"n": 4, "head": '{"n":1,"next":{"n":2,"next":null}}'},
    ]
    assert [reject["message"] for reject in rejects(tailrace)] == [
        "broken Avro: the message is not a record",
        "an Avro record is nested in itself too deeply",
    ]


def test_each_bad_message_is_one_reject(tailrace, kafka, registry):
    suit = {"type": "enum", "name": "Suit", "symbols": ["A"]}
    schema = record("R", n="long", s=["null", "string"], e=suit, empty={"type": "array", "items": "null"})
    number = registry.register(unique("subject"), schema)
    bodies = {
        b"\2\2\1": "negative",
        b"\2\2\2\xff\0\0": "UTF-8",
        b"\2\4\2x\0\0": "branch",
        b"\2\0\2\0": "symbol",
        b"\2\0\0\xfe\xff\xff\xff\x0f\0": "more items",
        b"\2\2\xfe\xff\xff\xff\x0f": "cut short",
        b"\2\0\0\0\0": "left over",
        b"\x80\x08\2\2x\0\0": 'cannot read "512" as TINYINT',
    }
    messages = [frame(number, body) for bad in bodies for body in (b"\2\2\2x\0\0", bad)]
    columns = "n TINYINT, s TEXT, at BIGINT METADATA FROM 'offset'"
    rows = read(tailrace, kafka, messages, columns, confluent("avro", registry) | SKIP)
    assert rows == [{"n": 1, "s": "x", "at": 2 * at} for at in range(len(bodies))]
    found = rejects(tailrace)
    assert [reject["offset"] for reject in found] == [2 * at + 1 for at in range(len(bodies))]
    assert all(cause in reject["message"] for cause, reject in zip(bodies.values(), found, strict=True))
    assert json.loads(found[-1]["text"]) == {"n": 512, "s": "x", "e": "A", "empty": []}


def test_a_schema_that_doubles_with_each_name_is_refused(tailrace, kafka, registry):
    schema = record("T0", n="int")
    for level in range(1, 30):
        schema = record(f"T{level}", a=schema, b=f"T{level - 1}")
    topic = filled(kafka, [frame(registry.register(unique("subject"), schema), b"")])
    sql = table(kafka, topic, options=BOUNDED | confluent("avro", registry)) + "SELECT * FROM t"
    assert "more than 30000 types" in tailrace.error(sql)


@pytest.mark.parametrize(("key", "value"), [("raw", "avro-confluent"), ("avro-confluent", "json")])
def test_a_key_and_a_value_in_different_formats(tailrace, kafka, registry, key, value):
    def part(form, row):
        schema = record("R", **{name: "string" for name in row})
        return {"raw": row.get("k"), "json": row}.get(form) or to_avro(registry, schema, row)

    changes = [("a", "1"), ("b", "2"), ("c", "x"), ("a", None), ("b", "3"), ("d", "4")]
    messages = [Message(n and part(value, {"n": n}), part(key, {"k": k})) for k, n in changes]
    options = UPSERT | SKIP | {"key.format": key, "value.format": value, "avro-confluent.url": registry.url}
    rows = read(tailrace, kafka, messages, "k TEXT, n INT, PRIMARY KEY (k) NOT ENFORCED", options)
    assert sorted((row["k"], row["n"]) for row in rows) == [("b", 3), ("d", 4)]
    assert [json.loads(reject["text"]) for reject in rejects(tailrace)] == [{"k": "c", "n": "x"}]


def test_debezium_s_events_do_in_avro_what_they_do_in_json(tailrace, kafka, registry):
    rng, rows, events = random.Random(1), {}, []
    for step in range(2000):
        key, other, name = rng.randrange(200), rng.randrange(200), f"name {step}"
        if step in (300, 900):
            events.append(event("t"))
            rows.clear()
        elif key not in rows:
            events.append(event(rng.choice("cr"), after=(key, name)))
            rows[key] = name
        elif step % 4 == 0:
            events.append(event("d", before=(key, None)) if step % 8 else key)
            del rows[key]
        elif step % 4 == 1:
            events.append(event("u", after=(key, "__debezium_unavailable_value")))
        else:
            events.append(event("u", (key, rows.pop(key)), (other, name)))
            rows[other] = name

    def message(change):
        if isinstance(change, int):
            return Message(None, rng.choice([{"id": change}, to_avro(registry, record("K", id="int"), {"id": change})]))
        value = record("Value", id=rng.choice(["int", "long"]), name=["null", "string"])
        return to_avro(
            registry, record("Envelope", before=["null", value], after=["null", "Value"], op="string"), change
        )

    found = read(tailrace, kafka, list(map(message, events)), KEYED, confluent("debezium-avro", registry))
    assert sorted((row["id"], row["name"]) for row in found) == sorted(rows.items())
