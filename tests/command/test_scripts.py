"""Scripts that share a state folder, and what a finished statement is known by."""

import os
import shutil
import signal

import pytest

STATE = "--state=state"
TABLE = "CREATE TABLE kept (n BIGINT);"
SEED = "INSERT INTO kept VALUES (1);"
FOLLOW = "CREATE TABLE t (n BIGINT) WITH (path = '{}', format = 'csv', header = false, follow = true);"
SOURCE = "CREATE TABLE t (n BIGINT) WITH (path = '{}', format = 'csv', header = false {});"
LOAD = "INSERT INTO kept SELECT n FROM t;"


@pytest.fixture
def script(tailrace, tmp_path):
    """Saves a script under a name, if it is given one, and runs it."""

    def run(name, sql=None, status=0, **variables):
        if sql is not None:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(sql)
        return tailrace.call("run", name, STATE, status=status, env=os.environ | variables)

    return run


@pytest.fixture
def kept(tailrace, write):
    """Makes the table `kept` and two files of one row, and gives a function that returns the table's numbers."""
    tailrace.run(TABLE, STATE)
    write("a.csv", "1\n")
    write("b.csv", "2\n")
    return lambda: sorted(map(int, tailrace.lines("SELECT n FROM kept", STATE)))


def follow(tailrace, name, sql, *lines, **options):
    """Runs a script that never ends until it has printed just some lines. With no name it is given with -c."""
    if name:
        (tailrace.folder / name).write_text(sql)
    run = tailrace.launch("run", *([name] if name else ["-c", sql]), STATE, **options)
    run.expect(*lines)
    assert run.finish(signal.SIGTERM)[0] == ""


@pytest.mark.parametrize("names", [("a.sql", "b.sql"), (None, None)], ids=["files", "text"])
@pytest.mark.parametrize("second", ["SELECT n FROM t", "SELECT n FROM t WHERE n > 0"])
def test_two_scripts_keep_their_own_positions(tailrace, write, names, second):
    scripts = [FOLLOW.format("a.csv") + "SELECT n FROM t", FOLLOW.format("b.csv") + second]
    for n in (1, 2):
        for name, sql, file, row in zip(names, scripts, ["a.csv", "b.csv"], [n, 10 * n], strict=True):
            write(file, f"{row}\n")
            follow(tailrace, name, sql, "n", str(row))


def test_two_scripts_with_the_same_words_each_get_every_row(tailrace, write):
    for n in "12":
        write("a.csv", n + "\n")
        for name in ["a.sql", "b.sql"]:
            follow(tailrace, name, FOLLOW.format("a.csv") + "SELECT n FROM t", "n", n)


def test_a_job_has_a_position_for_each_value_of_a_variable(tailrace, write):
    for n in "12":
        for file in ["a.csv", "b.csv"]:
            write(file, n + "\n")
            sql = FOLLOW.format("{{ FILE }}") + "SELECT n FROM t"
            follow(tailrace, "job.sql", sql, "n", n, env=os.environ | {"FILE": file})


@pytest.mark.parametrize("other", ["b.sql", "elsewhere/a.sql"])
def test_another_script_with_the_same_words_runs(script, kept, other):
    for _ in range(2):
        script("a.sql", SEED)
        script(other, SEED)
    assert kept() == [1, 1]


def test_each_script_reads_its_own_definition_of_a_name(script, kept):
    scripts = {name: SOURCE.format(f"{name}.csv", "") + LOAD for name in "ab"}
    for name, sql in scripts.items():
        script(f"{name}.sql", sql)
    script("a.sql", scripts["a"] + "INSERT INTO kept SELECT 10 * n FROM t")
    assert kept() == [1, 2, 10]


def test_a_table_under_the_view_of_another_script_is_not_redefined(script, kept):
    script("a.sql", FOLLOW.format("a.csv") + "CREATE MATERIALIZED VIEW v AS SELECT n FROM t")
    assert '"v" rests on' in script("b.sql", FOLLOW.format("b.csv"), status=1).stderr
    assert "exists" in script("b.sql", "CREATE MATERIALIZED VIEW v AS SELECT n FROM kept", status=1).stderr


def test_a_script_is_the_same_however_it_is_reached(tailrace, script, kept, tmp_path):
    script("job.sql", SEED + "COPY kept FROM 'b.csv' (header = false)")
    for name in ["./job.sql", str(tmp_path / "job.sql"), f"../{tmp_path.name}/job.sql"]:
        script(name)
    (tmp_path / "job.sql").rename(tmp_path / "renamed.sql")
    script("renamed.sql")
    shutil.copytree(tmp_path / "state", tmp_path / "saved/copy")
    assert "passing over 2" in tailrace.call("run", "renamed.sql", "--state=saved/copy").stderr
    tailrace.folder = shutil.copytree(tmp_path, tmp_path.with_name(tmp_path.name + "-copy"))
    script("renamed.sql")
    assert kept() == [1, 2]


def test_a_statement_runs_again_for_another_path(script, kept):
    for file in ["a.csv", "b.csv", "b.csv"]:
        script("job.sql", SOURCE.format(file, "") + LOAD)
    assert kept() == [1, 2]


def test_a_statement_runs_again_in_another_directory(tailrace, kept, write, tmp_path):
    write("job.sql", SOURCE.format("t.csv", "") + LOAD + SEED)
    for n in "565":
        (tmp_path / n).mkdir(exist_ok=True)
        (tmp_path / n / "t.csv").write_text(n + "\n")
        tailrace.folder = tmp_path / n
        tailrace.call("run", "../job.sql", "--state=../state")
    tailrace.folder = tmp_path
    assert kept() == [1, 5, 6]


@pytest.mark.parametrize("sql", [SOURCE.format("{{ F }}", "") + LOAD, "COPY kept FROM '{{ F }}' (header = false)"])
def test_a_statement_runs_once_for_each_value_of_a_variable(script, kept, sql):
    for file in ["a.csv", "b.csv", "a.csv"]:
        script("job.sql", sql, F=file)
    assert kept() == [1, 2]


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_a_statement_runs_again_over_an_edited_view(script, kept, is_elsewhere):
    for n in (3, 4, 4):
        views = f"CREATE VIEW low AS SELECT {n} AS n; CREATE VIEW t AS SELECT n FROM low;"
        if is_elsewhere:
            script("views.sql", views)
        script("job.sql", LOAD if is_elsewhere else views + LOAD)
    assert kept() == [3, 4]


def test_a_statement_does_not_run_again_for_what_leaves_its_rows_the_same(script, kept):
    for options, key in [("", "one"), (", on_error = 'skip'", "two")]:
        script("job.sql", SOURCE.format("a.csv", options + ", 's3.secret-key' = '{{ KEY }}'") + LOAD, KEY=key)
    assert kept() == [1]


@pytest.mark.parametrize("end", ["DROP VIEW t", "CREATE OR REPLACE VIEW t AS SELECT 4 AS n"])
def test_a_script_that_changes_a_view_after_reading_it_stays_finished(tailrace, script, kept, end):
    tailrace.run("CREATE VIEW t AS SELECT 3 AS n", STATE)
    for _ in range(3):
        script("job.sql", LOAD + end)
    assert kept() == [3]


@pytest.mark.parametrize(
    "staging",
    [
        "CREATE TABLE s (n BIGINT); INSERT INTO s SELECT n FROM t; {}; DROP TABLE s",
        "CREATE TABLE s AS SELECT n FROM t; {}; DROP TABLE s",
        "CREATE OR REPLACE TABLE s AS SELECT n FROM t; {}",
        "DROP TABLE IF EXISTS s; CREATE TABLE s AS SELECT n FROM t; {}",
        "CREATE VIEW s AS SELECT n FROM t; {}; DROP VIEW s",
    ],
)
def test_what_a_script_stages_is_made_again_for_another_input(script, kept, staging):
    for file in ["a.csv", "a.csv", "b.csv", "b.csv"]:
        script("job.sql", SOURCE.format("{{ F }}", "") + staging.format("INSERT INTO kept SELECT n FROM s"), F=file)
    assert kept() == [1, 2]


def test_a_snapshot_that_the_script_does_not_discard_is_kept(script, kept):
    sql = SOURCE.format("{{ F }}", "") + "CREATE TABLE s AS SELECT n FROM t; INSERT INTO kept SELECT n FROM s"
    for file in ["a.csv", "b.csv"]:
        script("job.sql", sql, F=file)
    assert kept() == [1]


def test_a_command_runs_each_time(tailrace, kept):
    for _ in range(2):
        tailrace.run("CREATE TABLE IF NOT EXISTS kept (n BIGINT);" + SEED, STATE)
        tailrace.run("UPDATE kept SET n = n + 10", STATE)
        tailrace.call(STATE, stdin="UPDATE kept SET n = n + 100; SELECT * FROM kept")
    assert kept() == [111, 221]


def test_a_command_that_failed_carries_on(tailrace, kept, write):
    sql = SEED + "COPY kept FROM 'c.csv' (header = false)"
    tailrace.error(sql, STATE)
    write("c.csv", "3\n")
    tailrace.run(sql, STATE)
    assert kept() == [1, 3]
    tailrace.run(sql, STATE)
    assert kept() == [1, 1, 3, 3]


def test_texts_that_create_other_names_are_other_scripts(tailrace, kept):
    for name in "abab":
        tailrace.run(f"CREATE TABLE {name} (n INT);" + SEED, STATE)
    assert kept() == [1, 1]
