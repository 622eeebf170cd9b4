"""A statement whose plan is kept for all its parameters does what it does with the values written out."""

import random
from datetime import UTC, datetime
from decimal import Decimal

import psycopg
from psycopg import ClientCursor

TABLE = """CREATE TABLE {0} (word VARCHAR(3) DEFAULT 'new', id INT PRIMARY KEY, price DECIMAL(5, 1) NOT NULL DEFAULT 1,
    at TIMESTAMPTZ); CREATE INDEX ON {0} (word)"""
STATEMENTS = [
    "INSERT INTO {} VALUES (%(word)s, %(id)s, %(price)s, %(at)s)",
    "INSERT INTO {} (id, word) VALUES (%(id)s, DEFAULT), (%(id)s + 20, %(word)s)",
    "INSERT INTO {} (price, id) VALUES (%(price)s, 100 / %(id)s)",
    "UPDATE {} SET price = price + %(price)s, word = %(word)s WHERE id = %(id)s",
    "UPDATE {} SET id = id + 1 WHERE id = %(id)s AND price < %(price)s",
    "DELETE FROM {} WHERE word = %(word)s AND id > %(id)s",
    "SELECT id, price * 2, at FROM {} WHERE word = %(word)s",
    "SELECT * FROM {} WHERE id = %(id)s",
]


def outcome(cursor, sql, values):
    try:
        cursor.execute(sql, values)
    except psycopg.Error as error:
        return error.sqlstate
    return sorted(cursor, key=str) if cursor.description else cursor.rowcount


def test_parameters_act_as_constants_do(db):
    rng = random.Random(0)
    db.execute(f"{TABLE.format('kept')}; {TABLE.format('plain')}")
    for turn in range(1200):
        values = {
            "id": rng.randrange(30),
            "word": rng.choice(["a", "b", "abc  ", "long", None]),
            "price": rng.choice([Decimal("1.25"), Decimal(7), Decimal("9999.9"), Decimal(100000), None]),
            "at": rng.choice([datetime(2026, 3, 1, tzinfo=UTC), None]),
        }
        sql = rng.choice(STATEMENTS)
        expected = outcome(ClientCursor(db), sql.format("plain"), values)
        assert outcome(db.cursor(), sql.format("kept"), values) == expected, (sql, values)
        if turn % 200 == 199:
            assert db.execute("SELECT * FROM kept").fetchall() == db.execute("SELECT * FROM plain").fetchall()
            db.execute("TRUNCATE kept; TRUNCATE plain")


def test_a_kept_insert_follows_its_table(db):
    insert = "INSERT INTO t (a) VALUES (%s)"
    db.execute("CREATE TABLE t (a INT)")
    db.execute(insert, [1])
    db.execute("ALTER TABLE t ADD COLUMN b INT DEFAULT 7")
    db.execute(insert, [2])
    assert db.execute("SELECT * FROM t").fetchall() == [(1, 7), (2, 7)]
    db.execute("DROP TABLE t; CREATE TABLE t (b TEXT DEFAULT uuid(), a INT)")
    db.cursor().executemany(insert, [[3], [3]])
    assert db.execute("SELECT count(DISTINCT b), sum(a) FROM t").fetchall() == [(2, 6)]
