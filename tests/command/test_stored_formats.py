"""The state folders that each version of the format has left must carry on, whole."""

import json
import subprocess

import crash
import pytest
from make_fixture import FIXTURES, shown

ARCHIVES = sorted(FIXTURES.glob("state-*.tar.xz"))


def test_todays_version_has_a_fixture(tailrace, tmp_path):
    tailrace.run("CREATE TABLE t (n INT)", "--state=state")
    version = int.from_bytes(max(tmp_path.glob("state/log-*")).read_bytes()[8:12], "little")
    assert FIXTURES / f"state-{version}.tar.xz" in ARCHIVES


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path):
    subprocess.run(["tar", "--extract", "--file", request.param], cwd=tmp_path, check=True)
    return tmp_path


def test_jobs_of_every_operator_carry_on(tailrace, stored):
    folders = sorted(stored.glob("jobs/*"))
    assert folders
    for tailrace.folder in folders:
        assert any(tailrace.folder.glob("state/segment-*"))
        tailrace.call("run", "job.sql", "--state=state")
        expected, actual = json.loads((tailrace.folder / "expected.json").read_text()), crash.outputs(tailrace.folder)
        for place in expected.keys() | actual.keys():
            crash.compare(tailrace.folder / place, actual.get(place, []), expected.get(place, []))


def test_a_server_carries_on(tailrace, stored):
    tailrace.folder = stored / "server"
    server = tailrace.serve("--state=state")
    assert "restored" not in server.said
    with server.connect() as db:
        db.execute((tailrace.folder / "after.sql").read_text())
        for name, rows in json.loads((tailrace.folder / "expected.json").read_text()).items():
            # Jobs commit a moment later.
            if name in ("copied", "busy"):
                server.until(lambda name=name, rows=rows: shown(db, name) == rows)
            assert shown(db, name) == rows
