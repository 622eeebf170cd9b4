"""What the first release knew of scripts, in a log that is written here as docs/format.md describes it."""

import json
import struct
import zlib

import pytest

STATE = "--state=state"
SETTINGS = {"time_zone": "UTC", "skips_errors": False, "recursion_limit": 10_000, "checkpoint_interval": 5 * 10**9}
KEPT = "CREATE TABLE kept (n BIGINT)"
VIEW = "CREATE VIEW w AS SELECT 1 -- the password is otter\n AS n"
HOOK = "CREATE TABLE hook (n BIGINT) WITH (connector='webhook', url='http://127.0.0.1:1/x?sig=beaver')"
WRITES = ["INSERT INTO kept SELECT n FROM w", "COPY (SELECT 1 AS n) TO 'out.csv' WITH ('my.token' = 'mink')"]
COMMAND = "INSERT INTO kept VALUES (7)"
SCRIPT = ";\n".join([KEPT, VIEW, HOOK, *WRITES])
# The ids that the first release gave those statements.
IDS = dict(
    zip(
        [KEPT, VIEW, HOOK, *WRITES, COMMAND],
        [
            "c92949ad47a68eb6-0",
            "9d89bd6db8842374-0",
            "d56d59be72c36b4b-0",
            "3edea30de15c6866-0",
            "c250395366293143-0",
            "5920efd713ad1877-0",
        ],
        strict=True,
    )
)


def frame(head):
    head = json.dumps(head).encode()
    start = struct.pack("<IQI", len(head), 0, zlib.crc32(head))
    return start + struct.pack("<I", zlib.crc32(start)) + head


@pytest.fixture(autouse=True)
def folder(write, tmp_path):
    """SCRIPT has finished as job.sql, and COMMAND with -c. Their rows are left out."""
    values = {f"done/{id}": "-c" if sql == COMMAND else "job.sql" for sql, id in IDS.items()}
    for number, sql in enumerate([KEPT, VIEW, HOOK], 1):
        definition = {"sql": sql, "has_secret": False, "is_clients": False, "settings": SETTINGS, "widths": {}}
        name = sql.split()[2]
        entry = {"name": name, "number": number, "has_rows": sql == KEPT, "uses": [], "additions": []}
        values[f"entry/{name}"] = entry | {"definition": definition | {"ids": [IDS[sql]]}}
    heads = [{"put": {"key": key, "value": value, "segments": []}} for key, value in values.items()]
    write("state/log-000001", b"TAILRACE" + struct.pack("<I", 1) + b"".join(map(frame, [*heads, "commit"])))
    write("job.sql", SCRIPT)
    return tmp_path / "state"


def kept(tailrace):
    return tailrace.lines("SELECT n FROM kept", STATE)


@pytest.mark.parametrize("name", ["job.sql", "./job.sql", "renamed.sql"])
def test_its_finished_statements_stay_finished(tailrace, tmp_path, name):
    (tmp_path / "job.sql").rename(tmp_path / name)
    for _ in range(2):
        assert "passing over 2 statements" in tailrace.call("run", name, STATE).stderr
    assert kept(tailrace) == []
    assert not (tmp_path / "out.csv").exists()
    (tmp_path / name).write_text(SCRIPT.replace("SELECT 1 --", "SELECT 2 --"))
    tailrace.call("run", name, STATE)
    assert kept(tailrace) == ["2"]


def test_a_script_that_it_never_ran_is_not_passed_over(tailrace, write):
    write("other.sql", WRITES[0])
    tailrace.call("run", "other.sql", STATE)
    assert kept(tailrace) == ["1"]


def test_a_command_that_it_finished_is_passed_over_once(tailrace):
    for _ in range(3):
        tailrace.run(COMMAND, STATE)
    assert kept(tailrace) == ["7", "7"]


def test_its_comments_go_at_once_and_its_secrets_when_the_script_gives_them(tailrace, folder):
    def holds(word):
        return any(word in path.read_bytes() for path in folder.iterdir())

    done = tailrace.run("SHOW TABLES; SELECT * FROM w; SELECT * FROM system.queries", STATE)
    assert "hook" in done.stdout
    assert "beaver" not in done.stdout + done.stderr
    assert (holds(b"otter"), holds(b"beaver")) == (False, True)
    tailrace.call("run", "job.sql", STATE)
    assert not holds(b"beaver")
