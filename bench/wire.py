"""The latency of reads and writes through `tailrace serve`, as psycopg sees it on loopback."""

import itertools
import random
import re
import statistics
import subprocess
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

import polars as pl
import psycopg
from check import Failure
from data import numbers, sequence
from harness import TAILRACE, Benchmark, Row, Run, measure, ms
from workloads import THREADS, script

Connection = psycopg.Connection[tuple[object, ...]]

# Requests that only warm up. Among them, psycopg prepares the statement.
WARM_UP = 20


@contextmanager
def server(*arguments: str) -> Iterator[tuple[str, subprocess.Popen[str]]]:
    """A server that lasts for the block, after its address."""
    command = [TAILRACE, "serve", "--listen", "127.0.0.1:0", "--http=off", "--threads", str(THREADS), *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            line = next((line for line in process.stderr if line.startswith(("listening", "error"))), "")
            if not (address := re.search(r"127\.0\.0\.1:\d+", line)):
                raise Failure(f"the server did not start: {line}")
            yield f"postgresql://bench@{address[0]}/tailrace?sslmode=disable", process
        except psycopg.Error as error:
            raise Failure(error) from error
        finally:
            process.kill()


def latency(seconds: list[float]) -> str:
    timed = seconds[WARM_UP:]
    return f"median {ms(statistics.median(timed))} ms, 99th percentile {ms(statistics.quantiles(timed, n=100)[-1])} ms"


def reads(client: Connection, balances: dict[int, int], accounts: list[int]) -> list[float]:
    seconds = []
    for account in accounts:
        began = time.perf_counter()
        rows = client.execute("SELECT balance FROM balances WHERE account = %s", [account]).fetchall()
        seconds.append(time.perf_counter() - began)
        if rows != [(balances[account],)]:
            raise Failure(f"account {account} has {rows}, and should have {balances[account]}")
    return seconds


def writes(client: Connection, subscriber: Connection, balances: dict[int, int], accounts: list[int]) -> list[float]:
    """From before an insert until it is acknowledged, and another connection has both changes to the view."""
    seconds = []
    changes = subscriber.cursor().stream("SUBSCRIBE balances")
    assert isinstance(changes, Generator)
    with closing(changes):
        if set(itertools.islice(changes, len(balances))) != {("+", *row) for row in balances.items()}:
            raise Failure("the subscription did not start with the view's rows")
        for number, account in enumerate(accounts, 1):
            began = time.perf_counter()
            client.execute("INSERT INTO payments VALUES (%s, %s, 1)", [-number, account])
            seen = {next(changes), next(changes)}
            seconds.append(time.perf_counter() - began)
            if seen != {("-", account, balances[account]), ("+", account, balances[account] + 1)}:
                raise Failure(f"a payment to account {account} gave the changes {seen}")
            balances[account] += 1
    return seconds


def wire(run: Run) -> Iterator[Row]:
    generator, count = random.Random(0), run.scaled(1_000_000, 1000)
    payments = pl.DataFrame(
        {
            "id": sequence(count),
            "account": numbers(generator, count, count // 10),
            "amount": numbers(generator, count, 1000),
        }
    )
    balances: dict[int, int] = dict(payments.group_by("account").agg(pl.sum("amount")).sort("account").iter_rows())
    accounts = generator.choices(list(balances), k=WARM_UP + 400 * run.runs)
    with (
        server() as (address, _),
        psycopg.connect(address, autocommit=True) as client,
        psycopg.connect(address, autocommit=True) as subscriber,
    ):
        client.execute(script("wire"))
        with client.cursor().copy("COPY payments FROM STDIN") as copy:
            copy.write(payments.write_csv(separator="\t", include_header=False))
        point = latency(reads(client, balances, accounts))
        yield measure(f"point `SELECT` on a view of {len(balances):,} rows, over the wire", point, "median under 1 ms")
        change = latency(writes(client, subscriber, balances, accounts))
        yield measure("a write of one row to its change at a subscriber, over the wire", change, "median under 2 ms")


BENCHMARKS: dict[str, Benchmark] = {"wire": wire}
