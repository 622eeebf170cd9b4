"""A real PostgreSQL, a PgBouncer before it, and a web server that takes posts, all on loopback."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import psycopg
from servers import DEADLINE_SECONDS, HOST, Closing, free_ports, listens


class Postgres(Closing):
    user, password = "ann", "sluice-7318"

    def __init__(self, *settings: str) -> None:
        found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
        assert found, "PostgreSQL is missing: run scripts/install-servers"
        self.programs, self.settings, (self.port,) = Path(found).resolve().parent, settings, free_ports(1)
        self.url = f"jdbc:postgresql://{HOST}:{self.port}/postgres"
        self._temporary = tempfile.TemporaryDirectory(prefix="tailrace-postgres-")
        self.folder = Path(self._temporary.name)
        # It refuses to run as root.
        self.other = ["--reuid=nobody", "--regid=nogroup", "--clear-groups"] if os.geteuid() == 0 else []
        self.folder.chmod(0o777)
        (self.folder / "password").write_text(self.password)
        login = [f"--username={self.user}", "--pwfile=password", "--auth=scram-sha-256"]
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=database -days 2"
        files = ["-addext", f"subjectAltName=IP:{HOST}", "-keyout", "data/server.key", "-out", "data/server.crt"]
        for command in (
            [self.programs / "initdb", "--no-sync", "--encoding=UTF8", "--no-locale", *login, "data"],
            ["openssl", *request.split(), *files],
        ):
            assert self._spawn(*command).wait() == 0, (self.folder / "log").read_text()
        self.certificate = self.folder / "data/server.crt"
        self.start()

    def _spawn(self, *command: object) -> subprocess.Popen[bytes]:
        with (self.folder / "log").open("ab") as log:
            arguments = ["setpriv", *self.other, "--pdeathsig=QUIT", *map(str, command)]
            return subprocess.Popen(arguments, cwd=self.folder, stdout=log, stderr=log)

    def start(self) -> None:
        settings = [f"port={self.port}", f"listen_addresses={HOST}", "unix_socket_directories=", "ssl=on"]
        options = (f"--{setting}" for setting in [*settings, *self.settings])
        self.process = self._spawn(self.programs / "postgres", "-D", "data", *options)
        deadline = time.monotonic() + DEADLINE_SECONDS
        while True:
            with suppress(psycopg.OperationalError), self.connect():
                return
            assert self.process.poll() is None and time.monotonic() < deadline, (self.folder / "log").read_text()
            time.sleep(0.02)

    def stop(self) -> None:
        """Stops it as a crash would, so that it has to recover."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def connect(self, port: int | None = None) -> psycopg.Connection[Any]:
        login = f"host={HOST} port={port or self.port} dbname=postgres user={self.user} password={self.password}"
        return psycopg.connect(login, sslmode="disable", autocommit=True)

    def run(self, sql: str) -> list[Any]:
        with self.connect() as db:
            cursor = db.execute(sql.encode())
            return cursor.fetchall() if cursor.description else []

    def options(self, table: str, parameters: str = "sslmode=disable") -> str:
        login = f"username = '{self.user}', password = '{self.password}'"
        name = table.replace("'", "''")
        return f"connector = 'jdbc', url = '{self.url}?{parameters}', {login}, 'table-name' = '{name}'"

    def close(self) -> None:
        self.stop()
        self._temporary.cleanup()


class PgBouncer(Closing):
    """Gives every transaction of every client the same one session of a database."""

    def __init__(self, database: Postgres) -> None:
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "PgBouncer is missing: run scripts/install-servers"
        self.database, (self.port,) = database, free_ports(1)
        (database.folder / "users").write_text(f'"{database.user}" "{database.password}"')
        settings = [
            *("[databases]", f"postgres = host={HOST} port={database.port}", "[pgbouncer]"),
            *(f"listen_addr = {HOST}", f"listen_port = {self.port}", "unix_socket_dir ="),
            *("auth_type = scram-sha-256", "auth_file = users", "pool_mode = transaction", "default_pool_size = 1"),
        ]
        (database.folder / "pgbouncer.ini").write_text("\n".join(settings))
        self.process = database._spawn(program, "pgbouncer.ini")
        while not listens(self.port):
            assert self.process.poll() is None, (database.folder / "log").read_text()
            time.sleep(0.02)

    def run(self, sql: str) -> list[Any]:
        with self.database.connect(self.port) as db:
            return db.execute(sql.encode()).fetchall()

    def options(self, table: str, parameters: str = "sslmode=disable") -> str:
        return self.database.options(table, parameters).replace(f":{self.database.port}/", f":{self.port}/")

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


@dataclass
class Post:
    key: str
    body: Any
    headers: dict[str, str]
    time: float


class Hook(Closing):
    """`answer` gives a post's status, with headers after it if it has any. For None, the connection is closed."""

    def __init__(self, answer: Callable[[Post], Any] = lambda _: 200) -> None:
        self.posts: list[Post] = []
        self.taken: list[Post] = []
        self.answer, hook = answer, self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self) -> None:
                body = self.rfile.read(length := int(self.headers["Content-Length"]))
                if len(body) < length:
                    return
                headers = {name.lower(): value for name, value in self.headers.items()}
                post = Post(headers["idempotency-key"], json.loads(body), headers, time.monotonic())
                hook.posts.append(post)
                status, more = own if isinstance(own := hook.answer(post), tuple) else (own, {})
                if status is None:
                    self.close_connection = True
                    return
                if status < 300:
                    hook.taken.append(post)
                self.send_response(status)
                for name, value in (more | {"Content-Length": "0"}).items():
                    self.send_header(name, value)
                self.end_headers()

            def handle(self) -> None:
                with suppress(ConnectionError):
                    super().handle()

            def log_message(self, *_: Any) -> None:
                pass

        self.server = ThreadingHTTPServer((HOST, 0), Handler)
        self.url = f"http://{HOST}:{self.server.server_port}/private-path"
        threading.Thread(target=self.server.serve_forever, args=[0.02], daemon=True).start()

    def rows(self) -> list[Any]:
        """What it has taken, less the repeats. A key must always come with the same body."""
        bodies: dict[str, Any] = {}
        for post in list(self.taken):
            assert bodies.setdefault(post.key, post.body) == post.body
        return [row for body in bodies.values() for row in (body if isinstance(body, list) else [body])]

    def close(self) -> None:
        self.server.shutdown()
        self.server.server_close()
