"""No file, system table or message gets a secret, and the state folder is private."""

import stat

import psycopg
import pytest

STATE = "--state=state"
SECRET = "otter2281"
HOOK = "connector = 'webhook', url = 'http://127.0.0.1:1/hook{}'"
DATABASE = "connector = 'jdbc', 'table-name' = 't', username = 'ann', url = 'jdbc:postgresql://{}'"
KAFKA = "connector = 'kafka', topic = 't', 'properties.bootstrap.servers' = '127.0.0.1:1', format = 'avro-confluent'"
SPELT_OUT = [
    HOOK.format(f"?sig={SECRET}"),
    HOOK.format(f"?a={{{{ HOME }}}}&code={SECRET}"),
    HOOK.format(f"#{SECRET}"),
    HOOK.format("").replace("//", f"//{SECRET}@"),
    HOOK.format("").replace("//", f"//{{{{ WHO }}}}:{SECRET}@"),
    HOOK.format("") + f", 'headers.X-Signature' = '{SECRET}'",
    HOOK.format("") + f", headers.X-Other '{SECRET}'",
    HOOK.format("") + f", 'headers.Cookie' = 'a={{{{ HOME }}}}; b={SECRET}'",
    DATABASE.format(f"127.0.0.1:1/db?password={SECRET}"),
    DATABASE.format("127.0.0.1:1/db") + f', password TO "{SECRET}"',
    KAFKA + f", 'avro-confluent.url' = 'http://127.0.0.1:1/?key={SECRET}'",
]


def stored(folder):
    return b"".join(path.read_bytes() for path in folder.iterdir())


def modes(folder):
    return stat.S_IMODE(folder.stat().st_mode), {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


def test_a_secret_is_neither_stored_nor_shown(tailrace, write, tmp_path, monkeypatch):
    monkeypatch.setenv("WHO", "ann")
    for number, options in enumerate(SPELT_OUT):
        write("init.sql", f"CREATE TABLE t{number} (n INT) WITH ({options});\n")
    write("init.sql", f"CREATE VIEW v AS SELECT /* {SECRET} */ 1 AS n, -- {SECRET}\n 2 AS m")
    for _ in range(2):
        server = tailrace.serve(STATE, "init.sql")
        with server.connect() as db:
            assert db.execute("SELECT * FROM v").fetchall() == [(1, 2)]
            db.execute(f"SELECT 1 -- {SECRET}\n + 1")
            with pytest.raises(psycopg.Error) as failure:
                db.execute(f"CREATE TABLE u (n INT) WITH ({SPELT_OUT[0]})")
            queries = ["SELECT * FROM system.queries", "SELECT * FROM pg_views", "SHOW TABLES", "SHOW VIEWS"]
            shown = [db.execute(query).fetchall() for query in queries]
        assert "restored" not in server.said
        assert SECRET not in str([shown, failure.value, server.said, server.finish(15)])
        assert SECRET.encode() not in stored(tmp_path / "state")


@pytest.mark.parametrize("fault", [", misspelt = 1)", " )) -- " + SECRET, ", x = 'unfinished)"])
def test_an_error_does_not_quote_a_secret(tailrace, fault):
    for options in SPELT_OUT:
        assert SECRET not in tailrace.error(f"CREATE TABLE t (n INT) WITH ({options}{fault}")


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT * FROM 'https://ann:{SECRET}@127.0.0.1:1/t.csv'",
        f"COPY (SELECT 1) TO 'ftp://127.0.0.1:1/t.csv?sig={SECRET}'",
        "CREATE TABLE t (n INT) WITH (connector = 'webhook', url = 'htp://127.0.0.1:1/#{{ TOKEN }}')",
        f"CREATE TABLE t (n INT) WITH (password = $${SECRET}$$)",
    ],
)
def test_an_error_about_a_value_does_not_show_its_secret(tailrace, monkeypatch, sql):
    monkeypatch.setenv("TOKEN", SECRET)
    assert SECRET not in tailrace.error(sql)


def test_what_holds_no_secret_is_restored_without_its_script(tailrace, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    hook = HOOK.format("?sig={{ TOKEN }}")
    hook += ", 'headers.Authorization' = 'Bearer {{ TOKEN }}', 'headers.Content-Type' = 'text/plain'"
    sql = f"""CREATE TABLE a (n INT) WITH ({hook});
        CREATE TABLE b (n INT) WITH ({DATABASE.format("127.0.0.1:1/db?sslmode=require")});
        CREATE VIEW c AS SELECT 'http://ann:x@host/?a=-- /* b' AS url
            WHERE trim(BOTH 'x' FROM 'http://a@b') IS DISTINCT FROM 'http://host/?a=b'"""
    tailrace.run(sql, STATE)
    assert "restored" not in tailrace.run("SHOW TABLES", STATE).stderr
    assert tailrace.lines("SELECT * FROM c", STATE) == ["http://ann:x@host/?a=-- /* b"]
    assert SECRET.encode() not in stored(tailrace.folder / "state")


def test_the_folder_is_private(tailrace, tmp_path):
    folder = tmp_path / "state"
    tailrace.run("CREATE TABLE t (n INT)", STATE, umask=0)
    assert modes(folder) == (0o700, {0o600})
    for path in [folder, *folder.iterdir()]:
        path.chmod(path.stat().st_mode | 0o044)
    tailrace.run("SELECT * FROM t", STATE)
    assert modes(folder) == (0o700, {0o600})


def test_a_folder_that_holds_other_files_keeps_its_mode(tailrace, write, tmp_path):
    write("state/notes.txt", "").chmod(0o644)
    (tmp_path / "state").chmod(0o755)
    tailrace.run("CREATE TABLE t (n INT)", STATE)
    assert modes(tmp_path / "state") == (0o755, {0o600, 0o644})
