"""The connector webhook."""

import itertools
import random
import signal
import time
from email.utils import formatdate

import pytest
from receivers import Hook


def posting(hook, options="", rows=3):
    values = ", ".join(f"({k}, 'né \"{k}\"')" for k in range(rows))
    table = f"CREATE TABLE alerts (k INT, v TEXT) WITH (connector = 'webhook', url = '{hook.url}'{options});"
    return f"{table} INSERT INTO alerts VALUES {values}"


def expected(rows=3):
    return [{"k": k, "v": f'né "{k}"'} for k in range(rows)]


def test_singly_and_in_batches_with_headers(tailrace):
    with Hook() as hook:
        tailrace.run(posting(hook, ", 'headers.Authorization' = 'Bearer {{ TOKEN }}'"), env={"TOKEN": "sesame"})
        tailrace.run(posting(hook, ", 'batch-size' = 2"))
    assert [post.body for post in hook.posts] == [*expected(), expected()[:2], expected()[2:]]
    assert len({post.key for post in hook.posts}) == 5
    assert {"authorization": "Bearer sesame", "content-type": "application/json"}.items() < hook.posts[
        0
    ].headers.items()


def test_every_result_arrives_though_half_the_requests_fail(tailrace):
    rng = random.Random(1)
    with Hook(lambda _: rng.choice([200, 200, 201, 204, 500, 503, 429, None])) as hook:
        tailrace.run(posting(hook, rows=100))
    assert hook.rows() == expected(100) and len(hook.posts) > 150
    assert len({post.key for post in hook.posts}) == 100


@pytest.mark.parametrize("value", [lambda: "1", lambda: formatdate(time.time() + 2.1, usegmt=True)])
def test_retry_after_is_honoured(tailrace, value):
    with Hook(lambda _: (429, {"Retry-After": value()}) if len(hook.posts) == 1 else 200) as hook:
        tailrace.run(posting(hook, rows=1))
    assert hook.posts[1].time - hook.posts[0].time >= 1


def test_a_slow_request_is_sent_again_with_its_key(tailrace):
    with Hook(lambda _: time.sleep(2 * (len(hook.posts) == 1)) or 200) as hook:
        tailrace.run(posting(hook, ", timeout = '300 milliseconds'", rows=1))
    assert len(hook.posts) > 1 and len({post.key for post in hook.posts}) == 1


@pytest.mark.parametrize(("answer", "attempts"), [(500, 3), (404, 1), ((307, {"Location": "/elsewhere"}), 1)])
def test_retries_are_bounded(tailrace, answer, attempts):
    with Hook(lambda _: answer) as hook:
        errors = tailrace.error(posting(hook, ", 'max-retries' = 2"))
    assert len(hook.posts) == attempts and f"after {attempts} attempt" in errors


def test_a_live_job_fails_with_its_webhook_and_posts_the_rest_when_run_again(tailrace, write):
    write("in.csv", "1\n2\n")
    statuses = itertools.chain([200, 400], itertools.repeat(200))
    with Hook(lambda _: next(statuses)) as hook:
        sql = f"""CREATE TABLE t (k INT) WITH (path = 'in.csv', follow = true);
            CREATE TABLE alerts (k INT) WITH (connector = 'webhook', url = '{hook.url}');
            INSERT INTO alerts SELECT * FROM t"""
        errors = tailrace.error(sql, "--state=state")
        assert "400 Bad Request" in errors and "private-path" not in errors
        run = tailrace.start(sql, "--state=state")
        write("in.csv", "3\n")
        run.until(lambda: len(hook.rows()) == 3)
        run.finish(signal.SIGINT)
        assert hook.rows() == [{"k": 1}, {"k": 2}, {"k": 3}]
        hook.answer = lambda _: 400
        assert "400 Bad Request" in tailrace.error(sql)
        hook.answer, hook.posts = lambda _: 503, []
        run = tailrace.start(sql)
        run.until(lambda: hook.posts)
        assert "cannot post" in run.finish(signal.SIGINT, status=1)[1]


def test_refusals(tailrace):
    table = "CREATE TABLE w (k INT) WITH (connector = 'webhook', url = 'http://127.0.0.1:1/'{});"
    assert "only be written to" in tailrace.error(table.format("") + "SELECT * FROM w")
    errors = tailrace.error(table.format(", 'headers.X-Api-Key' = 'sesame', 'headers.a b' = '1'"))
    assert "no header that can be set" in errors and "sesame" not in errors
    updating = "CREATE STREAM s (k INT); INSERT INTO w SELECT count(*) FROM s"
    assert "a webhook can only be added to" in tailrace.error(table.format("") + updating)
