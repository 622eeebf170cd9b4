"""Saves state folders of today's format version, which `test_stored_formats.py` has every later version open.

    scripts/python tests/command/make_fixture.py

Run it once for each new version of the format, and never replace an archive. Each folder in it was left by a kill, and
has the results that an unbroken run gives beside it, in `expected.json`.
"""

import json
import random
import shutil
import struct
import tarfile
import tempfile
from pathlib import Path

import crash
import crash_jobs

FIXTURES = Path(__file__).parent / "fixtures"
TEN = crash_jobs.TEN
BEFORE = f"""
SET time_zone = 'Asia/Tokyo';
CREATE TABLE things (id INT PRIMARY KEY, a BOOLEAN, c DOUBLE, d DECIMAL(38, 2), e TEXT NOT NULL DEFAULT 'none', f BYTES,
    g DATE, h TIMESTAMP(9), i TIMESTAMPTZ, j INTERVAL, k ARRAY<INT>, l ROW<x INT, y TEXT>, twice AS id * 2);
INSERT INTO things VALUES (1, true, 1e300, 123456789012345678901234567890.25, 'blåbær', X'00ff', '2026-03-01',
    '2026-03-01 00:00:00.123456789', '2026-03-01 12:00:00+02', INTERVAL '1 day', [1, NULL], ROW(1, 'y'));
CREATE TABLE filler (note TEXT);
INSERT INTO filler VALUES (repeat('so that the log is compacted', 700000));
DELETE FROM filler;
INSERT INTO things (id) VALUES (2), (3);
CREATE INDEX by_e ON things (e);
CREATE VIEW narrow AS SELECT * FROM things;
CREATE MATERIALIZED VIEW hours AS SELECT hour(i) AS h, count(*) AS n FROM things GROUP BY 1;
ALTER TABLE things ADD COLUMN added INT DEFAULT 7;
DELETE FROM things WHERE id = 2;
CREATE TABLE snapshot AS SELECT id, e FROM things;
CREATE STREAM s (ts TIMESTAMP, k INT, WATERMARK FOR ts AS ts);
CREATE MATERIALIZED VIEW windows AS SELECT window_end, k, count(*) AS n FROM TUMBLE(s, ts, {TEN}) GROUP BY ALL;
CREATE MATERIALIZED VIEW recent WITH (retention = '20 seconds') AS SELECT ts, e FROM s JOIN snapshot ON id = k;
CREATE MATERIALIZED VIEW running AS SELECT k, count(*) AS n FROM s GROUP BY k;
CREATE TABLE copied (ts TIMESTAMP, k INT);
CREATE TABLE busy (k INT, n BIGINT);
INSERT INTO copied SELECT * FROM s;
INSERT INTO busy SELECT k, n FROM (SELECT k, count(*) AS n FROM s GROUP BY k) JOIN snapshot ON id = k WHERE n > 1;
INSERT INTO s VALUES ('2026-03-01 00:00:01', 1), ('2026-03-01 00:00:11', 1), ('2026-03-01 00:00:12', 3);
"""
# These rows are only in the log.
LAST = "INSERT INTO s VALUES ('2026-03-01 00:00:13', 3)"
AFTER = (
    "INSERT INTO things (id) VALUES (4); INSERT INTO s VALUES ('2026-03-01 00:00:14', 1), ('2026-03-01 00:00:25', 3)"
)
NAMES = ["things", "filler", "narrow", "hours", "snapshot", "windows", "recent", "running", "copied", "busy"]


def shown(db, name):
    return sorted(map(str, db.execute(f"SELECT * FROM {name}")))


def make_job(folder, queries, rng):
    """Leaves a job with state in segments, committed parts, and more to read."""
    sql = crash_jobs.files_script(queries, rng)
    unbroken, broken = crash.script(folder.with_name("unbroken"), sql), crash.script(folder, sql)
    seconds = crash.run_unbroken(unbroken)
    (folder / "expected.json").write_text(json.dumps(crash.outputs(unbroken.folder)))
    shutil.rmtree(unbroken.folder)
    options = ["--state=state", "--set=checkpoint_interval=10 milliseconds", "--set=batch_rows=2"]
    while len(list(folder.glob("state/segment-*"))) < len(queries) // 2 or not any(folder.rglob("out/**/part-*")):
        if not broken.killed_after(rng.uniform(0, seconds), *options):
            shutil.rmtree(folder / "state")
            shutil.rmtree(folder / "out")
    broken.log.unlink()


def make_server(folder):
    folder.mkdir()
    (folder / "after.sql").write_text(AFTER)
    unbroken = crash.Process(folder, "serve", "--listen=127.0.0.1:0", "--http=off")
    with unbroken.running(), crash.connect(unbroken) as db:
        for statement in [*BEFORE.split(";")[:-1], LAST, AFTER]:
            db.execute(statement)
        unbroken.until(lambda: len(shown(db, "copied")) == 6 and shown(db, "busy") == ["(1, 3)", "(3, 3)"], "rows")
        db.execute("SET time_zone = 'UTC'")
        (folder / "expected.json").write_text(json.dumps({name: shown(db, name) for name in NAMES}))
    broken = crash.Process(folder, "serve", "--listen=127.0.0.1:0", "--http=off", "--state=state")
    with broken.running(), crash.connect(broken) as db:
        for statement in BEFORE.split(";")[:-1]:
            db.execute(statement)
        broken.until(lambda: shown(db, "busy") and any(folder.glob("state/base-*")), "a base")
        broken.process.terminate()
        broken.process.wait()
    with broken.running(), crash.connect(broken) as db:
        db.execute(LAST)
    broken.log.unlink()


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder, rng = Path(scratch), random.Random(1)
        crash_jobs.write_inputs(folder, rng, 400)
        for name, queries in crash_jobs.JOBS.items():
            make_job(folder / "jobs" / name, queries, rng)
        make_server(folder / "server")
        [version] = struct.unpack_from("<I", max(folder.glob("server/state/log-*")).read_bytes(), 8)
        FIXTURES.mkdir(exist_ok=True)
        with tarfile.open(FIXTURES / f"state-{version}.tar.xz", "x:xz") as archive:
            for path in sorted(folder.iterdir()):
                archive.add(
                    path, path.name, filter=lambda own: own.replace(uid=0, gid=0, uname="", gname="", deep=False)
                )


if __name__ == "__main__":
    main()
