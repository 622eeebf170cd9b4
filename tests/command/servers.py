"""Kafka, a schema registry and S3 on loopback, for tests and benchmarks. `scripts/install-servers` fetches them.

Each server is ready once it is made, and is a context manager that stops it and removes its data.
"""

import base64
import json
import logging
import os
import random
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import pyarrow.fs
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    ConsumerGroupTopicPartitions,
    IsolationLevel,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewPartitions, NewTopic

INSTALLED = Path(__file__).resolve().parents[2] / ".servers"
HOST = "127.0.0.1"
DEADLINE_SECONDS = 60


def unique(prefix: str) -> str:
    return f"{prefix}-{uuid.uuid4().hex[:10]}"


def free_ports(count: int) -> list[int]:
    """Ports below those that the kernel gives to clients, so that they are still free when a server restarts."""
    ports: set[int] = set()
    while len(ports) < count:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, random.SystemRandom().randrange(15000, 32000)))
            ports.add(probe.getsockname()[1])
    return list(ports)


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


class Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Program(Closing):
    """A server that is a process, with a temporary folder for its data and its log."""

    def __init__(self, name: str) -> None:
        self.home = INSTALLED / name
        assert (self.home / "version").is_file(), f"{name} is missing: run scripts/install-servers"
        self._temporary = tempfile.TemporaryDirectory(prefix=f"tailrace-{name}-")
        self.folder = Path(self._temporary.name)
        self.log = self.folder / "log"
        self.process: subprocess.Popen[bytes] | None = None

    def _spawn(self, *command: str | Path, env: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
        """The kernel kills the process when the calling thread ends, however that happens."""
        with self.log.open("ab") as log:
            return subprocess.Popen(
                ["setpriv", "--pdeathsig", "KILL", *command],
                cwd=self.folder,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _run(self, *command: str | Path) -> None:
        assert self._spawn(*command).wait(DEADLINE_SECONDS) == 0, self.log.read_text()

    def _until(self, condition: Callable[[], object]) -> None:
        """Waits for a condition. One that fails with a client's error does not hold yet."""
        deadline = time.monotonic() + DEADLINE_SECONDS
        while True:
            with suppress(OSError, KafkaException):
                if condition():
                    return
            running = self.process and self.process.poll() is None
            assert running and time.monotonic() < deadline, f"the server is not ready:\n{self.log.read_text()[-4000:]}"
            time.sleep(0.02)

    def stop(self) -> None:
        """Kills the server, and keeps its data."""
        if self.process:
            self.process.kill()
            self.process.wait()
            self.process = None

    def close(self) -> None:
        self.stop()
        self._temporary.cleanup()


@dataclass
class Message:
    """To send, the key and the value may also be text, or dicts to write as JSON. The timestamp is in milliseconds."""

    value: Any
    key: Any = None
    partition: int = 0
    timestamp: int = 0
    headers: list[tuple[str, Any]] = field(default_factory=list)
    offset: int | None = None


def encode(content: Any) -> Any:
    return json.dumps(content) if isinstance(content, dict) else content


class Kafka(Program):
    """One KRaft node: plain at `address`, and SASL over TLS at `secure_address`, signed by `certificate`."""

    USERS = {"PLAIN": ("pat", "plain-tide-4471"), "SCRAM-SHA-256": ("sam", "scram-weir-9052")}

    def __init__(self, heap: str = "512m", quick: bool = True) -> None:
        """`quick` leaves out Java's optimising compiler, which starts sooner and serves more slowly."""
        super().__init__("kafka")
        self.port, secure_port, controller_port = free_ports(3)
        self.address, self.secure_address = f"{HOST}:{self.port}", f"{HOST}:{secure_port}"
        self.certificate = self.folder / "certificate.pem"
        self._java = [
            *("java", f"-Xmx{heap}", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Djava.net.preferIPv4Stack=true"),
            *(["-XX:TieredStopAtLevel=1"] if quick else []),
            *("-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", f"-Djava.io.tmpdir={self.folder}"),
            *("-cp", f"{self.home}/jars/*"),
        ]
        self._make_certificate()
        self._configure(f"{HOST}:{controller_port}")
        self._run(
            *self._java,
            *("kafka.tools.StorageTool", "format", "--config", "server.properties"),
            *("--cluster-id", "dGFpbHJhY2UtdGVzdGluZw"),
            *("--add-scram", "SCRAM-SHA-256=[name={},password={}]".format(*self.USERS["SCRAM-SHA-256"])),
        )
        self.start()

    def _make_certificate(self) -> None:
        self._run(
            *("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"),
            *("-days", "2", "-subj", f"/CN={HOST}", "-addext", f"subjectAltName=IP:{HOST}"),
            *("-keyout", "key.pem", "-out", self.certificate),
        )
        (self.folder / "keystore.pem").write_text((self.folder / "key.pem").read_text() + self.certificate.read_text())

    def _configure(self, controller: str) -> None:
        listeners = f"PLAINTEXT://{self.address},SASL_SSL://{self.secure_address}"
        modules = "org.apache.kafka.common.security"
        plain_user = 'user_{}="{}"'.format(*self.USERS["PLAIN"])
        settings = f"""
            process.roles=broker,controller
            node.id=1
            log.dirs={self.folder}/data
            listeners={listeners},CONTROLLER://{controller}
            advertised.listeners={listeners}
            controller.listener.names=CONTROLLER
            controller.quorum.voters=1@{controller}
            listener.security.protocol.map=PLAINTEXT:PLAINTEXT,SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT
            ssl.keystore.type=PEM
            ssl.keystore.location=keystore.pem
            sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256
            listener.name.sasl_ssl.plain.sasl.jaas.config={modules}.plain.PlainLoginModule required {plain_user};
            listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config={modules}.scram.ScramLoginModule required;
            auto.create.topics.enable=false
            offsets.topic.num.partitions=1
            offsets.topic.replication.factor=1
            transaction.state.log.num.partitions=1
            transaction.state.log.replication.factor=1
            transaction.state.log.min.isr=1
            share.coordinator.state.topic.num.partitions=1
            share.coordinator.state.topic.replication.factor=1
            share.coordinator.state.topic.min.isr=1
            group.initial.rebalance.delay.ms=0
            # Messages with old timestamps are kept.
            log.retention.ms=-1
            log.cleaner.dedupe.buffer.size=2097152
            log.index.size.max.bytes=1048576
            # A killed broker can register again only when its session has run out.
            broker.heartbeat.interval.ms=200
            broker.session.timeout.ms=3000
            """
        (self.folder / "server.properties").write_text(settings)

    def start(self) -> None:
        """Starts the broker, unless it runs, with the ports and the data that it had."""
        if self.process:
            return
        self.process = self._spawn(*self._java, "kafka.Kafka", "server.properties")
        self._until(lambda: listens(self.port))
        self._admin = AdminClient(self.config())
        self._until(lambda: self._admin.list_topics(timeout=1).brokers)
        # The first use of a group or a transaction makes an internal topic, and a later start loads it.
        with closing(Consumer(self.config() | {"group.id": "warm-up"})) as consumer:
            self._until(lambda: consumer.committed([TopicPartition("none", 0)], timeout=1))
        self.producer(transactional=True)
        self._producer = self.producer()

    def stop(self) -> None:
        # Clients that were left would keep trying to connect.
        for client in ("_admin", "_producer"):
            vars(self).pop(client, None)
        super().stop()

    def config(self, mechanism: str | None = None) -> dict[str, Any]:
        """A client's settings, for the secure listener if a SASL mechanism is given."""
        config = {
            "bootstrap.servers": self.address,
            "retry.backoff.ms": 10,
            "retry.backoff.max.ms": 100,
            "logger": logging.getLogger("kafka"),
            "log_level": 2,
        }
        if mechanism is None:
            return config
        user, password = self.USERS[mechanism]
        return config | {
            "bootstrap.servers": self.secure_address,
            "security.protocol": "SASL_SSL",
            "ssl.ca.location": str(self.certificate),
            "sasl.mechanism": mechanism,
            "sasl.username": user,
            "sasl.password": password,
        }

    def producer(self, transactional: bool = False) -> Producer:
        """A new producer, which places keys as Java's does. A transactional one is ready to begin."""
        config = self.config() | {"enable.idempotence": True, "partitioner": "murmur2_random"}
        if not transactional:
            return Producer(config)
        producer = Producer(config | {"transactional.id": unique("transaction")})
        producer.init_transactions(DEADLINE_SECONDS)
        return producer

    def topic(self, partitions: int = 1, name: str | None = None, config: dict[str, str] | None = None) -> str:
        """Makes a topic, and returns its name."""
        name = name or unique("topic")
        results(self._admin.create_topics([NewTopic(name, partitions, config=config or {})]))
        self._until(lambda: len(self.ends(name)) == partitions)
        return name

    def add_partitions(self, topic: str, total: int) -> None:
        results(self._admin.create_partitions([NewPartitions(topic, total)]))
        self._until(lambda: len(self.ends(topic)) == total)
        # A new producer knows of them at once.
        self._producer = self.producer()

    def delete_records(self, topic: str, before: int, partition: int = 0) -> None:
        results(self._admin.delete_records([TopicPartition(topic, partition, before)]))

    def settle(self, topic: str) -> None:
        """Waits until no transaction is open. A commit returns before its marks are in the partitions."""
        self._until(lambda: self.ends(topic) == self.ends(topic, IsolationLevel.READ_UNCOMMITTED))

    def ends(self, topic: str, isolation: IsolationLevel = IsolationLevel.READ_COMMITTED) -> dict[int, int]:
        """Each partition's end, by default short of any open transaction."""
        partitions = self._admin.list_topics(topic, timeout=DEADLINE_SECONDS).topics[topic].partitions
        if not partitions:
            return {}
        wanted = {TopicPartition(topic, partition): OffsetSpec.latest() for partition in partitions}
        found = self._admin.list_offsets(wanted, isolation_level=isolation)
        return {place.partition: end.result(DEADLINE_SECONDS).offset for place, end in found.items()}

    def send(self, topic: str, messages: Iterable[Any], partition: int = 0, producer: Producer | None = None) -> None:
        """Sends each `Message`, or bare value to `partition`, and waits until the broker has them all.

        A message whose partition is -1 is placed by its key.
        """
        producer = self._producer if producer is None else producer
        errors = []
        for item in messages:
            message = item if isinstance(item, Message) else Message(item, partition=partition)
            while len(producer) > 50_000:
                producer.poll(0.01)
            producer.produce(
                topic,
                encode(message.value),
                encode(message.key),
                partition=message.partition,
                timestamp=message.timestamp,
                headers=message.headers,
                on_delivery=lambda error, _: errors.append(error) if error else None,
            )
        assert producer.flush(DEADLINE_SECONDS) == 0 and not errors, errors[:1]

    def read(self, topic: str, isolation: str = "read_committed") -> list[Message]:
        """All that a topic holds, by partition and offset."""
        unfinished = set(self.ends(topic))
        config = {
            "group.id": "reader",
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "isolation.level": isolation,
            "fetch.wait.max.ms": 5,
        }
        messages = []
        deadline = time.monotonic() + DEADLINE_SECONDS
        with closing(Consumer(self.config() | config)) as consumer:
            # Without the leaders at hand, the consumer would back off for half a second.
            consumer.list_topics(topic, timeout=DEADLINE_SECONDS)
            consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unfinished])
            while unfinished:
                assert time.monotonic() < deadline, f"{topic} was not read to its end"
                got: Any = consumer.poll(0.1)
                if got is None:
                    continue
                if got.error():
                    assert got.error().code() == KafkaError._PARTITION_EOF, got.error()
                    unfinished.discard(got.partition())
                else:
                    place = (got.partition(), got.timestamp()[1], got.headers() or [], got.offset())
                    messages.append(Message(got.value(), got.key(), *place))
        return sorted(messages, key=lambda message: (message.partition, message.offset))

    def committed(self, group: str, topic: str | None = None) -> dict[int, int]:
        """A group's offset in each partition. Name the topic if the group has several."""
        [found] = results(self._admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)]))
        places = found.topic_partitions
        return {place.partition: place.offset for place in places if place.offset >= 0 and topic in (None, place.topic)}

    def commit(self, group: str, topic: str, offsets: dict[int, int]) -> None:
        places = [TopicPartition(topic, partition, offset) for partition, offset in offsets.items()]
        results(self._admin.alter_consumer_group_offsets([ConsumerGroupTopicPartitions(group, places)]))


def results(futures: dict[Any, Future[Any]]) -> list[Any]:
    return [future.result(DEADLINE_SECONDS) for future in futures.values()]


class Registry(Closing):
    """The part of Confluent's schema registry that writers and readers use. It checks no schema."""

    def __init__(self, user_info: str | None = None) -> None:
        """With `user_info`, as `user:password`, requests need basic authentication."""
        self.user_info = user_info
        self.schemas: dict[int, dict[str, Any]] = {}
        self.subjects: dict[str, list[int]] = {}
        self._lock = threading.Lock()
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, answer = registry._answer(self.command, self.path, self.headers.get("Authorization"), body)
                content = json.dumps(answer).encode()
                self.send_response(status)
                self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

            do_POST = do_GET

            def log_message(self, *_: Any) -> None:
                pass

        self._server = ThreadingHTTPServer((HOST, 0), Handler)
        self.address = f"{HOST}:{self._server.server_port}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def register(
        self, subject: str, schema: Any, schema_type: str = "AVRO", references: Sequence[dict[str, Any]] = ()
    ) -> int:
        """Adds a schema, as text or a dict, and returns its id. A reference has `name`, `subject` and `version`."""
        entry: dict[str, Any] = {"schema": encode(schema)}
        # Like the real one, this leaves out what has its default.
        if schema_type != "AVRO":
            entry["schemaType"] = schema_type
        if references:
            entry["references"] = list(references)
        with self._lock:
            schema_id = next((known for known, other in self.schemas.items() if other == entry), len(self.schemas) + 1)
            self.schemas[schema_id] = entry
            if schema_id not in self.subjects.setdefault(subject, []):
                self.subjects[subject].append(schema_id)
        return schema_id

    def _answer(self, method: str, target: str, authorization: str | None, body: bytes) -> tuple[int, Any]:
        if self.user_info and authorization != "Basic " + base64.b64encode(self.user_info.encode()).decode():
            return 401, {"error_code": 401, "message": "Unauthorized"}
        match method, [unquote(part) for part in urlsplit(target).path.split("/")[1:]]:
            case "GET", ["schemas", "ids", number]:
                if not number.isdigit() or int(number) not in self.schemas:
                    return 404, {"error_code": 40403, "message": f"Schema {number} not found"}
                return 200, self.schemas[int(number)]
            case "GET", ["subjects", subject, "versions", version]:
                if not (ids := self.subjects.get(subject)):
                    return 404, {"error_code": 40401, "message": f"Subject '{subject}' not found"}
                version = str(len(ids)) if version in ("latest", "-1") else version
                if not version.isdigit() or not 1 <= int(version) <= len(ids):
                    return 404, {"error_code": 40402, "message": f"Version {version} not found"}
                schema_id = ids[int(version) - 1]
                return 200, {"subject": subject, "version": int(version), "id": schema_id} | self.schemas[schema_id]
            case "POST", ["subjects", subject, "versions"]:
                try:
                    sent = json.loads(body)
                    kind, references = sent.get("schemaType", "AVRO"), sent.get("references", ())
                    return 200, {"id": self.register(subject, sent["schema"], kind, references)}
                except (ValueError, KeyError, AttributeError):
                    return 422, {"error_code": 42201, "message": "Invalid schema"}
        return 404, {"error_code": 404, "message": "Not Found"}

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class S3(Program):
    """SeaweedFS with one bucket. `env` has the variables that lead a client to it."""

    bucket = "lake"
    region = "us-east-1"
    access_key = "tailrace-access"
    secret_key = "sluice-secret-7318"

    def __init__(self) -> None:
        super().__init__("seaweedfs")
        parts = ("s3", "master", "volume", "filer")
        names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.address = f"{HOST}:{ports['s3.port']}"
        self.endpoint = f"http://{self.address}"
        self.env = {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_REGION": self.region,
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        keys = {"accessKey": self.access_key, "secretKey": self.secret_key}
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.process = self._spawn(
            *(self.home / "bin/weed", "server", f"-dir={self.folder}", f"-ip={HOST}", f"-ip.bind={HOST}"),
            *(f"-{name}={port}" for name, port in ports.items()),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
            *("-volume.max=64", "-volume.minFreeSpace=0", "-filer", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.iam=false", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
            # It sees none of the user's own settings and keys. It adds one volume at a time.
            env={"PATH": os.environ["PATH"], "HOME": str(self.folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},
        )
        self._until(lambda: listens(ports["s3.port"]))
        # Otherwise AWS's library asks a cloud's metadata service for its defaults.
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        self.files = pyarrow.fs.S3FileSystem(
            access_key=self.access_key,
            secret_key=self.secret_key,
            region=self.region,
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
        )
        self._until(self._takes_objects)

    def _takes_objects(self) -> bool:
        self.files.create_dir(self.bucket)
        self.put("ready", "yes")
        return self.get("ready") == b"yes"

    def url(self, key: str) -> str:
        return f"s3://{self.bucket}/{key}"

    def put(self, key: str, content: str | bytes) -> None:
        with self.files.open_output_stream(f"{self.bucket}/{key}", compression=None) as stream:
            stream.write(content.encode() if isinstance(content, str) else content)

    def get(self, key: str) -> bytes:
        with self.files.open_input_stream(f"{self.bucket}/{key}", compression=None) as stream:
            return bytes(stream.read())

    def list(self, folder: str = "") -> list[str]:
        """The keys of all objects under a folder, in order."""
        selector = pyarrow.fs.FileSelector(f"{self.bucket}/{folder}", recursive=True, allow_not_found=True)
        found = self.files.get_file_info(selector)
        return sorted(info.path.removeprefix(f"{self.bucket}/") for info in found if info.is_file)
