"""Calls that take one text apart in a shared pass. Python's `re` and `json` give the answers."""

import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest


def select(tailrace, texts, expressions, *arguments):
    """The values of some expressions for each text, which they know as `s`, with its position as `id`."""
    rows = pa.table({"id": range(len(texts)), "s": pa.array(texts, pa.string())})
    pq.write_table(rows, tailrace.folder / "t.parquet")
    columns = ", ".join(f"{expression} AS c{at}" for at, expression in enumerate(expressions))
    tailrace.run(f"COPY (SELECT {columns} FROM 't.parquet') TO 'result.parquet'", *arguments)
    return [list(row.values()) for row in pq.read_table(tailrace.folder / "result.parquet").to_pylist()]


def damaged(rng, text, alphabet):
    """A text with up to two characters added, replaced or removed."""
    for _ in range(rng.randrange(3)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(["", *alphabet]) + text[at + rng.randrange(2) :]
    return text


def groups(pattern, text):
    """All groups of the first match. Java's `.` stops at a line's end, as Python's does."""
    match = None if text is None else re.search(pattern, text, re.ASCII)
    return [match and match[group] for group in range(re.compile(pattern).groups + 1)]


def extractions(pattern):
    return [f"regexp_extract(s, '{pattern}', {group})" for group in range(re.compile(pattern).groups + 1)]


LOG_LINES = [
    '10.0.0.1 - ann [01/Mar/2026:12:00:00 +0000] "GET /a/b.html?q=1&r=é HTTP/1.1" 200 512',
    '::1 - 日本語 [x] "POST /' + "long/" * 60 + ' HTTP/2" 404 -',
    'level=warn msg="a "quoted" word" took=15ms took=7ms',
    "",
]


@pytest.mark.parametrize(
    "pattern",
    [
        r'^(\S+) \S+ (\S+) \[([^\]]+)\] "(\w+) ([^ "]*) [^"]*" (\d{3}) (\S+)$',
        r'"(.*)" (.*?)(\d+)',
        r'"(.*?)"(.?)(.{2})',
        r"(\w+)=([^& ]+)",
        r"took=((\d+)(m?s))",
        r"([^/]*)/([^/]{1,3})(é*)",
        r'"(GET|POST) (\S+)( HTTP/1)?',
    ],
)
def test_the_groups_of_log_lines(tailrace, pattern):
    rng = random.Random(1)
    texts = [None] + [damaged(rng, rng.choice(LOG_LINES), ' "]/=1é😀') for _ in range(3000)]
    wanted = [groups(pattern, text) for text in texts]
    assert sum(row[0] is not None for row in wanted) > 300
    assert select(tailrace, texts, extractions(pattern), "--threads=3", "--set=batch_rows=500") == wanted


def test_the_groups_of_random_patterns(tailrace):
    rng = random.Random(2)
    atoms = ["a", "b", " ", "é", "ab", "[ab]", "[^ ]", "[^a]", r"\w", r"\S", ".", "[aé]", "[^é]"]
    counts = ["", "", "+", "+", "*", "?", "+?", "*?", "??", "{2}", "{1,2}", "{2,}", "{1,3}?"]

    def piece():
        return rng.choice(["{}{}", "({}{})"]).format(rng.choice(atoms), rng.choice(counts))

    patterns = [
        rng.choice(["", "", "^"]) + "".join(piece() for _ in range(rng.randint(1, 4))) + rng.choice(["", "", "$"])
        for _ in range(200)
    ]
    texts = ["".join(rng.choices("aab é😀c", k=rng.randrange(12))) for _ in range(200)]
    found = select(tailrace, texts, [call for pattern in patterns for call in extractions(pattern)])
    for text, row in zip(texts, found, strict=True):
        values = iter(row)
        for pattern in patterns:
            wanted = groups(pattern, text)
            assert [next(values) for _ in wanted] == wanted, (pattern, text)


PATHS = {
    "$": [],
    "$.a": ["a"],
    "$.a.b": ["a", "b"],
    "$.a[1]": ["a", 1],
    '$["é"]': ["é"],
    "$.b[0].a": ["b", 0, "a"],
    "$[0]": [0],
    "$[1].b": [1, "b"],
}


def random_json(rng, depth=0):
    """A document whose objects may have a name twice, or spell it with an escape."""
    kind = rng.randrange(2 if depth == 0 else 4 if depth < 3 else 1)
    space = rng.choice(["", "", " ", "\n\t"])
    if depth == 3 or kind > 1:
        text = rng.choice(["", "é😀", 'a"}\\\n', "long " * 30])
        return rng.choice(["null", "true", "-1.50e+3", "7", json.dumps(text), json.dumps(text, ensure_ascii=False)])
    items = [space + random_json(rng, depth + 1) + space for _ in range(rng.randrange(5))]
    if kind == 0:
        return "[" + ",".join(items) + "]"
    names = ['"a"', '"b"', '"é"', r'"\u0061"', '"ab"']
    return "{" + ",".join(f"{rng.choice(names)}{space}:{item}" for item in items) + "}"


def parse(text):
    """Numbers stay as they are written."""
    return json.loads(text, parse_int=str, parse_float=str, strict=False)


def at_path(text, steps):
    """What `json_value`, `json_query` once it is parsed, and `json_exists` give."""
    try:
        value = parse(text)
    except ValueError:
        return [None, None, False]
    for step in steps:
        if step not in (range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else []):
            return [None, None, False]
        value = value[step]
    if isinstance(value, list | dict):
        return [None, value, True]
    return [json.dumps(value) if isinstance(value, bool) else value, None, True]


@pytest.mark.parametrize("threads", ["--threads=1", "--threads=3"])
def test_many_paths_in_one_document(tailrace, threads):
    rng = random.Random(3)
    texts = [random_json(rng) for _ in range(1500)]
    texts += [damaged(rng, text, '{}[],:"') for text in texts if "\\u" not in text] + ["", " ", "7", '"a"', "{} {}"]
    calls = [f"{function}(s, '{path}')" for path in PATHS for function in ["json_value", "json_query", "json_exists"]]
    for text, row in zip(texts, select(tailrace, texts, calls, threads, "--set=batch_rows=500"), strict=True):
        row[1::3] = [nested and parse(nested) for nested in row[1::3]]
        assert row == [value for steps in PATHS.values() for value in at_path(text, steps)], text


GUARDED = [
    "CASE WHEN id % 2 = 0 THEN {a} END",
    "CASE WHEN id % 3 = 0 THEN {b} ELSE {a} END",
    "CASE WHEN {a} = 'number' THEN CAST({b} AS INT) END",
    "coalesce({b}, {a})",
]


@pytest.mark.parametrize(
    ("shape", "a", "b"),
    [
        ('{{"a": "{}", "b": "{}"}}', "json_value(s, '$.a')", "json_value(s, '$.b')"),
        ("{}={}", "regexp_extract(s, '(.+)=(.+)', 1)", "regexp_extract(s, '(.+)=(.+)', 2)"),
    ],
    ids=["json", "regexp"],
)
def test_calls_under_different_guards_share_a_pass(tailrace, shape, a, b):
    rng = random.Random(4)
    pairs = [rng.choice([("number", str(id)), ("word", "é"), (None, None)]) for id in range(5000)]
    texts = [shape.format(*pair) if pair[0] else rng.choice([None, "broken"]) for pair in pairs]
    wanted = [
        [None if id % 2 else kind, kind if id % 3 else value, id if kind == "number" else None, value]
        for id, (kind, value) in enumerate(pairs)
    ]
    assert select(tailrace, texts, [guarded.format(a=a, b=b) for guarded in GUARDED]) == wanted
    filtered = f"SELECT CAST({b} AS INT) FROM 't.parquet' WHERE id % 2 = 0 AND {a} = 'number'"
    assert tailrace.lines(filtered) == [str(row[2]) for row in wanted[::2] if row[2] is not None]
    plan = tailrace.run(f"EXPLAIN {filtered}").stdout
    assert "json_values(" in plan or "regexp_groups(" in plan


def test_a_shared_pass_does_not_compute_its_text_for_rows_that_a_guard_keeps_out(tailrace):
    text = "'[' || CAST(10 / CAST(s AS INT) AS TEXT) || ', 1]'"
    calls = [
        f"CASE WHEN s = '5' THEN json_value({text}, '$[0]') END",
        f"CASE WHEN s NOT IN ('0', 'x') THEN json_value({text}, '$[1]') END",
        f"CASE WHEN s = '2' THEN json_value({text}, '$[0]') END",
    ]
    wanted = [["2", "1", None], [None] * 3, [None, "1", "5"], [None] * 3, [None] * 3]
    assert select(tailrace, ["5", "0", "2", "x", None], calls) == wanted


def test_calls_on_different_texts_or_patterns_stay_apart(tailrace):
    calls = [
        "json_value(json_query(s, '$.a'), '$.b')",
        "json_value(json_query(s, '$.a'), '$.c')",
        "json_value(s, '$.b')",
        "json_value(upper(s), '$.B')",
        "regexp_extract(s, '(a)(.)', 2)",
        "regexp_extract(s, '(c)(...)', 2)",
        """json_value('{"b": 8, "c": 9}', '$.b')""",
    ]
    assert select(tailrace, ['{"a": {"b": 1, "c":2}, "b": "x"}'], calls) == [["1", "2", "x", "X", '"', '":2', "8"]]
