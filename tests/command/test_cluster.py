"""Several real processes, on loopback and in network namespaces."""

import fcntl
import os
import random
import resource
import select
import signal
import socket
import struct
import subprocess
import threading
import time
import urllib.request
from collections import deque
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain

import pytest
from conftest import BINARY, Live, Server
from servers import free_ports, listens, unique

TEN = "INTERVAL '10' SECOND"
EVENTS = "CREATE TABLE e (ts TIMESTAMP, k INT, v INT, WATERMARK FOR ts AS ts) WITH (path = 'in/', format = 'csv'{});"
WINDOWS = f"SELECT window_end, k, count(*), sum(v) FROM TUMBLE(e, ts, {TEN}) GROUP BY window_end, k"
FOLLOWED = EVENTS.format(", follow = 'true'")
OFTEN = "--set=checkpoint_interval=50 milliseconds"


class Cluster:
    def __init__(self, command):
        self.command, self.addresses = command, []

    def plan(self, count):
        self.addresses = [f"127.0.0.1:{port}" for port in free_ports(count)]

    def node(self, node, *arguments, secret="sesame", prefix=(), kind=Live, **options):
        role = [f"--cluster={','.join(self.addresses)}", f"--node={node}"]
        options = {"cwd": self.command.folder, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        environment = os.environ | {"TAILRACE_CLUSTER_SECRET": secret}
        process = kind([*prefix, BINARY, *arguments, *role], bufsize=0, env=environment, **options)
        self.command.started.append(process)
        return process

    def start(self, sql, *arguments, count=3):
        self.plan(count)
        return [self.node(node, "run", "-c", sql, *arguments) for node in range(count)]

    def run(self, sql, *arguments, status=0, count=3):
        """Node 0's lines without the header, and what it says. The others print no rows, and end as it does."""
        first, *others = self.start(sql, *arguments, count=count)
        output, errors = first.finish(status=status)
        assert [other.finish(status=status)[0] for other in others] == [""] * len(others)
        return output.splitlines()[1:], errors

    def serve(self, *arguments):
        self.plan(3)
        arguments = ["serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", *arguments]
        first = self.node(0, *arguments, kind=Server, stderr=subprocess.STDOUT)
        others = [self.node(node, *arguments) for node in (1, 2)]
        first.port, first.url = int(first.line().rpartition(":")[2]), first.line().split()[-1]
        return first, others


@pytest.fixture
def cluster(tailrace):
    return Cluster(tailrace)


def rows(seconds, k=1):
    return "".join(f"2026-01-01 00:{second // 60:02}:{second % 60:02},{k},1\n" for second in seconds)


@pytest.fixture
def files(write):
    """Five files of ten minutes, with some late rows."""
    rng = random.Random(1)
    for name in "abcde":
        seconds = (max(0, at // 5 - (30 if rng.random() < 0.01 else 0)) for at in range(3000))
        write(f"in/{name}.csv", "ts,k,v\n" + "".join(rows([second], rng.randrange(50)) for second in seconds))


@pytest.fixture
def growing(write):
    """Adds rows at some seconds to each of three files, or to one."""
    for name in "abc":
        write(f"in/{name}.csv", "ts,k,v\n")
    return lambda *seconds, names="abc": [write(f"in/{name}.csv", rows(seconds)) for name in names]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    "query",
    [
        WINDOWS,
        f"SELECT k, median(v) FROM SESSION(e PARTITION BY k, ts, {TEN}) GROUP BY k, window_start, window_end",
        "SELECT ts, k, sum(k) OVER (ORDER BY ts ROWS 20 PRECEDING) FROM e",
        "SELECT a.k, count(*) FROM e a JOIN e b ON a.k = b.k AND a.ts = b.ts GROUP BY a.k",
        "SELECT name, count(*) FROM e JOIN (VALUES (1, 'one'), (2, 'two')) n(k, name) USING (k) GROUP BY name",
        "SELECT upper('k' || k), date_trunc('minute', ts), count(*) FROM e GROUP BY 1, 2",
        "SELECT * FROM e WHERE k = 7",
    ],
)
def test_rows_and_warnings_are_those_of_one_process(tailrace, cluster, files, query, threads):
    sql = EVENTS.format("") + query
    alone = tailrace.run(sql)
    lines, errors = cluster.run(sql, f"--threads={threads}", "--set=batch_rows=100")
    assert lines and sorted(lines) == sorted(alone.stdout.splitlines()[1:])
    assert [line.split(".")[0].split(";")[0] for line in errors.splitlines()] == [
        line.split(".")[0].split(";")[0] for line in alone.stderr.splitlines()
    ]


def test_each_process_reads_its_share_and_rejects_come_to_one_file(tailrace, cluster, files):
    sql = f"{EVENTS.format(', rejects = ' + repr('late.jsonl'))} COPY ({WINDOWS}) TO 'out.csv';"
    tailrace.run(sql)
    alone = sorted((tailrace.folder / "late.jsonl").read_text().splitlines())
    lines, _ = cluster.run(f"{sql} SELECT node, rows_in, sent_bytes > 0 FROM system.nodes WHERE node > 0")
    assert lines == ["1,6000,true", "2,3000,true"]
    assert alone and sorted((tailrace.folder / "late.jsonl").read_text().splitlines()) == alone


def test_many_results_and_large_exchanges_wait_for_room(cluster):
    table = "CREATE TABLE {} (id BIGINT, k INT) WITH (connector = 'generator', 'number-of-rows' = 30000, "
    tables = "".join(f"{table.format(name)} 'fields.id.kind' = 'sequence', 'fields.k.max' = 99);" for name in "ab")
    pairs = "SELECT a.id * 30000 + b.id AS pair FROM a FULL JOIN b ON a.k = b.k"
    sql = f"{tables} COPY (SELECT pair, count(*) AS n FROM ({pairs}) GROUP BY pair) TO 'pairs.parquet';"
    check = "SELECT count(*) = (SELECT count(*) FROM a JOIN b USING (k)), max(n) FROM 'pairs.parquet'"
    assert cluster.run(sql + check, "--set=memory_limit=256MB", "--threads=1")[0] == ["true,1"]


def test_a_bad_row_on_any_node_fails_them_all(cluster, files, write):
    write("in/b.csv", "soon,1,1\n")
    first, *others = cluster.start(EVENTS.format("") + WINDOWS)
    output, errors = first.finish(status=1)
    assert 'in/b.csv, line 3002, column "ts"' in errors
    assert "00:10:00" not in output
    assert all("node 0 has failed" in other.finish(status=1)[1] for other in others)


def test_a_file_that_a_node_cannot_see_is_named(cluster, files, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    cluster.plan(2)
    arguments = ["run", "-c", EVENTS.format("") + WINDOWS]
    first, _ = cluster.node(0, *arguments), cluster.node(1, *arguments, cwd=tmp_path / "elsewhere")
    assert "node 1 reads it, and every node must find" in first.finish(status=1)[1]


def test_windows_wait_for_every_node_and_for_files_that_appear(cluster, growing, write):
    first, *others = cluster.start(EVENTS.format(", follow = 'true', rejects = 'late.jsonl'") + WINDOWS)
    growing(1)
    growing(11, names="ab")
    assert not first.has_output(0.5) or first.line().startswith("window_end") and not first.has_output(0.5)
    growing(11, names="c")
    while (line := first.line()).startswith("window_end"):
        pass
    assert line == "2026-01-01 00:00:10,1,3,3"
    for name in "def":
        write(f"in/{name}.csv", "ts,k,v\n" + rows([15, 21, 2]))
    # Their late rows show that all three have been found.
    late = cluster.command.folder / "late.jsonl"
    first.until(lambda: late.exists() and late.read_text().count("\n") == 3)
    growing(21)
    first.expect("2026-01-01 00:00:20,1,6,6")
    # Any node may be told to stop.
    assert others[1].finish(signal.SIGTERM) == ("", "")
    assert "stopped, with open windows" in first.finish()[1]


def test_an_idle_partition_on_another_node_holds_nothing_back(cluster, growing):
    first, *_ = cluster.start(EVENTS.format(", follow = 'true', idle_timeout = '300 milliseconds'") + WINDOWS)
    growing(1, 11, names="b")
    assert [first.line(), first.line()][1] == "2026-01-01 00:00:10,1,1,1"


def test_kafka_partitions_are_shared_and_their_offsets_committed(cluster, kafka):
    topic, group = kafka.topic(partitions=4), unique("group")
    for partition in range(4):
        kafka.send(topic, [{"v": partition}] * (partition + 1), partition)
    sql = f"""CREATE TABLE t (v INT) WITH (connector = 'kafka', topic = '{topic}', format = 'json',
        'properties.bootstrap.servers' = '{kafka.address}', 'properties.group.id' = '{group}',
        'scan.bounded.mode' = 'latest-offset');
        COPY (SELECT sum(v) AS total FROM t) TO 'total.csv'; SELECT rows_in FROM system.nodes WHERE node > 0"""
    assert cluster.run(sql, "--state=state")[0] == ["2", "3"]
    assert (cluster.command.folder / "total.csv").read_text() == "total\n20\n"
    assert kafka.committed(group) == {0: 1, 1: 2, 2: 3, 3: 4}


def test_they_start_in_any_order_and_strangers_harm_nothing(cluster):
    cluster.plan(3)
    arguments, ports = ["run", "-c", "SELECT 1 AS one"], [int(own.split(":")[1]) for own in cluster.addresses]
    last, first = cluster.node(2, *arguments), cluster.node(0, *arguments)
    first.until(lambda: listens(ports[0]) and listens(ports[2]))
    with ExitStack() as stack:
        for said in [b"", b"GET / HTTP/1.1\r\n\r\n", b"\0\x30" + bytes(48), b"\xff" * 70000] * 40:
            stranger = stack.enter_context(socket.create_connection(("127.0.0.1", ports[0])))
            stranger.setblocking(False)
            stranger.send(said)
        # It listens elsewhere: node 2 keeps calling node 1's address, and would end if this one answered.
        guesser = Cluster(cluster.command)
        guesser.plan(2)
        guesser.addresses[0] = cluster.addresses[0]
        assert "node 0 (" in guesser.node(1, *arguments, secret="guess").finish(status=1)[1]
        middle = cluster.node(1, *arguments)
        assert [own.finish()[0] for own in (first, middle, last)] == ["one\n1\n", "", ""]


@pytest.mark.parametrize("change", ["script", "cluster list", "--state"])
def test_nodes_that_differ_refuse_each_other(cluster, change):
    cluster.plan(2)
    first = cluster.node(0, "run", "-c", "SELECT 1")
    cluster.addresses += ["127.0.0.1:1"] * (change == "cluster list")
    second = cluster.node(1, "run", "-c", f"SELECT {1 + (change == 'script')}", *["--state=s"] * (change == "--state"))
    for process in (first, second):
        output, errors = process.finish(status=1)
        assert change in errors and not output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -c 1 --cluster=127.0.0.1:1,127.0.0.1:2", "--node"),
        ("run -c 1 --cluster=127.0.0.1:1,127.0.0.1:2 --node=2", "from 0 to 1"),
        ("run -c 1 --cluster=127.0.0.1:1,127.0.0.1:2 --node=0", "TAILRACE_CLUSTER_SECRET"),
        ("run -c 1 --cluster=127.0.0.1:1,127.0.0.1:1 --node=0", "is there twice"),
        ("run -c 1 --cluster=127.0.0.1 --node=0", "HOST:PORT"),
        ("--cluster=127.0.0.1:1,127.0.0.1:2 --node=0", "`run` or `serve`"),
    ],
)
def test_wrong_usage(tailrace, arguments, message):
    assert message in tailrace.call(*arguments.split(), status=2).stderr


def until_first_window(first, growing):
    growing(1, 11)
    assert [first.line(), first.line()][1] == "2026-01-01 00:00:10,1,3,3"


@pytest.mark.parametrize(("victim", "fate"), [(0, "SIGKILL"), (2, "SIGKILL"), (1, "SIGSTOP")])
def test_the_others_stop_when_one_is_lost(cluster, growing, victim, fate):
    processes = cluster.start(FOLLOWED + WINDOWS)
    until_first_window(processes[0], growing)
    processes.pop(victim).send_signal(getattr(signal, fate))
    said = [process.finish(status=1)[1] for process in processes]
    assert all("so the cluster stops" in errors for errors in said)
    assert f"node {victim} ({cluster.addresses[victim]})" in said[0]


def use_s3(s3, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["folder", "s3"])
def state(request, monkeypatch):
    if request.param == "folder":
        return "--state=state"
    s3 = request.getfixturevalue("s3")
    use_s3(s3, monkeypatch)
    return f"--state={s3.url(unique('state'))}"


COPYING = f"""{FOLLOWED} CREATE TABLE o (e TIMESTAMP, k INT, n BIGINT, v BIGINT) WITH (path = 'out/', format = 'csv');
    INSERT INTO o {WINDOWS}"""


def copied(tailrace):
    parts = (tailrace.folder / "out").glob("part-*")
    return sorted(line for part in parts for line in part.read_text().splitlines()[1:])


def test_a_job_resumes_with_more_processes_and_with_one(tailrace, cluster, growing, state):
    growing(1)
    for round_, count in enumerate([2, 3, 1, 2], start=1):
        processes = cluster.start(COPYING, state, OFTEN, count=count)
        growing(10 * round_ + 1, 10 * round_ + 2)
        processes[0].until(lambda round_=round_: len(copied(tailrace)) == round_)
        processes[-1].kill()
        for process in processes:
            process.wait()
    assert copied(tailrace) == [f"2026-01-01 00:00:{end}0,1,{n},{n}" for end, n in enumerate([3, 6, 6, 6], start=1)]


def test_a_run_that_is_left_over_cannot_commit(tailrace, cluster, growing, state):
    old = cluster.start(COPYING, state, OFTEN, count=2)
    growing(1, 11)
    old[0].until(lambda: copied(tailrace))
    time.sleep(0.5)
    for process in old:
        process.send_signal(signal.SIGSTOP)
    new = cluster.start(COPYING, state, OFTEN, count=2)
    growing(21)
    if "s3" not in state:
        assert "in use by another process" in new[0].finish(status=1)[1]
        return
    new[0].until(lambda: len(copied(tailrace)) == 2)
    for process in old:
        process.send_signal(signal.SIGCONT)
    old[0].finish(status=1)
    growing(31)
    new[0].until(lambda: len(copied(tailrace)) >= 3)
    assert copied(tailrace) == [f"2026-01-01 00:00:{end}0,1,3,3" for end in (1, 2, 3)]


def test_a_state_folder_that_is_not_shared_is_refused(cluster, growing, write):
    write("in/a.csv", "".join(rows([1], k) for k in range(100)))
    cluster.plan(2)
    first, _ = (cluster.node(node, "run", "-c", COPYING, f"--state=state-{node}", OFTEN) for node in (0, 1))
    assert "give every node the same folder" in first.finish(status=1)[1]


TOTALS = "SELECT k, count(*) AS n, sum(v) AS total FROM e GROUP BY k"


def parts_in(folder):
    """The rows of each part of a folder of CSV, which must have no hidden file."""
    assert not list(folder.rglob(".*"))
    return [part.read_text().splitlines()[1:] for part in sorted(folder.rglob("part-*"))]


def keys_of(part):
    return {line.split(",")[1] for line in part}


@pytest.mark.parametrize("arguments", [["--threads=1"], ["--threads=2"], ["--state=state"]])
def test_each_process_writes_the_parts_of_its_own_keys(tailrace, cluster, files, arguments):
    cluster.run(f"{EVENTS.format('')} COPY ({WINDOWS}) TO 'out/'", "--set=checkpoint_interval=1 hour", *arguments)
    parts = parts_in(tailrace.folder / "out")
    assert sorted(chain(*parts)) == sorted(tailrace.lines(EVENTS.format("") + WINDOWS))
    # One process would have written one part. Here each has the keys that its workers own.
    assert len(parts) == 3 and sum(len(keys_of(part)) for part in parts) == 50
    assert all(part == sorted(part, key=lambda line: line.split(",")[0]) for part in parts)


def test_rows_that_followers_write_do_not_cross_to_node_0(cluster):
    sql = """CREATE TABLE g (id BIGINT) WITH (connector = 'generator', 'number-of-rows' = 200000,
            'fields.id.kind' = 'sequence');
        COPY (SELECT id, repeat('x', 200) || count(*) AS wide FROM g GROUP BY id) TO 'out/' (FORMAT parquet);
        SELECT count(*), count(DISTINCT id), min(length(wide)),
            (SELECT max(sent_bytes) < 8000000 FROM system.nodes WHERE node > 0) FROM 'out/*.parquet'"""
    # Each follower has more than 13 MB of results, which is also more than its lane holds.
    assert cluster.run(sql, "--threads=1")[0] == ["200000,200000,201,true"]


@pytest.mark.parametrize("clause", ["ORDER BY k", "LIMIT 40", "OFFSET 10"])
def test_node_0_writes_a_result_that_is_sorted_or_limited(tailrace, cluster, files, clause):
    cluster.run(f"{EVENTS.format('')} COPY ({TOTALS} {clause}) TO 'out/'")
    assert parts_in(tailrace.folder / "out") == [tailrace.lines(f"{EVENTS.format('')} {TOTALS} {clause}")]


def test_the_parts_of_followers_overwrite_a_folder_and_an_empty_result_has_one_part(tailrace, cluster, files):
    copy = EVENTS.format("") + "COPY ({}) TO 'out/' (OVERWRITE)"
    for query, count in [(WINDOWS, 3), (TOTALS, 3), (f"{TOTALS} HAVING count(*) < 0", 1)]:
        cluster.run(copy.format(query))
        parts = parts_in(tailrace.folder / "out")
        assert len(parts) == count and sorted(chain(*parts)) == sorted(tailrace.lines(EVENTS.format("") + query))


def test_a_node_with_another_folder_sends_its_rows_through_node_0(tailrace, cluster, files, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    (elsewhere / "in").symlink_to(tmp_path / "in")
    (elsewhere / "twin").mkdir()
    copies = "".join(f"COPY ({WINDOWS}) TO '{name}/';" for name in ("out", "twin"))
    cluster.plan(3)
    arguments = ["run", "-c", EVENTS.format("") + copies]
    first, _, _ = (cluster.node(node, *arguments, cwd=elsewhere if node == 1 else tmp_path) for node in range(3))
    errors = first.finish()[1]
    assert errors.count("node 1 sends its rows through node 0") == 2 and "node 2 sends" not in errors
    for name in ("out", "twin"):
        parts = parts_in(tmp_path / name)
        assert len(parts) == 2 and sorted(chain(*parts)) == sorted(tailrace.lines(EVENTS.format("") + WINDOWS))
    assert not (elsewhere / "out").exists() and not list((elsewhere / "twin").iterdir())


def test_each_process_writes_its_parts_to_s3(tailrace, cluster, files, s3, monkeypatch):
    use_s3(s3, monkeypatch)
    folder = unique("parts")
    cluster.run(f"{EVENTS.format('')} COPY ({WINDOWS}) TO '{s3.url(folder)}/'")
    keys = s3.list(folder)
    assert len(keys) == 3 and all(key.startswith(f"{folder}/part-") for key in keys)
    lines = [line for key in keys for line in s3.get(key).decode().splitlines()[1:]]
    assert sorted(lines) == sorted(tailrace.lines(EVENTS.format("") + WINDOWS))


def test_a_copy_that_fails_leaves_no_part_of_any_node(tailrace, cluster, files, write):
    write("in/b.csv", "soon,1,1\n")
    sql = f"{EVENTS.format('')} COPY ({WINDOWS}) TO 'out/'"
    assert 'column "ts"' in cluster.run(sql, "--set=batch_rows=100", status=1)[1]
    assert not list((tailrace.folder / "out").iterdir())


def test_a_follower_that_cannot_write_its_part_fails_the_statement(tailrace, cluster, files):
    def allow_only_small_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    cluster.plan(2)
    arguments = ["run", "-c", f"{EVENTS.format('')} COPY ({WINDOWS}) TO 'out/'"]
    first, _ = cluster.node(0, *arguments), cluster.node(1, *arguments, preexec_fn=allow_only_small_files)
    errors = first.finish(status=1)[1]
    assert "cannot write out/" in errors and "on node 1" in errors
    assert not list((tailrace.folder / "out").iterdir())


def test_a_client_is_told_the_rows_that_all_nodes_have_written(tailrace, cluster, files):
    first, _ = cluster.serve("--allow=.")
    with first.connect() as db:
        db.execute(EVENTS.format(""))
        db.execute("CREATE TABLE o (k INT, n BIGINT, total BIGINT) WITH (path = 'out/', format = 'csv')")
        assert db.execute(f"INSERT INTO o {TOTALS}").rowcount == 50
    parts = parts_in(tailrace.folder / "out")
    assert len(parts) == 3 and len([*chain(*parts)]) == 50


def add_keys(write, second):
    """Adds a row for each of 50 keys to each of the three files that grow."""
    for name in "abc":
        write(f"in/{name}.csv", "".join(rows([second], k) for k in range(50)))


def windows_of_keys(count):
    return sorted(f"2026-01-01 00:00:{end}0,{k},3,3" for end in range(1, count + 1) for k in range(50))


@pytest.mark.parametrize("arguments", [[], ["--state=state"]])
def test_a_job_that_is_stopped_commits_the_parts_of_every_node(tailrace, cluster, growing, write, arguments):
    first, *_ = cluster.start(COPYING, "--set=checkpoint_interval=1 hour", *arguments)
    add_keys(write, 1)
    add_keys(write, 11)
    first.until(lambda: len(list((tailrace.folder / "out").glob(".part-*-*-0"))) == 2)
    first.finish(signal.SIGTERM)
    parts = parts_in(tailrace.folder / "out")
    assert len(parts) == 3 and sorted(chain(*parts)) == windows_of_keys(1)


def test_the_parts_of_followers_count_once_across_kills(tailrace, cluster, growing, write, state):
    out = tailrace.folder / "out"
    add_keys(write, 1)
    # The first run takes no checkpoint after its start, so the parts that its followers have begun must be discarded.
    processes = cluster.start(COPYING, state, "--set=checkpoint_interval=1 hour")
    add_keys(write, 11)
    processes[0].until(lambda: len(list(out.glob(".part-*-*-0"))) == 2)
    for round_, (victim, count) in enumerate([(1, 2), (0, 3), (2, 1), (0, 3)], start=2):
        processes[victim].kill()
        for process in processes:
            process.wait()
        processes = cluster.start(COPYING, state, OFTEN, count=count)
        add_keys(write, 10 * round_ + 1)
        processes[0].until(lambda round_=round_: len(copied(tailrace)) >= 50 * round_)
    processes[0].finish(signal.SIGTERM)
    assert sorted(chain(*parts_in(out))) == windows_of_keys(5)


def test_a_server_spreads_its_views_and_shows_its_nodes(cluster, growing):
    first, others = cluster.serve("--allow=.")
    with first.connect() as db:
        for statement in [
            "CREATE TABLE names (k INT PRIMARY KEY, name TEXT)",
            "INSERT INTO names VALUES (1, 'one'), (2, 'two'), (3, 'one')",
            "CREATE MATERIALIZED VIEW sizes AS SELECT name, count(*) AS n FROM names GROUP BY name",
            FOLLOWED,
            "CREATE MATERIALIZED VIEW named AS SELECT name, count(*) AS n FROM e "
            "JOIN names FOR SYSTEM_TIME AS OF PROCTIME() ON e.k = names.k GROUP BY name",
            "DELETE FROM names WHERE k = 2",
        ]:
            db.execute(statement)
        assert db.execute("SELECT * FROM sizes").fetchall() == [("one", 2)]
        growing(1, 2)
        first.until(lambda: db.execute("SELECT * FROM named").fetchall() == [("one", 6)])
        first.until(lambda: (6,) in db.execute("SELECT rows_in FROM system.queries").fetchall())
        nodes = db.execute("SELECT address, rows_in FROM system.nodes").fetchall()
        assert nodes[1:] == [(address, 2) for address in cluster.addresses[1:]]
    with urllib.request.urlopen(f"{first.url.rstrip('/')}/metrics") as page:
        assert f'tailrace_node_rows_in_total{{node="2",address="{cluster.addresses[2]}"}} 2' in page.read().decode()
    first.finish(signal.SIGTERM)
    assert [other.finish() for other in others] == [("", "")] * 2


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def carry(source, target, seconds, stop):
    """Passes each packet from one tunnel to another after a delay. Not every kernel has netem for this."""
    packets = deque()
    while not stop.is_set():
        if select.select([source], [], [], max(0, packets[0][0] - time.monotonic()) if packets else 0.1)[0]:
            packets.append((time.monotonic() + seconds, source.read(65536)))
        while packets and packets[0][0] <= time.monotonic():
            # While the link is down, packets are lost.
            with suppress(OSError):
                target.write(packets.popleft()[1])


@contextmanager
def two_hosts(delay_seconds):
    """Network namespaces with a link between them, and no other. Each has a tunnel of its own name."""
    tunsetiff, packets_alone = 0x400454CA, 0x1001
    names, tunnels, stop = [f"tr{os.getpid()}{side}" for side in "ab"], [], threading.Event()
    with ExitStack() as stack:
        for host, name in enumerate(names, start=1):
            try:
                tunnels.append(stack.enter_context(open("/dev/net/tun", "r+b", buffering=0)))
                ip("netns", "add", name)
            except (subprocess.CalledProcessError, OSError):
                pytest.skip("network namespaces need iproute2, /dev/net/tun and root")
            stack.callback(ip, "netns", "delete", name)
            fcntl.ioctl(tunnels[-1], tunsetiff, struct.pack("16sH22x", name.encode(), packets_alone))
            ip("link", "set", name, "netns", name)
            ip("-n", name, "address", "add", f"10.0.0.{host}/24", "dev", name)
            ip("-n", name, "link", "set", name, "up")
        for ends in (tunnels, tunnels[::-1]):
            (thread := threading.Thread(target=carry, args=(*ends, delay_seconds, stop))).start()
            stack.callback(thread.join)
        stack.callback(stop.set)
        yield names


def test_over_a_slow_link_that_is_then_cut(tailrace, cluster, growing):
    cluster.addresses = ["10.0.0.1:7000", "10.0.0.2:7000"]
    with two_hosts(delay_seconds=0.025) as hosts:

        def start():
            arguments = ["run", "-c", COPYING, "--state=state", OFTEN]
            return [cluster.node(node, *arguments, prefix=["ip", "netns", "exec", hosts[node]]) for node in (0, 1)]

        processes = start()
        growing(1, 11)
        processes[0].until(lambda: copied(tailrace))
        ip("-n", hosts[0], "link", "set", hosts[0], "down")
        growing(12, 21)
        assert all("has been silent for 5 seconds" in process.finish(status=1)[1] for process in processes)
        ip("-n", hosts[0], "link", "set", hosts[0], "up")
        start()[0].until(lambda: len(copied(tailrace)) == 2)
    assert copied(tailrace) == ["2026-01-01 00:00:10,1,3,3", "2026-01-01 00:00:20,1,6,6"]


def test_range_joins_give_the_rows_of_one_process(tailrace, cluster, files, write):
    write("ranges.csv", "lo,hi\n" + "".join(f"{n},{n + 2}\n" for n in range(60)))
    sql = EVENTS.format("") + (
        "CREATE TABLE r AS SELECT * FROM 'ranges.csv';"
        "CREATE MATERIALIZED VIEW v AS SELECT a.lo, b.hi FROM r a JOIN r b ON a.lo BETWEEN b.lo - 1 AND b.hi;"
        "SELECT count(*), sum(hi) FROM e JOIN v ON k >= lo AND k < hi - 1"
    )
    assert cluster.run(sql)[0] == tailrace.lines(sql)
