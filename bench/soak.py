"""A server under steady load, with queries that come and go. What it holds and how soon it answers should stay flat."""

import itertools
import random
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psycopg
from check import Failure
from harness import ROOT, Benchmark, Row, Run, mb, ms
from wire import Connection, server

sys.path.append(str(ROOT / "tests" / "command"))
from servers import HOST, free_ports  # noqa: E402

SECONDS, PERIODS, ACCOUNTS = 1800, 6, 10_000
SETUP = """
SET checkpoint_interval = '1 second';
CREATE TABLE ticks (ts TIMESTAMP, account INT, amount INT, WATERMARK FOR ts AS ts)
WITH (connector = 'generator', 'rows-per-second' = 50000, 'fields.account.max' = 9999);
CREATE TABLE lines (account INT, at AS PROCTIME()) WITH (connector = 'socket', listen = {port}, format = 'csv');
CREATE STREAM clicks (ts TIMESTAMP, account INT, WATERMARK FOR ts AS ts - INTERVAL '1' SECOND);
CREATE TABLE accounts (id INT PRIMARY KEY, region INT, balance BIGINT);
CREATE MATERIALIZED VIEW regions AS SELECT region, sum(balance) AS total FROM accounts GROUP BY region;
CREATE MATERIALIZED VIEW busy WITH (retention = '30 seconds') AS
  SELECT window_time, account % 100 AS kind, sum(amount) AS total
  FROM HOP(ticks, ts, INTERVAL '1 second', INTERVAL '10 seconds') GROUP BY window_time, account % 100;
CREATE MATERIALIZED VIEW visits WITH (retention = '30 seconds') AS
  SELECT window_time, account, count(*) AS n FROM SESSION(clicks PARTITION BY account, ts, INTERVAL '1 second')
  GROUP BY window_start, window_end, window_time, account;
CREATE MATERIALIZED VIEW heard AS SELECT account % 10 AS kind, count(*) AS n FROM lines GROUP BY account % 10;
"""
PASSING = [
    "SELECT a.id, r.total FROM accounts a JOIN regions r USING (region) WHERE a.id % 7 = {0} % 7",
    "SELECT window_end, median(amount + {0}) FROM TUMBLE(ticks, ts, INTERVAL '1 second') GROUP BY window_end",
    "SELECT region, count(*) + {0} AS n FROM clicks JOIN accounts ON account = id GROUP BY region",
    "SELECT id FROM accounts QUALIFY row_number() OVER (PARTITION BY region ORDER BY balance, id) <= 1 + {0} % 3",
]


def held(process: subprocess.Popen[str], state: Path) -> tuple[int, int, int, int]:
    """Its resident bytes, descriptors and threads, and the bytes of its state folder."""
    folder = Path(f"/proc/{process.pid}")
    resident = int((folder / "status").read_text().split("VmRSS:")[1].split()[0]) * 1024
    sizes = subprocess.run(["du", "--bytes", "--summarize", state], capture_output=True, text=True).stdout
    return resident, len([*(folder / "fd").iterdir()]), len([*(folder / "task").iterdir()]), int(sizes.split()[0])


def soak(run: Run) -> Iterator[Row]:
    (port,), state, is_over, rng = free_ports(1), run.folder / "state", threading.Event(), random.Random(1)
    latencies: list[float] = []

    def write(db: Connection, number: int) -> None:
        began = time.perf_counter()
        db.execute("UPDATE accounts SET balance = balance + 1 WHERE id = %s", [rng.randrange(ACCOUNTS)])
        latencies.append(time.perf_counter() - began)
        rows = ", ".join(f"(now(), {rng.randrange(ACCOUNTS)})" for _ in range(20))
        db.execute(f"INSERT INTO clicks VALUES {rows}".encode())

    def send(_: Connection, number: int) -> None:
        with socket.create_connection((HOST, port)) as connection:
            connection.sendall(b"%d\n" % number * 100)

    def come_and_go(db: Connection, number: int) -> None:
        db.execute(f"CREATE MATERIALIZED VIEW passing AS {PASSING[number % len(PASSING)].format(number)}".encode())
        time.sleep(0.5)
        db.execute("SELECT count(*) FROM passing")
        db.execute("DROP MATERIALIZED VIEW passing")

    def subscribe(_: Connection, number: int) -> None:
        with psycopg.connect(address, autocommit=True) as db:
            changes = db.cursor().stream("SUBSCRIBE regions" if number % 2 else "SUBSCRIBE busy")
            with closing(changes):  # type: ignore[type-var]
                until = time.monotonic() + 2
                next(itertools.dropwhile(lambda _: time.monotonic() < until, changes))

    def repeat(step: Callable[[Connection, int], None], pause: float, until: threading.Event) -> int:
        with psycopg.connect(address, autocommit=True) as db:
            for number in itertools.count():
                if until.wait(pause):
                    break
                step(db, number)
        return number

    arguments = [f"--state={state}", f"--allow-host={HOST}:{port}"]
    with server(*arguments) as (address, process), psycopg.connect(address, autocommit=True) as db:
        # The server would wait for room for its warnings.
        threading.Thread(target=deque, args=(process.stderr, 0), daemon=True).start()
        for statement in SETUP.format(port=port).split(";")[:-1]:
            db.execute(statement.encode())
        db.execute(
            f"INSERT INTO accounts VALUES {', '.join(f'({at}, {at % 100}, 0)' for at in range(ACCOUNTS))}".encode()
        )
        with ThreadPoolExecutor() as pool:
            # A subscriber leaves only when a change comes, so the writes end last.
            is_last = threading.Event()
            counts = [pool.submit(repeat, write, 0.01, is_last)]
            counts += [pool.submit(repeat, step, 0.1, is_over) for step in (send, come_and_go, subscribe)]
            counts[-1].add_done_callback(lambda _: is_last.set())
            try:
                for period in range(1, PERIODS + 1):
                    samples = []
                    for _ in range(run.scaled(SECONDS // PERIODS)):
                        time.sleep(1)
                        samples.append(held(process, state))
                    resident, descriptors, threads, disk = map(max, zip(*samples, strict=True))
                    ordered, latencies[:] = sorted(latencies), []
                    yield Row(
                        "A server under steady load: the most that it holds in each period, and the time of a write.",
                        {"minute": f"{period * len(samples) / 60:.3g}", "resident": mb(resident)}
                        | {"descriptors": str(descriptors), "threads": str(threads), "state folder": mb(disk)}
                        | {
                            "median ms": ms(statistics.median(ordered)),
                            "99th percentile": ms(ordered[len(ordered) * 99 // 100]),
                        },
                    )
            finally:
                is_over.set()
        writes, connections, *_ = (count.result() for count in counts)
        time.sleep(1)
        totals = db.execute("SELECT (SELECT sum(total) FROM regions), (SELECT sum(n) FROM heard)").fetchall()
        if totals != [(writes, 100 * connections)]:
            raise Failure(f"the views have {totals}, after {writes} writes and {connections} connections")


BENCHMARKS: dict[str, Benchmark] = {"soak": soak}
