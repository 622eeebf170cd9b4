"""Resuming from an older copy of the state folder, after a later run has written more."""

import shutil
import signal

import pytest
from receivers import Hook
from servers import unique
from test_kafka import OFTEN, table, values

INPUT = "CREATE TABLE t (k INT) WITH (path = 'in.csv', follow = true, header = false);"
ALLOW = "--allow-non-restored-state"


class Job:
    """Copies numbers into a table `o`. `rows` gives those that have arrived."""

    def __init__(self, tailrace, write, declaration, rows, **options):
        self.tailrace, self.write, self.rows, self.options = tailrace, write, rows, options
        self.sql = f"{INPUT} {declaration} INSERT INTO o SELECT * FROM t"

    def start(self, folder, *flags):
        return self.tailrace.start(self.sql, f"--state={folder}", OFTEN, *flags, **self.options)

    def run(self, folder, numbers, *flags):
        """Runs while numbers come, each with a checkpoint of its own."""
        run = self.start(folder, *flags)
        for k in numbers:
            self.write("in.csv", f"{k}\n")
            run.until(lambda k=k: k in self.rows())
        run.finish(signal.SIGINT)

    def leave_a_copy_behind(self):
        self.write("in.csv", "")
        self.run("new", [1])
        shutil.copytree(self.tailrace.folder / "new", self.tailrace.folder / "old")
        self.run("new", [2, 3, 4])

    def is_refused_and_then_repeats(self):
        self.leave_a_copy_behind()
        errors = self.tailrace.error(self.sql, "--state=old", **self.options)
        assert "after this state folder's last checkpoint" in errors and ALLOW in errors
        assert sorted(self.rows()) == [1, 2, 3, 4]
        self.run("old", [5], ALLOW)
        self.run("old", [6])
        return sorted(self.rows())


REPEATED = [1, 2, 2, 3, 3, 4, 4, 5, 6]


def into_postgres(tailrace, write, postgres, key=""):
    name = unique("t").replace("-", "_")
    postgres.run(f"CREATE TABLE {name} (k int {key})")
    declaration = f"CREATE TABLE o (k INT {key and f', {key} (k) NOT ENFORCED'}) WITH ({postgres.options(name)});"
    return Job(tailrace, write, declaration, lambda: [k for (k,) in postgres.run(f"TABLE {name}")])


@pytest.mark.parametrize(("key", "expected"), [("", REPEATED), ("PRIMARY KEY", [1, 2, 3, 4, 5, 6])])
def test_postgres(tailrace, write, postgres, key, expected):
    assert into_postgres(tailrace, write, postgres, key).is_refused_and_then_repeats() == expected


def test_two_copies_cannot_write_postgres_at_once(tailrace, write, postgres, tmp_path):
    job = into_postgres(tailrace, write, postgres)
    write("in.csv", "")
    job.run("first", [1])
    shutil.copytree(tmp_path / "first", tmp_path / "second")
    runs = [job.start("first"), job.start("second")]
    write("in.csv", "2\n")
    runs[0].until(lambda: any(run.poll() is not None for run in runs))
    failed = next(run for run in runs if run.poll() is not None)
    assert "copy of the" in failed.finish(status=1)[1]
    assert job.rows() == [1, 2]


def test_kafka(tailrace, write, kafka):
    topic = kafka.topic()
    job = Job(
        tailrace, write, table(kafka, topic, "k INT", name="o"), lambda: [row["k"] for row in values(kafka, topic)]
    )
    assert job.is_refused_and_then_repeats() == REPEATED


def test_a_file_that_is_added_to(tailrace, write):
    path = write("out.csv", "")
    declaration = "CREATE TABLE o (k INT) WITH (path = 'out.csv', header = false);"
    job = Job(tailrace, write, declaration, lambda: list(map(int, path.read_text().split())))
    assert job.is_refused_and_then_repeats() == REPEATED


def test_a_folder_on_s3(tailrace, write, s3):
    folder = unique("parts")
    declaration = f"CREATE TABLE o (k INT) WITH (path = '{s3.url(folder)}/', format = 'csv', header = false);"

    def rows():
        return [int(k) for key in s3.list(folder) if "/.part" not in key for k in s3.get(key).split()]

    assert Job(tailrace, write, declaration, rows, env=s3.env).is_refused_and_then_repeats() == REPEATED


def test_a_local_folder_keeps_its_parts(tailrace, write, tmp_path):
    declaration = "CREATE TABLE o (k INT) WITH (path = 'out/', format = 'csv', header = false);"
    job = Job(
        tailrace,
        write,
        declaration,
        lambda: [int(k) for p in tmp_path.glob("out/part-*") for k in p.read_text().split()],
    )
    job.leave_a_copy_behind()
    job.run("old", [5, 6])
    assert sorted(job.rows()) == REPEATED


def test_a_webhook_s_key_is_never_that_of_another_row(tailrace, write):
    with Hook() as hook:
        declaration = f"CREATE TABLE o (k INT) WITH (connector = 'webhook', url = '{hook.url}');"
        job = Job(tailrace, write, declaration, lambda: [row["k"] for row in hook.rows()])
        job.leave_a_copy_behind()
        job.run("old", [5, 6])
    assert sorted(job.rows()) == REPEATED
