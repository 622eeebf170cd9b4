"""Debezium's events, with the values and schemas that its PostgreSQL connector 3.1 writes by default."""

import base64
import json
import signal

import pytest
from servers import Message
from test_kafka import BOUNDED, OFTEN, STATE, filled, kill, table
from test_kafka_formats import KEYED, confluent, event, read, record, to_avro

JSON = {"format": "debezium-json"}
KEY = "PRIMARY KEY (id) NOT ENFORCED"
PLACEHOLDER = "__debezium_unavailable_value"
TRUNCATE = {"before": None, "after": None, "op": "t"}
DECIMAL = "org.apache.kafka.connect.data.Decimal"


def named(kind, name):
    return {"type": kind, "name": f"io.debezium.{name}"}


def cents(kind="bytes"):
    return {"type": kind, "name": DECIMAL, "parameters": {"scale": "2"}}


VARIABLE = named("struct", "data.VariableScaleDecimal") | {
    "fields": [{"type": "int32", "field": "scale"}, {"type": "bytes", "field": "value"}]
}
# Each column's schema, its value, its declared type and what it is read as. These need no schema.
EVIDENT = {
    "day": (named("int32", "time.Date"), 20513, "DATE", "2026-03-01"),
    "early": (named("int32", "time.Date"), -1, "DATE", "1969-12-31"),
    "never": (named("int32", "time.Date"), -2147472692, "DATE", "9999-12-31"),
    "days": ({"type": "array", "items": named("int32", "time.Date")}, [0, None], "ARRAY<DATE>", ["1970-01-01", None]),
    "number": (named("int32", "time.Date"), 20513, "INT", 20513),
    "micros": (named("int64", "time.MicroTimestamp"), 1772366400123456, "TIMESTAMP", "2026-03-01 12:00:00.123456"),
    "millis": (named("int64", "time.Timestamp"), 1772366400123, "TIMESTAMP", "2026-03-01 12:00:00.123"),
    "always": (named("int64", "time.Timestamp"), -9223372036832400, "TIMESTAMP", "0001-01-01 00:00:00"),
    "zoned": (
        named("string", "time.ZonedTimestamp"),
        "2026-03-01T10:00:00.000000Z",
        "TIMESTAMP",
        "2026-03-01 10:00:00",
    ),
    "endless": (named("string", "time.ZonedTimestamp"), "infinity", "TIMESTAMP", "9999-12-31 23:59:59.999999"),
    "price": (cents(), b"\xfb\x1f", "DECIMAL(10, 2)", -12.49),
    "digits": (cents(), base64.b64decode("1234"), "DECIMAL(10, 2)", -26588.24),
    "ratio": (VARIABLE, {"scale": 4, "value": b"09"}, "DOUBLE", 1.2345),
    "octets": ({"type": "bytes"}, b"\0\xff", "BYTES", "\\x00ff"),
    "word": ({"type": "string"}, "AP8=", "TEXT", "AP8="),
}
DESCRIBED = {
    "before_1970": (named("int64", "time.Timestamp"), -500, "TIMESTAMP", "1969-12-31 23:59:59.5"),
    "clock": (named("int64", "time.MicroTime"), 45296789012, "TEXT", "12:34:56.789012"),
    "span": (named("int64", "time.MicroDuration"), 93600000000, "INTERVAL", "26:00:00"),
    "finer": (cents(), b"\x04\xe1", "DECIMAL(12, 4)", 12.49),
    "wide": (cents(), b"\x05", "DOUBLE", 0.05),
    "exact": (VARIABLE, {"scale": -2, "value": b"\x07"}, "TEXT", "700"),
}


def as_avro(schema, defined):
    """The schema as Confluent's converter writes it. A record is defined once, and named after that."""
    kind, name = schema["type"], schema.get("name")
    if kind == "struct":
        fields = {field["field"]: as_avro(field, defined) for field in schema["fields"]}
        avro = name if name in defined else record(name, **fields) | {"connect.name": name}
        defined.add(name)
    elif kind == "array":
        avro = {"type": kind, "items": as_avro(schema["items"], defined)}
    elif name == DECIMAL:
        avro = {"type": kind, "logicalType": "decimal", "precision": 64, "scale": 2, "connect.name": name}
    else:
        avro = {"type": {"int32": "int", "int64": "long"}.get(kind, kind)} | ({"connect.name": name} if name else {})
    return ["null", avro]


@pytest.fixture(params=["bare", "wrapped", "avro"])
def form(request, registry):
    class Form:
        name = request.param
        options = confluent("debezium-avro", registry) if name == "avro" else JSON

        def encode(self, schema, payload):
            if self.name == "avro":
                return to_avro(registry, as_avro(schema, set())[1], payload)
            content = {"schema": schema, "payload": payload} if self.name == "wrapped" else payload
            return json.dumps(content, default=lambda octets: base64.b64encode(octets).decode())

        def struct(self, name, **fields):
            listed = [schema | {"field": field} for field, schema in fields.items()]
            return {"type": "struct", "name": f"my-db.public.t.{name}", "fields": listed}

        def event(self, fields, op, before=None, after=None):
            row = self.struct("Value", **fields)
            envelope = self.struct("Envelope", before=row, after=row, op={"type": "string"})
            return self.encode(envelope, {"before": before, "after": after, "op": op})

    return Form()


def test_each_type_is_read(tailrace, kafka, form):
    cases = {"id": ({"type": "int32"}, 1, "INT", 1)} | EVIDENT | ({} if form.name == "bare" else DESCRIBED)
    schemas, sent, declared, expected = ({name: case[i] for name, case in cases.items()} for i in range(4))
    columns = ", ".join(f'"{name}" {kind}' for name, kind in declared.items())
    assert read(tailrace, kafka, [form.event(schemas, "c", after=sent)], f"{columns}, {KEY}", form.options) == [
        expected
    ]


def test_a_decimal_with_no_schema_needs_a_scale_unless_it_is_a_number(tailrace, kafka):
    rows = [{"op": "c", "after": {"id": k, "v": v}} for k, v in enumerate(["1000", 1.5, "-2.25"])]
    found = read(tailrace, kafka, rows, f"id INT, v DECIMAL(9, 2), {KEY}", JSON)
    assert sorted(row["v"] for row in found) == [-2.25, 1.5, 1000]
    topic = filled(kafka, [{"op": "c", "after": {"id": 1, "v": "BOE="}}])
    for kind in ("DOUBLE", "DECIMAL"):
        sql = table(kafka, topic, f"id INT, v {kind}, {KEY}", BOUNDED | JSON)
        assert "DECIMAL(precision, scale)" in tailrace.error(sql + "SELECT * FROM t")


LARGE = {
    "id": {"type": "int32"},
    "n": {"type": "int32"},
    "s": {"type": "string"},
    "b": {"type": "bytes"},
    "words": {"type": "array", "items": {"type": "string"}},
    "ints": {"type": "array", "items": {"type": "int32"}},
}
LARGE_COLUMNS = f"id INT, n INT, s TEXT, b BYTES, words ARRAY<TEXT>, ints ARRAY<INT>, {KEY}"
WHOLE = {"s": "long", "b": b"\1", "words": ["w"], "ints": [5]}
UNCHANGED = {"s": PLACEHOLDER, "b": PLACEHOLDER.encode(), "words": [PLACEHOLDER], "ints": list(PLACEHOLDER.encode())}


def test_an_update_keeps_the_large_values_that_it_lacks(tailrace, kafka, form):
    def row(k, n, values):
        return {"id": k, "n": n} | values

    events = [
        *(form.event(LARGE, "c", after=row(k, 1, WHOLE)) for k in (1, 2)),
        form.event(LARGE, "u", after=row(1, 2, UNCHANGED)),
        form.event(LARGE, "u", row(1, None, dict.fromkeys(WHOLE)), row(1, 3, UNCHANGED)),
        form.event(LARGE, "u", after=row(2, 2, UNCHANGED | {"s": None})),
        form.event(LARGE, "u", after=row(2, 3, UNCHANGED)),
        form.event(LARGE, "u", row(3, 1, WHOLE), row(4, 3, UNCHANGED)),
    ]
    rows, whole = read(tailrace, kafka, events, LARGE_COLUMNS, form.options), WHOLE | {"b": "\\x01"}
    assert sorted(rows, key=lambda row: row["id"]) == [
        row(1, 3, whole),
        row(2, 3, whole | {"s": None}),
        row(4, 3, whole),
    ]


@pytest.mark.parametrize("op", ["u", "c"])
def test_a_large_value_that_no_event_has_is_an_error(tailrace, kafka, op):
    sql = table(kafka, filled(kafka, [event(op, after=(1, PLACEHOLDER))]), KEYED, BOUNDED | JSON)
    assert "REPLICA IDENTITY FULL" in tailrace.error(sql + "SELECT * FROM t")
    assert tailrace.lines(sql.replace(" name TEXT,", "") + "SELECT * FROM t") == ["1"]


def test_a_lone_tombstone_removes_its_key(tailrace, kafka, form):
    fields = {"id": named("int32", "time.Date")}
    keys = [form.encode(form.struct("Key", **fields), {"id": day}) for day in (1, 2)]
    messages = [Message(form.event(fields, "c", after={"id": day}), keys[day - 1]) for day in (1, 2)]
    messages += [Message(None, keys[0]), Message(None, "Struct{id=2}")]
    assert read(tailrace, kafka, messages, f"id DATE, {KEY}", form.options) == [{"id": "1970-01-03"}]


def test_a_delete_that_lacks_the_declared_key_is_an_error(tailrace, kafka):
    topic = filled(kafka, [event("c", after=(1, "ann")), event("d", before=(1, None))])
    sql = table(kafka, topic, KEYED.replace("(id)", "(name)"), BOUNDED | JSON)
    assert "lacks the row's key" in tailrace.error(sql + "SELECT * FROM t")


def test_a_truncation_removes_the_rows_before_it(tailrace, kafka):
    many = [event("c", after=(k, "x")) for k in range(3000)]
    events = [*many, TRUNCATE, event("c", after=(1, "ann")), {"op": "m"}, TRUNCATE, event("c", after=(2, "bo"))]
    assert read(tailrace, kafka, events, KEYED, JSON) == [{"id": 2, "name": "bo"}]


def test_a_truncation_and_a_large_value_reach_back_past_a_kill(tailrace, kafka):
    topic = filled(kafka, [event("c", after=(1, "ann")), event("c", after=(2, "bo"))])
    sql = table(kafka, topic, KEYED, JSON) + "SELECT id, name FROM t"
    run = tailrace.start(sql, STATE, OFTEN)
    assert sorted(run.line() for _ in range(3)) == ["+,1,ann", "+,2,bo", "op,id,name"]
    run.finish(signal.SIGINT)
    kafka.send(topic, [event("u", after=(1, PLACEHOLDER)), event("c", after=(3, "cy"))])
    run = tailrace.start(sql, STATE, OFTEN)
    run.expect("op,id,name", "+,3,cy")
    kafka.send(topic, [TRUNCATE])
    assert sorted(run.line() for _ in range(3)) == ["-,1,ann", "-,2,bo", "-,3,cy"]
    kill(run)


def test_a_truncation_that_cannot_be_applied_is_an_error(tailrace, kafka):
    sql = table(kafka, filled(kafka, [TRUNCATE], partitions=2), KEYED, BOUNDED | JSON)
    assert "several partitions" in tailrace.error(sql + "SELECT * FROM t")
    topic = filled(kafka, [event("c", after=(1, "ann"))])
    run = tailrace.start(table(kafka, topic, KEYED, JSON) + "SELECT * FROM t")
    run.expect("op,id,name", "+,1,ann")
    kafka.delete_records(topic, 1)
    kafka.send(topic, [TRUNCATE])
    assert "have expired" in run.finish(status=1)[1]


@pytest.mark.parametrize("options", [JSON, {}, {"json.ignore-parse-errors": "true"}], ids=str)
def test_a_time_may_be_null_at_first(tailrace, kafka, options):
    def message(k, at):
        return {"op": "c", "after": {"id": k, "at": at}} if options == JSON else {"id": k, "at": at}

    topic = filled(kafka, [message(1, None)])
    run = tailrace.start(table(kafka, topic, f"id INT, at TIMESTAMP, {KEY}", options) + "SELECT id, at FROM t")
    assert [run.line(), run.line()][1].endswith("1,")
    for k, at, shown in [(2, 1772366400000000, "2026-03-01 12:00:00"), (3, 86400000000, "1970-01-02 00:00:00")]:
        kafka.send(topic, [message(k, at)])
        assert run.line().endswith(f"{k},{shown}")


def test_an_exact_name_beats_one_of_another_case(tailrace, kafka, form):
    fields = dict.fromkeys(["ID", "t", "T"], {"type": "int32"})  # noqa: RUF024 (nothing changes it)
    message = form.event(fields, "c", after={"ID": 7, "t": 1, "T": 2})
    assert read(tailrace, kafka, [message], f"id INT, t INT, {KEY}", form.options) == [{"id": 7, "t": 1}]
