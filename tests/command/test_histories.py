"""Seeded clients that write at once, checked against what they were told, also when the server is killed."""

import random
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest
from psycopg import errors

ACCOUNTS, CLIENTS = 6, 6
SCHEMA = f"""CREATE TABLE accounts (id INT PRIMARY KEY, balance BIGINT);
    INSERT INTO accounts SELECT n, 0 FROM UNNEST(range(0, {ACCOUNTS})) AS ids (n);
    CREATE TABLE transfers (id BIGINT PRIMARY KEY, payer INT, payee INT, amount BIGINT);
    CREATE TABLE counts (payer INT PRIMARY KEY, n BIGINT);
    CREATE MATERIALIZED VIEW differences AS SELECT id, sum(amount) AS amount FROM (
        SELECT id, balance AS amount FROM accounts
        UNION ALL SELECT payer, amount FROM transfers UNION ALL SELECT payee, -amount FROM transfers
    ) GROUP BY id HAVING sum(amount) <> 0"""


def add(db, rng, account, amount):
    """Adds to a balance in one of the ways that applications do."""
    way = rng.randrange(4)
    if way == 0:
        db.execute("UPDATE accounts SET balance = balance + %s WHERE id = %s", [amount, account])
    elif way == 1:
        db.execute(f"UPDATE accounts SET balance = balance + {amount} WHERE id + 0 = {account}")
    elif way == 2:
        [(balance,)] = db.execute("SELECT balance FROM accounts WHERE id = %s FOR UPDATE", [account])
        db.execute("UPDATE accounts SET balance = %s WHERE id = %s", [balance + amount, account])
    else:
        upsert = "ON CONFLICT (id) DO UPDATE SET balance = accounts.balance + excluded.balance"
        db.execute(f"INSERT INTO accounts VALUES (%s, %s) {upsert}", [account, amount])


def transfer(db, rng, number):
    """Returns whether it has committed."""
    payer, payee = rng.sample(range(ACCOUNTS), 2)
    amount, is_repeatable = rng.randrange(1, 100), rng.random() < 0.2
    db.execute("BEGIN ISOLATION LEVEL " + ("REPEATABLE READ" if is_repeatable else "READ COMMITTED"))
    try:
        add(db, rng, payer, -amount)
        if rng.random() < 0.3:
            db.execute("SAVEPOINT s")
            add(db, rng, payee, 1000)
            db.execute("ROLLBACK TO s")
        add(db, rng, payee, amount)
        db.execute("INSERT INTO transfers VALUES (%s, %s, %s, %s)", [number, payer, payee, amount])
        db.execute("INSERT INTO counts VALUES (%s, 1) ON CONFLICT (payer) DO UPDATE SET n = counts.n + 1", [payer])
        commits = rng.random() < 0.85
    except errors.DeadlockDetected:
        commits = False
    except errors.SerializationFailure:
        assert is_repeatable
        commits = False
    db.execute("COMMIT" if commits else "ROLLBACK")
    return commits


def work(server, seed, turns, outcomes):
    rng = random.Random(seed)
    with server.connect() as db:
        for number in range(seed * 1_000_000, seed * 1_000_000 + turns):
            outcomes[number] = transfer(db, rng, number)
            seen = db.execute("SELECT id FROM transfers WHERE id = %s", [number]).fetchall()
            assert len(seen) == outcomes[number]
            moment = "SELECT sum(balance), (SELECT count(*) FROM differences) FROM accounts"
            assert db.execute(moment).fetchall() == [(0, 0)]


def check(db, outcomes):
    """Compares the tables with the transfers. One whose outcome never came may be there or not."""
    transfers = db.execute("SELECT * FROM transfers").fetchall()
    stored = {number for number, *_ in transfers}
    assert {number: number in stored for number in outcomes} == outcomes
    balances = dict.fromkeys(range(ACCOUNTS), 0)
    for _, payer, payee, amount in transfers:
        balances[payer] -= amount
        balances[payee] += amount
    assert dict(db.execute("SELECT * FROM accounts").fetchall()) == balances
    assert dict(db.execute("SELECT * FROM counts").fetchall()) == Counter(payer for _, payer, *_ in transfers)
    assert db.execute("SELECT * FROM differences").fetchall() == []


@pytest.mark.parametrize("arguments", [[], ["--state=state"]])
def test_concurrent_transfers_add_up(tailrace, arguments):
    server, outcomes = tailrace.serve(*arguments), {}
    with server.connect() as db, ThreadPoolExecutor(CLIENTS) as threads:
        db.execute(SCHEMA)
        list(threads.map(lambda seed: work(server, seed, 60, outcomes), range(CLIENTS)))
        assert sum(outcomes.values()) > 100
        check(db, outcomes)


def test_a_kill_keeps_each_acknowledged_transfer_and_no_half_of_another(tailrace):
    server, outcomes = tailrace.serve("--state=state", "--set=checkpoint_interval=50ms"), {}
    with server.connect() as db:
        db.execute(SCHEMA)
    for life in range(4):
        with ThreadPoolExecutor(CLIENTS) as threads:
            seeds = range(life * CLIENTS, (life + 1) * CLIENTS)
            clients = [threads.submit(work, server, seed, 100_000, outcomes) for seed in seeds]
            enough = len(outcomes) + 60
            server.until(lambda enough=enough, first=clients[0]: len(outcomes) > enough or first.done())
            server.finish(signal.SIGKILL, status=-signal.SIGKILL)
        for client in clients:
            with suppress(psycopg.OperationalError):
                client.result()
        server = tailrace.serve("--state=state", "--set=checkpoint_interval=50ms")
        with server.connect() as db:
            check(db, outcomes)
