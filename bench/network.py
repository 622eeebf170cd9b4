"""ysb from a socket and from ZeroMQ beside a bare receive, and writes to PostgreSQL beside its own bulk statements."""

import socket
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import polars as pl
import pyarrow as pa
import zmq
from check import Failure
from durability import EVENTS, agree, digest
from harness import ROOT, Benchmark, Row, Run, command, tailrace_bench
from workloads import script, split

sys.path.append(str(ROOT / "tests" / "command"))
from receivers import Postgres  # noqa: E402
from servers import HOST, free_ports  # noqa: E402

BATCH_ROWS = 16384


def measure(name: str, result: str, target: str) -> Row:
    return Row("Connections and PostgreSQL.", {"measure": name, "result": result, "target": target})


def call(port: int) -> socket.socket:
    while True:
        with suppress(ConnectionRefusedError):
            return socket.create_connection((HOST, port))
        time.sleep(0.001)


def send_plain(port: int, messages: list[pa.Buffer]) -> float:
    """Returns when it began."""
    with call(port) as connection:
        began = time.perf_counter()
        for message in messages:
            connection.sendall(message)
    return began


def send_by_zeromq(port: int, messages: list[pa.Buffer]) -> float:
    with zmq.Context() as context, context.socket(zmq.PUSH) as push:
        # The first message waits for the connection.
        push.immediate, push.reconnect_ivl = 1, 1
        push.connect(f"tcp://{HOST}:{port}")
        push.send(messages[0])
        began = time.perf_counter()
        for message in messages[1:]:
            push.send(message, copy=False)
    return began


def receive_by_zeromq(port: int, count: int) -> None:
    with zmq.Context() as context, context.socket(zmq.PULL) as pull:
        pull.rcvhwm = 4
        pull.bind(f"tcp://{HOST}:{port}")
        for _ in range(count):
            pull.recv(copy=False)


def ysb(connector: str, run: Run) -> Iterator[Row]:
    rows, path, (port,) = run.scaled(54_000_000), run.folder / "events.arrow", free_ports(1)
    command(f"{split(script('ysb'))[0]} COPY events TO '{path}'", rows)
    table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
    messages = [table.schema.serialize(), *(batch.serialize() for batch in table.to_batches(BATCH_ROWS))]
    path.unlink()
    options = f"connector = '{connector}', listen = {port}, format = 'arrow', connections = 1"
    sql, results = digest("ysb", f"CREATE OR REPLACE TABLE events ({EVENTS}) WITH ({options});"), []

    def seconds(receive: Callable[[], object]) -> float:
        """From the first byte to the receiver's end."""
        with ThreadPoolExecutor(1) as pool:
            began = pool.submit(send_plain if connector == "socket" else send_by_zeromq, port, messages)
            receive()
            return time.perf_counter() - began.result()

    bare = (
        partial(tailrace_bench, "receive", port)
        if connector == "socket"
        else partial(receive_by_zeromq, port, len(messages))
    )
    rounds = [(seconds(bare), seconds(lambda: results.append(command(sql, rows)[2]))) for _ in range(run.runs)]
    agree([command(digest("ysb"), rows)[2], *results])
    size = sum(message.size for message in messages)
    limit, ours = (size / statistics.median(pair[at] for pair in rounds) / 1e9 for at in (0, 1))
    yield measure(
        f"ysb as Arrow by {connector}, {rows:,} rows of {size / rows:.0f} bytes",
        f"{ours:.2f} GB/s against {limit:.2f} for a bare receive: {ours / limit:.0%}",
        "70%",
    )


def postgres(run: Run) -> Iterator[Row]:
    rows, file, text = run.scaled(2_000_000), run.folder / "rows.parquet", run.folder / "rows.tsv"
    numbered = "SELECT row_number() OVER () AS id, * FROM events"
    command(f"{split(script('ysb'))[0]} COPY ({numbered}) TO '{file}'", rows)
    pl.read_parquet(file).write_csv(text, separator="\t", include_header=False)
    lines, columns = text.read_bytes(), f"id BIGINT, {EVENTS}"
    others = ", ".join(f"{column.split()[0]} = excluded.{column.split()[0]}" for column in EVENTS.split(", "))

    with Postgres("max_wal_size=8GB") as database, database.connect() as db:

        def copy(table: str) -> None:
            with db.cursor().copy(f"COPY {table} FROM STDIN".encode()) as writer:
                for start in range(0, len(lines), 1 << 18):
                    writer.write(lines[start : start + (1 << 18)])

        def upsert() -> None:
            db.execute(f"INSERT INTO out TABLE staged ON CONFLICT (id) DO UPDATE SET {others}".encode())

        def tailrace(key: str, *arguments: str) -> None:
            sink = f"CREATE TABLE out ({columns}{key and f'{key} NOT ENFORCED'}) WITH ({database.options('out')});"
            command(f"{sink} INSERT INTO out SELECT * FROM '{file}'", 0, *arguments)

        def seconds(key: str, write: Callable[[], None]) -> float:
            """With a key, half the rows are there already."""
            half = f"INSERT INTO out (id) SELECT id FROM staged WHERE id % 2 = 0 AND {bool(key)}"
            database.run(f"DROP TABLE IF EXISTS out; CREATE TABLE out ({columns}{key}); {half}")
            database.run("CHECKPOINT")
            began = time.perf_counter()
            write()
            taken = time.perf_counter() - began
            sums = [
                database.run(f"SELECT count(*), sum(hashtext(t::text)) FROM {name} t") for name in ("out", "staged")
            ]
            if sums[0] != sums[1]:
                raise Failure(f"the table differs: {sums}")
            return taken

        database.run(f"CREATE TABLE staged ({columns})")
        copy("staged")
        for name, key, peer in [
            ("appends", "", "COPY"),
            ("upserts", ", PRIMARY KEY (id)", "one INSERT ... ON CONFLICT"),
        ]:
            write = upsert if key else partial(copy, "out")
            rounds = [
                [
                    seconds(key, way)
                    for way in (
                        write,
                        partial(tailrace, key),
                        partial(tailrace, key, f"--state={run.folder}/{name}{at}"),
                    )
                ]
                for at in range(run.runs)
            ]
            limit, *ours = (rows / statistics.median(timings[at] for timings in rounds) / 1e6 for at in range(3))
            for rate, state in zip(ours, ("", ", with state"), strict=True):
                result = f"{rate:.2f} M rows/s against {limit:.2f} for {peer}: {rate / limit:.0%}"
                yield measure(f"{name} into PostgreSQL{state}, {rows:,} rows", result, "50%")


BENCHMARKS: dict[str, Benchmark] = {
    f"network/{connector}": partial(ysb, connector) for connector in ("socket", "zeromq")
}
BENCHMARKS["postgres"] = postgres
