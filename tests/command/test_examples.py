"""Runs each file of `examples`, as its reader would."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from datetime import datetime, timedelta
from pathlib import Path
from statistics import mean

import pytest
from conftest import DEADLINE_SECONDS
from receivers import Hook

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(autouse=True)
def examples(tmp_path):
    """A copy, so that the test's folder stands for the repository's root."""
    return shutil.copytree(ROOT / "examples", tmp_path / "examples")


def test_visits(tailrace, examples):
    groups = defaultdict(list)
    for visit in csv.DictReader((examples / "visits.csv").read_text().splitlines()):
        groups[visit["ts"][:-2] + "00", visit["page"]].append(visit)

    rows = list(csv.DictReader(tailrace.call("run", "examples/visits.sql").stdout.splitlines()))
    assert sorted((row["window_start"], row["page"]) for row in rows) == sorted(groups)
    for row in rows:
        visits = groups[row["window_start"], row["page"]]
        assert int(row["visits"]) == len(visits)
        assert int(row["errors"]) == sum(int(visit["status"]) >= 500 for visit in visits)
        assert float(row["ms"]) == pytest.approx(mean(int(visit["ms"]) for visit in visits), abs=0.051)


def test_live(tailrace, examples):
    run = tailrace.start((examples / "live.sql").read_text())
    run.expect("window_end,sensor,readings,celsius")
    for second in (1, 2):
        ends, sensors, counts, means = zip(*(run.line().split(",") for _ in range(2)), strict=True)
        assert set(ends) == {f"2026-01-01 00:00:0{second}"}
        assert sorted(sensors) == ["inlet", "outlet"]
        assert sum(map(int, counts)) == second * 100_000
        assert list(map(float, means)) == pytest.approx([20, 20], abs=0.1)
    run.finish(signal.SIGINT)


def test_alert(tailrace, examples):
    script = (examples / "alert.sql").read_text()
    run = tailrace.start(script)
    # One of the three failures is logged out of order, in the next minute.
    run.expect("window_start,page,requests,errors", "2026-03-01 12:01:00+00:00,/checkout,4,3")

    [append] = re.findall(r"^-- +(echo .*)", script, re.MULTILINE)
    subprocess.run(append, shell=True, check=True, cwd=tailrace.folder)
    run.expect("2026-03-01 12:02:00+00:00,/search,3,3")
    output, errors = run.finish(signal.SIGINT)
    assert output == ""
    assert "warning" not in errors


def test_bars(tailrace):
    # ACME's trade at 09:30:38 takes the quote of that instant, and that at 09:31:33.640 not the one just after it.
    assert tailrace.call("run", "examples/bars.sql").stdout.splitlines() == [
        "window_start,symbol,open,high,low,close,volume,vwap,bought",
        f"2026-03-02 09:30:00,ACME,100.04,100.12,99.95,100.01,1000,{(20008 + 10012 + 29985 + 40004) / 1000:.4f},700",
        f"2026-03-02 09:30:00,BOLT,25.10,25.16,25.10,25.16,800,{(12550 + 7548) / 800:.4f},300",
        f"2026-03-02 09:31:00,ACME,100.20,100.26,100.20,100.26,400,{(10020 + 30078) / 400:.4f},400",
        f"2026-03-02 09:31:00,BOLT,25.13,25.13,25.05,25.05,800,{(5026 + 15030) / 800:.4f},0",
    ]


def test_kafka(tailrace, examples, kafka):
    def order(time, shop, total):
        return {"ts": f"2026-03-01 {time}", "shop": shop, "total": total}

    def start():
        env = os.environ | {"KAFKA_BROKERS": kafka.address}
        return tailrace.start((examples / "kafka.sql").read_text(), "--state", "revenue.state", env=env)

    orders, revenue = kafka.topic(name="orders"), kafka.topic(name="revenue")
    kafka.send(orders, [order("12:00:04", "north", 19.9), order("12:00:30", "south", 5)])
    kafka.send(orders, [order("12:00:45", "north", 0.35), order("12:01:10", "north", 7)])
    run = start()
    run.until(lambda: len(kafka.read(revenue)) >= 2)
    run.finish(signal.SIGKILL, status=-signal.SIGKILL)

    # The second minute was open at the kill.
    kafka.send(orders, [order("12:01:50", "north", 3.5), order("12:02:05", "south", 1)])
    run = start()
    run.until(lambda: len(kafka.read(revenue)) >= 3)
    run.finish(signal.SIGINT)

    assert sorted((message.key, *json.loads(message.value).values()) for message in kafka.read(revenue)) == [
        (b"north", "2026-03-01 12:00:00", "north", 2, 20.25),
        (b"north", "2026-03-01 12:01:00", "north", 2, 10.5),
        (b"south", "2026-03-01 12:00:00", "south", 1, 5),
    ]


def test_payments(tailrace, examples, kafka, postgres):
    def payment(time, card, amount, declined=False):
        return {"ts": f"2026-03-01 {time}", "shop": "north", "card": card, "amount": amount, "declined": declined}

    text = (examples / "payments.sql").read_text()
    postgres.run(re.search(r"-- +(CREATE TABLE .*)", text)[1])
    payments = [payment("12:00:01", "c1", 19.9), *(payment(f"12:00:0{at}", "c2", 5, True) for at in (2, 3, 4))]
    payments += [payment("12:30:00", "c1", 5, True), payment("12:59:00", "c3", 0.35), payment("13:00:10", "c1", 7)]
    kafka.send(kafka.topic(name="payments"), payments)
    with Hook() as hook:
        database = f"{postgres.url}?user={postgres.user}&password={postgres.password}"
        env = os.environ | {"KAFKA_BROKERS": kafka.address, "ALERT_URL": hook.url, "DATABASE_URL": database}
        run = tailrace.start(text, "--state", "payments.state", env=env)
        run.until(lambda: hook.rows() and postgres.run("TABLE hourly"))
        run.finish(signal.SIGINT)
    assert hook.rows() == [{"minute": "2026-03-01 12:00:00", "card": "c2", "declines": 3}]
    assert postgres.run("SELECT hour::text, shop, total::text FROM hourly") == [
        ("2026-03-01 12:00:00", "north", "20.25")
    ]


def test_sessions(examples):
    names = {}
    for cell in json.loads((examples / "sessions.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            assert cell["outputs"] == []
            exec("".join(cell["source"]), names)

    def at(minute):
        return datetime(2026, 3, 1, 8) + timedelta(minutes=minute)

    assert names["runs"].rows() == [
        ("east", at(0), at(2), 3, 30),
        ("west", at(1), at(4), 3, 35),
        ("east", at(20), at(23), 3, 50),
        ("west", at(30), at(30), 1, 10),
    ]


def test_routes(tmp_path):
    command = [sys.executable, "examples/routes.py"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=DEADLINE_SECONDS)
    steps = [re.findall(r"([+-]) (\w+) (\d+) km", step) for step in re.split(r"^\S.*\n", output, flags=re.MULTILINE)]
    assert [[f"{op}{town} {km}" for op, town, km in step] for step in steps[1:]] == [
        ["+Ash 4", "+Birch 7", "+Cedar 12", "+Depot 0"],
        ["+Elm 18"],
        ["-Birch 7", "+Birch 9", "-Cedar 12", "+Cedar 14", "-Elm 18", "+Elm 20"],
        ["-Cedar 14", "-Elm 20"],
    ]
