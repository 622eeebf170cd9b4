"""What is in Kafka's messages. Avro and Protobuf are checked against fastavro and Google's library."""

import io
import json
import struct
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import fastavro
import grpc_tools.protoc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from servers import Message, Registry, unique
from test_kafka import BOUNDED, OFTEN, STATE, UPSERT, filled, kill, table, values

MOMENT = datetime(2026, 3, 1, 12, 0, 0, 250000, UTC)
MOMENT_TEXT = "2026-03-01 12:00:00.25"
KEYED = "id BIGINT, name TEXT, PRIMARY KEY (id) NOT ENFORCED"


def read(tailrace, kafka, messages, columns, options):
    return tailrace.objects(table(kafka, filled(kafka, messages), columns, BOUNDED | options) + "SELECT * FROM t")


def copy(tailrace, kafka, rows, columns, options):
    """Writes rows, given as JSON, to a new topic."""
    source, sink = filled(kafka, rows), kafka.topic()
    tables = table(kafka, source, columns, BOUNDED) + table(kafka, sink, columns, options, "sink")
    tailrace.run(tables + "INSERT INTO sink SELECT * FROM t", "--threads=1")
    return sink


def confluent(name, registry):
    return {"format": f"{name}-confluent", f"{name}-confluent.url": registry.url}


def frame(schema_id, body):
    return struct.pack(">bI", 0, schema_id) + body


def unframe(registry, content):
    magic, schema_id = struct.unpack_from(">bI", content)
    assert magic == 0
    return registry.schemas[schema_id], content[5:]


def test_json_both_ways(tailrace, kafka):
    columns = "n INT, s TEXT, place ROW<x INT, tags ARRAY<TEXT>>"
    rows = [{"n": 1, "s": 'é\n"', "place": {"x": 2, "tags": ["a", None]}}, {"n": None, "s": "", "place": None}]
    messages = [json.dumps(rows[0], indent=2), {"s": "", "unknown": [1]}]
    assert read(tailrace, kafka, messages, columns, {}) == rows
    assert values(kafka, copy(tailrace, kafka, rows, columns, {})) == rows


def test_csv_both_ways(tailrace, kafka):
    options = {"format": "csv", "csv.field-delimiter": ";"}
    rows = [{"n": 1, "s": "s"}, {"n": 2, "s": 'a;"b"\nc'}, {"n": None, "s": ""}, {"n": 4, "s": None}]
    messages = [b"1;s", b'2;"a;""b""\nc"', b';""', b"4;"]
    assert read(tailrace, kafka, messages, "n INT, s TEXT", options) == rows
    assert [message.value for message in kafka.read(copy(tailrace, kafka, rows, "n INT, s TEXT", options))] == messages


@pytest.mark.parametrize(
    ("kind", "content", "shown"),
    [("TEXT", " two\nlinés ".encode(), " two\nlinés "), ("BYTES", b"\0\n\xff", "\\x000aff")],
)
def test_raw_both_ways(tailrace, kafka, kind, content, shown):
    source, sink = filled(kafka, [content]), kafka.topic()
    sql = table(kafka, source, f"v {kind}", BOUNDED | {"format": "raw"})
    assert tailrace.objects(sql + "SELECT * FROM t") == [{"v": shown}]
    tailrace.run(sql + table(kafka, sink, f"v {kind}", {"format": "raw"}, "sink") + "INSERT INTO sink SELECT * FROM t")
    assert [message.value for message in kafka.read(sink)] == [content]


def record(title, /, **fields):
    return {"type": "record", "name": title, "fields": [{"name": name, "type": kind} for name, kind in fields.items()]}


def to_avro(registry, schema, row):
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, row)
    return frame(registry.register(unique("subject"), schema), body.getvalue())


def from_avro(registry, content):
    entry, body = unframe(registry, content)
    stream = io.BytesIO(body)
    row = fastavro.schemaless_reader(stream, json.loads(entry["schema"]))
    assert stream.read() == b""
    return row


def test_avro_scalars_are_read(tailrace, kafka, registry):
    cents = {"logicalType": "decimal", "precision": 9, "scale": 2}
    cases = {
        "flag": ("boolean", True, "BOOLEAN", True),
        "small": ("int", -(2**31), "INT", -(2**31)),
        "big": ("long", 2**63 - 1, "BIGINT", 2**63 - 1),
        "single": ("float", 1.5, "FLOAT", 1.5),
        "wide": ("double", -0.1, "DOUBLE", -0.1),
        "word": ("string", "né", "TEXT", "né"),
        "octets": ("bytes", b"\0\xff", "BYTES", "\\x00ff"),
        "pair": ({"type": "fixed", "name": "Pair", "size": 2}, b"ab", "BYTES", "\\x6162"),
        "suit": ({"type": "enum", "name": "Suit", "symbols": ["CLUBS", "HEARTS"]}, "HEARTS", "TEXT", "HEARTS"),
        "price": ({"type": "bytes"} | cents, Decimal("-1234.56"), "DECIMAL(9, 2)", -1234.56),
        "fee": ({"type": "fixed", "name": "Fee", "size": 5} | cents, Decimal("-0.05"), "DECIMAL(12, 4)", -0.05),
        "born": ({"type": "int", "logicalType": "date"}, date(1969, 12, 31), "DATE", "1969-12-31"),
        "millis": ({"type": "long", "logicalType": "timestamp-millis"}, MOMENT, "TIMESTAMP", MOMENT_TEXT),
        "micros": ({"type": "long", "logicalType": "timestamp-micros"}, MOMENT, "TIMESTAMP", MOMENT_TEXT),
        "absent": (["null", "long"], None, "BIGINT", None),
        "present": (["string", "null"], "here", "TEXT", "here"),
    }
    kinds, sent, declared, expected = ({name: case[i] for name, case in cases.items()} for i in range(4))
    columns = ", ".join(f"{name} {kind}" for name, kind in declared.items())
    message = to_avro(registry, record("Scalars", **kinds), sent)
    assert read(tailrace, kafka, [message], columns, confluent("avro", registry)) == [expected]


def test_nested_avro_is_read(tailrace, kafka, registry):
    schema = record(
        "Trip",
        unused={"type": "map", "values": {"type": "array", "items": "string"}},
        origin=record("Point", x="int", label=["null", "string"]),
        stops={"type": "array", "items": ["null", "Point"]},
        goal="Point",
        counts={"type": "map", "values": "long"},
    )
    point, bare = {"x": 1, "label": "a"}, {"x": 2, "label": None}
    trip = {"origin": point, "stops": [bare, None, point], "goal": bare, "counts": {"a": 1, "b": 2}}
    columns = "counts TEXT, goal TEXT, origin ROW<label TEXT, x INT>, stops ARRAY<ROW<x INT, label TEXT>>"
    message = to_avro(registry, schema, trip | {"unused": {"k": ["v", "w"]}})
    [row] = read(tailrace, kafka, [message], columns, confluent("avro", registry))
    assert row | {name: json.loads(row[name]) for name in ("counts", "goal")} == trip


def test_each_avro_message_is_read_under_its_own_schema(tailrace, kafka, registry):
    old = to_avro(registry, record("User", id="int", gone="string"), {"id": 1, "gone": "x"})
    new = to_avro(registry, record("User", name="string", id="long"), {"name": "bo", "id": 2**40})
    rows = read(tailrace, kafka, [old, new, old], "id BIGINT, name TEXT", confluent("avro", registry))
    assert rows == [{"id": 1, "name": None}, {"id": 2**40, "name": "bo"}, {"id": 1, "name": None}]


def test_avro_is_written(tailrace, kafka, registry):
    columns = """flag BOOLEAN, n BIGINT, x DOUBLE, s TEXT, price DECIMAL(9, 2), born DATE, ts TIMESTAMPTZ,
        place ROW<x INT, tags ARRAY<TEXT>>"""
    plain = {"flag": True, "n": -(2**40), "x": 0.1, "s": "né", "place": {"x": 1, "tags": ["a", None]}}
    given = plain | {"price": -1.28, "born": "2026-03-01", "ts": MOMENT_TEXT}
    sink = copy(tailrace, kafka, [given, {}], columns, confluent("avro", registry))
    assert [from_avro(registry, message.value) for message in kafka.read(sink)] == [
        plain | {"price": Decimal("-1.28"), "born": date(2026, 3, 1), "ts": MOMENT},
        dict.fromkeys(given),
    ]
    assert f"{sink}-value" in registry.subjects


def test_avro_keys_and_subjects(tailrace, kafka, registry):
    topic, subject = kafka.topic(), unique("subject")
    options = {
        "key.format": "avro-confluent",
        "value.format": "avro-confluent",
        "value.avro-confluent.subject": subject,
    }
    urls = {f"{part}.avro-confluent.url": registry.url for part in ("key", "value")}
    sql = table(kafka, topic, "id INT, b BYTES, PRIMARY KEY (id) NOT ENFORCED", UPSERT | BOUNDED | options | urls)
    tailrace.run(sql + "INSERT INTO t VALUES (7, X'00ff')")
    [message] = kafka.read(topic)
    assert from_avro(registry, message.key) == {"id": 7}
    assert from_avro(registry, message.value) == {"id": 7, "b": b"\0\xff"}
    assert {f"{topic}-key", f"{topic}-value", subject} & set(registry.subjects) == {f"{topic}-key", subject}
    assert tailrace.lines(sql + "SELECT * FROM t") == ["7,\\x00ff"]


def test_damaged_avro_is_a_bad_message(tailrace, kafka, registry):
    good = to_avro(registry, record("Word", s="string"), {"s": "whole"})
    topic = filled(kafka, [good, good[:-2], b"{}", b"\1" + good[1:], good])
    sql = table(kafka, topic, "s TEXT", BOUNDED | confluent("avro", registry)) + "SELECT * FROM t"
    assert "offset 1" in tailrace.error(sql, "--threads=1")
    done = tailrace.run(sql, "--set=on_error=skip")
    assert done.stdout == "s\nwhole\nwhole\n"
    assert "3 rows skipped" in done.stderr


def test_an_unknown_schema_is_named(tailrace, kafka, registry):
    sql = table(kafka, filled(kafka, [frame(987654, b"\2")]), options=BOUNDED | confluent("avro", registry))
    assert "987654" in tailrace.error(sql + "SELECT * FROM t")


def test_a_registry_with_a_password(tailrace, kafka):
    with Registry("ann:open-sesame") as registry:
        topic = filled(kafka, [to_avro(registry, record("Number", n="int"), {"n": 7})])
        right, wrong = (
            table(kafka, topic, "n INT", BOUNDED | confluent("avro", registry) | login) + "SELECT * FROM t"
            for login in [{"avro-confluent.basic-auth.user-info": f"ann:{word}"} for word in ("open-sesame", "barley")]
        )
        assert tailrace.lines(right) == ["7"]
        error = tailrace.error(wrong)
        assert "401" in error
        assert "barley" not in error


@pytest.fixture
def protoc(tmp_path):
    """Compiles the text of a schema, and gives the class of one of its messages: by default, the first."""

    def compile_schema(text, name=None, imports=None):
        for path, content in {"main.proto": text, **(imports or {})}.items():
            (tmp_path / path).write_text(content)
        built_in, output = Path(grpc_tools.protoc.__file__).with_name("_proto"), tmp_path / "descriptors"
        flags = [f"-I{tmp_path}", f"-I{built_in}", "--include_imports", f"--descriptor_set_out={output}"]
        assert grpc_tools.protoc.main(["protoc", *flags, "main.proto"]) == 0, text
        pool, files = descriptor_pool.DescriptorPool(), descriptor_pb2.FileDescriptorSet.FromString(output.read_bytes())
        for file in files.file:
            pool.Add(file)
        name = name or f"{files.file[-1].package}.{files.file[-1].message_type[0].name}".lstrip(".")
        return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))

    return compile_schema


def to_protobuf(registry, text, message, index=(), references=()):
    """The path to the message's type goes first, in zigzag form. An empty path means the first type."""
    path = bytes(2 * number for number in [len(index), *index])
    return frame(registry.register(unique("subject"), text, "PROTOBUF", references), path + message.SerializeToString())


ORDER = """syntax = "proto3";
package shop;
import "google/protobuf/timestamp.proto";
message Order {
  enum Status { NEW = 0; PAID = 1; }
  message Line { string item = 1; uint32 amount = 2; }
  int64 id = 1;
  sint32 change = 2;  // zigzag
  fixed64 serial = 3;
  double weight = 4;
  bool gift = 5;
  bytes token = 6;
  Status status = 7;
  optional string note = 8;
  repeated int32 sizes = 9;
  repeated Line parts = 10;
  Line best = 11;
  google.protobuf.Timestamp ts = 12;
  map<string, int32> counts = 13;
  oneof payment { string card = 14; int32 cash = 15; }
  string unused = 2000;
}"""


def test_protobuf_is_read(tailrace, kafka, registry, protoc):
    line = {"item": "né", "amount": 2}
    plain = {"id": -5, "change": -3, "serial": 2**40, "weight": 0.1, "gift": True, "status": "PAID", "note": ""}
    plain |= {"sizes": [1, -1, 300], "parts": [line, line], "best": line, "cash": 0}
    order = protoc(ORDER)(**plain, token=b"\0\xff", ts=MOMENT, counts={"a": 1}, unused="x")
    columns = """id BIGINT, change INT, serial BIGINT, weight DOUBLE, gift BOOLEAN, token BYTES, status TEXT, note TEXT,
        sizes ARRAY<INT>, parts ARRAY<ROW<item TEXT, amount INT>>, best ROW<item TEXT, amount INT>, ts TIMESTAMP,
        counts TEXT, card TEXT, cash INT"""
    [row] = read(tailrace, kafka, [to_protobuf(registry, ORDER, order)], columns, confluent("protobuf", registry))
    assert json.loads(row.pop("counts")) == {"a": 1}
    assert row == plain | {"token": "\\x00ff", "ts": MOMENT_TEXT, "card": None}


def test_an_absent_protobuf_field_is_null_only_if_it_can_be_unset(tailrace, kafka, registry, protoc):
    columns = "id BIGINT, gift BOOLEAN, status TEXT, sizes ARRAY<INT>, note TEXT, best ROW<item TEXT>, ts TIMESTAMP"
    empty = to_protobuf(registry, ORDER, protoc(ORDER)())
    assert read(tailrace, kafka, [empty], columns, confluent("protobuf", registry)) == [
        {"id": 0, "gift": False, "status": "NEW", "sizes": [], "note": None, "best": None, "ts": None}
    ]


def test_each_protobuf_message_names_its_schema_and_type(tailrace, kafka, registry, protoc):
    old = 'syntax = "proto3"; message A { int32 n = 1; }'
    new = """syntax = "proto3"; message A { int64 n = 1; string s = 2; }
        message B { message C { bool other = 1; } message D { string s = 1; int32 n = 2; } int32 n = 5; }"""
    messages = [
        to_protobuf(registry, old, protoc(old)(n=1)),
        to_protobuf(registry, new, protoc(new)(n=2, s="a"), index=[0]),
        to_protobuf(registry, new, protoc(new, "B")(n=3), index=[1]),
        to_protobuf(registry, new, protoc(new, "B.D")(n=4, s="d"), index=[1, 1]),
    ]
    rows = read(tailrace, kafka, messages, "n BIGINT, s TEXT", confluent("protobuf", registry))
    assert [(row["n"], row["s"]) for row in rows] == [(1, None), (2, "a"), (3, None), (4, "d")]


def test_a_protobuf_import_is_fetched_by_reference(tailrace, kafka, registry, protoc):
    money = 'syntax = "proto3"; package common; message Money { string currency = 1; int64 cents = 2; }'
    bill = 'syntax = "proto3"; import "money.proto"; message Bill { common.Money total = 1; }'
    subject = unique("common/money")
    for version in [money, money.replace("cents", "renamed")]:
        registry.register(subject, version, "PROTOBUF")
    row = {"total": {"currency": "NOK", "cents": 1250}}
    references = [{"name": "money.proto", "subject": subject, "version": 1}]
    message = to_protobuf(registry, bill, protoc(bill, imports={"money.proto": money})(**row), references=references)
    columns = "total ROW<currency TEXT, cents BIGINT>"
    assert read(tailrace, kafka, [message], columns, confluent("protobuf", registry)) == [row]


def test_protobuf_is_written(tailrace, kafka, registry, protoc):
    columns = "flag BOOLEAN, n BIGINT, x DOUBLE, s TEXT, ts TIMESTAMP, sizes ARRAY<INT>, place ROW<x INT, label TEXT>"
    plain = {"flag": True, "n": -(2**40), "x": 0.1, "s": "né", "sizes": [1, -1], "place": {"x": 1, "label": "a"}}
    options = confluent("protobuf", registry)
    sink = copy(tailrace, kafka, [plain | {"ts": MOMENT_TEXT}, {"n": 0}], columns, options)
    (entry, full), (_, sparse) = (unframe(registry, message.value) for message in kafka.read(sink))
    assert entry["schemaType"] == "PROTOBUF"
    assert f"{sink}-value" in registry.subjects
    assert full[0] == sparse[0] == 0
    kind = protoc(entry["schema"])
    assert kind.FromString(full[1:]) == kind(**plain, ts=MOMENT)
    assert kind.FromString(sparse[1:]) == kind(n=0)
    sql = table(kafka, sink, columns, BOUNDED | options) + "SELECT n, s, ts FROM t"
    assert tailrace.lines(sql) == [f"{-(2**40)},né,{MOMENT_TEXT}", "0,,"]


def event(op, before=None, after=None):
    before, after = (row and {"id": row[0], "name": row[1]} for row in (before, after))
    return {"before": before, "after": after, "source": {"table": "users"}, "op": op, "ts_ms": 1}


EVENTS = [
    event("r", after=(1, "ann")),
    event("c", after=(2, "bo")),
    event("c", after=(3, "cy")),
    event("u", (1, "ann"), (1, "anna")),
    # Unless it is told otherwise, PostgreSQL sends no old row with an update, and only the key with a delete.
    event("u", after=(3, "cyd")),
    event("d", before=(2, None)),
    None,
    # Debezium repeats events after a crash of its own.
    event("u", after=(3, "cyd")),
]


@pytest.mark.parametrize("form", ["bare", "wrapped", "avro"])
def test_debezium_events_give_the_latest_rows(tailrace, kafka, registry, form):
    schema = record(
        "Envelope",
        before=["null", record("Value", id="long", name=["null", "string"])],
        after=["null", "Value"],
        source=record("Source", table="string"),
        op="string",
        ts_ms=["null", "long"],
    )
    encode = {
        "bare": lambda change: change,
        "wrapped": lambda change: {"schema": {"type": "struct", "fields": []}, "payload": change},
        "avro": lambda change: to_avro(registry, schema, change),
    }[form]
    options = confluent("debezium-avro", registry) if form == "avro" else {"format": "debezium-json"}
    rows = read(tailrace, kafka, [Message(change and encode(change)) for change in EVENTS], KEYED, options)
    assert sorted((row["id"], row["name"]) for row in rows) == [(1, "anna"), (3, "cyd")]


def test_debezium_keeps_a_stored_table_in_step_across_a_kill(tailrace, kafka, write):
    topic = filled(kafka, EVENTS[:3])
    changes = table(kafka, topic, KEYED, {"format": "debezium-json"})
    write("init.sql", changes + "CREATE TABLE users (id BIGINT PRIMARY KEY, name TEXT);")
    server = tailrace.serve("init.sql", STATE, OFTEN)
    with server.connect() as db:
        db.execute("INSERT INTO users SELECT * FROM t")
        server.until(lambda: sorted(db.execute("SELECT * FROM users")) == [(1, "ann"), (2, "bo"), (3, "cy")])
    kill(server)
    kafka.send(topic, EVENTS[3:])
    server = tailrace.serve("init.sql", STATE, OFTEN)
    with server.connect() as db:
        server.until(lambda: sorted(db.execute("SELECT * FROM users")) == [(1, "anna"), (3, "cyd")])


def test_debezium_needs_a_key_and_is_only_read(tailrace, kafka):
    topic, options = kafka.topic(), BOUNDED | {"format": "debezium-json"}
    assert "PRIMARY KEY" in tailrace.error(table(kafka, topic, "id INT", options) + "SELECT * FROM t")
    assert "debezium" in tailrace.error(table(kafka, topic, KEYED, options) + "INSERT INTO t VALUES (1, 'a')").lower()
