"""A small S3 in memory, for what SeaweedFS cannot show: lost answers, odd keys, and the requests themselves."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote
from xml.sax.saxutils import escape


class FaultyS3(ThreadingHTTPServer):
    """It has one bucket, `lake`, and checks no signature."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.objects = {}
        # The method, the key and the headers of each request.
        self.requests = []
        # Given a method and a key, it may return whether the request is carried out, and the status that it gets.
        # The connection of a request with the status None is closed with no answer.
        self.fault = lambda method, key: None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)


def tag(content):
    return f'"{hashlib.md5(content).hexdigest()}"'


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle_any(self):
        path, _, query = self.path.partition("?")
        key = unquote(path).removeprefix("/lake").removeprefix("/")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, key, self.headers))
        fault = self.server.fault(self.command, key)
        if not fault or fault[0]:
            status, content, headers = self.carry_out(key, parse_qs(query, keep_blank_values=True), body)
        if fault:
            status, content, headers = fault[1], b"", {}
        if status:
            self.send_response(status)
            for name, value in {"Content-Length": len(content), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_any

    def carry_out(self, key, query, body):
        objects = self.server.objects
        if "list-type" in query:
            prefix = query.get("prefix", [""])[0]
            listed = "".join(
                f"<Contents><Key>{escape(name, {chr(9): '&#x9;'})}</Key><Size>{len(content)}</Size>"
                f"<ETag>{tag(content)}</ETag><LastModified>2026-03-01T00:00:00Z</LastModified></Contents>"
                for name, content in sorted(objects.items())
                if name.startswith(prefix)
            )
            return 200, f"<ListBucketResult>{listed}</ListBucketResult>".encode(), {}
        if "delete" in query:
            [name] = re.findall("<Key>(.*?)</Key>", body.decode())
            objects.pop(name, None)
            return 200, f"<DeleteResult><Deleted><Key>{name}</Key></Deleted></DeleteResult>".encode(), {}
        if self.command == "PUT":
            if self.headers.get("If-None-Match") and key in objects:
                return 412, b"", {}
            objects[key] = body
            return 200, b"", {"ETag": tag(body)}
        if key not in objects:
            return 404, b"", {}
        content = objects[key]
        headers = {"ETag": tag(content), "Last-Modified": "Sun, 01 Mar 2026 00:00:00 GMT"}
        if not (wanted := self.headers.get("Range")):
            return 200, content, headers
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
        return 206, content[first : last + 1], headers | {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
