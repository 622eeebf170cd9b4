"""Instants cross the edges of the engine in the session's time zone."""

from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def test_a_file_does_not_choose_the_zone(tailrace, tmp_path):
    instants = pa.array([NOON], pa.timestamp("ms", "Asia/Tokyo"))
    pq.write_table(
        pa.table({"ts": instants, "pair": pa.StructArray.from_arrays([instants], ["at"])}), tmp_path / "t.parquet"
    )
    script = "CREATE TABLE t WITH (path = 't.parquet'); SET time_zone = 'Europe/Berlin';"
    for source in ["t", "'t.parquet'"]:
        query = f"SELECT ts, hour(pair.at) FROM {source} WHERE ts = '2026-03-01 13:00:00'"
        assert tailrace.lines(script + query) == ["2026-03-01 13:00:00+01:00,13"]


def test_a_sink_is_written_in_the_zone_of_the_insert(tailrace, tmp_path):
    tailrace.run("""CREATE TABLE t (ts TIMESTAMPTZ) WITH (path = 'out.csv'); SET time_zone = 'Asia/Kolkata';
        INSERT INTO t VALUES ('2026-03-01 12:00:00')""")
    assert (tmp_path / "out.csv").read_text() == "ts\n2026-03-01 12:00:00+05:30\n"


def test_standard_input_is_read_in_the_zone_of_the_query(tailrace):
    script = "CREATE TABLE t (ts TIMESTAMPTZ) WITH (path = '-'); SET time_zone = 'Asia/Kolkata'; SELECT * FROM t"
    assert tailrace.lines(script, stdin="ts\n2026-03-01 12:00:00\n") == ["2026-03-01 12:00:00+05:30"]


def test_a_pipe_gives_all_its_rows_to_readers_in_two_zones(tailrace):
    script = """CREATE TABLE t (ts TIMESTAMPTZ) WITH (path = '-'); CREATE VIEW v AS SELECT hour(ts) FROM t;
        SET time_zone = 'Asia/Kolkata'; SELECT * FROM v UNION ALL SELECT hour(ts) FROM t"""
    assert sorted(tailrace.lines(script, stdin="ts\n2026-03-01 12:00:00Z\n")) == ["12", "17"]


def test_clients_in_different_zones_share_tables_and_streams(tailrace):
    server = tailrace.serve("--state=state")
    with server.connect() as utc, server.connect(options="-c TimeZone=Asia/Tokyo") as tokyo:
        utc.execute("CREATE TABLE t (ts TIMESTAMPTZ PRIMARY KEY); CREATE STREAM s (ts TIMESTAMPTZ)")
        tokyo.execute("CREATE MATERIALIZED VIEW hours AS SELECT hour(ts) AS h FROM s")
        tokyo.execute("INSERT INTO t VALUES (%s)", ["2026-03-01 21:00:00"])
        with tokyo.cursor().copy("COPY s FROM STDIN") as copy:
            copy.write_row(["2026-03-01 21:00:00"])
        utc.execute("INSERT INTO s VALUES ('2026-03-01 13:00:00')")
        assert utc.execute("SELECT ts, hour(ts) FROM t").fetchall() == [(NOON, 12)]
        plan = tokyo.execute("EXPLAIN SELECT * FROM t WHERE ts = '2026-03-01 21:00:00'").fetchall()
        assert "t by index" in str(plan)
    server.kill()
    server.wait()
    with tailrace.serve("--state=state").connect() as utc:
        assert sorted(utc.execute("SELECT * FROM hours")) == [(21,), (22,)]
