"""Runs the examples in the docs, as their readers would."""

import gzip
import os
import re
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import BINARY, DEADLINE_SECONDS

ROOT = Path(__file__).resolve().parents[2]
# What the examples read without declaring it.
FILES = {
    "trips": "pickup,zone,fare\n2026-03-01 12:10:00,7,9.50\n",
    "clicks": "ts,visitor\n2026-03-01 12:00:00,Ada\n2026-03-01 12:10:00,Ada\n",
    "readings": "ts,sensor,reading\n2026-03-01 12:00:00,a,1\n",
    "trades": "ts,symbol,price\n2026-03-01 12:00:00,X,5\n2026-03-01 12:01:00,X,3\n2026-03-01 12:02:00,X,4\n",
    "bids": "ts,auction,price\n" + "".join(f"2026-03-01 12:00:00,1,{price}\n" for price in range(4)),
    "events": "ts,id\n2026-03-01 12:00:05,1\n2026-03-01 12:00:00,1\n",
    "routes": "origin,dest,miles\nJFK,ORD,740\nORD,SFO,1846\nJFK,SFO,2600\n",
}


@pytest.fixture(autouse=True)
def examples(tmp_path):
    """The test's folder stands for the repository's root."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def shell(commands, folder, url=""):
    env = os.environ | {"PATH": f"{BINARY.parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    arguments = ["bash", "-c", commands.replace("localhost:8433/", url)]
    return subprocess.check_output(arguments, cwd=folder, env=env, text=True, timeout=DEADLINE_SECONDS)


def test_readme(tailrace, tmp_path, write):
    *_, on_a_file, on_a_pipe = blocks("../README.md", "sh")
    assert shell(on_a_file, tmp_path).startswith("window_start,page,count(*),avg(ms)\n2026-03-01 11:56:00,")
    write("app.jsonl", '{"ts": "2026-03-01 12:00:01", "status": 503}\n')
    assert shell(on_a_pipe.replace("tail -f", "cat"), tmp_path) == "window_end,errors\n2026-03-01 12:00:10,1\n"
    assert tailrace.lines(*blocks("../README.md", "sql")) == ["Ada,12.50"]


@pytest.mark.parametrize(
    ("page", "number", "wanted"),
    [
        (
            "streams.md",
            0,
            ["2026-03-01 12:00:00,2026-03-01 13:00:00,7,1", "Ada,2026-03-01 12:00:00,2026-03-01 12:40:00,2"],
        ),
        ("streams.md", 1, ["2026-03-01 12:01:00,a,1,1.0"]),
        ("streams.md", 2, ["2026-03-01 12:01:00,X,-2,4.0"]),
        ("streams.md", 3, ["2026-03-01 12:00:00,1,1"]),
        ("streams.md", 4, ["X,2026-03-01 12:02:00,4,3,5"]),
        ("views.md", 1, ["JFK,0", "ORD,740", "SFO,2586"]),
    ],
)
def test_queries(tailrace, write, page, number, wanted):
    tables = "".join(f"CREATE TABLE {name} WITH (path = '{write(f'{name}.csv', FILES[name])}');" for name in FILES)
    assert set(wanted) <= set(tailrace.lines(tables + blocks(page, "sql")[number]))


def test_inputs(tailrace, tmp_path, write):
    write("trips.csv", FILES["trips"])
    write("trips/1.csv.gz", gzip.compress(FILES["trips"].encode()))
    pq.write_table(pa.table({"zone": [7]}), tmp_path / "zones.parquet")
    query = "SELECT total, (SELECT max(page) FROM clicks) FROM trips JOIN zones USING (zone)"
    assert tailrace.lines("".join(blocks("inputs.md", "sql")) + query)[::2] == ["1", "11.400,499"]


def test_views(tailrace):
    setup, _ = blocks("views.md", "sql")[0].split("SELECT * FROM by_plan")
    writes = """INSERT INTO users (id, name) VALUES (1, 'Ada');
        INSERT INTO clicks VALUES ('2026-03-01 12:00:00', 1), ('2026-03-01 12:02:00', 1);"""
    assert tailrace.lines(f"{setup} {writes} SELECT * FROM by_plan") == ["2026-03-01 12:00:00,free,1"]


def test_http(tmp_path, server):
    # The last line subscribes, and never ends.
    *commands, _ = blocks("http.md", "sh")[0].splitlines()
    printed = shell("\n".join([*commands, "curl localhost:8433/sql -d 'SELECT * FROM pages'"]), tmp_path, server.url)
    assert printed.endswith('{"page":"/","n":1}\n')


def test_tutorial(tmp_path, server):
    """Each block of commands prints the block of text after it."""
    steps = list(zip(blocks("tutorial.md", "sh"), blocks("tutorial.md", "text"), strict=True))
    assert steps
    for commands, expected in steps:
        assert shell(commands, tmp_path, server.url) == expected


def test_flink_script(tailrace):
    [script] = blocks("flink.md", "sql")
    done = tailrace.run(script)
    assert "warning" not in done.stderr
    assert done.stdout.splitlines()[1:] == [
        "2026-03-01 12:00:00,2026-03-01 12:01:00,12",
        "2026-03-01 12:01:00,2026-03-01 12:02:00,13",
        "2026-03-01 12:02:00,2026-03-01 12:03:00,15",
    ]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("AVG(x)", 1.5),
        ("SUM(x) / COUNT(x)", 1),
        ("CAST(1.7 AS INT)", 2),
        ("CAST(TRUNC(1.7) AS INT)", 1),
        ("CONCAT('a', NULL)", "a"),
        ("'a' || NULL", None),
        ("GREATEST(1, NULL)", 1),
        ("REGEXP_REPLACE('aaa', 'a', 'b')", "baa"),
        ("REGEXP_REPLACE('aaa', 'a', 'b', 'g')", "bbb"),
        ("LOG(100)", 2),
        ("ROUND(2.5e0) || ' ' || ROUND(2.5e0, 0)", "2.0 3.0"),
        ("(ARRAY_AGG(NULLIF(x, 1) ORDER BY NULLIF(x, 1) DESC))[1]", None),
        ("EXTRACT(DOW FROM DATE '2026-03-01')", 0),
        ("EXTRACT(MILLISECOND FROM TIMESTAMP '2026-03-01 00:00:05.9') % 1000", 900),
        ("DATE '2026-03-01' + INTERVAL '1' DAY", "2026-03-02 00:00:00"),
        ("LEFT(ENCODE(SHA256('a'), 'hex'), 8)", "ca978112"),
        ("ARRAY_POSITION(ARRAY[1], 2)", None),
        ("ARRAY_SORT(ARRAY[1, NULL, 2], 'DESC', 'NULLS LAST')", [2, 1, None]),
    ],
)
def test_flink_differences(tailrace, expression, value):
    assert tailrace.objects(f"SELECT {expression} AS v FROM (VALUES (1), (2)) t(x)")[0]["v"] == value


def test_time_patterns(tailrace):
    [query], [output] = blocks("functions.md", "sql"), blocks("functions.md", "text")
    assert tailrace.run(query).stdout == output
