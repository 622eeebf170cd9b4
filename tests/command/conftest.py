"""Runs the built command, named by TAILRACE, in each test's own folder."""

import fcntl
import json
import os
import select
import struct
import subprocess
import termios
import time
from pathlib import Path

import psycopg
import pytest
from receivers import Postgres
from reference import Reference
from servers import S3, Kafka, Registry

BINARY = Path(os.environ.get("TAILRACE", Path(__file__).parent / "../../target/release/tailrace")).resolve()
DEADLINE_SECONDS = 60


class Command:
    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def call(self, *arguments, status=0, stdin="", **options):
        """Runs to the end and checks the exit status."""
        done = subprocess.run(
            [BINARY, *arguments],
            check=False,
            cwd=self.folder,
            input=stdin.encode() if isinstance(stdin, str) else stdin,
            capture_output=True,
            timeout=DEADLINE_SECONDS,
            **options,
        )
        done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == status, done.stderr
        assert "panicked" not in done.stderr
        assert "internal error" not in done.stderr
        return done

    def run(self, sql, *arguments, **options):
        return self.call("run", "-c", sql, *arguments, **options)

    def lines(self, sql, *arguments, **options):
        """The result's CSV lines, without the header."""
        return self.run(sql, *arguments, **options).stdout.splitlines()[1:]

    def objects(self, sql, *arguments, **options):
        output = self.run(sql, "--format", "json", *arguments, **options).stdout
        return [json.loads(line) for line in output.splitlines()]

    def error(self, sql, *arguments, **options):
        """Standard error of a run that must fail."""
        return self.run(sql, *arguments, status=1, **options).stderr

    def start(self, sql, *arguments, **options):
        return self.launch("run", "-c", sql, *arguments, **options)

    def launch(self, *arguments, **options):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = Live([BINARY, *arguments], cwd=self.folder, bufsize=0, **pipes | options)
        self.started.append(process)
        return process

    def serve(self, *arguments, password=""):
        """Starts a server on a free port, and waits until it listens."""
        process = Server(
            [BINARY, "serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0", "--threads", "2", *arguments],
            cwd=self.folder,
            bufsize=0,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"TAILRACE_PASSWORD": password},
        )
        self.started.append(process)
        while not (line := process.line()).startswith("listening on"):
            process.said += line + "\n"
        process.port = int(line.rpartition(":")[2])
        while not (line := process.line()).startswith("the console is at"):
            process.said += line + "\n"
        process.url = line.split()[-1]
        return process

    def terminal(self, *command):
        """Starts a command, or else the shell, on a terminal of its own."""
        process = Terminal(command or [BINARY], self.folder)
        self.started.append(process)
        return process


class Live(subprocess.Popen):
    """A run that is watched while it goes on."""

    def send(self, text):
        self.stdin.write(text.encode())

    def has_output(self, seconds):
        return bool(select.select([self.stdout], [], [], seconds)[0])

    def line(self):
        line = b""
        while not line.endswith(b"\n"):
            assert self.has_output(DEADLINE_SECONDS), f"no whole line came: {line}"
            byte = self.stdout.read(1)
            assert byte, self.stderr.read().decode() if self.stderr else line
            line += byte
        return line.decode().removesuffix("\n")

    def warning(self, text):
        """Reads standard error up to a line with some text."""
        line = b""
        while not (line.endswith(b"\n") and text.encode() in line):
            assert select.select([self.stderr], [], [], DEADLINE_SECONDS)[0], f"{text!r} never came: {line}"
            byte = self.stderr.read(1)
            assert byte, line
            line += byte
        return line.decode()

    def expect(self, *lines):
        for line in lines:
            assert self.line() == line

    def until(self, condition):
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            assert self.poll() is None or condition(), "the run ended"
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.01)

    def finish(self, signal=None, status=0):
        """Sends a signal, or else ends the input. Returns the rest of standard output, and standard error."""
        if signal:
            self.send_signal(signal)
            self.wait(DEADLINE_SECONDS)
        output, errors = ((part or b"").decode() for part in self.communicate(timeout=DEADLINE_SECONDS))
        assert self.returncode == status, errors
        return output, errors


class Server(Live):
    port = url = None
    said = ""

    def address(self, **options):
        return psycopg.conninfo.make_conninfo(host="127.0.0.1", port=self.port, user="ann", dbname="db", **options)

    def connect(self, autocommit=True, **options):
        return psycopg.connect(self.address(**options), autocommit=autocommit)

    def psql(self, *commands, status=0, stdin=""):
        """Standard output, unaligned, and standard error."""
        arguments = ["psql", "-XAw", self.address(), *(f"--command={command}" for command in commands)]
        done = subprocess.run(
            arguments, check=False, input=stdin, capture_output=True, text=True, timeout=DEADLINE_SECONDS
        )
        assert done.returncode == status, done.stderr
        assert status or "ERROR" not in done.stderr
        return done.stdout + done.stderr


class Terminal(Live):
    """A process on a terminal of 24 lines."""

    def __init__(self, command, home):
        self.keyboard, device = os.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
        super().__init__(
            command,
            cwd=home,
            env=os.environ | {"HOME": str(home), "TERM": "xterm", "PAGER": ""},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **dict.fromkeys(["stdin", "stdout", "stderr"], device),
        )
        os.close(device)
        self.stdout = open(self.keyboard, "rb", buffering=0)  # noqa: SIM115 (Popen closes it)
        self.unread = b""

    def send(self, keys):
        os.write(self.keyboard, keys.encode())

    def read_past(self, text):
        """Waits for some text, and returns all up to its end."""
        while text.encode() not in self.unread:
            assert self.has_output(DEADLINE_SECONDS), f"{text!r} never came: {self.unread.decode()!r}"
            self.unread += self.stdout.read(4096)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode() + text


@pytest.fixture
def tailrace(tmp_path):
    assert BINARY.is_file(), f"{BINARY} is missing: run `cargo build --release`, or set TAILRACE"
    command = Command(tmp_path)
    yield command
    for process in command.started:
        with process:
            process.kill()


@pytest.fixture
def reference(tailrace):
    reference = Reference(tailrace)
    yield reference
    reference.duckdb.close()


@pytest.fixture
def server(tailrace):
    return tailrace.serve()


@pytest.fixture
def db(server):
    """A psycopg connection that commits each statement."""
    connection = server.connect()
    yield connection
    connection.close()


@pytest.fixture
def certificate(tmp_path):
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=127.0.0.1 -days 2"
    command = [*request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "key.pem", "-out", "cert.pem"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    return tmp_path / "cert.pem"


@pytest.fixture
def write(tmp_path):
    """Adds text or bytes to the end of a file, which it makes if need be."""

    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture(scope="session")
def kafka():
    with Kafka() as broker:
        yield broker


@pytest.fixture(scope="session")
def registry():
    with Registry() as schemas:
        yield schemas


@pytest.fixture(scope="session")
def s3():
    with S3() as store:
        yield store


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as database:
        yield database
