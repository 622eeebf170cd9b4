"""Every function that PostgreSQL has too, beside a real PostgreSQL, over NULLs, empty values and edges.

Each call is made with constants, with columns, and with a column and then constants, since kernels differ in those.
Where PostgreSQL fails, Tailrace must. What only Flink has is in tests/sql/flink_functions.slt.
"""

import itertools
import math

import psycopg
import pytest


def words(text):
    return text.split()


def typed(sql_type, *values):
    quoted = ("NULL" if value is None else "'{}'".format(str(value).replace("'", "''")) for value in [*values, None])
    return [f"CAST({value} AS {sql_type})" for value in quoted]


def texts(*values):
    return typed("text", *values)


def ints(*values):
    return typed("int", *values)


TEXT = texts("", " ", "a", "abcabc", "  ab c ", "Ünï çø 😀", "a,b,,c,", "hi THOMAS o'x_y 1st")
PART = texts("", "a", "bc", ",", " ", "ï", "cba")
COUNT = ints(-7, -1, 0, 1, 2, 4, 30)
INT = ints(0, 1, -1, 12, -18, 255, 2147483647, -2147483648)
BIGINT = typed("bigint", 0, 1, -1, 20, 21, 1250, 9007199254740993, 9223372036854775807, -9223372036854775808)
DOUBLE = typed("float8", 0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 100, 1e300, -700, "NaN", "Infinity", "-Infinity")
REAL = typed("float4", 0.1, 2.5, 1000)
DECIMAL = typed("numeric(9, 3)", 0, 0.5, -0.5, 1, 2.5, -2.5, 1.005, 12.345, -12.345, 999999.999)
BYTES = typed("bytea", "", "a", r"\x00ff5c27", "ab" * 40, r"a\\b\001")
TIMES = [
    "2026-03-01 13:05:09.123456",
    "2021-01-03 00:00:00",
    "2024-12-30 12:00:00.5",
    "2000-02-29 23:59:59.999999",
    "1969-12-31 23:59:59.25",
    "2026-03-29 03:30:00",
    "1900-01-01 11:11:01",
    "9999-12-31 23:59:59",
]
TIMESTAMP = typed("timestamp", *TIMES, "0011-01-01 00:00:00", "0987-06-22 01:02:03")
INSTANT = typed("timestamptz", *TIMES, "2026-10-25 00:30:00+00", "2026-10-25 01:30:00+00")
DATE = typed("date", "2026-03-01", "2021-01-03", "2024-12-30", "1969-12-31", "2000-01-31", "9999-12-31")
INTERVAL = typed(
    "interval",
    "0",
    "1 day",
    "1 mon",
    "36 hours",
    "-90 minutes",
    "1 year 7 mons 3 days 04:05:06.789",
    "-1 days +02:00:00",
    "-14 mons",
    "250 years",
)
INTS = typed("int[]", "{}", "{1}", "{1,2,1}", "{3,NULL,1,NULL}", "{NULL}")
WORDS = typed("text[]", "{}", "{a}", '{a,NULL,"",b,a}')
ELEMENT = ints(0, 1, 2, 3)
SUBJECT = texts("", "abcabc", "foo bar\nbaz", "a1b22c333", "aaa", "Ab $1 \\")
REGEX = texts(
    *["", "b", "b*", "^", "$", ".", "(a)(x)?(b)", "a|ab|abc", r"(\d+)", "r.b", "^baz", "bar$", "[[:upper:]]", r"\yba"],
    *["a+?", r"(.*?)(\d+)(.*)", "[^a]+", "[]a[]", "a{2}", "{", "(?i)AB", r"o\M", r"\w+\s", "(", "[a-c&&b]"],
)
FIELDS = words("""century day decade dow doy epoch hour isodow isoyear julian microseconds millennium milliseconds
minute month quarter second timezone timezone_hour timezone_minute week year ms secs mons nonsense""")
UNITS = words("""microseconds milliseconds second minute hour day week month quarter year decade century millennium DAYS
nonsense""")
PATTERNS = [
    "HH HH12 HH24 MI SS MS US FF1 FF2 FF3 FF4 FF5 FF6 SSSS SSSSS",
    "AM am PM pm A.M. p.m. BC ad B.C. a.d.",
    "Y,YYY YYYY YYY YY Y IYYY IYY IY I yyyy iyyy CC J Q",
    "MONTH Month month MON Mon mon MM mm RM rm|",
    "DAY Day day DY Dy dy DDD IDDD DD dd D ID W WW IW|",
    "FMMonth FMDay FMDD FMHH12 FMYYYY FMYY FMDDD FMMS FMRM TMMonth TMDy|",
    "DDth DDTH FMDDth YYYYth HH24TH",
    "TZ tz TZH TZM OF",
    'YYYY-MM-DD"T"HH24:MI:SS"Z" \\"YYYY\\" "a\\"b" 100% 年',
    "yyyy-MM-dd HH:mm:ss",
    "YYYYMMDDHH24MISS",
    "",
]
READINGS = {
    "YYYY-MM-DD": ["2026-03-01", "2026/3/1", " 2026 - 03 - 01 ", "2026-03-01 10:00", "2026-02-30", "2026-13-01", "x"],
    "YYYY-MM-DD HH24:MI:SS": ["2026-03-29 02:30:00", "2026-03-01", "2026-03-01 1:2:3", "2026-03-01 24:00:00"],
    "yyyy-mm-dd hh24:mi:ss.ms": ["2026-03-01 10:07:01.3", "2026-03-01 10:07:01.003", "2026-03-01 10:61:01.003"],
    "YYYY-MM-DD HH24:MI:SS.US": ["2026-03-01 10:07:01.000250", "2026-03-01 10:07:01.25", "2026-03-01 10:07:01"],
    "YYYY-MM-DD HH:MI": ["2026-03-01 12:07", "2026-03-01 01:07", "2026-03-01 13:07"],
    "DD Mon YYYY HH12:MI AM": ["05 Dec 2000 12:01 AM", "5 dec 2000 12:01 pm", "05 Dek 2000 1:01 PM"],
    "FMDay, DDth Month YYYY": ["Monday, 21st SEPTEMBER 2026", "Friday, 2nd May 2026"],
    "YYYYMMDDHH24MISS": ["20260301100701", "20260301", "202603011007"],
    "DD/MM/YY": ["01/03/26", "01/03/69", "01/03/70", "01/03/1999"],
    "YYY-MM": ["519-01", "520-01"],
    "YYYY-DDD": ["2024-366", "2026-060", "2026-366"],
    "IYYY-IW-ID": ["2026-01-1", "2020-53-7", "2026-10-3"],
    "IYYY-IW": ["2026-01", "2021-01"],
    "IYYY-IDDD": ["2026-001", "2020-371"],
    "YYYY-WW": ["2026-01", "2026-10"],
    "YYYY-MM-W": ["2026-03-2"],
    "YYYY RM DD": ["2026 VIII 3", "2026 iv 3", "2026 XII 3"],
    "J": ["2461101"],
    "CC YY": ["21 05", "20 00"],
    "Y,YYY": ["2,026"],
    "YYYY-MM-DD SSSS": ["2026-03-01 3661"],
    'YYYY-MM-DD"T"HH24:MI': ["2026-03-01T10:07", "2026-03-01t10:07"],
    "YYYY-MM-DD HH24:MI TZH:TZM": ["2026-03-01 13:30 +03:30", "2026-03-01 13:30 -03:30", "2026-03-01 13:30 -00:30"],
    "YYYY-MM-DD HH24:MI:SSTZH": ["2026-03-01 13:30:00-05", "2026-03-01 13:30:00+05"],
    "FXYYYY MON": ["2000 JUN", "2000    JUN"],
}
INTERVALS = texts(
    *["90", "1.5", "5s", "1h30m", "1.5 days", "1.5 mons", "1.05 years", "1.5 weeks", "2 decades", "1 century", "3 ms"],
    *[
        "-1 days +02:00:00",
        "1 02:03",
        "-1 02:03:04",
        "1:2",
        "-00:00:01.5",
        "10:30.5",
        "100:00:00",
        "1-6",
        "-1-6 3 4:05",
    ],
    *["@ 1 hour 5 mins ago", "- 1 day", "+1 day -1 hour", "1 Year, 2 Months", "P1Y2M3DT4H5M6.5S", "PT90M", "P2W"],
    *["", "day", "1 parsec", "1 day 1 day", "1:61", "1 2", "3000000000 days"],
)

NUMBERS = [DOUBLE, REAL, DECIMAL, INT]
REAL_FUNCTIONS = words("""acos acosh asin asinh atan atanh cbrt cos cosh cot degrees ln log log10 radians sin sinh
sqrt tan tanh""")
CALLS = [
    *((f"{name}({{}})", numbers) for name in REAL_FUNCTIONS for numbers in NUMBERS),
    *((f"{name}({{}})", numbers) for name in words("abs ceil ceiling floor round sign trunc") for numbers in NUMBERS),
    ("exp({})", DOUBLE),
    ("exp({})", ints(0, 1, -1, 710)),
    ("round({}, {})", DECIMAL, COUNT[:-2]),
    ("round({}, {})", INT[:-3], COUNT[:-2]),
    ("round({}, {})", BIGINT[:-3], COUNT[:-2]),
    ("trunc({}, {})", DECIMAL, COUNT[:-2]),
    ("trunc({}, {})", BIGINT, COUNT[:-2]),
    ("atan2({}, {})", DOUBLE, DOUBLE),
    (
        "power({}, {})",
        typed("float8", 0, 1, -1, -8, 2.5, "NaN", "Infinity"),
        typed("float8", 0, -1, 0.5, 3, 999, "NaN"),
    ),
    ("power({}, {})", ints(0, 2, -3, 10), ints(-2, 0, 3, 30)),
    ("pow({}, {})", DECIMAL, typed("numeric(3, 1)", 0, 2, -1, 0.5)),
    ("log({}, {})", DECIMAL, DECIMAL),
    ("mod({}, {})", INT, INT),
    ("mod({}, {})", DECIMAL, DECIMAL),
    *((f"{name}({{}}, {{}})", numbers, numbers) for name in ["gcd", "lcm"] for numbers in [INT[:-3], BIGINT]),
    ("gcd({}, {})", DECIMAL[:-2], DECIMAL[:-2]),
    ("factorial({})", typed("bigint", -1, 0, 1, 20)),
    ("pi() * {}", INT),
    *((f"{name}({{}}, {{}})", values, values) for name in ["greatest", "least"] for values in [DOUBLE, TEXT, INTERVAL]),
    ("greatest({}, {}, {})", ELEMENT, DECIMAL[:3], DOUBLE[:3]),
    ("nullif({}, {})", ELEMENT, ELEMENT),
    ("coalesce({}, {})", ELEMENT, DECIMAL),
    # Text.
    *(
        (f"{name}({{}})", TEXT)
        for name in words("ascii bit_length btrim char_length length ltrim md5 octet_length reverse rtrim trim")
    ),
    # The database has no locale, so it changes the case of ASCII alone.
    *((f"{name}({{}})", [text for text in TEXT if text.isascii()]) for name in ["initcap", "lower", "upper"]),
    *((f"{name}({{}}, {{}})", TEXT, PART) for name in words("btrim ltrim rtrim strpos starts_with string_to_array")),
    *((f"trim({side} {{1}} FROM {{0}})", TEXT, PART) for side in ["BOTH", "LEADING", "TRAILING"]),
    *((f"{name}({{}}, {{}})", TEXT, COUNT) for name in words("left right lpad rpad repeat substr substring")),
    *((f"{name}({{}}, {{}}, {{}})", TEXT, COUNT, PART) for name in ["lpad", "rpad"]),
    *((f"{name}({{}}, {{}}, {{}})", TEXT, PART, PART) for name in ["replace", "translate", "string_to_array"]),
    ("left({}, {})", TEXT, ints(2147483647, -2147483648)),
    ("chr({})", ints(-1, 0, 65, 233, 55296, 128512, 1114112)),
    ("position({1} IN {0})", TEXT, PART),
    ("substr({}, {}, {})", TEXT, COUNT, COUNT),
    ("substring({} FOR {})", TEXT, COUNT),
    ("overlay({} PLACING {} FROM {})", TEXT, PART[:3], COUNT),
    ("overlay({} PLACING {} FROM {} FOR {})", TEXT[2:6], PART[:3], COUNT, COUNT),
    ("split_part({}, {}, {})", TEXT, PART, COUNT),
    ("levenshtein({}, {})", TEXT, PART),
    ("to_hex({})", INT),
    ("to_hex({})", BIGINT),
    ("concat({}, {}, {})", PART[:2], ELEMENT, typed("boolean", "true")),
    ("concat_ws({}, {}, {}, {})", PART[-5:], PART[:2] + PART[-1:], ELEMENT, typed("boolean", "false")),
    *(("concat({})", values) for values in [BYTES, DATE, TIMESTAMP, INTERVAL, DECIMAL]),
    ("{} || {}", TEXT, PART),
    ("{} || {}", PART, typed("boolean", "true")),
    *((f"{{}} {op} {{}}", SUBJECT, texts("", "%", "_b%", "A%", "%\\\\", "%r_b%", "%\\$%")) for op in ["LIKE", "ILIKE"]),
    # Regular expressions.
    *((f"{{}} {op} {{}}", SUBJECT, REGEX) for op in ["~", "~*", "!~", "!~*"]),
    *((f"regexp_{name}({{}}, {{}})", SUBJECT, REGEX) for name in ["like", "match", "count", "instr", "substr"]),
    ("substring({} FROM {})", SUBJECT, REGEX),
    ("regexp_replace({}, {}, '<\\&>', 'g')", SUBJECT, REGEX),
    ("regexp_replace({}, '(a)(x)?(b)', {})", SUBJECT, texts("", "$1", "${1}$$", r"\3\2\1x", r"\\1", r"\9\q", "\\")),
    ("regexp_replace({}, {}, '-', {})", SUBJECT, texts("^b|B.", "r.b|z$", "[^o]+", "a ."), texts(*"gimnpqswxz", "gn")),
    ("regexp_replace({}, 'a', '-', {}, {})", SUBJECT, COUNT, COUNT),
    ("regexp_replace({}, 'A', '-', {}, 0, 'i')", SUBJECT, COUNT),
    ("regexp_like({}, 'AB', {})", SUBJECT, texts("", "i", "ic", "g")),
    ("regexp_count({}, {}, {}, 'i')", SUBJECT, texts("A", "^a", ""), COUNT),
    ("regexp_instr({}, '(b)(x)?(.)', {}, {}, {}, '', {})", SUBJECT[:3], *[ints(-1, 0, 1, 2)[:-1]] * 3, ELEMENT),
    ("regexp_substr({}, '(b)(x)?(.)', {}, {}, '', {})", SUBJECT[:3], COUNT, ELEMENT, ELEMENT),
    # Bytes.
    *((f"{name}({{}})", BYTES) for name in words("length octet_length md5 sha224 sha256 sha384 sha512")),
    ("sha256('abc') || {}", BYTES),
    *((f"digest({{}}, '{name}')", BYTES) for name in ["md5", "sha256"]),
    ("encode({}, {})", BYTES, texts("base64", "hex", "escape", "HEX", "nonsense")),
    ("decode({}, 'base64')", texts("", "YQ==", "YW\nI=", "YQ", "!")),
    ("decode({}, 'hex')", texts("", "00fF", "61 62", "6", "zz")),
    ("decode({}, 'escape')", texts("", "é", r"a\\b\001", "\\x")),
    ("CAST({} AS bytea)", texts("", "é", r"\x61 62", r"\x6", r"a\\b\001", "a\\b")),
    ("CAST({} AS text)", BYTES),
    ("{} = '\\x61'", BYTES),
    ("{} || {}", BYTES, BYTES),
    ("{} || '\\x00'", BYTES),
    ("convert_from({}, 'UTF8')", BYTES),
    ("convert_to({}, 'UTF8')", TEXT),
    # Times.
    *((f"extract({field} FROM {{}})", times) for field in FIELDS for times in [TIMESTAMP, INSTANT, INTERVAL]),
    *((f"date_part('{field}', {{}})", DATE) for field in FIELDS),
    *((f"date_trunc('{unit}', {{}})", times) for unit in UNITS for times in [TIMESTAMP, INSTANT, INTERVAL]),
    *((f"CAST(date_trunc('{unit}', {{}}) AS timestamp)", DATE) for unit in UNITS),
    ("date_trunc('day', {}, 'Asia/Kolkata')", INSTANT),
    *(
        (f"date_bin('{stride}', {{}}, TIMESTAMP '2001-01-01 00:02:30')", TIMESTAMP)
        for stride in ["15 min", "36 hours", "0"]
    ),
    ("date_bin('1 day', {}, TIMESTAMPTZ '2001-01-01')", INSTANT),
    *((f"{{}} {op} {{}}", times[:6], INTERVAL) for op in "+-" for times in [TIMESTAMP, INSTANT, DATE[:-2], INTERVAL]),
    *(("{} - {}", times, times) for times in [TIMESTAMP, INSTANT, DATE]),
    *((f"{{}} {op} {{}}", INTERVAL, typed("float8", 0, 2, -1.5, 0.3, 7)) for op in "*/"),
    *((f"{{}} AT TIME ZONE '{zone}'", INSTANT[:6]) for zone in ["Asia/Tokyo", "PST", "CET", "+05:30", "UTC-2"]),
    ("timezone('America/New_York', {})", TIMESTAMP[:6]),
    ("{} AT TIME ZONE INTERVAL '05:30'", INSTANT),
    ("{} AT TIME ZONE 'UTC'", DATE[:-2]),
    *((f"CAST({{}} AS timestamp({digits}))", TIMESTAMP) for digits in [0, 2, 3]),
    ("CAST({} AS timestamptz(0))", INSTANT),
    ("CAST({} AS interval)", INTERVALS),
    *((f"INTERVAL {literal} + {{}}", INTERVAL[:1]) for literal in ["'90'", "'15' DAY", "'1 2' DAY TO HOUR"]),
    *((f"INTERVAL {literal} + {{}}", INTERVAL[:1]) for literal in ["'1 2:03:04' DAY TO SECOND", "'1-2' YEAR TO MONTH"]),
    *((f"INTERVAL {literal} + {{}}", INTERVAL[:1]) for literal in ["'2:03' MINUTE TO SECOND", "'-1 days +02:00:00'"]),
    ("CAST({} AS interval day)", INTERVAL),
    ("make_date({}, {}, {})", ints(0, 1, 2024, 2026), ints(0, 2, 12, 13), ints(0, 1, 29, 32)),
    ("to_timestamp({})", typed("float8", 0, -1.5, 1772370300.123456, 1e20, "NaN")),
    ("to_timestamp({})", INT),
    *((f"to_char({{}}, '{pattern}')", times) for pattern in PATTERNS for times in [TIMESTAMP[:-3], INSTANT[:-5], DATE]),
    ("to_char({}, {})", TIMESTAMP, texts(*PATTERNS)),
    ("to_char({}, {})", INTERVAL, texts("YYYY MM DD DDD HH24 HH12 MI SS MS US SSSS", "FMHH24:FMMI", "Month", "TZ")),
    *((f"to_timestamp({{}}, '{pattern}')", texts(*values)) for pattern, values in READINGS.items()),
    *((f"to_date({{}}, '{pattern}')", texts(*values)) for pattern, values in READINGS.items()),
    # Arrays.
    *((f"{name}({{}})", INTS) for name in ["array_dims", "array_ndims", "cardinality"]),
    *((f"{name}(ARRAY[{{0}}, {{0}}])", INTS[1:-1]) for name in ["array_dims", "array_ndims", "cardinality"]),
    ("array_length({}, {})", INTS, ELEMENT),
    *((f"array_{name}({{}}, {{}})", INTS, ELEMENT) for name in ["append", "position", "positions", "remove"]),
    ("array_position({}, {})", WORDS, PART),
    ("array_position({}, {}, {})", INTS, ELEMENT, COUNT[:-1]),
    ("array_remove(ARRAY[0, 1.5, CAST('NaN' AS float8)], {})", DOUBLE),
    ("array_replace({}, {}, {})", INTS, ELEMENT, ELEMENT),
    ("array_prepend({}, {})", ELEMENT, INTS),
    ("array_cat({}, {})", INTS, INTS),
    ("{} || {}", INTS, INTS),
    ("{} || {}", INTS, ELEMENT),
    ("{} || {}", ELEMENT, INTS),
    ("{} || {}", WORDS, PART),
    ("{} || '{{7,8}}'", INTS),
    ("array_to_string({}, {})", WORDS, PART),
    ("array_to_string({}, {}, {})", INTS, PART, PART),
    *(("array_to_string(ARRAY[{}], ',')", values) for values in [TIMESTAMP, DECIMAL, typed("boolean", "true"), BYTES]),
    ("({})[{}]", INTS, COUNT),
    ("({})[{}:{}]", INTS, COUNT, COUNT),
    ("({})[{}:]", INTS, COUNT),
    ("({})[:{}]", INTS, COUNT),
    *((f"{{}} {op} {kind} ({{}})", ELEMENT, INTS) for op in words("= <> < <= > >=") for kind in ["ANY", "ALL"]),
    *((f"{{}} {op} (ARRAY[1, NULL])", ELEMENT) for op in ["= ANY", "> ANY", "<> ALL", "< ALL"]),
    ("{} = ANY ('{{1,2}}')", DECIMAL),
    ("{} = ANY ({})", DECIMAL, INTS),
    ("{} = ANY (ARRAY[INTERVAL '30 days', '24 hours'])", INTERVAL),
    *(("CAST(ARRAY[{}] AS int[])", numbers) for numbers in [DOUBLE, DECIMAL]),
    ("(ARRAY[{}, {}])[2]", ELEMENT, DECIMAL[:3]),
    *((f"CAST(CAST({{}} AS {ty}) AS text)", TEXT) for ty in ["varchar(4)", "char(5)", "char"]),
    ("CAST({} AS int[])", texts("{}", "{1, NULL}", ' { "2" } ', "{1", "{a}", "1")),
]

FAILS = "an error"
NUMERIC_TYPES = {20, 21, 23, 700, 701, 1700}


@pytest.fixture(scope="module")
def reference(postgres):
    with postgres.connect() as db:
        db.execute("CREATE EXTENSION IF NOT EXISTS fuzzystrmatch; CREATE EXTENSION IF NOT EXISTS pgcrypto")
        db.execute("SET TIME ZONE 'Europe/Berlin'")
        yield db


def values_of(db, sql):
    """The result's cells as the server spells them, row after row, with numbers as floats."""
    try:
        result = db.execute(sql.encode()).pgresult
    except psycopg.errors.InternalError_:
        raise
    except psycopg.DatabaseError:
        return None
    cells = (
        (result.get_value(row, column), result.ftype(column))
        for row in range(result.ntuples)
        for column in range(result.nfields)
    )
    return [
        None if cell is None else Number(cell) if oid in NUMERIC_TYPES else bytes(cell).decode() for cell, oid in cells
    ]


class Number:
    """Whole numbers must be equal, and others close: a DOUBLE may stand where PostgreSQL has a NUMERIC."""

    def __init__(self, cell):
        self.text = bytes(cell).decode()

    def __repr__(self):
        return self.text

    def __eq__(self, other):
        if not isinstance(other, Number):
            return False
        if self.text.lstrip("-").isdigit() and other.text.lstrip("-").isdigit() and len(self.text) < 21:
            return int(self.text) == int(other.text)
        return self.text == other.text or math.isclose(float(self.text), float(other.text), rel_tol=1e-12)


def with_constants(db, call, rows):
    return values_of(db, "SELECT " + ", ".join(f"{call.format(*row)} AS c{n}" for n, row in enumerate(rows)))


def with_columns(db, call, rows, count=None):
    """The first `count` arguments are columns, and the others those of the first row."""
    names = [f"a{n}" for n in range(len(rows[0]))][:count]
    values = ", ".join(f"({', '.join(row[:count])})" for row in rows)
    arguments = [*names, *rows[0][len(names) :]]
    return values_of(db, f"SELECT {call.format(*arguments)} FROM (VALUES {values}) AS v ({', '.join(names)})")


def with_one_column(db, call, rows):
    return with_columns(db, call, rows, 1)


def differences(db, reference, call, *domains):
    rows = [row[::-1] for row in itertools.product(*domains[::-1])]
    wanted = {row: (with_columns(reference, call, [row]) or [FAILS])[0] for row in rows}
    # PostgreSQL never looks at the other arguments beside a NULL, and Tailrace refuses a bad constant at once.
    bad = {row[1:] for row in rows if wanted[row] == FAILS} - {
        row[1:] for row in rows if wanted[row] not in (None, FAILS)
    }
    rows = [row for row in rows if wanted[row] == FAILS or row[1:] not in bad]
    good = [row for row in rows if wanted[row] != FAILS]
    trials = [(with_columns, [row]) for row in rows if wanted[row] == FAILS]
    trials += [(with_columns, good)] if good else []
    trials += [(with_constants, good[start : start + 50]) for start in range(0, len(good), 50)]
    trials += [(with_one_column, list(same)) for _, same in itertools.groupby(good, lambda row: row[1:]) if domains[1:]]
    found = {}
    for way, some in trials:
        got = way(db, call, some)
        alone = [] if got else [(way(db, call, [row]) or [FAILS])[0] for row in some]
        if not got and FAILS not in alone:
            found[call] = f"{call} fails {way.__name__} on rows that pass one at a time"
        for row, value in zip(some, got or alone, strict=True):
            if value != wanted[row]:
                found.setdefault(row, f"{call.format(*row)} gives {value!r} {way.__name__}, not {wanted[row]!r}")
    return list(found.values())


def test_functions_give_what_they_give_in_postgresql(db, reference):
    db.execute("SET TIME ZONE 'Europe/Berlin'")
    found = [difference for call in CALLS for difference in differences(db, reference, *call)[:5]]
    assert not found, "\n".join(found)
