"""Kills the command at seeded random moments, restarts it, and checks that nothing is lost and nothing comes twice.

    scripts/python tests/command/crash.py --kills 200 --seed 1 [--nodes 2,3,1] [SCENARIO ...]

With --nodes, each start has the next of those numbers of processes, and one of them is killed. The seed
fixes the data, the settings and the delays. Where a kill lands still depends on the machine.
"""

import argparse
import gzip
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import psycopg
import pyarrow as pa
import pyarrow.parquet as pq
from conftest import BINARY, DEADLINE_SECONDS
from crash_jobs import EVENT, JOBS, MINUTE, START, TEN, events, files_script, write_inputs
from receivers import Hook, Postgres
from servers import Kafka, free_ports


@dataclass
class Tally:
    jobs: int = 0
    kills: int = 0
    # Kills that came between a job's first committed results and its end. With none, little has been shown.
    midway: int = 0

    def is_enough(self, kills, jobs=0):
        """Where kills land is chance, so until one is midway there may be ten times as many."""
        return self.jobs >= jobs and self.kills >= kills * (1 if self.midway else 10)


class Process:
    """Runs the command in a folder, once at a time. What it says goes to `said.txt` there."""

    def __init__(self, folder, *arguments, nodes=(1,)):
        self.folder, self.arguments, self.nodes = folder, arguments, itertools.cycle(nodes)
        self.log, self.rng = folder / "said.txt", random.Random(folder.name)

    @contextmanager
    def running(self, *options):
        addresses = [f"127.0.0.1:{port}" for port in free_ports(next(self.nodes))]
        roles = [[f"--cluster={','.join(addresses)}", f"--node={node}"] for node in range(len(addresses))]
        with self.log.open("ab") as log:
            log.write(f"$ tailrace {' '.join([*self.arguments, *options])}, on {len(roles)}\n".encode())
            log.flush()
            self.said_from = log.tell()
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            environment = os.environ | {"TAILRACE_CLUSTER_SECRET": "sesame"}
            processes = [
                subprocess.Popen(
                    [BINARY, *self.arguments, *options, *role], cwd=self.folder, env=environment, **streams
                )
                for role in (roles if len(roles) > 1 else [[]])
            ]
        self.process = processes[0]
        try:
            yield
        finally:
            self.rng.choice(processes).kill()
            for process in processes:
                # One that has never met the dead one waits for it to come.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                process.kill()
                process.wait()
        errors = [line for line in self.said().splitlines() if line.startswith("error")]
        assert all(line.endswith("so the cluster stops") for line in errors), self.said()
        assert all(own.returncode in (0, -signal.SIGKILL, 1 if errors else 0) for own in processes), self.said()
        assert "panicked" not in self.said() and "internal error" not in self.said(), self.said()

    def said(self):
        return self.log.read_bytes()[self.said_from :].decode(errors="replace")

    def killed_after(self, seconds, *options):
        """False if the process had ended by then."""
        with self.running(*options), suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode != 0

    def until(self, condition, what):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            may_come = self.process.poll() is None and time.monotonic() < deadline
            assert may_come or condition(), f"{what} never came: {self.said()}"
            time.sleep(0.005)


def random_options(rng):
    settings = {
        "checkpoint_interval": rng.choice(["10 milliseconds"] * 3 + ["40 milliseconds", "200 milliseconds"]),
        "grouping": rng.choice(["auto", "local", "partitioned", "shared", "sort"]),
        "simd": rng.choice(["auto", "avx512", "avx2", "neon", "scalar"]),
        "batch_rows": rng.choice([7, 16, 16, 50, 300]),
    }
    threads = rng.randint(1, 4)
    return ["--state=state", f"--threads={threads}", *(f"--set={name}={value}" for name, value in settings.items())]


def early(rng):
    """A delay that ends in start-up or recovery."""
    return rng.uniform(0, rng.choice([0.005, 0.02, 0.06]))


def script(folder, sql, nodes=(1,)):
    folder.mkdir(parents=True)
    (folder / "job.sql").write_text(sql)
    return Process(folder, "run", "job.sql", nodes=nodes)


def run_unbroken(job):
    """Returns the seconds that it took."""
    began = time.monotonic()
    assert not job.killed_after(DEADLINE_SECONDS, "--threads=2", "--set=batch_rows=16"), "the unbroken run did not end"
    return time.monotonic() - began


def kills_of(job, rng, seconds):
    """Runs a job that takes about so long until it ends by itself, and yields after each kill."""
    for attempt in itertools.count():
        # The delays grow, so that a job ends however slow its recovery is.
        longest = seconds * 0.35 * 1.12**attempt
        assert longest < 5 * DEADLINE_SECONDS, f"the job never ends: {job.said()}"
        if not job.killed_after(early(rng) if rng.random() < 0.25 else rng.uniform(0, longest), *random_options(rng)):
            return
        yield


def compare(what, actual, expected):
    actual, expected = Counter(actual), Counter(expected)
    lost, extra = expected - actual, actual - expected
    assert actual == expected, (
        f"{what}: of {expected.total()} rows, {lost.total()} are lost, such as {list(lost)[:3]!s:.600}, "
        f"and {extra.total()} are extra, such as {list(extra)[:3]!s:.600}"
    )


# Files


def rows_in(path):
    if path.suffix == ".parquet":
        return map(str, pq.read_table(path, partitioning=None).to_pylist())
    if path.suffix == ".arrow":
        content = path.read_bytes()
        reader = pa.ipc.open_file if content.startswith(b"ARROW1") else pa.ipc.open_stream
        return map(str, reader(content).read_all().to_pylist())
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    assert not content or content.endswith(b"\n"), f"{path} ends within a line"
    return content.decode().splitlines()[".csv" in path.suffixes :]


def outputs(folder):
    """The rows of each single file, and of each folder of parts."""
    found = {}
    for path in (folder / "out").rglob("*"):
        if path.is_file():
            place = path.parent if path.name.startswith("part-") else path
            found.setdefault(str(place.relative_to(folder)), []).extend(rows_in(path))
    return found


def files(folder, seed, kills, nodes=(1,), rows=2500):
    """Runs every job at least once."""
    tally = Tally()
    write_inputs(folder, random.Random(seed), rows)
    for name, queries in itertools.cycle(JOBS.items()):
        if tally.is_enough(kills, len(JOBS)):
            return tally
        rng = random.Random(f"{seed} {tally.jobs}")
        sql = files_script(queries, rng)
        home = folder / f"{tally.jobs}-{name}"
        unbroken, broken = script(home / "unbroken", sql), script(home / "broken", sql, nodes)
        for job in (unbroken, broken):
            (job.folder / "out").mkdir()
        seconds = run_unbroken(unbroken)
        expected = outputs(unbroken.folder)
        for sink in [*queries, "rejects"]:
            assert any(rows for place, rows in expected.items() if Path(place).parts[1].split(".")[0] == sink), sink

        seen = {}
        for _ in kills_of(broken, rng, seconds):
            for part in (broken.folder / "out").rglob("part-*"):
                seen.setdefault(part, part.read_bytes())
            tally.kills += 1
            tally.midway += bool(seen) and not (broken.folder / "out/copied.csv").exists()

        # So whatever a reader saw at a kill is among the final rows.
        changed = [part for part, content in seen.items() if not part.exists() or part.read_bytes() != content]
        assert not changed, f"committed parts have changed: {changed}"
        hidden = list((broken.folder / "out").rglob(".*"))
        assert not hidden, f"hidden files are left: {hidden}"
        actual = outputs(broken.folder)
        for place in sorted(expected.keys() | actual.keys()):
            compare(broken.folder / place, actual.get(place, []), expected.get(place, []))
        shutil.rmtree(home)
        tally.jobs += 1


# Kafka

KAFKA_JOBS = [
    (
        "e TIMESTAMP, k INT, n BIGINT, total BIGINT",
        f"SELECT window_end, k, count(*), sum(v) FROM HOP(source, ts, {TEN}, {MINUTE}) GROUP BY window_end, k",
    ),
    ("id BIGINT, ts TIMESTAMP, note TEXT", "SELECT id, ts, note FROM source"),
]


def kafka(folder, seed, kills, broker, nodes=(1,), rows=8000):
    """Runs both jobs at least once."""
    tally = Tally()
    source = broker.topic(partitions=3)
    for partition in range(3):
        content = events(random.Random(f"{seed} partition {partition}"), rows, partition * rows)
        broker.send(source, (json.dumps(row, default=str) for row in content), partition)
    common = f"connector = 'kafka', 'properties.bootstrap.servers' = '{broker.address}', format = 'json'"

    def job(name, columns, query, nodes=(1,)):
        topic = broker.topic(partitions=2)
        sql = f"""CREATE TABLE source ({EVENT}) WITH ({common}, topic = '{source}',
                'scan.startup.mode' = 'earliest-offset', 'scan.bounded.mode' = 'latest-offset');
            CREATE TABLE sink ({columns}) WITH ({common}, topic = '{topic}');
            INSERT INTO sink {query}"""
        return script(folder / name, sql, nodes), topic

    def values(topic):
        broker.settle(topic)
        return [message.value for message in broker.read(topic)]

    references = []
    for number, definition in enumerate(KAFKA_JOBS):
        unbroken, topic = job(f"unbroken-{number}", *definition)
        references.append((definition, run_unbroken(unbroken), values(topic)))
    for definition, seconds, expected in itertools.cycle(references):
        if tally.is_enough(kills, len(KAFKA_JOBS)):
            return tally
        assert expected, "the unbroken run gave no rows"
        broken, topic = job(f"broken-{tally.jobs}", *definition, nodes)
        for _ in kills_of(broken, random.Random(f"{seed} {tally.jobs}"), seconds):
            tally.kills += 1
            tally.midway += any(broker.ends(topic).values())
        compare(broken.folder, values(topic), expected)
        tally.jobs += 1


# PostgreSQL, webhooks and connections

FROM_PARQUET = f"CREATE TABLE source ({EVENT}) WITH (path = '../c/', format = 'parquet'{{}});"
WINDOWS = KAFKA_JOBS[0]
# Each has the key of its table, if that has one, and the source's further options.
POSTGRES_JOBS = [
    (*WINDOWS, "", ""),
    (*KAFKA_JOBS[1], "", ""),
    (*WINDOWS, "e, k", ""),
    (
        "k INT, n BIGINT, total BIGINT",
        "SELECT k, count(*), sum(v) FROM source GROUP BY k HAVING count(*) % 3 > 0",
        "k",
        ", 'source.monitor-interval' = '1 second'",
    ),
]


def postgres(folder, seed, kills, database, nodes=(1,), rows=6000):
    """Runs every job at least once. The database crashes too, once in each, while the job runs."""
    tally = Tally()
    write_inputs(folder, random.Random(seed), rows)
    for columns, query, key, endless in itertools.cycle(POSTGRES_JOBS):
        if tally.is_enough(kills, len(POSTGRES_JOBS)):
            return tally
        rng, jobs = random.Random(f"{seed} {tally.jobs}"), {}
        for table, more in (("unbroken", ""), ("broken", endless)):
            definition = columns + (f", PRIMARY KEY ({key})" if key else "")
            database.run(f"DROP TABLE IF EXISTS {table}; CREATE TABLE {table} ({definition})")
            sink = f"CREATE TABLE sink ({definition}{' NOT ENFORCED' * bool(key)}) WITH ({database.options(table)});"
            sql = f"{FROM_PARQUET.format(more)} {sink} INSERT INTO sink {query}"
            jobs[table] = script(folder / f"{table}-{tally.jobs}", sql, nodes if table == "broken" else (1,))
        seconds, broken, expected = run_unbroken(jobs["unbroken"]), jobs["broken"], database.run("TABLE unbroken")
        assert expected, "the unbroken run gave no rows"

        with broken.running(*random_options(rng), "--set=batch_rows=2", "--set=checkpoint_interval=10 milliseconds"):
            broken.until(lambda: database.run("TABLE broken LIMIT 1"), "a row")
            database.stop()
            database.start()
            time.sleep(rng.uniform(0, 0.3))
        for _ in itertools.islice(kills_of(broken, rng, seconds), 6 if endless else None):
            tally.kills += 1
            tally.midway += Counter(database.run("TABLE broken")) != Counter(expected)
        if endless:
            with broken.running(*random_options(rng)):
                broken.until(lambda: set(database.run("TABLE broken")) == set(expected), "the table")  # noqa: B023
        compare(broken.folder, database.run("TABLE broken"), expected)
        tally.jobs += 1


def webhook(folder, seed, kills, nodes=(1,), rows=3000):
    """The receiver fails some requests, and drops repeats by their keys."""
    tally, (columns, query), rng = Tally(), WINDOWS, random.Random(seed)
    write_inputs(folder, rng, rows)

    def job(name, hook, nodes=(1,)):
        sink = f"CREATE TABLE sink ({columns}) WITH (connector = 'webhook', url = '{hook.url}', 'batch-size' = 100);"
        return script(folder / name, f"{FROM_PARQUET.format('')} {sink} INSERT INTO sink {query}", nodes)

    with Hook() as hook:
        seconds, expected = run_unbroken(job("unbroken", hook)), list(map(str, hook.rows()))
    assert expected, "the unbroken run gave no rows"
    while not tally.is_enough(kills):
        with Hook(lambda _: 503 if random.random() < 0.05 else 200) as hook:
            broken = job(f"broken-{tally.jobs}", hook, nodes)
            for _ in kills_of(broken, rng, seconds):
                tally.kills += 1
                tally.midway += bool(hook.taken)
            compare(broken.folder, map(str, hook.rows()), expected)
        tally.jobs += 1
    return tally


def has_rows(folder, count):
    return sum(len([*rows_in(part)]) for part in folder.glob("out/part-*")) >= count


def connections(folder, seed, kills, nodes=(1,)):
    """A connection cannot go back, so its sender waits for a committed result before each kill. The state is kept."""
    tally, rng = Tally(), random.Random(seed)
    for connector in ("socket", "zeromq"):
        port, sent = free_ports(1)[0], 0
        sql = f"""CREATE TABLE source (n BIGINT, at AS PROCTIME()) WITH (connector = '{connector}', listen = {port});
            CREATE TABLE sink (n BIGINT, total BIGINT) WITH (path = 'out/', format = 'csv');
            INSERT INTO sink SELECT n, sum(n) OVER (ORDER BY at ROWS UNBOUNDED PRECEDING) FROM source"""
        receiver = script(folder / connector, sql, nodes)
        for life in range(max(1, kills // 2)):
            numbers = range(sent + 1, (sent := sent + rng.randint(1, 50)) + 1)
            sql = f"""CREATE TABLE sink (n BIGINT) WITH (connector = '{connector}', connect = {port});
                INSERT INTO sink VALUES {", ".join(f"({n})" for n in numbers)}"""
            with receiver.running(*random_options(rng)):
                run_unbroken(script(folder / f"{connector}-{life}", sql))
                receiver.until(partial(has_rows, receiver.folder, sent), "a result")
            tally.kills += 1
            tally.midway += 1
        compare(connector, outputs(receiver.folder)["out"], (f"{n},{n * (n + 1) // 2}" for n in range(1, sent + 1)))
        tally.jobs += 1
    return tally


# The server

WRITERS = 3
KILLS_PER_SERVER = 20
SHARED = """
CREATE TABLE accounts (id INT PRIMARY KEY, writer INT, amount BIGINT, note TEXT);
CREATE INDEX by_writer ON accounts (writer);
CREATE MATERIALIZED VIEW totals AS SELECT writer, count(*) AS n, sum(amount) AS total FROM accounts GROUP BY writer;
CREATE TABLE copied (writer INT, id INT);
"""
# Each writer has a stream of its own, so that it knows the order of the rows, and with that which are late.
OWN = f"""
CREATE STREAM clicks{{0}} (id INT, ts TIMESTAMP, WATERMARK FOR ts AS ts - INTERVAL '5' SECOND);
CREATE MATERIALIZED VIEW pushed{{0}} AS SELECT id, ts FROM clicks{{0}};
CREATE MATERIALIZED VIEW windows{{0}} AS
    SELECT window_end, count(*) AS n, sum(id) AS total FROM TUMBLE(clicks{{0}}, ts, {TEN}) GROUP BY window_end;
INSERT INTO copied SELECT {{0}}, id FROM clicks{{0}};
"""


@dataclass
class Model:
    """What one writer has written."""

    accounts: dict = field(default_factory=dict)
    clicks: list = field(default_factory=list)

    def copy(self):
        return Model(self.accounts.copy(), self.clicks.copy())

    def account_rows(self):
        return [(key, *rest) for key, rest in sorted(self.accounts.items())]

    def closed_windows(self):
        watermark, windows = datetime.min, {}
        for number, ts in self.clicks:
            end = ts + timedelta(seconds=10 - ts.second % 10)
            if end > watermark:
                windows.setdefault(end, []).append(number)
            watermark = max(watermark, ts - timedelta(seconds=5))
        return [(end, len(numbers), sum(numbers)) for end, numbers in windows.items() if end <= watermark]


class Writer:
    def __init__(self, number, seed):
        self.number, self.seed = number, seed
        self.acknowledged = self.attempted = Model()

    def change(self, rng, model):
        """Makes a random change to the model, and returns the statement that does the same."""
        if rng.random() < 0.4:
            first = len(model.clicks)
            for number in range(first, first + rng.randint(1, 5)):
                behind = rng.randrange(40 if rng.random() < 0.1 else 4)
                model.clicks.append((number, START + timedelta(seconds=number // 2 - behind)))
            rows = ", ".join(f"({number}, '{ts}')" for number, ts in model.clicks[first:])
            return f"INSERT INTO clicks{self.number} VALUES {rows}"
        key, amount = self.number * 1000 + rng.randrange(30), rng.randint(1, 1000)
        if key not in model.accounts:
            # Long notes fill the log, so that some kills land in its compaction.
            note = rng.randbytes(100_000 if rng.random() < 0.1 else 4).hex()
            model.accounts[key] = (amount, note)
            return f"INSERT INTO accounts VALUES ({key}, {self.number}, {amount}, '{note}')"
        before, note = model.accounts.pop(key)
        if rng.random() < 0.3:
            return f"DELETE FROM accounts WHERE id = {key}"
        model.accounts[key] = (before + amount, note)
        return f"UPDATE accounts SET amount = amount + {amount} WHERE id = {key}"

    def write(self, db, life, killed):
        """Writes until the server is gone. Returns how many commits were acknowledged."""
        rng = random.Random(f"{self.seed} {self.number} {life}")
        commits = 0
        try:
            while True:
                model = self.acknowledged.copy()
                *first, last = [self.change(rng, model) for _ in range(rng.choice([1, 1, 1, 2, 5]))]
                if first:
                    first, last = ["BEGIN", *first, last], "COMMIT"
                for statement in first:
                    db.execute(statement)
                if first and rng.random() < 0.1:
                    db.execute("ROLLBACK")
                    continue
                self.attempted = model
                db.execute(last)
                self.acknowledged = model
                commits += 1
        except psycopg.OperationalError:
            if not killed.is_set():
                raise
            return commits
        finally:
            db.close()

    def check(self, db):
        """Finds out whether the write that was in flight was kept, and compares the table and the views."""
        mine = f"WHERE writer = {self.number}"
        accounts = sorted(db.execute(f"SELECT id, amount, note FROM accounts {mine}"))
        clicks = sorted(db.execute(f"SELECT id, ts FROM pushed{self.number}"))
        if (accounts, clicks) == (self.attempted.account_rows(), self.attempted.clicks):
            self.acknowledged = self.attempted
        model = self.attempted = self.acknowledged
        compare(f"accounts {mine}", accounts, model.account_rows())
        compare(f"pushed{self.number}", clicks, model.clicks)
        totals = [(len(accounts), sum(amount for _, amount, _ in accounts))] if accounts else []
        compare(f"totals {mine}", db.execute(f"SELECT n, total FROM totals {mine}"), totals)
        compare(f"windows{self.number}", db.execute(f"SELECT * FROM windows{self.number}"), model.closed_windows())


def connect(process):
    def port():
        lines = process.said().splitlines(keepends=True)
        return next((line.split(":")[-1] for line in lines if line.startswith("listening on") and "\n" in line), None)

    process.until(port, "the server's address")
    return psycopg.connect(host="127.0.0.1", port=int(port()), user="ann", dbname="db", autocommit=True)


def check_server(process, writers, wait_for_jobs):
    with connect(process) as db:
        for writer in writers:
            writer.check(db)
        expected = [(writer.number, number) for writer in writers for number, _ in writer.acknowledged.clicks]
        if wait_for_jobs:
            process.until(lambda: db.execute("SELECT count(*) FROM copied").fetchone()[0] >= len(expected), "a copy")
        copied = db.execute("SELECT * FROM copied").fetchall()
        compare("copied", copied, expected if wait_for_jobs else set(expected) & set(copied))


def server(folder, seed, kills, nodes=(1,)):
    """Servers take turns to get their tables from a first script and from a client."""
    tally = Tally()
    setup = SHARED + "".join(map(OWN.format, range(WRITERS)))
    while tally.kills < kills:
        rng = random.Random(f"{seed} {tally.jobs}")
        home = folder / str(tally.jobs)
        home.mkdir(parents=True)
        by_client = (seed + tally.jobs) % 2
        (home / "init.sql").write_text(setup)
        process = Process(
            home, "serve", "--listen=127.0.0.1:0", "--http=off", *([] if by_client else ["init.sql"]), nodes=nodes
        )
        if by_client:
            with process.running(*random_options(rng)), connect(process) as db:
                for statement in setup.split(";")[:-1]:
                    db.execute(statement)
        writers = [Writer(number, f"{seed} {tally.jobs}") for number in range(WRITERS)]
        for life in range(min(KILLS_PER_SERVER, kills - tally.kills)):
            if rng.random() < 0.25:
                assert process.killed_after(early(rng), *random_options(rng)), f"the server ended: {process.said()}"
            else:
                killed = threading.Event()
                with ThreadPoolExecutor(WRITERS) as pool, process.running(*random_options(rng)):
                    check_server(process, writers, wait_for_jobs=rng.random() < 0.3)
                    writing = [pool.submit(writer.write, connect(process), life, killed) for writer in writers]
                    time.sleep(rng.uniform(0, 0.5))
                    killed.set()
                assert process.process.returncode, f"the server ended: {process.said()}"
                tally.midway += sum(commits.result() for commits in writing) > 0
            tally.kills += 1
        with process.running(*random_options(rng)):
            check_server(process, writers, wait_for_jobs=True)
        shutil.rmtree(home)
        tally.jobs += 1
    return tally


def kafka_with_a_broker(folder, seed, kills, nodes):
    with Kafka() as broker:
        return kafka(folder, seed, kills, broker, nodes)


def postgres_with_a_database(folder, seed, kills, nodes):
    with Postgres() as database:
        return postgres(folder, seed, kills, database, nodes)


def main():
    scenarios = {"files": files, "kafka": kafka_with_a_broker, "server": server}
    scenarios |= {"postgres": postgres_with_a_database, "webhook": webhook, "connections": connections}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200, help="at least this many in each scenario")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--nodes", type=lambda text: [*map(int, text.split(","))], default=[1])
    parser.add_argument("scenario", nargs="*", help=f"any of {', '.join(scenarios)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenario) - set(scenarios):
        parser.error(f"unknown scenario: {', '.join(unknown)}")
    status = 0
    for name in arguments.scenario or scenarios:
        folder = Path(tempfile.mkdtemp(prefix=f"tailrace-crash-{name}-"))
        try:
            tally = scenarios[name](folder, arguments.seed, arguments.kills, arguments.nodes)
        except (AssertionError, psycopg.Error) as error:
            print(f"{name}: FAILED with seed {arguments.seed}; its files are in {folder}\n{error}", flush=True)
            status = 1
        else:
            counts = f"{tally.kills} kills in {tally.jobs} jobs, {tally.midway} of them after a commit"
            print(f"{name}: {counts}: nothing lost, nothing twice", flush=True)
            shutil.rmtree(folder)
    return status


if __name__ == "__main__":
    sys.exit(main())
