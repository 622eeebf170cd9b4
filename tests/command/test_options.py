"""An option or a hint is honoured or refused. Only one that can change no row and no target is let through."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from test_kafka_formats import copy, read

TABLE = "CREATE TABLE t (n INT, s TEXT) WITH (path = 't.csv'{}); SELECT * FROM t"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("'source.path.regex-pattern' = 'a.*'", "source.path.regex-pattern"),
        ("'csv.nul-literal' = 'x'", 'did you mean "csv.null-literal"'),
        ("'json.fail-on-missing-field' = 'true'", "'false'"),
        ("'parquet.compression' = 'gzip'", "'snappy'"),
        ("null = 'x', 'csv.null-literal' = 'y'", "given twice"),
        ("quote = ';', delimiter = ';'", "different characters"),
        ("'csv.quote-character' = '|', 'csv.disable-quote-character' = 'true'", "disables"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(tailrace, options, message):
    assert message in tailrace.error(TABLE.format(", " + options))


@pytest.mark.parametrize("connector", ["generator", "socket", "kafka", "jdbc", "webhook"])
def test_every_connector_refuses_a_dotted_option_that_it_lacks(tailrace, connector):
    sql = f"CREATE TABLE t (n INT) WITH (connector = '{connector}', 'sink.partition-commit.trigger' = 'x')"
    assert 'unknown option "sink.partition-commit.trigger"' in tailrace.error(sql)


@pytest.mark.parametrize(("name", "option"), [("t.json", "comment = '#'"), ("t.parquet", "skip_lines = 1")])
def test_an_option_of_another_format_is_refused(tailrace, write, tmp_path, name, option):
    write("t.json", '{"n": 1}')
    pq.write_table(pa.table({"n": [1]}), tmp_path / "t.parquet")
    assert "does not apply to" in tailrace.error(f"CREATE TABLE t WITH (path = '{name}', {option})")


def test_a_stream_has_no_options_of_a_format(tailrace):
    assert "a stream has no option" in tailrace.error("CREATE STREAM s (n INT) WITH ('csv.null-literal' = 'x')")


def test_options_that_change_nothing_are_let_through(tailrace, write):
    write("t.csv", "1,a\n")
    done = tailrace.run(TABLE.format(", 'sink.parallelism' = '4', 'csv.trim-spaces' = 'true'"))
    assert done.stdout == "n,s\n1,a\n"
    assert "'sink.parallelism' has no effect" in done.stderr


@pytest.mark.parametrize(
    ("query", "hint"),
    [
        ("SELECT * FROM t /*+ OPTIONS('path' = 'other.csv') */", "OPTIONS"),
        ("INSERT INTO t /*+ options('a' = ')') */ VALUES (1)", "OPTIONS"),
        ("SELECT /*+ BROADCAST(t), STATE_TTL('t' = '1d') */ n FROM t; SELECT 1", "STATE_TTL"),
        ("SELECT /*+ LOOKUP('table' = 't', 'retry-predicate' = 'lookup_miss') */ n FROM t", "LOOKUP"),
    ],
)
def test_a_hint_that_would_change_rows_is_refused(tailrace, query, hint):
    assert f"the hint {hint} is not supported" in tailrace.error(f"CREATE TABLE t (n INT); {query}")


def test_a_hint_on_how_to_join_changes_nothing(tailrace):
    assert tailrace.lines("SELECT /*+ SHUFFLE_HASH(a), LOOKUP('async' = 'true') */ 1, '/*+ OPTIONS */'") == [
        "1,/*+ OPTIONS */"
    ]


def test_a_setting_that_would_change_rows_is_refused(tailrace):
    assert "not supported" in tailrace.error("SET 'table.exec.emit.allow-lateness' = '1 h'")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "1,a\nx,b\n3\n4,d,too many\n"),
        ("t.json", '{"n": 1, "s": "a"}\n{"n": "x", "s": "b"}\n{"n": 3}\n{"n": 4,\n'),
    ],
)
def test_ignoring_parse_errors_makes_a_bad_value_null_and_skips_a_bad_row(tailrace, write, name, text):
    write(name, text)
    option = f"'{name[2:]}.ignore-parse-errors' = 'true'"
    done = tailrace.run(f"CREATE TABLE t (n INT, s TEXT) WITH (path = '{name}', {option}); SELECT * FROM t")
    assert done.stdout == "n,s\n1,a\n,b\n3,\n"
    assert '"x" in "n" is no INT' in done.stderr
    assert "1 row skipped" in done.stderr


def test_ignoring_parse_errors_at_any_depth(tailrace, write, tmp_path):
    rows = [{"r": {"n": "x", "m": "2"}, "a": ["1", "y"]}]
    write("t.json", '{"r": {"n": "x", "m": 2}, "a": [1, {}]}')
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "t.parquet")
    for name in ("json", "parquet"):
        options = f"path = 't.{name}', '{name}.ignore-parse-errors' = 'true'"
        sql = f"CREATE TABLE t (r ROW<n INT, m INT>, a ARRAY<INT>) WITH ({options}); SELECT * FROM t"
        assert tailrace.objects(sql) == [{"r": {"n": None, "m": 2}, "a": [1, None]}]


def test_json_is_written_with_iso_times_if_asked(tailrace, tmp_path):
    query = "SELECT TIMESTAMP '2026-03-01 12:00:00.5' AS a, ARRAY[TIMESTAMPTZ '2026-03-01 12:00:00+01'] AS b"
    tailrace.run(
        f"SET time_zone = 'Asia/Tokyo'; COPY ({query}) TO 't.json' ('json.timestamp-format.standard' 'ISO-8601')"
    )
    assert (tmp_path / "t.json").read_text() == '{"a":"2026-03-01T12:00:00.5","b":["2026-03-01T11:00:00Z"]}\n'


def test_the_options_of_csv_hold_for_a_part_of_a_message(tailrace, kafka):
    spelling = {"value.csv.null-literal": "-", "csv.quote-character": "|", "value.csv.allow-comments": "true"}
    options = {"format": "csv", "value.csv.ignore-parse-errors": "true", **spelling}
    rows = [{"n": None, "s": "a,b"}, {"n": 2, "s": None}]
    assert read(tailrace, kafka, [b"x,|a,b|", b"# note", b"2"], "n INT, s TEXT", options) == rows
    topic = copy(tailrace, kafka, rows, "n INT, s TEXT", options)
    assert [message.value for message in kafka.read(topic)] == [b"-,|a,b|", b"2,-"]
