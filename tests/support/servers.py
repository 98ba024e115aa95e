"""A small HTTP server on loopback that counts, misbehaves on demand, and can pass for the Hub."""

import base64
import json
import random
import re
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote

FAULTS = ("reset", "cut", "stall", "stall in the body", "429", "500", "503")


@dataclass
class Seen:
    method: str
    path: str
    query: str
    headers: Message
    time: float
    start: int = 0  # of the body that was sent
    sent: int = 0
    fault: str | None = None


class Server(ThreadingHTTPServer):
    """Serves `folder`. Tests change its attributes while it runs."""

    request_queue_size = 256

    def __init__(self, folder, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.folder = folder
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.log = []
        self.fault = lambda seen: None  # gives one of FAULTS, "flip", or a status
        self.answers = lambda seen: None  # gives a status, headers and a body of its own
        self.allows = lambda seen: True
        self.redirect = lambda seen: None
        self.ranges = self.lengths = self.versions = True
        self.retry_after, self.error_headers = "0", {}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients hang up."""

    def fail_a_share(self, share):
        draws = random.Random(0)
        self.fault = lambda _: draws.choice(FAULTS) if draws.random() < share else None

    def fail_next(self, *faults):
        coming = list(faults)
        self.fault = lambda _: coming.pop(0) if coming else None

    def settle(self):
        """Wait until no more is asked for."""
        count = None
        while count != (count := len(self.log)):
            time.sleep(0.3)

    def reads(self):
        """Requests for a shard's data, which a look at its first byte is not."""
        shards = [seen for seen in self.log if seen.path.endswith(".tar")]
        return [seen for seen in shards if seen.headers.get("Range") != "bytes=0-0"]

    def mimic_hub(self, cdn, token):
        """Redirect to `cdn`, with signatures that last until `cdn.signature` changes.

        As on the Hub, a link that was asked for with a Range serves no other.
        """
        cdn.signature = "first"
        cdn.allows = lambda seen: seen.query in (signed("any"), signed(seen.headers["Range"]))
        self.allows = lambda seen: seen.headers.get("Authorization") == f"Bearer {token}"

        def signed(span):
            return f"Signature={cdn.signature}&Policy={span}"

        def redirect(seen):
            resolve = r"/(?:datasets/org/name/resolve/[^/]+|buckets/org/name/resolve)/(.*)"
            if match := re.fullmatch(resolve, seen.path):
                return f"{cdn.url}/{match[1]}?{signed(seen.headers.get('Range', 'any'))}"
            return None

        self.redirect = redirect


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server = self.server
        path, _, query = self.path.partition("?")
        seen = Seen(self.command, path, query, self.headers, time.monotonic())
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.log.append(seen)
        seen.fault = fault = server.fault(seen)
        file = server.folder / unquote(path).lstrip("/")
        if fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.connection.close()
            self.close_connection = True
        elif fault == "stall":
            self.stall()
        elif fault and fault.isdecimal():
            self.answer(
                int(fault),
                {"Retry-After": server.retry_after} if fault == "429" else server.error_headers,
            )
        elif answer := server.answers(seen):
            self.answer(*answer)
        elif not server.allows(seen):  # like S3, it quotes what it was sent
            self.answer(403, {}, f"<Code>AccessDenied</Code>{self.path}{self.headers}".encode())
        elif target := server.redirect(seen):
            self.answer(302, {"Location": target})
        elif path.startswith("/api/"):
            self.hub_api(seen, body)
        elif self.command == "PUT":
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(body)
            self.answer(201, {})
        elif file.is_file():
            self.send_file(file, seen)
        else:
            self.answer(404, {})

    do_HEAD = do_PUT = do_POST = do_GET

    def answer(self, status, headers, body=b"", length=None):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        if length is not False:
            self.send_header("Content-Length", length or len(body))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, file, seen):
        server, stat = self.server, file.stat()
        status, start, stop, headers = 200, 0, stat.st_size, {}
        if server.versions:
            headers["ETag"] = f'"{stat.st_mtime_ns}"'
            headers["Last-Modified"] = formatdate(stat.st_mtime, usegmt=True)
        if server.ranges and (asked := re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            status, start, stop = 206, int(asked[1]), min(stop, int(asked[2] or stop) + 1)
            if start >= stop:
                return self.answer(416, {"Content-Range": f"bytes */{stat.st_size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
        with file.open("rb") as source:
            source.seek(start)
            body = source.read(stop - start)
        if seen.fault == "flip":
            body = bytes([body[0] ^ 1]) + body[1:]
        elif seen.fault:
            body = body[: len(body) // 2]
        seen.start, seen.sent = start, len(body)
        self.close_connection = seen.fault == "cut" or not server.lengths
        self.answer(status, headers, body, server.lengths and stop - start)
        return self.stall() if seen.fault == "stall in the body" else None

    def stall(self):
        """Until the client gives up."""
        self.close_connection = True
        with suppress(OSError):
            self.connection.settimeout(30)
            self.connection.recv(1)

    def hub_api(self, seen, body):
        folder, headers = self.server.folder, {}
        action, _, below = re.match(r".*/name/(\w+)/([^/]+)/?(.*)", seen.path).groups()
        if action == "tree":  # two files to a page
            files = sorted(p.relative_to(folder) for p in (folder / unquote(below)).rglob("*.*"))
            first = int(parse_qs(seen.query).get("cursor", [0])[0])
            result = [{"type": "file", "path": str(path)} for path in files[first : first + 2]]
            if first + 2 < len(files):
                more = f"{self.server.url}{quote(seen.path)}?cursor={first + 2}"
                headers["Link"] = f'<{more}>; rel="next"'
        elif action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            result = {"files": [{"path": f["path"], **mode} for f in json.loads(body)["files"]]}
        else:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    content = base64.b64decode(line["value"]["content"])
                    (folder / line["value"]["path"]).write_bytes(content)
            url = f"{self.server.url}/datasets/org/name/commit/{'0' * 40}"
            result = {"commitUrl": url, "commitOid": "0" * 40}
        self.answer(200, headers, json.dumps(result).encode())


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def await_port(port, process):
    while process.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise AssertionError(f"{process.args} ended with status {process.returncode}")
