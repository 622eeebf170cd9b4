"""`tailrace serve`: starting and stopping, passwords, TLS and the folders that clients may use."""

import signal

import psycopg
import pytest
from psycopg import errors


def test_the_first_script_gives_clients_their_tables_and_settings(tailrace, write):
    write("zones.csv", "id,name\n1,north\n")
    write("init.sql", "SET time_zone = 'Asia/Tokyo'; CREATE TABLE zones WITH (path = 'zones.csv'); SELECT 7 AS ready")
    server = tailrace.serve("init.sql")
    assert server.said == "ready\n7\n"
    with server.connect() as db:
        assert db.execute("SELECT * FROM zones").fetchall() == [(1, "north")]
        assert db.info.parameter_status("TimeZone") == "Asia/Tokyo"


def test_a_job_of_the_first_script_runs_until_the_server_ends(tailrace, write):
    write("log.csv", "n\n1\n")
    write("init.sql", "CREATE TABLE log (n INT) WITH (path = 'log.csv', follow = true); CREATE TABLE t (n INT);")
    write("init.sql", "INSERT INTO t SELECT n FROM log")
    server = tailrace.serve("init.sql")
    write("log.csv", "2\n")
    with server.connect() as db:
        server.until(lambda: db.execute("SELECT sum(n) FROM t").fetchall() == [(3,)])
    assert server.finish(signal.SIGTERM) == ("", "")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["bad.sql"], 1, 'table "nowhere" does not exist'),
        (["open.sql"], 1, "leaves a transaction open"),
        (["--allow", "missing"], 1, "cannot open the folder"),
        (["--tls-cert", "bad.sql"], 2, "--tls-key"),
        (["--tls-cert", "bad.sql", "--tls-key", "bad.sql"], 1, "no certificate in PEM"),
    ],
)
def test_a_server_that_cannot_start_says_why(tailrace, write, arguments, status, message):
    write("bad.sql", "SELECT * FROM nowhere")
    write("open.sql", "BEGIN")
    assert message in tailrace.call("serve", "--listen=127.0.0.1:0", "--http=off", *arguments, status=status).stderr


def test_a_port_that_is_taken_is_an_error(tailrace, server):
    assert "cannot listen on" in tailrace.call("serve", "--listen", f"127.0.0.1:{server.port}", status=1).stderr


@pytest.mark.parametrize("environment", [{}, {"TAILRACE_PASSWORD": ""}])
def test_only_loopback_goes_without_a_password(tailrace, environment):
    assert "needs a password" in tailrace.call("serve", "--listen", "0.0.0.0:0", status=2, env=environment).stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_server_and_its_clients_are_told(server, db, stop):
    db.execute("CREATE TABLE t AS SELECT 1 AS a")
    changes = db.cursor().stream("SUBSCRIBE t")
    assert next(changes) == ("+", 1)
    server.finish(stop)
    with pytest.raises(psycopg.OperationalError, match="the server is shutting down"):
        next(changes)


def test_a_password_is_checked_with_scram_and_never_shown(tailrace):
    server = tailrace.serve(password="sésame ouvre")
    with server.connect(password="sésame ouvre", require_auth="scram-sha-256") as db:
        assert db.execute("SELECT current_user").fetchall() == [("ann",)]
    with pytest.raises(psycopg.OperationalError, match='password authentication failed for user "ann"'):
        server.connect(password="sesame")
    with pytest.raises(psycopg.OperationalError, match="no password supplied"):
        server.connect()
    assert "ouvre" not in server.said + server.finish(signal.SIGTERM)[0]


def test_with_a_certificate_every_client_uses_tls(tailrace, certificate):
    server = tailrace.serve("--tls-cert", "cert.pem", "--tls-key", "key.pem", password="pw")
    checked = {"sslmode": "verify-full", "sslrootcert": certificate, "channel_binding": "require"}
    with server.connect(password="pw", **checked) as db:
        assert db.execute("SELECT repeat(%s, 3)", ["ab" * 100_000]).fetchall() == [("ab" * 300_000,)]
        db.execute("CREATE TABLE t AS SELECT 1 AS a")
        changes = db.cursor().stream("SUBSCRIBE t")
        next(changes)
        db.cancel_safe()
        with pytest.raises(errors.QueryCanceled):
            next(changes)
    with pytest.raises(psycopg.OperationalError, match="only connections with TLS"):
        server.connect(password="pw", sslmode="disable")


def test_a_newer_protocol_is_talked_down(server):
    with server.connect(max_protocol_version="3.2") as db:
        assert db.pgconn.full_protocol_version == 30000


def test_without_a_certificate_tls_is_declined(server):
    with pytest.raises(psycopg.OperationalError, match="does not support SSL"):
        server.connect(sslmode="require")


def test_clients_use_files_only_under_the_allowed_folders(tailrace, write, tmp_path):
    write("open/a.csv", "x\n1\n")
    write("closed/b.csv", "x\n2\n")
    (tmp_path / "open/link.csv").symlink_to(tmp_path / "closed/b.csv")
    with tailrace.serve("--allow", "open").connect() as db:
        db.execute("CREATE TABLE t (x INT); COPY t FROM 'open/a.csv'")
        db.execute("COPY t TO 'open/out.csv'")
        assert db.execute("SELECT * FROM 'open/out.csv'").fetchall() == [(1,)]
        for sql in [
            "SELECT * FROM 'closed/b.csv'",
            "SELECT * FROM 'open/../closed/b.csv'",
            "SELECT * FROM 'open/link.csv'",
            "SELECT * FROM 'open/l*.csv'",
            "SELECT * FROM 'open/'",
            "SELECT * FROM stdin",
            "COPY t FROM 'closed/b.csv'",
            "COPY t TO 'closed/out.csv'",
            "CREATE TABLE u WITH (path = 'open/a.csv', rejects = 'closed/out.csv')",
        ]:
            with pytest.raises(errors.InsufficientPrivilege):
                db.execute(sql)
    assert not (tmp_path / "closed/out.csv").exists()


def test_by_default_clients_use_no_file(db, write):
    write("a.csv", "x\n1\n")
    with pytest.raises(errors.InsufficientPrivilege):
        db.execute("SELECT * FROM 'a.csv'")


def test_clients_do_not_read_the_environment(tailrace, write):
    write("pw.csv", "x\n1\n")
    with tailrace.serve("--allow", ".", password="pw").connect(password="pw") as db:
        with pytest.raises(psycopg.Error) as refusal:
            db.execute("CREATE TABLE t WITH (path = '{{ TAILRACE_PASSWORD }}.csv')")
        assert "pw.csv" not in str(refusal.value)
