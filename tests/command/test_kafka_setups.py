"""Kafka with what real clusters have: other names for properties, internal topics, damage, and Java's schemas."""

import io
from datetime import UTC, datetime

import fastavro
import pytest
from servers import Registry, unique
from test_kafka import BOUNDED, UPSERT, filled, login, numbers, table
from test_kafka_formats import confluent, frame, from_avro, protoc, read, record, to_avro, to_protobuf, unframe

__all__ = ["protoc"]


def test_a_damaged_message_is_an_error(tailrace, kafka):
    topic = filled(kafka, [{"n": 123456}])
    with (kafka.folder / f"data/{topic}-0/{0:020}.log").open("r+b") as segment:
        segment.seek(segment.read().index(b"123456"))
        segment.write(b"9")
    errors = tailrace.error(table(kafka, topic, options=BOUNDED) + "SELECT * FROM t", "--set=on_error=skip")
    assert f"topic {topic}, partition 0 is damaged" in errors


def test_the_mechanism_may_have_librdkafka_s_name(tailrace, kafka):
    topic, scram = filled(kafka, numbers(1)), "SCRAM-SHA-256"
    options = BOUNDED | login(kafka, scram, kafka.USERS[scram][1]) | {"properties.sasl.mechanism": None}

    def sql(more):
        return table(kafka, topic, options=options | more) + "SELECT * FROM t;"

    # The names were taken in an order that differed from run to run.
    for _ in range(6):
        assert tailrace.lines(sql({"properties.sasl.mechanisms": scram})) == ["0"]
    assert "two names" in tailrace.error(
        sql({"properties.sasl.mechanisms": scram, "properties.sasl.mechanism": "PLAIN"})
    )
    assert "names no mechanism" in tailrace.error(sql({}))
    assert "GSSAPI" in tailrace.error(sql({"properties.sasl.mechanisms": "GSSAPI"}))


def test_a_pattern_leaves_out_internal_topics(tailrace, kafka):
    topic = kafka.topic(name=unique("__mine"))
    kafka.send(topic, ["x"])
    options = BOUNDED | {"topic": None, "topic-pattern": "__.*", "format": "raw"}
    sql = table(kafka, None, "v BYTES, topic TEXT METADATA", options)
    assert tailrace.lines(sql + "SELECT DISTINCT topic FROM t") == [topic]


def test_a_partition_with_no_end_is_not_read(tailrace, kafka):
    topic, group = filled(kafka, numbers(3), partitions=2), unique("group")
    kafka.send(topic, numbers(10, 13), partition=1)
    kafka.commit(group, topic, {1: 1})
    options = {"scan.startup.mode": "earliest-offset", "properties.group.id": group}

    def sql(mode, offsets=None):
        ends = {"scan.bounded.mode": mode, "scan.bounded.specific-offsets": offsets}
        return table(kafka, topic, options=options | ends) + "SELECT * FROM t"

    assert tailrace.lines(sql("specific-offsets", "partition:0,offset:2")) == ["0", "1"]
    assert tailrace.lines(sql("group-offsets")) == ["10"]
    assert "partition 2" in tailrace.error(sql("specific-offsets", "partition:2,offset:2"))


@pytest.mark.parametrize(
    "options",
    [
        {"scan.startup.timestamp-millis": 5},
        {"scan.bounded.specific-offsets": "partition:0,offset:1"},
        {"value.format": "csv"},
        {"timestamp_unit": "ms"},
        {"sink.partitioner": "fixed"},
        {"properties.partitioner.class": "a.B"},
        {"properties.value.deserializer": "a.Decrypting"},
        UPSERT | {"key.fields": "m"},
    ],
)
def test_an_option_that_would_change_rows_is_not_ignored(tailrace, kafka, options):
    sql = table(kafka, "unused", "n INT, m INT, PRIMARY KEY (n) NOT ENFORCED", options)
    assert list(options)[-1] in tailrace.error(sql + "INSERT INTO t VALUES (1, 2)")


class Troubled(Registry):
    """Gives some answers before its true ones."""

    troubles = ()

    def _answer(self, *request):
        return self.troubles.pop(0) if self.troubles else super()._answer(*request)


def test_only_an_unknown_schema_is_a_message_s_fault(tailrace, kafka):
    with Troubled() as registry:
        good = to_avro(registry, record("N", n="int"), {"n": 7})
        unusable = frame(registry.register("s", {"type": "no such type"}), b"")

        def run(messages, *troubles, **options):
            registry.troubles = [(status, {"error_code": status, "message": "trouble"}) for status in troubles]
            sql = table(kafka, filled(kafka, messages), options=BOUNDED | confluent("avro", registry))
            return tailrace.run(sql + "SELECT * FROM t", "--set=on_error=skip", **options)

        assert run([good, frame(999, b"")], 408, 429, 503).stdout == "n\n7\n"
        assert "404" in run([good], 404, status=1).stderr
        assert "cannot be used" in run([unusable], status=1).stderr


def test_avro_schemas_that_java_takes(tailrace, kafka, registry):
    fields = [
        {"name": "n", "type": "int", "default": None, "doc": None},
        {"name": "größe", "type": ["null", "string"], "default": "null", "aliases": ["a-b"]},
        {"name": "id", "type": {"type": "string", "logicalType": "uuid", "avro.java.string": "String"}, "default": ""},
        {"name": "first", "type": {"type": "enum", "name": "E", "symbols": ["a-b"], "default": "c"}},
        {"name": "second", "type": "my-db.2024.E", "default": 5},
        {"name": "default", "type": {"type": "error", "name": "Oops", "namespace": None, "fields": []}},
    ]
    schema = {"type": "record", "name": "Value", "namespace": "my-db.2024", "fields": fields}
    message = frame(registry.register(unique("subject"), schema), b"\x0e\x02\x02x\x02y\0\0")
    rows = read(tailrace, kafka, [message], 'n INT, "größe" TEXT, id TEXT, "second" TEXT', confluent("avro", registry))
    assert rows == [{"n": 7, "größe": "x", "id": "y", "second": "a-b"}]


def test_a_time_is_written_in_the_unit_that_it_declares(tailrace, kafka, registry):
    topic, at = kafka.topic(), "'1969-12-31 23:59:58.123456'"
    columns = "a TIMESTAMP(3), b TIMESTAMP, c TIMESTAMP_LTZ(0), d ROW<x ARRAY<TIMESTAMP(3)>, y TIMESTAMP(6)>"
    row = f"named_struct('x', [TIMESTAMP {at}], 'y', TIMESTAMP {at})"
    sql = table(kafka, topic, columns, confluent("avro", registry))
    tailrace.run(sql + f"INSERT INTO t VALUES ({at}, {at}, {at}, {row})")
    [message] = kafka.read(topic)
    micros = datetime(1969, 12, 31, 23, 59, 58, 123456)
    millis = micros.replace(microsecond=123000)
    expected = {"a": millis, "b": micros, "c": millis.replace(tzinfo=UTC), "d": {"x": [millis], "y": micros}}
    assert from_avro(registry, message.value) == expected
    # Flink takes the bare number as milliseconds.
    assert fastavro.schemaless_reader(io.BytesIO(unframe(registry, message.value)[1]), ["null", "long"]) == -1877


BUILT_IN = """calendar_period color date datetime dayofweek decimal expr fraction interval latlng money month
    phone_number postal_address quaternion timeofday"""


def test_confluent_s_built_in_imports(tailrace, kafka, registry, protoc):
    files = ["confluent/meta", "confluent/type/decimal", "confluent/type/variant"]
    imports = "".join(f'import "{file}.proto";' for file in files + [f"google/type/{f}" for f in BUILT_IN.split()])
    text = f"""syntax = "proto3"; {imports} message M {{
        confluent.type.Decimal price = 1 [(confluent.field_meta) = {{ params: [{{ key: "scale", value: "2" }}] }}];
        google.type.Date born = 2; google.type.Date parts = 3; google.type.TimeOfDay alarm = 4;
        google.type.Money fee = 5; google.type.DayOfWeek weekday = 6; }}"""
    alike = """syntax = "proto3"; message M { message D { bytes value = 1; int32 scale = 3; }
        message T { int32 a = 1; int32 b = 2; int32 c = 3; } message F { string code = 1; int64 units = 2; }
        D price = 1; T born = 2; T parts = 3; T alarm = 4; F fee = 5; int32 weekday = 6; }"""
    day, price = {"a": 2026, "b": 3, "c": 1}, {"value": b"\xfb\x1f", "scale": 2}
    sent = protoc(alike)(price=price, born=day, parts=day, alarm={"a": 7}, fee={"code": "NOK", "units": 5}, weekday=7)
    columns = """price DECIMAL(9, 2), born DATE, parts ROW<month INT>, alarm TEXT,
        fee ROW<currency_code TEXT, units INT>, weekday TEXT"""
    [row] = read(tailrace, kafka, [to_protobuf(registry, text, sent)], columns, confluent("protobuf", registry))
    fee = {"currency_code": "NOK", "units": 5}
    assert list(row.values()) == [-12.49, "2026-03-01", {"month": 3}, "07:00:00", fee, "SUNDAY"]


def test_an_exact_name_beats_one_of_another_case(tailrace, kafka, registry, protoc):
    avro = to_avro(registry, record("R", ab="int", aB="int"), {"ab": 1, "aB": 2})
    assert read(tailrace, kafka, [avro], "ab INT", confluent("avro", registry)) == [{"ab": 1}]
    text = 'syntax = "proto2"; message M { optional int32 ab = 1; optional int32 aB = 2; }'
    messages = [to_protobuf(registry, text, protoc(text)(**row)) for row in ({"ab": 1, "aB": 2}, {"aB": 2})]
    assert read(tailrace, kafka, messages, "ab INT", confluent("protobuf", registry)) == [{"ab": 1}, {"ab": None}]
