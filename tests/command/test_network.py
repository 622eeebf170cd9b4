"""The connectors socket and zeromq, against Python's sockets and libzmq. scripts/test-rdma has the third."""

import json
import random
import select
import signal
import socket
import struct
import time
from contextlib import suppress
from datetime import datetime

import pyarrow as pa
import pytest
import zmq
from conftest import DEADLINE_SECONDS
from servers import HOST, free_ports, listens

GREETING = (b"\xff" + bytes(8) + b"\x7f\x03\x00NULL").ljust(
    64, b"\0"
) + b"\x04\x1a\x05READY\x0bSocket-Type\0\0\0\x04PUSH"


@pytest.fixture
def port():
    return free_ports(1)[0]


@pytest.fixture
def context():
    own = zmq.Context()
    own.setsockopt(zmq.RCVTIMEO, DEADLINE_SECONDS * 1000)
    yield own
    own.destroy(linger=0)


@pytest.fixture
def listen(tailrace, port):
    def start(options, query="SELECT * FROM t", columns="k INT, v TEXT", arguments=()):
        run = tailrace.start(f"CREATE TABLE t ({columns}) WITH (listen = {port}, {options}); {query}", *arguments)
        run.until(lambda: listens(port))
        return run

    return start


def call(port, content=b""):
    own = socket.create_connection((HOST, port), DEADLINE_SECONDS)
    own.sendall(content)
    return own


def stream(*batches, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        for batch in batches:
            writer.write(batch)
    return sink.getvalue().to_pybytes()


def batch(*keys):
    return pa.record_batch({"other": [0.5] * len(keys), "V": pa.array(map(str, keys)).dictionary_encode(), "k": keys})


def test_each_connection_has_a_format_and_a_header_of_its_own(listen, port):
    run = listen("connector = 'socket'")
    with call(port, b"v,k\nfirst,1\n") as csv, call(port) as lines:
        run.expect("k,v", "1,first")
        lines.sendall(b'{"k": 2, "v": "sec')
        csv.sendall(b'"two\nlines",3\n')
        run.expect('3,"two', 'lines"')
        lines.sendall(b'ond"}\n{"k": 4}')
        run.expect("2,second")
    run.expect("4,")
    assert "cut off" not in run.finish(signal.SIGINT)[1]


def test_it_binds_loopback_and_names_a_port_that_is_taken(tailrace, listen, port):
    listen("connector = 'socket'")
    with open("/proc/net/tcp") as table:
        assert f"0100007F:{port:04X} 00000000:0000 0A" in table.read()
    sql = f"CREATE TABLE t (k INT) WITH (connector = 'socket', listen = {port}); SELECT * FROM t"
    assert f"cannot listen on {HOST}:{port}" in tailrace.error(sql)


def test_each_connection_has_a_watermark_of_its_own(tmp_path, listen, port):
    query = "SELECT window_end, count(*) FROM TUMBLE(t, ts, INTERVAL '1' MINUTE) GROUP BY 1"
    options, late = "connector = 'socket', format = 'csv', rejects = 'late.jsonl'", tmp_path / "late.jsonl"
    run = listen(options, query, "ts TIMESTAMP, WATERMARK FOR ts AS ts")
    with call(port), call(port, b"2026-01-01 00:00:10\n2026-01-01 00:01:10\n") as slow:
        run.expect("window_end,count(*)", "2026-01-01 00:01:00,1")
        with call(port, b"2026-01-01 00:01:20\n2026-01-01 00:09:00\n2026-01-01 00:00:20\n"):
            # The late row shows that those before it have been read.
            run.until(lambda: late.exists() and late.read_text())
            assert not run.has_output(0.5)
            slow.sendall(b"2026-01-01 00:01:30\n2026-01-01 00:02:00\n")
            run.expect("2026-01-01 00:02:00,3")
    run.expect("2026-01-01 00:03:00,1")


def test_ended_connections_leave_nothing_behind(tmp_path, listen, port):
    arguments = ["--state=state", "--set=checkpoint_interval=1 hour"]
    run = listen("connector = 'socket', format = 'raw'", columns="line TEXT", arguments=arguments)
    for number in range(300):
        call(port, f"{number}\n".encode()).close()
        run.expect(*["line"] * (number == 0), str(number))
    run.finish(signal.SIGINT)
    assert sum(path.read_bytes().count(b"the sender at") for path in (tmp_path / "state").iterdir()) < 50


@pytest.mark.parametrize(
    ("connector", "form", "content", "complaint"),
    [
        ("socket", "csv", b"1,12", "in the middle of a row"),
        ("socket", "csv", b'k,v\n1,"open\n', "in the middle of a row"),
        ("socket", "json", b'{"k": 1, "v', "in the middle of a row"),
        ("socket", "json", b"x" * (65 << 20), "longer than the limit of 64 MB"),
        ("socket", "arrow", stream(batch(1, 2))[:-20], "in the middle of a message"),
        ("socket", "arrow", b"\xff\xff\xff\xff\xff\xff\xff\x7f", "the limit is 256 MB"),
        ("socket", "arrow", b"GET / HTTP/1.1\r\n\r\n", "no valid Arrow stream"),
        ("socket", "arrow", stream(pa.record_batch({"k": [[1]]})), "cannot be read as INT"),
        ("socket", "arrow", stream(pa.record_batch({"x": [1]})), "none of the table's columns"),
        ("socket", "arrow", stream(pa.record_batch({"k": pa.repeat(0, 40 << 20)}), compression="zstd"), "limit is 256"),
        ("zeromq", "json", GREETING + b"\x02" + struct.pack(">Q", 1 << 60), "the limit is 256 MB"),
        ("zeromq", "json", GREETING + b"\x00\x20{", "in the middle of a message"),
        ("zeromq", "json", GREETING[:-4] + b"PULL", "the other end is a PULL socket"),
        ("zeromq", "json", b'{"k": 1}\n', "does not speak ZeroMQ"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_sender_harms_no_other(listen, port, context, connector, form, content, complaint):
    run = listen(f"connector = '{connector}', format = '{form}'")
    good = {"csv": b"7,7\n", "json": b'{"k": 7, "v": "7"}\n', "arrow": stream(batch(7))}[form]
    with call(port, content[:5]):
        with suppress(OSError), call(port, content) as bad:
            bad.shutdown(socket.SHUT_WR)
            while bad.recv(1000):
                pass
        assert "is cut off" in run.warning(complaint)
        if connector == "socket":
            call(port, good).close()
        else:
            (push := context.socket(zmq.PUSH)).connect(f"tcp://{HOST}:{port}")
            push.send(good)
        run.expect("k,v", "7,7")
        assert run.finish(signal.SIGINT)[0] == ""


def test_mutated_arrow_never_ends_the_query(listen, port):
    run = listen("connector = 'socket', format = 'arrow', on_error = 'skip'", "SELECT k, v FROM t WHERE k = 123456")
    rng, good = random.Random(1), [stream(batch(1, 2, 3), compression=own) for own in (None, "lz4")]
    for _ in range(300):
        content = bytearray(rng.choice(good))
        content[rng.randrange(len(content))] = rng.choice([0, 1, 8, 0x7F, 0xFF])
        with suppress(OSError), call(port, content) as own:
            own.shutdown(socket.SHUT_WR)
            own.recv(1)
        while select.select([run.stderr], [], [], 0)[0]:
            assert run.stderr.read(1 << 16)
    call(port, stream(batch(123456))).close()
    run.expect("k,v", "123456,123456")


def test_counted_connections_end_and_must_be_whole(listen, port):
    options, query = "connector = 'socket', format = 'arrow', connections = 2", "SELECT count(*), sum(k) FROM t"
    run = listen(options, query)
    call(port, stream(batch(1, 2), batch(3), compression="lz4") + stream(batch(4))).close()
    call(port, stream(batch(*range(100_000)))).close()
    assert run.finish()[0].splitlines()[1] == f"100004,{10 + sum(range(100_000))}"
    run = listen(options, query)
    call(port, stream(batch(1))[:-12]).close()
    output, errors = run.finish(status=1)
    assert output == "" and "connection 1" in errors and "in the middle of a message" in errors


def test_a_bad_row_names_its_sender_line_and_column(listen, port):
    run = listen("connector = 'socket', format = 'csv'")
    with call(port, b"1,a\nten,b\n") as own:
        errors = run.finish(status=1)[1]
        assert f"the sender at {HOST}:{own.getsockname()[1]}, line 2" in errors and '"k"' in errors


def test_back_pressure_reaches_the_sender(listen, port):
    listen("connector = 'socket', format = 'csv'")
    sent, block = 0, b"1,%s\n" % (b"x" * 1000) * 1000
    with call(port) as own, pytest.raises(TimeoutError):
        own.settimeout(2)
        while (sent := sent + len(block)) < 1 << 30:
            own.sendall(block)


def test_a_source_that_connects_calls_again(tailrace, port):
    sql = (
        f"CREATE TABLE t WITH (connector = 'socket', connect = '{HOST}:{port}', format = 'raw', timeout = '5 seconds')"
    )
    run = tailrace.start(f"{sql}; SELECT * FROM t")
    run.warning("does not answer")
    with socket.create_server((HOST, port)) as server:
        server.settimeout(DEADLINE_SECONDS)
        for line in (b"one\n", b"two\n"):
            with server.accept()[0] as own:
                own.sendall(line)
    run.expect("line", "one", "two")
    assert f"cannot connect to {HOST}:{port}" in run.finish(status=1)[1]


@pytest.mark.parametrize("binds", [True, False])
def test_zeromq_source(tailrace, port, context, binds):
    side, push = "connect" if binds else "listen", context.socket(zmq.PUSH)
    push.heartbeat_ivl, push.heartbeat_timeout = 500, 2000
    (push.bind if binds else push.connect)(f"tcp://{HOST}:{port}")
    options = f"connector = 'zeromq', {side} = 'tcp://{HOST}:{port}', format = 'json', connections = 1"
    run = tailrace.start(f"CREATE TABLE t (k INT) WITH ({options}); SELECT count(*), sum(k) FROM t")
    for k in range(5000):
        push.send_json({"k": k})
    push.send_multipart([b'{"k": 1}\n' * 100_000, b"", b'{"k": 2}'])
    # The connection outlasts this only if pings are answered. None is then waiting for its answer at the close.
    time.sleep(2.75)
    push.send_json({"k": 3})
    push.close(linger=-1)
    assert run.finish()[0].splitlines()[1] == f"105002,{sum(range(5000)) + 100_005}"


ROWS = "VALUES (1, 'a,b', TIMESTAMP '2026-01-01 00:00:01'), (2, NULL, NULL)"
EXPECTED = [{"k": 1, "v": "a,b", "ts": datetime(2026, 1, 1, 0, 0, 1)}, {"k": 2, "v": None, "ts": None}]
AS_JSON = json.loads(json.dumps(EXPECTED, default=str))


def into(options):
    return f"CREATE TABLE out (k INT, v TEXT, ts TIMESTAMP) WITH ({options}); INSERT INTO out {ROWS}"


@pytest.mark.parametrize("form", ["csv", "json", "arrow"])
def test_socket_sink(tailrace, port, form):
    run = tailrace.start(into(f"connector = 'socket', listen = {port}, format = '{form}'"))
    while True:
        with suppress(ConnectionRefusedError), call(port) as own, own.makefile("rb") as file:
            content = file.read()
            break
    run.finish()
    if form == "csv":
        assert content == b'k,v,ts\n1,"a,b",2026-01-01 00:00:01\n2,,\n'
    elif form == "json":
        assert list(map(json.loads, content.splitlines())) == AS_JSON
    else:
        assert pa.ipc.open_stream(content).read_all().to_pylist() == EXPECTED


def test_zeromq_sink(tailrace, port, context):
    (pull := context.socket(zmq.PULL)).bind(f"tcp://{HOST}:{port}")
    tailrace.run(into(f"connector = 'zeromq', connect = {port}"))
    assert [pull.recv_json(), pull.recv_json()] == AS_JSON
    tailrace.run(into(f"connector = 'zeromq', connect = {port}, format = 'arrow'"))
    assert pa.ipc.open_stream(pull.recv()).read_all().to_pylist() == EXPECTED


@pytest.mark.parametrize("connector", ["socket", "zeromq"])
@pytest.mark.parametrize("form", ["csv", "json", "arrow"])
@pytest.mark.parametrize("rows", [0, 300_000])
def test_from_a_sink_to_a_source(tailrace, listen, port, connector, form, rows):
    options, digest = f"connector = '{connector}', format = '{form}'", "SELECT count(*), sum(k), max(v) FROM t"
    run = listen(f"{options}, connections = 1", digest)
    table = f"CREATE TABLE t (k INT, v TEXT) WITH (connector = 'generator', 'number-of-rows' = {rows});"
    tailrace.run(
        f"{table} CREATE TABLE out (k INT, v TEXT) WITH ({options}, connect = {port}); INSERT INTO out SELECT * FROM t"
    )
    assert run.finish()[0] == tailrace.run(table + digest).stdout


def test_a_sink_says_when_its_receiver_has_gone(tailrace, port):
    table = f"CREATE TABLE out (k INT) WITH (connector = 'socket', connect = {port});"
    source = "CREATE TABLE t (k INT) WITH (connector = 'generator'{}); INSERT INTO out SELECT * FROM t"
    with socket.create_server((HOST, port)) as server:
        run = tailrace.start(table + source.format(", 'number-of-rows' = 100000000"))
        server.accept()[0].close()
        assert "the receiver at" in run.finish(status=1)[1]
        run = tailrace.start(table + source.format(""))
        server.accept()[0].close()
        run.warning("may have missed rows")
        with server.accept()[0] as own:
            assert own.recv(5) == b'{"k":'


@pytest.mark.parametrize(
    ("sql", "complaint"),
    [
        ("CREATE TABLE t (k INT) WITH (connector = 'socket')", "either the option listen or the option connect"),
        ("CREATE TABLE t (k INT) WITH (connector = 'socket', listen = 'here')", "give a port"),
        ("CREATE TABLE t WITH (connector = 'zeromq', listen = 1)", "needs its columns declared"),
        ("CREATE TABLE t (k INT) WITH (connector = 'socket', listen = 1, format = 'parquet')", "use the format arrow"),
        ("CREATE TABLE t (k INT) WITH (connector = 'rdma', listen = 1, format = 'csv')", "other than arrow"),
        ("CREATE TABLE t (k INT) WITH (connector = 'sockets')", 'did you mean "socket"'),
    ],
)
def test_refusals(tailrace, sql, complaint):
    assert complaint in tailrace.error(sql)


def test_clients_use_only_the_named_hosts(tailrace, port):
    server = tailrace.serve(f"--allow-host={HOST}:{port}")
    other = free_ports(1)[0]
    for options in (
        f"connector = 'socket', connect = {other}",
        f"connector = 'zeromq', listen = '*:{port}'",
        f"connector = 'webhook', url = 'http://{HOST}:{other}/'",
        f"connector = 'jdbc', url = 'jdbc:postgresql://{HOST}:{other}/db', username = 'u', 'table-name' = 't'",
    ):
        assert "--allow-host" in server.psql(f"CREATE TABLE t (k INT) WITH ({options})", status=1)
    server.psql(f"CREATE TABLE t (k INT) WITH (connector = 'socket', listen = {port})")
    server.psql("CREATE MATERIALIZED VIEW v AS SELECT sum(k) FROM t")
    call(port, b"20\n22\n").close()
    server.until(lambda: "42" in server.psql("SELECT * FROM v"))
    server.psql("DROP MATERIALIZED VIEW v")
    server.until(lambda: not listens(port))
