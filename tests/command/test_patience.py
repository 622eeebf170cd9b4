"""Receivers that need an answer, or another try, before they take rows."""

import signal
import time

import zmq
from conftest import DEADLINE_SECONDS
from receivers import Hook
from servers import HOST
from test_webhook import expected, posting


def test_a_webhook_that_still_works_on_a_key_is_tried_again(tailrace):
    with Hook(lambda _: 409 if len(hook.posts) < 3 else 200) as hook:
        tailrace.run(posting(hook, rows=1))
    assert hook.rows() == expected(1) and len({post.key for post in hook.posts}) == 1


def test_an_idle_zeromq_sink_answers_heartbeats(tailrace, write):
    with zmq.Context() as context, context.socket(zmq.PULL) as pull:
        pull.rcvtimeo, pull.heartbeat_ivl, pull.heartbeat_timeout = DEADLINE_SECONDS * 1000, 50, 1000
        port = pull.bind_to_random_port(f"tcp://{HOST}")
        write("in.csv", "1\n")
        run = tailrace.start(
            f"""CREATE TABLE t (k INT) WITH (path = 'in.csv', follow = true, header = false);
            CREATE TABLE o (k INT) WITH (connector = 'zeromq', connect = {port}); INSERT INTO o SELECT * FROM t"""
        )
        assert pull.recv_json() == {"k": 1}
        time.sleep(1.5)
        write("in.csv", "2\n")
        assert pull.recv_json() == {"k": 2}
        assert "has gone" not in run.finish(signal.SIGINT)[1]
