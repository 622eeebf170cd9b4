"""Reading and writing Kafka, against a real broker."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from servers import Message, unique

BOUNDED = {"scan.bounded.mode": "latest-offset"}
DISCOVERY = {"scan.topic-partition-discovery.interval": "100 milliseconds"}
UPSERT = {"connector": "upsert-kafka", "format": None, "key.format": "json", "value.format": "json"}
STATE = "--state=state"
OFTEN = "--set=checkpoint_interval=100 milliseconds"
SELDOM = "--set=checkpoint_interval=1 hour"
TIMED = "ts TIMESTAMP, WATERMARK FOR ts AS ts"
MINUTES = "SELECT window_start, count(*) AS n FROM TUMBLE({}, ts, INTERVAL '1 minute') GROUP BY window_start"
COPY = "INSERT INTO sink SELECT * FROM t;"
START = datetime(2026, 3, 1)
START_MILLIS = 1772323200000


def table(kafka, topic, columns="n INT", options=None, name="t"):
    """Declares a table of JSON messages. An option whose value is None is left out."""
    usual = {"connector": "kafka", "topic": topic, "properties.bootstrap.servers": kafka.address, "format": "json"}
    listed = ", ".join(f"'{key}' = '{value}'" for key, value in (usual | (options or {})).items() if value is not None)
    return f"CREATE TABLE {name} ({columns}) WITH ({listed});"


def filled(kafka, messages, partitions=1):
    topic = kafka.topic(partitions)
    kafka.send(topic, messages)
    return topic


def numbers(*bounds):
    return [{"n": n} for n in range(*bounds)]


def times(*seconds):
    return [{"ts": str(START + timedelta(seconds=second))} for second in seconds]


def values(kafka, topic):
    return [json.loads(message.value) for message in kafka.read(topic)]


def kill(run):
    return run.finish(signal.SIGKILL, status=-signal.SIGKILL)


@pytest.fixture(scope="module")
def history(kafka):
    """A topic with 0 to 3 in one partition and 10 to 13 in another, a second apart; and a group part of the way in."""
    topic, group = kafka.topic(2), unique("group")
    for partition in (0, 1):
        kafka.send(topic, [Message({"n": 10 * partition + n}, None, partition, 1000 * (n + 1)) for n in range(4)])
    kafka.commit(group, topic, {0: 3, 1: 1})
    return topic, group


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [3, 11, 12, 13]),
        ({"scan.startup.mode": "earliest-offset"}, [0, 1, 2, 3, 10, 11, 12, 13]),
        ({"scan.startup.mode": "latest-offset"}, []),
        ({"scan.startup.mode": "timestamp", "scan.startup.timestamp-millis": 3000}, [2, 3, 12, 13]),
        ({"scan.startup.mode": "timestamp", "scan.startup.timestamp-millis": 9000}, []),
        (
            {"scan.startup.mode": "specific-offsets", "scan.startup.specific-offsets": "partition:0,offset:2"},
            [2, 3, 11, 12, 13],
        ),
        ({"properties.group.id": None}, [0, 1, 2, 3, 10, 11, 12, 13]),
        ({"properties.group.id": "new"}, [0, 1, 2, 3, 10, 11, 12, 13]),
        ({"properties.group.id": "new", "properties.auto.offset.reset": "latest"}, []),
    ],
)
def test_where_reading_starts(tailrace, kafka, history, options, expected):
    topic, group = history
    sql = table(kafka, topic, options=BOUNDED | {"properties.group.id": group} | options)
    assert tailrace.lines(sql + "SELECT n FROM t ORDER BY n") == list(map(str, expected))


@pytest.mark.parametrize(
    ("mode", "options", "expected"),
    [
        ("group-offsets", {}, [0, 1, 2, 10]),
        ("timestamp", {"scan.bounded.timestamp-millis": 2500}, [0, 1, 10, 11]),
        (
            "specific-offsets",
            {"scan.bounded.specific-offsets": "partition:0,offset:1;partition:1,offset:3"},
            [0, 10, 11, 12],
        ),
    ],
)
def test_where_reading_ends(tailrace, kafka, history, mode, options, expected):
    topic, group = history
    modes = {"scan.startup.mode": "earliest-offset", "scan.bounded.mode": mode, "properties.group.id": group}
    sql = table(kafka, topic, options=modes | options)
    assert tailrace.lines(sql + "SELECT n FROM t ORDER BY n") == list(map(str, expected))


def test_a_group_with_no_offsets_can_be_an_error(tailrace, kafka, history):
    options = {"properties.group.id": "new", "properties.auto.offset.reset": "none"}
    assert "offset" in tailrace.error(table(kafka, history[0], options=BOUNDED | options) + "SELECT * FROM t")


def test_latest_offset_reads_only_what_comes(tailrace, kafka):
    topic = filled(kafka, [{"n": 1}])
    run = tailrace.start(table(kafka, topic, options={"scan.startup.mode": "latest-offset"}) + "SELECT * FROM t")
    # Nothing shows when the end has been found, so rows are added until one comes out.
    run.until(lambda: kafka.send(topic, [{"n": 2}]) or run.has_output(0))
    run.expect("n", "2")


def test_several_topics_by_name_or_by_pattern(tailrace, kafka):
    stem = unique("log")
    for n, suffix in enumerate(["a", "b", "b-old"]):
        kafka.send(kafka.topic(name=f"{stem}-{suffix}"), [{"n": n}])
    for options in [{"topic": f"{stem}-a;{stem}-b"}, {"topic-pattern": f"{stem}-[ab]"}]:
        sql = table(kafka, None, "n INT, topic TEXT METADATA VIRTUAL", BOUNDED | options)
        assert tailrace.lines(sql + "SELECT * FROM t ORDER BY n") == [f"0,{stem}-a", f"1,{stem}-b"]


def test_only_committed_transactions_are_read(tailrace, kafka):
    topic, producer = kafka.topic(), kafka.producer(transactional=True)
    for n, end in enumerate([producer.abort_transaction, producer.commit_transaction, producer.abort_transaction]):
        producer.begin_transaction()
        kafka.send(topic, [{"n": n}], producer=producer)
        end()
    # The table ends although its last offsets hold no row.
    assert tailrace.lines(table(kafka, topic, options=BOUNDED) + "SELECT * FROM t") == ["1"]
    options = BOUNDED | {"properties.isolation.level": "read_uncommitted"}
    assert tailrace.lines(table(kafka, topic, options=options) + "SELECT * FROM t") == ["0", "1", "2"]


@pytest.mark.parametrize("threads", [1, 3])
def test_each_partition_has_its_own_watermark(tailrace, kafka, threads):
    topic = filled(kafka, times(3600, 3610, 20), partitions=2)
    kafka.send(topic, times(10, 30, 70), partition=1)
    done = tailrace.run(table(kafka, topic, TIMED, BOUNDED) + MINUTES.format("t"), f"--threads={threads}")
    assert done.stdout.splitlines()[1:] == ["2026-03-01 00:00:00,2", "2026-03-01 00:01:00,1", "2026-03-01 01:00:00,2"]
    assert "1 late row" in done.stderr


def test_a_window_waits_for_the_slowest_partition(tailrace, kafka):
    topic = filled(kafka, times(10, 70, 600), partitions=2)
    kafka.send(topic, times(20, 65), partition=1)
    run = tailrace.start(table(kafka, topic, TIMED) + MINUTES.format("t"))
    run.expect("window_start,n", "2026-03-01 00:00:00,2")
    kafka.send(topic, times(80, 130), partition=1)
    run.expect("2026-03-01 00:01:00,3")
    assert run.finish(signal.SIGINT)[0] == ""


def test_an_idle_partition_stops_holding_results_back(tailrace, kafka):
    topic = filled(kafka, times(10, 70), partitions=2)
    run = tailrace.start(table(kafka, topic, TIMED, {"idle_timeout": "300 milliseconds"}) + MINUTES.format("t"))
    run.expect("window_start,n", "2026-03-01 00:00:00,1")


def test_a_new_partition_is_read_from_its_start(tailrace, kafka):
    topic = filled(kafka, [{"n": 1}])
    run = tailrace.start(table(kafka, topic, options=DISCOVERY) + "SELECT * FROM t")
    run.expect("n", "1")
    kafka.add_partitions(topic, 2)
    kafka.send(topic, numbers(2, 4), partition=1)
    run.expect("2", "3")


def test_a_new_topic_that_matches_is_read(tailrace, kafka):
    first = filled(kafka, [{"n": 1}])
    run = tailrace.start(table(kafka, None, options=DISCOVERY | {"topic-pattern": f"{first}.*"}) + "SELECT * FROM t")
    run.expect("n", "1")
    kafka.send(kafka.topic(name=f"{first}-more"), [{"n": 2}])
    run.expect("2")


def test_metadata_is_read(tailrace, kafka):
    stamped = Message({"n": 1}, None, 1, START_MILLIS + 250, [("trace", b"\x00\xff"), ("trace", None)])
    topic = filled(kafka, [Message({"n": 0}, partition=1), stamped], partitions=2)
    columns = """n INT, topic TEXT METADATA, part INT METADATA FROM 'partition', place BIGINT METADATA FROM 'offset',
        ts TIMESTAMP METADATA FROM 'timestamp', kind TEXT METADATA FROM 'timestamp-type',
        headers ARRAY<ROW<key TEXT, value BYTES>> METADATA"""
    [row] = tailrace.objects(table(kafka, topic, columns, BOUNDED) + "SELECT * FROM t WHERE n = 1")
    assert row.pop("headers") == [{"key": "trace", "value": "\\x00ff"}, {"key": "trace", "value": None}]
    assert row == {"n": 1, "topic": topic, "part": 1, "place": 1, "ts": "2026-03-01 00:00:00.25", "kind": "CreateTime"}


def test_a_message_s_timestamp_can_be_the_event_time(tailrace, kafka):
    topic = filled(kafka, [Message({"n": 0}, timestamp=START_MILLIS + 1000 * second) for second in (1, 2, 61)])
    sql = table(kafka, topic, "n INT, ts TIMESTAMP METADATA FROM 'timestamp', WATERMARK FOR ts AS ts")
    tailrace.start(sql + MINUTES.format("t")).expect("window_start,n", "2026-03-01 00:00:00,2")


def test_metadata_is_written_unless_it_is_virtual(tailrace, kafka):
    source, sink = filled(kafka, [Message({"n": 1}, None, 0, START_MILLIS, [("a", b"\xff")])]), kafka.topic()
    columns = """n INT, place BIGINT METADATA FROM 'offset' VIRTUAL, ts TIMESTAMP METADATA FROM 'timestamp',
        headers ARRAY<ROW<key TEXT, value BYTES>> METADATA"""
    tables = table(kafka, source, columns, BOUNDED) + table(kafka, sink, columns, name="sink")
    tailrace.run(tables + "INSERT INTO sink SELECT n, ts, headers FROM t")
    [message] = kafka.read(sink)
    assert (json.loads(message.value), message.timestamp, message.headers) == ({"n": 1}, START_MILLIS, [("a", b"\xff")])


@pytest.mark.parametrize(
    ("options", "key", "value"),
    [
        ({}, {"k_id": 7}, {"k_id": 7, "n": 1}),
        ({"value.fields-include": "EXCEPT_KEY"}, {"k_id": 7}, {"n": 1}),
        ({"value.fields-include": "EXCEPT_KEY", "key.fields-prefix": "k_"}, {"id": 7}, {"n": 1}),
    ],
)
def test_keys_are_written_and_read(tailrace, kafka, options, key, value):
    topic = kafka.topic()
    sql = table(kafka, topic, "k_id INT, n INT", BOUNDED | {"key.format": "json", "key.fields": "k_id"} | options)
    tailrace.run(sql + "INSERT INTO t VALUES (7, 1)")
    assert [(json.loads(message.key), json.loads(message.value)) for message in kafka.read(topic)] == [(key, value)]
    assert tailrace.lines(sql + "SELECT * FROM t") == ["7,1"]


def test_keys_choose_partitions_as_java_does(tailrace, kafka):
    keys = [f"user {n * n}" for n in range(40)]
    theirs, ours = filled(kafka, [Message("", key, partition=-1) for key in keys], partitions=5), kafka.topic(5)
    rows = ", ".join(f"('{key}', 0)" for key in keys)
    sql = table(kafka, ours, "k TEXT, n INT", {"key.format": "raw", "key.fields": "k"})
    tailrace.run(sql + f"INSERT INTO t VALUES {rows}")
    expected, placed = ({message.key: message.partition for message in kafka.read(topic)} for topic in (theirs, ours))
    assert placed == expected


@pytest.mark.parametrize("bad", ["{broken", '{"n": "many"}', None])
def test_a_bad_message_is_named(tailrace, kafka, bad):
    topic = kafka.topic(2)
    kafka.send(topic, [*numbers(3), bad], partition=1)
    error = tailrace.error(table(kafka, topic, options=BOUNDED) + "SELECT * FROM t")
    assert all(part in error for part in [topic, "partition 1", "offset 3"])


def test_bad_messages_can_be_skipped_and_kept(tailrace, kafka, tmp_path):
    topic = filled(kafka, [{"n": 1}, '{"n": 2', {"n": 3}, None, {"n": "many"}, {"n": 4}])
    options = BOUNDED | {"on_error": "skip", "rejects": "rejects.jsonl"}
    done = tailrace.run(table(kafka, topic, options=options) + "SELECT * FROM t")
    assert done.stdout == "n\n1\n3\n4\n"
    assert "3 rows skipped" in done.stderr
    lines = (tmp_path / "rejects.jsonl").read_text().splitlines()
    assert all(topic in line and "partition" in line for line in lines)
    by_offset = {int(re.search(r"offset\W+(\d+)", line)[1]): json.loads(line) for line in lines}
    assert sorted(by_offset) == [1, 3, 4]
    assert by_offset[1]["text"] == '{"n": 2'


def test_an_upsert_topic_is_the_latest_of_each_key(tailrace, kafka):
    changes = [(1, "a"), (2, "b"), (1, "c"), (3, "d"), (2, None), (9, None), (3, None), (3, "e")]
    topic = filled(kafka, [Message(v and {"id": key, "v": v}, {"id": key}) for key, v in changes])
    sql = table(kafka, topic, "id INT, v TEXT, PRIMARY KEY (id) NOT ENFORCED", UPSERT | BOUNDED)
    assert sorted(tailrace.lines(sql + "SELECT * FROM t")) == ["1,c", "3,e"]


def test_an_upsert_topic_retracts_rows_from_before_a_restart(tailrace, kafka):
    topic = filled(kafka, [Message({"id": 1, "v": "a"}, {"id": 1})])
    sql = table(kafka, topic, "id INT, v TEXT, PRIMARY KEY (id) NOT ENFORCED", UPSERT) + "SELECT * FROM t"
    run = tailrace.start(sql, STATE)
    run.expect("op,id,v", "+,1,a")
    run.finish(signal.SIGTERM)
    kafka.send(topic, [Message({"id": 1, "v": "b"}, {"id": 1})])
    run = tailrace.start(sql, STATE)
    run.expect("op,id,v", "-,1,a", "+,1,b")
    kafka.send(topic, [Message(None, {"id": 1})])
    run.expect("-,1,b")


def test_an_upsert_sink_gets_updates_and_tombstones(tailrace, kafka):
    source, sink = filled(kafka, [{"k": "a"}]), kafka.topic()
    run = tailrace.start(
        table(kafka, source, "k TEXT")
        + table(kafka, sink, "k TEXT, n BIGINT, PRIMARY KEY (k) NOT ENFORCED", UPSERT, "sink")
        + "INSERT INTO sink SELECT k, count(*) FROM t GROUP BY k HAVING count(*) < 3"
    )
    for count in (1, 2):
        run.until(lambda count=count: kafka.ends(sink)[0] >= count)
        kafka.send(source, [{"k": "a"}])
    run.until(lambda: kafka.ends(sink)[0] >= 3)
    written = [(json.loads(message.key), message.value and json.loads(message.value)) for message in kafka.read(sink)]
    assert written == [({"k": "a"}, value) for value in [{"k": "a", "n": 1}, {"k": "a", "n": 2}, None]]


def test_what_changelogs_need(tailrace, kafka, history):
    topic = history[0]
    assert "PRIMARY KEY" in tailrace.error(table(kafka, topic, options=UPSERT | BOUNDED) + "SELECT * FROM t")
    tables = table(kafka, topic) + table(kafka, topic, "n BIGINT", name="sink")
    assert "updates" in tailrace.error(tables + "INSERT INTO sink SELECT count(*) FROM t")


@pytest.mark.parametrize("flags", [[], [STATE]])
def test_an_insert_commits_its_group_s_offsets(tailrace, kafka, flags):
    source, sink, group = filled(kafka, numbers(3), partitions=2), kafka.topic(), unique("group")
    kafka.send(source, numbers(3, 5), partition=1)
    tables = table(kafka, source, options={"properties.group.id": group}) + table(kafka, sink, name="sink")
    run = tailrace.start(tables + COPY, OFTEN, *flags)
    run.until(lambda: kafka.committed(group) == {0: 3, 1: 2})
    kill(run)
    kafka.settle(sink)
    assert sorted(row["n"] for row in values(kafka, sink)) == [0, 1, 2, 3, 4]


def test_a_select_commits_no_offsets(tailrace, kafka, history):
    group = unique("group")
    tailrace.run(table(kafka, history[0], options=BOUNDED | {"properties.group.id": group}) + "SELECT * FROM t", OFTEN)
    assert kafka.committed(group) == {}


def test_a_checkpoint_comes_before_the_group_s_offsets(tailrace, kafka):
    topic, group = filled(kafka, numbers(2)), unique("group")
    sql = table(kafka, topic, options={"properties.group.id": group}) + "SELECT * FROM t"
    run = tailrace.start(sql, STATE)
    run.expect("n", "0", "1")
    run.finish(signal.SIGTERM)
    kafka.send(topic, numbers(2, 4))
    kafka.commit(group, topic, {0: 3})
    tailrace.start(sql, STATE).expect("n", "2", "3")


@pytest.mark.parametrize(("guarantee", "before", "after"), [(None, 0, 1), ("at-least-once", 1, 2)])
def test_what_a_kill_between_checkpoints_leaves(tailrace, kafka, tmp_path, guarantee, before, after):
    source, sink, witness = filled(kafka, numbers(3)), kafka.topic(), tmp_path / "witness.csv"
    sql = (
        table(kafka, source)
        + table(kafka, sink, options={"sink.delivery-guarantee": guarantee}, name="sink")
        + f"CREATE TABLE witness (n INT) WITH (path = 'witness.csv'); {COPY} INSERT INTO witness SELECT * FROM t"
    )
    run = tailrace.start(sql, STATE, SELDOM)
    run.until(lambda: witness.exists() and witness.read_text().endswith("2\n") and kafka.ends(sink)[0] >= 3 * before)
    kill(run)
    assert values(kafka, sink) == numbers(3) * before
    kafka.send(source, [{"n": 3}])
    run = tailrace.start(sql, STATE, SELDOM)
    run.until(lambda: witness.read_text().endswith("3\n"))
    run.finish(signal.SIGTERM)
    run.until(lambda: {"n": 3} in values(kafka, sink))
    assert values(kafka, sink) == numbers(3) * after + [{"n": 3}]


def test_each_row_is_written_once_across_kills(tailrace, kafka):
    source, sink = kafka.topic(2), kafka.topic(2)
    sql = table(kafka, source) + table(kafka, sink, name="sink") + COPY
    for turn in range(4):
        ends = kafka.ends(sink)
        kafka.send(source, numbers(2000 * turn, 2000 * turn + 1000), partition=0)
        run = tailrace.start(sql, STATE, OFTEN, f"--threads={1 + turn % 3}")
        run.until(lambda ends=ends: kafka.ends(sink) != ends)
        kafka.send(source, numbers(2000 * turn + 1000, 2000 * turn + 2000), partition=1)
        kill(run)
    run = tailrace.start(sql, STATE, OFTEN)
    run.until(lambda: len({row["n"] for row in values(kafka, sink)}) == 8000)
    run.finish(signal.SIGTERM)
    assert sorted(row["n"] for row in values(kafka, sink)) == list(range(8000))


def test_history_and_a_topic_are_counted_once_across_kills(tailrace, kafka, tmp_path):
    # The history is out of order, and shares its last minute with the topic.
    past = [-600 + (n * 7919) % 630 for n in range(5000)]
    pq.write_table(pa.table({"ts": [START + timedelta(seconds=second) for second in past]}), tmp_path / "past.parquet")
    source, sink = kafka.topic(), kafka.topic()
    sql = (
        table(kafka, source, TIMED)
        + table(kafka, sink, "window_start TIMESTAMP, n BIGINT", name="sink")
        + "CREATE VIEW events AS SELECT ts FROM 'past.parquet' UNION ALL SELECT ts FROM t;"
        + f"INSERT INTO sink {MINUTES.format('events')}"
    )
    for turn in range(3):
        ends = kafka.ends(sink)
        kafka.send(source, times(*range(100 * turn, 100 * turn + 100)))
        run = tailrace.start(sql, STATE, OFTEN)
        run.until(lambda ends=ends: kafka.ends(sink) != ends)
        kill(run)
    kafka.send(source, times(300))
    run = tailrace.start(sql, STATE, OFTEN)
    counts = Counter(START + timedelta(minutes=second // 60) for second in [*past, *range(300)])
    run.until(lambda: len(kafka.read(sink)) >= len(counts))
    run.finish(signal.SIGTERM)
    written = [(datetime.fromisoformat(row["window_start"]), row["n"]) for row in values(kafka, sink)]
    assert sorted(written) == sorted(counts.items())


def test_a_finished_insert_is_not_done_again(tailrace, kafka):
    source, sink = filled(kafka, numbers(3)), kafka.topic()
    for _ in range(2):
        tailrace.run(table(kafka, source, options=BOUNDED) + table(kafka, sink, name="sink") + COPY, STATE)
    kafka.settle(sink)
    assert values(kafka, sink) == numbers(3)


def test_an_expired_offset_is_an_error(tailrace, kafka):
    topic = filled(kafka, numbers(2))
    sql = table(kafka, topic) + "SELECT * FROM t"
    run = tailrace.start(sql, STATE)
    run.expect("n", "0", "1")
    run.finish(signal.SIGTERM)
    kafka.send(topic, numbers(2, 6))
    kafka.delete_records(topic, before=4)
    assert all(part in tailrace.error(sql, STATE) for part in [topic, "offset"])
    options = {"scan.startup.mode": "specific-offsets", "scan.startup.specific-offsets": "partition:0,offset:1"}
    assert topic in tailrace.error(table(kafka, topic, options=options) + "SELECT * FROM t")
    assert tailrace.lines(table(kafka, topic, options=BOUNDED) + "SELECT * FROM t") == ["4", "5"]


def test_a_broker_is_waited_for_unless_it_was_never_there(tailrace, kafka):
    source, sink = filled(kafka, numbers(3)), kafka.topic()
    run = tailrace.start(table(kafka, source) + table(kafka, sink, name="sink") + COPY, STATE, OFTEN)
    run.until(lambda: len(kafka.read(sink)) == 3)
    # Giving up takes 15 seconds, which pass while the broker restarts.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        lost = tailrace.start(
            table(kafka, source, options={"properties.bootstrap.servers": nowhere}) + "SELECT * FROM t"
        )
        kafka.send(source, numbers(3, 6))
        kafka.stop()
        kafka.start()
        kafka.send(source, numbers(6, 9))
        run.until(lambda: len(kafka.read(sink)) >= 9)
        assert "warning" in run.finish(signal.SIGTERM)[1].lower()
        assert values(kafka, sink) == numbers(9)
        assert nowhere in lost.finish(status=1)[1]


def test_a_job_whose_brokers_are_away_stops_with_an_error_and_loses_nothing(tailrace, kafka):
    sink, arguments = kafka.topic(), (STATE, SELDOM, "--allow-host", kafka.address)
    server = tailrace.serve(*arguments)
    with server.connect() as db:
        db.execute(table(kafka, sink, options={"sink.delivery-guarantee": "at-least-once"}, name="sink"))
        db.execute("CREATE STREAM t (n INT)")
        [(job,)] = db.execute(COPY)
        db.execute("INSERT INTO t VALUES (0)")
        server.until(lambda: kafka.read(sink))
        kafka.stop()
        try:
            db.execute("INSERT INTO t VALUES (1)")
            server.until(lambda: (job, 2) in db.execute("SELECT id, rows_in FROM system.queries").fetchall())
            with pytest.raises(psycopg.Error, match="goes on at the next start"):
                db.execute(f"STOP JOB {job}")
            kill(server)
        finally:
            kafka.start()
    tailrace.serve(*arguments).until(lambda: {"n": 1} in values(kafka, sink))


def test_an_unknown_property_is_a_warning(tailrace, kafka, history):
    sql = table(kafka, history[0], options=BOUNDED | {"properties.no.such.thing": 1})
    done = tailrace.run(sql + "SELECT count(*) AS n FROM t")
    assert done.stdout == "n\n8\n"
    assert "no.such.thing" in done.stderr


def login(kafka, mechanism, password):
    module = "plain.PlainLoginModule" if mechanism == "PLAIN" else "scram.ScramLoginModule"
    user = kafka.USERS[mechanism][0]
    return {
        "properties.bootstrap.servers": kafka.secure_address,
        "properties.security.protocol": "SASL_SSL",
        "properties.ssl.ca.location": kafka.certificate,
        "properties.sasl.mechanism": mechanism,
        "properties.sasl.jaas.config": (
            f'org.apache.kafka.common.security.{module} required username="{user}" password="{password}";'
        ),
    }


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256"])
def test_sasl_over_tls_with_a_secret_from_the_environment(tailrace, kafka, mechanism):
    sql = table(kafka, kafka.topic(), options=BOUNDED | login(kafka, mechanism, "{{ KAFKA_PASSWORD }}"))
    env = os.environ | {"KAFKA_PASSWORD": kafka.USERS[mechanism][1]}
    tailrace.run(sql + "INSERT INTO t VALUES (7)", env=env)
    assert tailrace.lines(sql + "SELECT * FROM t", env=env) == ["7"]


def test_openssl_is_not_torn_down_under_a_client_that_is_closing(tailrace, kafka, history):
    options = BOUNDED | login(kafka, "PLAIN", kafka.USERS["PLAIN"][1])
    sql = table(kafka, history[0], options=options) + "SELECT count(*) FROM t"
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(tailrace.lines, [sql] * 100)) == [["8"]] * 100


def test_python_ends_after_its_clients(kafka, history):
    options = BOUNDED | login(kafka, "PLAIN", kafka.USERS["PLAIN"][1])
    sql = table(kafka, history[0], options=options) + "SELECT count(*) FROM t"
    code = f"""
import atexit, hashlib, os, subprocess
names = lambda: subprocess.getoutput("cat /proc/%d/task/*/comm" % os.getpid()).split()
atexit.register(lambda: print([name for name in names() if name.startswith("rdk:")]))
import tailrace
print(tailrace.connect().sql({sql!r}).fetchall())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "[(8,)]\n[]\n"


def test_java_s_trust_store_may_be_pem(tailrace, kafka, history):
    options = login(kafka, "PLAIN", kafka.USERS["PLAIN"][1]) | {
        "properties.ssl.ca.location": None,
        "properties.ssl.truststore.type": "PEM",
        "properties.ssl.truststore.location": kafka.certificate,
    }
    assert tailrace.lines(table(kafka, history[0], options=BOUNDED | options) + "SELECT count(*) FROM t") == ["8"]


def test_a_wrong_password_is_an_error_that_does_not_show_it(tailrace, kafka, history):
    sql = table(kafka, history[0], options=login(kafka, "SCRAM-SHA-256", "not-the-one"))
    error = tailrace.error(sql + "SELECT * FROM t")
    assert "authentication" in error.lower()
    assert "not-the-one" not in error


def test_a_literal_password_is_neither_shown_nor_stored(tailrace, kafka, tmp_path):
    password = kafka.USERS["PLAIN"][1]
    source, sink, options = kafka.topic(), kafka.topic(), login(kafka, "PLAIN", password)
    tables = table(kafka, source, options=options) + table(kafka, sink, options=options, name="sink")
    done = tailrace.run(tables + "DESCRIBE t; SHOW TABLES; EXPLAIN SELECT * FROM t")
    shown = done.stdout + done.stderr + tailrace.error(tables + "SELECT missing FROM t")
    for n in range(2):
        kafka.send(source, [{"n": n}])
        run = tailrace.start(tables + COPY, STATE, OFTEN)
        run.until(lambda n=n: values(kafka, sink) == numbers(n + 1))
        shown += "".join(run.finish(signal.SIGTERM))
    assert password not in shown
    stored = [path for path in (tmp_path / "state").rglob("*") if path.is_file()]
    assert stored
    assert [path for path in stored if password.encode() in path.read_bytes()] == []


def count_as_client(server, declaration):
    with server.connect() as db:
        db.execute("DROP TABLE IF EXISTS t")
        db.execute(declaration)
        return db.execute("SELECT count(n) FROM t").fetchone()[0]


def test_a_client_needs_leave_to_name_a_broker(server, kafka, history):
    with pytest.raises(psycopg.Error, match="allow-host"):
        count_as_client(server, table(kafka, history[0], options=BOUNDED))


def test_a_client_gets_only_the_hosts_that_are_allowed(tailrace, kafka, registry, history):
    server = tailrace.serve("--allow-host", kafka.address)
    assert count_as_client(server, table(kafka, history[0], options=BOUNDED)) == 8
    for options, message in [
        ({"properties.bootstrap.servers": f"{kafka.address},{kafka.secure_address}"}, "allow-host"),
        ({"format": "avro-confluent", "avro-confluent.url": registry.url}, "allow-host"),
        ({"properties.ssl.ca.location": kafka.certificate}, "ssl.ca.location"),
    ]:
        with pytest.raises(psycopg.Error, match=message):
            count_as_client(server, table(kafka, history[0], options=BOUNDED | options))
