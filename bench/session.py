"""An engine in a process of its own, which times each statement, and whose memory is nothing but the engine's."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import polars as pl
import pyarrow as pa
from check import Failure
from harness import TAILRACE_BENCH, Run
from workloads import THREADS

# The allocator keeps memory for a second after it is freed.
SETTLE_SECONDS = 1.2


class Session:
    def __init__(self, run: Run) -> None:
        self.path = run.folder / "session.arrow"
        # In a single run, only the answers matter.
        self.settle_seconds = SETTLE_SECONDS if run.runs > 1 else 0
        self.process = subprocess.Popen(
            [TAILRACE_BENCH, "session", str(THREADS)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, *_: object) -> None:
        with self.process:
            self.process.kill()

    def request(self, **request: object) -> list[float]:
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.write(f"{json.dumps(request)}\n".encode())
        if not (line := self.process.stdout.readline()):
            raise Failure(f"the engine ended with status {self.process.wait()}")
        reply = json.loads(line)
        if "error" in reply:
            raise Failure(reply["error"])
        return list(reply["seconds"])

    def each(self, texts: list[str]) -> list[float]:
        """The seconds of each text. They run one straight after another."""
        return self.request(sql=texts)

    def run(self, sql: str) -> float:
        return self.each([sql])[0]

    def timed(self, sql: str) -> tuple[float, pl.DataFrame]:
        """The seconds from the text to the last row, and the rows."""
        [seconds] = self.request(sql=[sql], path=str(self.path))
        return seconds, read_arrow(self.path)

    def rows(self, name: str) -> pl.DataFrame:
        return self.timed(f"SELECT * FROM {name}")[1]

    def register(self, name: str, rows: pa.Table) -> None:
        write_arrow(self.path, rows)
        self.request(register=name, path=str(self.path))

    def insert(self, table: str, rows: pa.Table) -> float:
        """The seconds of one commit of these rows. The engine keeps no other copy of them."""
        self.register("inserted", rows)
        seconds = self.run(f"INSERT INTO {table} SELECT * FROM inserted")
        self.run("DROP TABLE inserted")
        return seconds

    @contextmanager
    def view(self, name: str, query: str) -> Iterator[float]:
        """A view that lasts for the block, with the seconds that it took to create."""
        seconds = self.run(f"CREATE MATERIALIZED VIEW {name} AS {query}")
        try:
            yield seconds
        finally:
            self.run(f"DROP MATERIALIZED VIEW {name}")

    def arranged(self) -> tuple[int, int]:
        """How many arrangements the engine reports, and their bytes."""
        sizes = self.rows("system.arrangements")["bytes"]
        return sizes.len(), int(sizes.sum())

    def resident_bytes(self) -> int:
        """Once the allocator has had time to return what is free, and a query to make it do so."""
        time.sleep(self.settle_seconds)
        self.arranged()
        return self.status_bytes("VmRSS")

    def peak_bytes(self) -> int:
        return self.status_bytes("VmHWM")

    def status_bytes(self, field: str) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split(f"{field}:")[1].split()[0]) * 1024


def read_arrow(path: Path) -> pl.DataFrame:
    return pl.read_ipc(path.read_bytes())


def write_arrow(path: Path, rows: pa.Table) -> None:
    with pa.ipc.new_file(path, rows.schema) as writer:
        writer.write(rows)
