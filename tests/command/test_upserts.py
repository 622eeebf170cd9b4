"""Results that update, into sinks whose key is not the query's."""

import json
import random
import signal

import pytest
from servers import unique
from test_kafka import OFTEN, STATE, UPSERT, kill, table

INPUT = "CREATE TABLE t (id INT, team TEXT) WITH (path = 'in.csv', follow = true, header = false);"
COLUMNS = "team TEXT, id INT, PRIMARY KEY (team) NOT ENFORCED"
# A job runs the first, and views run the second.
LATEST = "SELECT last_value(team) AS team, id FROM t GROUP BY id"
QUERIES = [LATEST, f"SELECT DISTINCT * FROM ({LATEST})"]


@pytest.fixture(params=["postgres", "kafka"])
def sink(request):
    """The declaration of a table `o`, and a function that gives its id for each team."""
    server = request.getfixturevalue(request.param)
    if request.param == "postgres":
        name = unique("t").replace("-", "_")
        server.run(f"CREATE TABLE {name} (team text PRIMARY KEY, id int)")
        return f"CREATE TABLE o ({COLUMNS}) WITH ({server.options(name)});", lambda: dict(server.run(f"TABLE {name}"))
    topic = server.topic()

    def rows():
        latest = {json.loads(message.key)["team"]: message.value for message in server.read(topic)}
        return {team: json.loads(value)["id"] for team, value in latest.items() if value}

    return table(server, topic, COLUMNS, UPSERT, "o"), rows


@pytest.mark.parametrize("query", QUERIES, ids=["job", "views"])
def test_a_key_stays_while_any_row_has_it(tailrace, write, sink, query):
    declaration, rows = sink
    sql = f"{INPUT} {declaration} INSERT INTO o {query}"
    write("in.csv", "1,red\n")
    run = tailrace.start(sql, STATE, OFTEN)
    run.until(lambda: rows() == {"red": 1})
    for k in (2, 3):
        write("in.csv", f"{k},red\n")
        run.until(lambda k=k: rows() == {"red": k})
    write("in.csv", "1,blue\n")
    run.until(lambda: rows() == {"red": 3, "blue": 1})
    kill(run)
    write("in.csv", "3,green\n")
    run = tailrace.start(sql, STATE, OFTEN)
    run.until(lambda: rows() == {"red": 2, "blue": 1, "green": 3})
    write("in.csv", "2,blue\n")
    run.until(lambda: rows() == {"blue": 2, "green": 3})
    run.finish(signal.SIGINT)


@pytest.mark.parametrize("sink", ["postgres"], indirect=True)
def test_the_sink_has_a_live_row_for_each_live_key(tailrace, write, sink):
    (declaration, rows), rng, teams = sink, random.Random(1), {}
    write("in.csv", "")
    run = tailrace.start(f"{INPUT} {declaration} INSERT INTO o {LATEST}")
    for _ in range(12):
        moves = [(rng.randrange(12), f"team {rng.randrange(8)}") for _ in range(rng.randrange(1, 9))]
        teams.update(moves)
        write("in.csv", "".join(f"{k},{team}\n" for k, team in moves))
        run.until(lambda: (now := rows()).keys() == set(teams.values()) and all(teams[now[t]] == t for t in now))
    run.finish(signal.SIGINT)


def test_a_large_update_deletes_no_row_on_its_way(tailrace, postgres, write):
    name = unique("t").replace("-", "_")
    postgres.run(f"CREATE TABLE {name} (k int PRIMARY KEY, n bigint, wide text, serial serial)")
    lines = "".join(f"{k},x\n" for k in range(20000))
    write("in.csv", lines)
    run = tailrace.start(
        f"""{INPUT} CREATE TABLE o (k INT, n BIGINT, wide TEXT, PRIMARY KEY (k) NOT ENFORCED)
        WITH ({postgres.options(name)});
        INSERT INTO o SELECT id, count(*), repeat('w', 300) FROM t GROUP BY id"""
    )
    digest = f"SELECT sum(n), max(serial) FROM {name}"
    run.until(lambda: postgres.run(digest) == [(20000, 20000)])
    write("in.csv", lines)
    run.until(lambda: postgres.run(digest)[0][0] == 40000)
    assert postgres.run(digest) == [(40000, 20000)]
    run.finish(signal.SIGINT)


def test_a_raw_key_cannot_be_null(tailrace, kafka):
    sql = table(kafka, kafka.topic(), COLUMNS, UPSERT | {"key.format": "raw"})
    assert "a raw key is NULL" in tailrace.error(sql + "INSERT INTO t VALUES (NULL, 1)")
