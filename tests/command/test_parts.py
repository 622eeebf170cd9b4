"""Folders of parts, and files that are rotated or that appear while a query runs."""

import shutil
import signal
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

STATE = "--state=state"
OFTEN = "--set=checkpoint_interval=20 milliseconds"
FOLLOW = "CREATE TABLE t (n BIGINT) WITH (path = 'app.log', format = 'json', follow = true);"
NUMBERS = """CREATE TABLE t (n BIGINT) WITH (
    connector = 'generator', 'number-of-rows' = 50000, 'fields.n.kind' = 'sequence', 'fields.n.max' = 49999);"""


def lines(*numbers):
    return "".join(f'{{"n": {n}}}\n' for n in numbers)


def into(form="csv", options=""):
    return f"CREATE TABLE o (n BIGINT) WITH (path = 'out/', format = '{form}' {options}); INSERT INTO o SELECT * FROM t"


def committed(out):
    """The numbers in the CSV parts that a reader sees."""
    return sorted(int(line) for part in out.glob("part-*") for line in part.read_text().splitlines()[1:])


def hidden(out):
    return list(out.rglob(".*"))


def rename(log):
    log.rename(log.with_name("app.log.1"))


def copy_and_truncate(log):
    shutil.copy(log, log.with_name("app.log.1"))
    log.write_text("")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("form", ["csv", "json", "parquet"])
@pytest.mark.parametrize("state", [[], [STATE]], ids=["plain", "state"])
def test_parts_roll_by_size(tailrace, out, form, state):
    tailrace.run(NUMBERS + into(form, ", 'sink.rolling-policy.file-size' = '32KB'"), "--set=batch_rows=500", *state)
    parts = sorted(out.iterdir())
    assert len(parts) > 2
    assert [part.name for part in parts] == [f"part-{number:05}.{form}" for number in range(len(parts))]
    assert max(part.stat().st_size for part in parts) < 100_000
    assert tailrace.lines("SELECT count(*), count(DISTINCT n), max(n) FROM 'out/'") == ["50000,50000,49999"]


def test_a_second_job_adds_parts(tailrace, out):
    for n in (1, 2):
        tailrace.run(f"CREATE VIEW t AS SELECT {n} AS n;" + into(), f"--state=state-{n}")
    assert committed(out) == [1, 2]


@pytest.mark.parametrize("state", [[], [STATE]], ids=["plain", "state"])
def test_an_endless_query_commits_parts_as_it_goes(tailrace, write, out, state):
    write("app.log", lines(1))
    run = tailrace.start(FOLLOW + into(), OFTEN, *state)
    run.until(lambda: committed(out) == [1])
    write("app.log", lines(2))
    run.until(lambda: committed(out) == [1, 2])
    run.finish(signal.SIGTERM)
    assert sorted(part.name for part in out.iterdir()) == ["part-00000.csv", "part-00001.csv"]


def test_a_part_is_hidden_until_its_checkpoint(tailrace, write, out):
    write("app.log", lines(1))
    run = tailrace.start(FOLLOW + into(), STATE, "--set=checkpoint_interval=1 hour")
    run.until(lambda: hidden(out))
    assert committed(out) == []
    run.finish(signal.SIGTERM)
    assert (committed(out), hidden(out)) == ([1], [])


def test_a_restart_removes_the_part_that_a_kill_left(tailrace, write, out):
    write("app.log", lines(1))
    run = tailrace.start(FOLLOW + into(), STATE, "--set=checkpoint_interval=1 hour")
    run.until(lambda: hidden(out))
    run.finish(signal.SIGKILL, status=-signal.SIGKILL)
    write("app.log", lines(2))
    run = tailrace.start(FOLLOW + into(), STATE, OFTEN)
    run.until(lambda: 2 in committed(out))
    run.finish(signal.SIGTERM)
    assert (committed(out), hidden(out)) == ([1, 2], [])


def test_a_part_stays_open_through_commits_and_a_kill(tailrace, write, out, tmp_path):
    def start(interval):
        witness = "CREATE TABLE w (n BIGINT) WITH (path = 'witness/', format = 'csv');"
        sink = into(options=f", 'sink.rolling-policy.rollover-interval' = '{interval}'")
        return tailrace.start(f"{FOLLOW} {witness} {sink}; INSERT INTO w SELECT * FROM t", STATE, OFTEN)

    write("app.log", "")
    run = start("1 hour")
    for n in (1, 2):
        write("app.log", lines(n))
        run.until(lambda n=n: n in committed(tmp_path / "witness"))
    assert (committed(out), len(hidden(out))) == ([], 1)
    run.finish(signal.SIGKILL, status=-signal.SIGKILL)
    write("app.log", lines(3))
    run = start("50 milliseconds")
    run.until(lambda: 3 in committed(out))
    assert committed(out) == [1, 2, 3]


def test_an_old_part_is_committed_though_no_row_comes(tailrace, write, out):
    write("app.log", lines(1))
    sink = into(options=", 'sink.rolling-policy.rollover-interval' = '300 milliseconds'")
    tailrace.start(FOLLOW + sink, STATE, OFTEN).until(lambda: committed(out) == [1])


def test_a_single_text_file_gets_each_row_once(tailrace, write):
    sql = FOLLOW + "CREATE TABLE o (n BIGINT) WITH (path = 'o.csv'); INSERT INTO o SELECT * FROM t"
    path = write("o.csv", "n\n0\n")
    for n in (1, 2, 3):
        write("app.log", lines(n))
        run = tailrace.start(sql, STATE)
        run.until(lambda n=n: path.read_text().endswith(f"{n}\n"))
        run.finish(signal.SIGKILL, status=-signal.SIGKILL)
    assert path.read_text() == "n\n0\n1\n2\n3\n"


def test_partition_columns_are_folders(tailrace, out):
    tailrace.run(
        """CREATE TABLE o (day DATE, n INT, k TEXT) PARTITIONED BY (day, k) WITH (path = 'out/', format = 'csv');
        INSERT INTO o VALUES ('2026-03-01', 1, 'a'), ('2026-03-02', 2, 'a'), ('2026-03-01', 3, 'a')"""
    )
    assert {str(part.parent.relative_to(out)): part.read_text() for part in out.rglob("part-*")} == {
        "day=2026-03-01/k=a": "n\n1\n3\n",
        "day=2026-03-02/k=a": "n\n2\n",
    }


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_awkward_partition_values_stay_in_the_folder_and_read_back(tailrace, out, tmp_path, form):
    values = ["a/b", "..", "x/../../up", "/top", None, "a=b", "50%", "%2F", "two words", "*", "blåbær", ".dot", "a\\b"]
    values.append("")
    literals = ["NULL" if value is None else f"'{value}'" for value in values]
    rows = ", ".join(f"({n}, {literal})" for n, literal in enumerate(literals))
    tailrace.run(
        f"""CREATE TABLE o (n INT, k TEXT) PARTITIONED BY (k) WITH (path = 'out/', format = '{form}');
        INSERT INTO o VALUES {rows}"""
    )
    assert list(tmp_path.iterdir()) == [out]
    assert [part.parent.parent for part in out.rglob("part-*")] == [out] * len(values)
    assert "k=a/b" in [unquote(folder.name) for folder in out.iterdir()]
    assert [row["k"] for row in tailrace.objects("SELECT k FROM 'out/' ORDER BY n")] == values


def test_an_unknown_partition_column_is_an_error(tailrace):
    assert "day" in tailrace.error("CREATE TABLE o (n INT) PARTITIONED BY (day) WITH (path = 'out/', format = 'csv')")


@pytest.mark.parametrize("rotate", [rename, copy_and_truncate])
@pytest.mark.parametrize("state", [[], [STATE]], ids=["plain", "state"])
def test_a_rotated_file_is_finished_before_the_new_one(tailrace, write, rotate, state):
    log = write("app.log", lines(1, 2))
    run = tailrace.start(FOLLOW + "SELECT * FROM t", *state)
    run.expect("n", "1", "2")
    # While it is paused, the query cannot read 3 before the rotation.
    run.send_signal(signal.SIGSTOP)
    write("app.log", lines(3))
    rotate(log)
    write("app.log", lines(4))
    run.send_signal(signal.SIGCONT)
    run.expect("3", "4")
    write("app.log", lines(5))
    run.expect("5")
    output, errors = run.finish(signal.SIGTERM)
    assert output == ""
    assert rotate is rename or "truncated" in errors


@pytest.mark.parametrize("rotate", [rename, copy_and_truncate])
@pytest.mark.parametrize("new", [[4], [4, 5, 6, 7]], ids=["shorter", "longer"])
def test_a_file_that_was_rotated_while_the_query_was_stopped(tailrace, write, rotate, new):
    log = write("app.log", lines(1, 2))
    run = tailrace.start(FOLLOW + "SELECT * FROM t", STATE)
    run.expect("n", "1", "2")
    run.finish(signal.SIGTERM)
    write("app.log", lines(3))
    rotate(log)
    write("app.log", lines(*new))
    run = tailrace.start(FOLLOW + "SELECT * FROM t", STATE)
    run.expect("n", "3", *map(str, new))
    assert run.finish(signal.SIGTERM)[0] == ""
    write("app.log", lines(8))
    tailrace.start(FOLLOW + "SELECT * FROM t", STATE).expect("n", "8")


def test_the_header_of_a_rotated_csv_file_is_no_row(tailrace, write):
    log = write("app.log", "n\n1\n")
    run = tailrace.start(FOLLOW.replace("json", "csv") + "SELECT * FROM t")
    run.expect("n", "1")
    rename(log)
    write("app.log", "n\n2\n")
    run.expect("2")


def test_a_truncated_file_with_no_copy_starts_again(tailrace, write):
    log = write("app.log", lines(1, 2))
    run = tailrace.start(FOLLOW + "SELECT * FROM t")
    run.expect("n", "1", "2")
    log.write_text(lines(3))
    run.expect("3")
    assert "truncated" in run.finish(signal.SIGTERM)[1]


def test_a_followed_folder_gets_new_files(tailrace, write):
    sql = FOLLOW.replace("app.log", "in/") + "SELECT * FROM t"
    write("in/b.jsonl", lines(1))
    run = tailrace.start(sql, STATE)
    run.expect("n", "1")
    write("in/.hidden.jsonl", lines(100))
    write("in/a.jsonl", lines(2))
    run.expect("2")
    write("in/b.jsonl", lines(3))
    run.expect("3")
    assert run.finish(signal.SIGTERM)[0] == ""
    write("in/a.jsonl", lines(4))
    write("in/c.jsonl", lines(5))
    run = tailrace.start(sql, STATE)
    run.expect("n")
    assert {run.line(), run.line()} == {"4", "5"}
    assert run.finish(signal.SIGTERM)[0] == ""


def test_a_new_file_starts_at_its_tables_watermark(tailrace, write):
    write("in/a.csv", "ts\n2026-03-01 00:00:10\n2026-03-01 00:05:10\n")
    run = tailrace.start(
        """CREATE TABLE t (ts TIMESTAMP, WATERMARK FOR ts AS ts) WITH (
            path = 'in/', format = 'csv', follow = true, rejects = 'rejects.jsonl');
        SELECT count(*) AS n FROM TUMBLE(t, ts, INTERVAL '1 minute') GROUP BY window_end"""
    )
    run.expect("n", "1")
    write("in/b.csv", "ts\n2026-03-01 00:00:20\n")
    rejects = tailrace.folder / "rejects.jsonl"
    run.until(lambda: rejects.exists() and "late" in rejects.read_text())
    assert run.finish(signal.SIGTERM)[0] == ""


@pytest.mark.parametrize("option", ["'source.monitor-interval' = '20 milliseconds'", "follow = true"])
def test_each_new_parquet_file_is_read_once(tailrace, tmp_path, option):
    def add(name, *numbers):
        pq.write_table(pa.table({"n": numbers}), tmp_path / "in/.new")
        (tmp_path / "in/.new").rename(tmp_path / f"in/{name}.parquet")

    sql = f"CREATE TABLE t (n BIGINT) WITH (path = 'in/', format = 'parquet', {option}); SELECT * FROM t"
    (tmp_path / "in").mkdir()
    add("m", 1, 2)
    run = tailrace.start(sql, STATE)
    run.expect("n", "1", "2")
    add("z", 3)
    run.expect("3")
    assert run.finish(signal.SIGTERM)[0] == ""
    (tmp_path / "in/m.parquet").unlink()
    add("a", 4)
    run = tailrace.start(sql, STATE)
    run.expect("n", "4")
    assert run.finish(signal.SIGTERM)[0] == ""
