"""Files that are large enough for several workers to encode, read back by other programs."""

import gzip
import zlib

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

THREADS = ["--threads=1", "--threads=3"]
GROUP_ROWS = 131_072


@pytest.mark.parametrize("threads", THREADS)
def test_each_row_group_has_the_statistics_of_its_own_rows(reference, tmp_path, threads):
    reference.table(
        "t",
        f"""SELECT range AS id, sometimes(range, 1, word(pick(range, 1, 10))) AS repeated,
            sometimes(range, 2, 'sixteen bytes in common ' || range) AS rising, md5(range::TEXT) AS random,
            CASE WHEN range >= {GROUP_ROWS} THEN 'é' || repeat(chr(0), range % 3) END AS late,
            encode(word(range % 7)) AS bytes, sometimes(range, 3, [word(range % 5), NULL]) AS list,
            {{'name': word(range % 9), 'n': range}} AS row, 'after ' || range % 1000 AS last
        FROM range({2 * GROUP_ROWS + 100})""",
    )
    reference.run("COPY t TO 'out.parquet'", threads)
    file = pq.ParquetFile(tmp_path / "out.parquet")
    assert file.read().equals(pq.read_table(tmp_path / "t.parquet").cast(file.schema_arrow))
    assert [file.metadata.row_group(group).num_rows for group in range(3)] == [GROUP_ROWS, GROUP_ROWS, 100]
    for group in range(3):
        rows = file.read_row_group(group)
        chunks = file.metadata.row_group(group).to_dict()["columns"]
        for chunk in (chunk for chunk in chunks if chunk["path_in_schema"] in rows.column_names):
            values = rows[chunk["path_in_schema"]]
            wanted = pc.min_max(values).as_py() | {"null_count": values.null_count}
            assert {name: chunk["statistics"][name] for name in wanted} == wanted, chunk["path_in_schema"]
    for condition in ["rising >= 'sixteen bytes in common 99990'", "late IS NULL AND repeated = ''", "late = 'é'"]:
        query = f"SELECT id, random, last FROM {{}} WHERE {condition}"
        reference.compare(f"({query.format(repr('out.parquet'))})", f"({query.format('t')})")
        reference.check(query.format("'out.parquet'"), model=query.format("t"), settings=[[threads]])


@pytest.mark.parametrize(
    "texts",
    [
        ["", None, "a"],
        ["a" * 64, "b" * 64],
        ["a" * 65, "a" * 64 + "b"],
        ["a", "é" * 100],
        ["a" + "😀" * 40, "\U0010ffff" * 40],
        ["a" * 16 + "\0", "a" * 16, "a" * 15],
    ],
    ids=["empty", "64 bytes", "65 bytes", "one long", "cut inside a character", "prefixes"],
)
def test_the_bounds_of_text_hide_no_row(tailrace, reference, tmp_path, texts):
    pq.write_table(pa.table({"s": texts}), tmp_path / "t.parquet")
    tailrace.run("COPY (SELECT * FROM 't.parquet') TO 'out.parquet'")
    statistics = pq.read_metadata(tmp_path / "out.parquet").row_group(0).column(0).statistics
    for text in (text for text in texts if text is not None):
        assert statistics.min <= text <= statistics.max
        assert reference.duckdb.execute("FROM 'out.parquet' WHERE s = ?", [text]).fetchall() == [(text,)]
        assert pq.read_table(tmp_path / "out.parquet", filters=[("s", "=", text)])["s"].to_pylist() == [text]


@pytest.mark.parametrize("threads", THREADS)
@pytest.mark.parametrize(("format", "partitions"), [("parquet", 100), ("parquet", 140), ("json", 100)])
def test_many_partitions_are_written_at_once(reference, tmp_path, format, partitions, threads):
    # At most 128 parts are open. One partition has most of the rows.
    reference.table(
        "t",
        f"""SELECT range AS id, sometimes(range, 1, word(range)) AS name,
            CASE WHEN range % 3 = 0 THEN pick(range, 2, {partitions}) ELSE 0 END AS k FROM range(30000)""",
    )
    reference.run(
        f"""CREATE TABLE o (id BIGINT, name TEXT, k BIGINT) PARTITIONED BY (k)
        WITH (path = 'out/', format = '{format}'); INSERT INTO o SELECT * FROM t""",
        threads,
    )
    assert len(list((tmp_path / "out").iterdir())) == partitions
    reference.compare(f"(SELECT id, name, k FROM read_{format}('out/*/*', union_by_name = true))", "t")
    reference.check("SELECT id, name, k FROM 'out/'", model="FROM t", settings=[[threads]])


@pytest.mark.parametrize(
    ("name", "threads"),
    [*zip(["out.csv.gz", "out.csv.zst", "out.jsonl.zst", "out.jsonl.gz"], 2 * THREADS, strict=True)],
)
def test_compressed_text_of_several_members_reads_as_one(reference, tmp_path, name, threads):
    # A member has 65,536 cells at most.
    reference.table("t", """SELECT range AS id, sometimes(range, 1, word(range) || ',"\n') AS s FROM range(40000)""")
    plain = tmp_path / name.rpartition(".")[0]
    reference.run(f"COPY t TO '{name}'; COPY t TO '{plain.name}'", threads)
    compressed = (tmp_path / name).read_bytes()
    if name.endswith(".gz"):
        assert gzip.decompress(compressed) == plain.read_bytes()
        assert len(zlib.decompressobj(wbits=31).decompress(compressed)) < plain.stat().st_size
    else:
        assert pa.input_stream(tmp_path / name).read() == plain.read_bytes()
        assert compressed.count(b"\x28\xb5\x2f\xfd") > 1
    reference.compare(f"'{name}'", "t", ordered=True)
    reference.check(f"SELECT * FROM '{name}'", model="FROM t", ordered=True, settings=[[threads]])


@pytest.mark.parametrize(("name", "text"), [("out.csv.gz", b"n\n"), ("out.jsonl.gz", b""), ("out.jsonl.zst", b"")])
def test_a_compressed_result_with_no_rows_is_a_valid_file(tailrace, tmp_path, name, text):
    tailrace.run(f"COPY (SELECT 1 AS n WHERE false) TO '{name}'")
    assert (tmp_path / name).stat().st_size > 0
    assert pa.input_stream(tmp_path / name).read() == text
