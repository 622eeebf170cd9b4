"""S3's credentials, odd keys, lost answers and the number of requests, against a server of the tests' own."""

import io
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faulty_s3 import FaultyS3

READ = "CREATE TABLE t WITH (path = 's3://lake/t.csv' {}); SELECT * FROM t"
KEYS = ", 's3.access-key' = 'from-options', 's3.secret-key' = 'secret'"


@pytest.fixture
def store(monkeypatch, tmp_path):
    """The environment leads to this server, even for the machine's own credentials, and to no other."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with FaultyS3() as store:
        store.objects["t.csv"] = b"n\n1\n"
        for name in ("AWS_ENDPOINT_URL", "AWS_METADATA_ENDPOINT"):
            monkeypatch.setenv(name, store.endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "from-environment")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield store


@pytest.fixture
def profiles(store, monkeypatch, write):
    """The environment has no keys, and the home folder has profiles."""
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    write(
        ".aws/credentials",
        "[default]\naws_access_key_id=from-default\naws_secret_access_key=secret\n"
        "[work]\r\n# A comment\r\naws_access_key_id = from-work\r\naws_secret_access_key = secret\r\n"
        "aws_session_token = work-token==\r\n",
    )
    write(
        ".aws/config",
        "[profile work]\ns3 =\n  region = nested\nregion = eu-north-1 ; Stockholm\naws_access_key_id = overridden\n"
        f"services = local\n[services local]\ns3 =\n  endpoint_url = {store.endpoint}\n"
        "[profile role]\nrole_arn = arn:aws:iam::1:role/r\nsource_profile = default\n",
    )


def identities(store):
    """The access key, the region and the session token of the requests so far."""
    scopes = [(headers["Authorization"].split("Credential=")[1].split("/"), headers) for *_, headers in store.requests]
    return {(scope[0], scope[2], headers["x-amz-security-token"]) for scope, headers in scopes}


@pytest.mark.parametrize(
    ("options", "key", "token"),
    [
        ("", "from-environment", "environment-token"),
        (KEYS, "from-options", None),
        (KEYS + ", 's3.session-token' = 'options-token'", "from-options", "options-token"),
    ],
)
def test_a_session_token_goes_only_with_its_keys(tailrace, store, monkeypatch, options, key, token):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "environment-token")
    assert tailrace.lines(READ.format(options)) == ["1"]
    assert identities(store) == {(key, "us-east-1", token)}


@pytest.mark.parametrize(
    ("variables", "identity"),
    [
        ({}, ("from-default", "us-east-1", None)),
        ({"AWS_PROFILE": "work"}, ("from-work", "eu-north-1", "work-token==")),
        ({"AWS_PROFILE": "work", "AWS_REGION": "us-west-2"}, ("from-work", "us-west-2", "work-token==")),
        ({"AWS_PROFILE": "work", "AWS_ACCESS_KEY_ID": "k", "AWS_SECRET_ACCESS_KEY": "s"}, ("k", "eu-north-1", None)),
    ],
)
def test_a_profile_gives_what_the_environment_does_not(tailrace, store, profiles, variables, identity):
    assert tailrace.lines(READ.format(""), env=os.environ | variables) == ["1"]
    assert identities(store) == {identity}


@pytest.mark.parametrize(("name", "message"), [("typo", "does not exist"), ("role", "export-credentials")])
def test_a_profile_that_cannot_be_used_is_refused(tailrace, store, profiles, name, message):
    assert message in tailrace.error(READ.format(""), env=os.environ | {"AWS_PROFILE": name})
    assert store.requests == []


@pytest.mark.parametrize(
    ("path", "expected"),
    [("logs/", "1234"), ("logs", "1234"), ("logs/*.csv", "123"), ("logs//b.csv", "2"), ("logs/**/*.csv", "1234")],
)
def test_odd_keys_and_folder_markers(tailrace, store, path, expected):
    keys = [
        "logs/a.csv",
        "logs//b.csv",
        "logs/50%2F & more.csv",
        "logs/x//d.csv",
        "logs/_temporary/e.csv",
        "logs/./f.csv",
    ]
    store.objects = {key: f"n\n{n}\n".encode() for n, key in enumerate(keys, 1)}
    store.objects |= {"logs": b"", "logs/": b"", "logs/_tab\t": b"x"}
    assert tailrace.lines(f"SELECT n FROM 's3://lake/{path}' ORDER BY n") == list(expected)


def test_a_key_that_cannot_be_asked_for_is_named(tailrace, store):
    store.objects["logs/a\tb.csv"] = b"n\n1\n"
    assert "control character" in tailrace.error("SELECT * FROM 's3://lake/logs/'")


@pytest.mark.parametrize("fault", [(True, 500), (True, None), (False, None), (False, 409)], ids=str)
def test_a_commit_whose_answer_is_lost_counts_once(tailrace, store, fault):
    # A process that cannot tell whether its first, empty log is its own claims the folder with the second.
    tried = {"state/log-000002"}

    def first_try_fails(method, key):
        is_first = method == "PUT" and key not in tried
        tried.update([key] if is_first else [])
        return fault if is_first else None

    store.fault = first_try_fails
    state = "--state=s3://lake/state"
    tailrace.run("CREATE TABLE kept (n INT); INSERT INTO kept VALUES (1); INSERT INTO kept VALUES (2)", state)
    store.fault = lambda *_: None
    assert tailrace.lines("SELECT count(*), sum(n) FROM kept", state) == ["2,3"]


def test_a_request_is_tried_more_than_a_few_times(tailrace, store):
    store.fault = lambda *_: (False, 503) if len(store.requests) <= 10 else None
    assert tailrace.lines(READ.format("")) == ["1"]


@pytest.mark.parametrize("group_rows", [5_000, 600_000])
def test_a_parquet_file_takes_few_requests(tailrace, store, group_rows):
    numbers, content = random.Random(1), io.BytesIO()
    table = pa.table({name: [numbers.getrandbits(40) for _ in range(300_000)] for name in "abcd"})
    pq.write_table(table, content, row_group_size=group_rows, data_page_size=1 << 16, use_dictionary=False)
    store.objects["t.parquet"] = content.getvalue()
    sums = [str(sum(table[name].to_pylist())) for name in "abd"]
    assert tailrace.lines("SELECT sum(a), sum(b), sum(d) FROM 's3://lake/t.parquet'") == [",".join(sums)]
    assert len(store.requests) < 15
