"""The server's certificates, and its side of SCRAM."""

import base64
import hashlib
import hmac
import socket
import ssl
import struct
import subprocess

import pytest
from psycopg.conninfo import conninfo_to_dict

TLS = ["--tls-cert", "cert.pem", "--tls-key", "key.pem"]


def openssl(tailrace, command):
    subprocess.run(["openssl", *command.split()], cwd=tailrace.folder, check=True, capture_output=True)


def test_a_chain_with_an_older_form_of_key_and_another_hash(tailrace):
    new = "req -x509 -nodes -days 2 -newkey rsa:2048"
    openssl(tailrace, f"{new} -subj /CN=root -keyout root.key -out root.pem")
    openssl(tailrace, f"{new} -subj /CN=issuer -CA root.pem -CAkey root.key -keyout issuer.key -out issuer.pem")
    signed = "-CA issuer.pem -CAkey issuer.key -sha384 -addext subjectAltName=IP:127.0.0.1"
    openssl(tailrace, f"{new} -subj /CN=server {signed} -keyout server.key -out server.pem")
    openssl(tailrace, "rsa -traditional -in server.key -out key.pem")
    openssl(tailrace, "rsa -aes128 -passout pass:secret -in server.key -out locked.key")
    chain = "".join((tailrace.folder / name).read_text() for name in ("server.pem", "issuer.pem"))
    (tailrace.folder / "cert.pem").write_text(chain)
    # SASLprep turns the no-break space into a space.
    server = tailrace.serve(*TLS, password="a\u00a0b")
    checked = {"sslmode": "verify-full", "sslrootcert": tailrace.folder / "root.pem", "channel_binding": "require"}
    for version in ("TLSv1.2", "TLSv1.3"):
        with server.connect(password="a b", ssl_max_protocol_version=version, **checked) as db:
            assert db.execute("SELECT 1").fetchall() == [(1,)]
    for key, message in [("locked.key", "no unencrypted private key"), ("root.key", "certificate with the key")]:
        assert message in tailrace.call("serve", "--listen=127.0.0.1:0", *TLS[:3], key, status=1).stderr


def log_in(server, mechanism, header, bound_to, change=lambda final: final):
    """Logs in over TLS with the right password, and returns whether the server accepts that."""
    address, context = conninfo_to_dict(server.address()), ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    with socket.create_connection((address["host"], int(address["port"])), timeout=10) as plain:
        plain.sendall(struct.pack(">II", 8, 80877103))
        assert plain.recv(1) == b"S"
        with context.wrap_socket(plain) as secure, secure.makefile("rb") as answers:

            def ask(kind, body):
                secure.sendall(kind + struct.pack(">I", len(body) + 4) + body)
                kind, length = struct.unpack(">cI", answers.read(5))
                body = answers.read(length - 4)
                return body[4:] if kind == b"R" else None

            ask(b"", struct.pack(">I", 3 << 16) + b"user\0ann\0\0")
            first = b"n=,r=nonce"
            challenge = ask(b"p", mechanism + b"\0" + struct.pack(">I", len(header + first)) + header + first)
            if challenge is None:
                return False
            nonce, salt, rounds = (part[2:] for part in challenge.split(b","))
            binding = bound_to(secure.getpeercert(binary_form=True))
            final = change(b"c=" + base64.b64encode(header + binding) + b",r=" + nonce)
            salted = hashlib.pbkdf2_hmac("sha256", b"pw", base64.b64decode(salt), int(rounds))
            key = hmac.digest(salted, b"Client Key", "sha256")
            signature = hmac.digest(hashlib.sha256(key).digest(), b",".join([first, challenge, final]), "sha256")
            proof = bytes(a ^ b for a, b in zip(key, signature, strict=True))
            return ask(b"p", final + b",p=" + base64.b64encode(proof)) is not None


@pytest.mark.usefixtures("certificate")
def test_a_login_must_fit_its_connection(tailrace):
    server = tailrace.serve(*TLS, password="pw")
    plain, plus, bound = b"SCRAM-SHA-256", b"SCRAM-SHA-256-PLUS", b"p=tls-server-end-point,,"
    assert log_in(server, plain, b"n,,", lambda _: b"")
    assert log_in(server, plus, bound, lambda certificate: hashlib.sha256(certificate).digest())
    assert not log_in(server, plus, bound, lambda _: bytes(32))
    assert not log_in(server, plain, b"n,,", lambda _: b"", lambda final: final + b"x")
    for mechanism, header in [(plain, b"y,,"), (plus, b"n,,"), (plain, b"n,a=bo,"), (b"PLAIN", b"n,,")]:
        assert not log_in(server, mechanism, header, lambda _: b"")
