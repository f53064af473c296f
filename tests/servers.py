"""A loopback HTTP server over a folder, which counts what it serves and fails on demand.

    with FileServer(folder, latency=0.02) as server:
        server.fail("part-3.*", "reset", after=1000)
        FileDataset(f"{server.url}/*.parquet")
        server.requests["part-3.parquet"], server.sent.total()

`ServerProcess` runs one in a process of its own, where it takes no turns at the caller's GIL.
"""

import collections
import contextlib
import dataclasses
import email.utils
import fnmatch
import html
import http.client
import http.server
import json
import os
import re
import socket
import struct
import subprocess
import sys
import threading
import time
import urllib.parse

_PIECE = 1 << 20
_PACED_PIECE = 1 << 17
_COUNTS = "/.counts"

Request = collections.namedtuple("Request", "method path query headers")
"""`path` is unquoted and relative to the folder. A listing's ends in "/", and the root's is ""."""


@dataclasses.dataclass
class Fault:
    pattern: str
    kind: int | str
    times: float
    after: int | None
    method: str | None


class FileServer:
    """Serves `folder` at `url`. Every option is an attribute, and may be set while it runs.

    Args:
        latency: Seconds before each reply.
        bandwidth: Bytes a second, for all connections together.
        etag, last_modified: Whether replies have these headers.
        ranges: If false, `Range` is ignored.
        head: If false, HEAD is refused, as for a presigned URL.
        context: An `ssl.SSLContext`, to serve HTTPS.

    Attributes:
        requests, sent: Counters of requests and of body bytes, by path.
        log: Every `Request`.
        connections, most_at_once: How many were accepted; the most requests in progress.
        allows: A function of a `Request`. Where it is false, the reply is 403.
        headers: Further headers of files and redirects, by a pattern of paths.
        redirects: A URL by path, or by `path?query`.
        pages: A folder's own HTML, by its path.
    """

    def __init__(
        self,
        folder,
        *,
        latency=0.0,
        bandwidth=None,
        etag=True,
        last_modified=True,
        ranges=True,
        head=True,
        context=None,
    ):
        self.folder, self.latency, self.bandwidth = os.fspath(folder), latency, bandwidth
        self.etag, self.last_modified, self.ranges, self.head = etag, last_modified, ranges, head
        self.allows, self.headers, self.redirects, self.pages = lambda request: True, {}, {}, {}
        self.faults, self._at_once, self._line_free_at = [], 0, 0.0
        self._lock, self._closed, self._sockets = threading.Lock(), threading.Event(), set()
        self.reset_counts()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._context, self._address = context, self._listener.getsockname()
        self.url = f"{'https' if context else 'http'}://127.0.0.1:{self._address[1]}"
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def fail(self, pattern, kind, times=1, *, after=None, method=None):
        """Fail the next `times` requests (or `math.inf`) whose path matches the glob `pattern`.

        `kind` is a status, "reset", "close" or "stall". The last three happen in place of the
        reply, or with `after`, once that many bytes of a longer body are sent. A stall lasts until
        the client gives up. Return the fault, whose `times` counts down.
        """
        self.faults.append(fault := Fault(pattern, kind, times, after, method))
        return fault

    def hold(self, count, is_held):
        """Hold the requests that `is_held` picks, until `count` have been in progress at once."""
        deadline = time.monotonic() + 20

        def allows(request):
            while is_held(request) and self.most_at_once < count and time.monotonic() < deadline:
                time.sleep(0.005)
            return True

        self.allows = allows

    def reset_counts(self):
        with self._lock:
            self.requests, self.sent, self.log = collections.Counter(), collections.Counter(), []
            self.connections = self.most_at_once = 0

    def drop_connections(self):
        """Close every connection, as a server does with those that are idle."""
        for connection in list(self._sockets):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def close(self):
        if not self._closed.is_set():
            self._closed.set()
            socket.create_connection(self._address).close()  # which ends `accept`
            self._accepting.join()
            self._listener.close()
            self.drop_connections()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _accept(self):
        while True:
            connection, address = self._listener.accept()
            if self._closed.is_set():
                return connection.close()
            self.connections += 1
            threading.Thread(target=self._serve, args=(connection, address), daemon=True).start()

    def _serve(self, connection, address):
        with contextlib.suppress(OSError):
            if self._context:
                connection = self._context.wrap_socket(connection, server_side=True)
            self._sockets.add(connection)
            _Handler(connection, address, self)
        self._sockets.discard(connection)
        connection.close()

    @contextlib.contextmanager
    def _counting(self, request):
        with self._lock:
            self.requests[request.path] += 1
            self.log.append(request)
            self._at_once += 1
            self.most_at_once = max(self.most_at_once, self._at_once)
        try:
            yield
        finally:
            with self._lock:
                self._at_once -= 1

    def _fault(self, request, length=None):
        """Take the next fault before a reply, or with `length`, within a body of that length."""
        with self._lock:
            for fault in self.faults:
                is_due = length is None if fault.after is None else (length or 0) > fault.after
                is_meant = fault.method in (None, request.method)
                if fault.times and is_due and is_meant:  # noqa: SIM102
                    if fnmatch.fnmatchcase(request.path, fault.pattern):
                        fault.times -= 1
                        return fault
        return None

    def _pace(self, path, count):
        """Count bytes before they are sent, and wait for their turn on the line."""
        with self._lock:
            self.sent[path] += count
            if not self.bandwidth:
                return
            # A line that has just fallen idle makes up for it, as `sleep` overshoots.
            begins = max(self._line_free_at, time.monotonic() - 0.005)
            due = self._line_free_at = begins + count / self.bandwidth
        time.sleep(max(0.0, due - time.monotonic()))


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, (path, _, query) = self.server, self.path.partition("?")
        if path == _COUNTS:
            return self._send_counts(reset=query == "reset")
        request = Request(self.command, urllib.parse.unquote(path)[1:], query, self.headers)
        local = os.path.join(server.folder, request.path.lstrip("/"))
        with server._counting(request):
            if server.latency:
                time.sleep(server.latency)
            if fault := server._fault(request):
                return self._fail(fault.kind)
            if not server.allows(request) or (self.command == "HEAD" and not server.head):
                return self._reply(403)
            for asked in server.redirects.keys() & {request.path, f"{request.path}?{query}"}:
                return self._reply(
                    302, {"Location": server.redirects[asked], **self._more(request)}
                )
            if ".." in request.path.split("/") or not os.path.exists(local):
                return self._reply(404)
            if not os.path.isdir(local):
                return self._send_file(request, local)
            if not path.endswith("/"):
                return self._reply(301, {"Location": f"{path}/{'?' * bool(query)}{query}"})
            return self._send_listing(request, local)

    do_HEAD = do_GET

    def _reply(self, status, headers=(), body=b""):
        self.send_response_only(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if body and self.command == "GET":
            self.wfile.write(body)

    def _more(self, request):
        patterns = [p for p in self.server.headers if fnmatch.fnmatchcase(request.path, p)]
        return {name: value for p in patterns for name, value in self.server.headers[p].items()}

    def _fail(self, kind):
        if isinstance(kind, int):
            return self._reply(kind)
        self.close_connection = True
        if kind == "stall":
            self.connection.recv(1)
        elif kind == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        else:
            assert kind == "close", kind
            self.connection.shutdown(socket.SHUT_WR)
        return None

    def _send_counts(self, reset):
        with self.server._lock:
            body = json.dumps({"requests": self.server.requests, "sent": self.server.sent})
        if reset:
            self.server.reset_counts()
        self._reply(200, body=body.encode())

    def _send_listing(self, request, local):
        with os.scandir(local) as entries:
            names = sorted(entry.name + "/" * entry.is_dir() for entry in entries)
        links = [f'<a href="{urllib.parse.quote(n)}">{html.escape(n)}</a>' for n in names]
        page = "\n".join(['<a href="?C=N;O=D">Name</a> <a href="../">..</a>', *links])
        body = self.server.pages.get(request.path, page).encode()
        self._reply(200, {"Content-Type": "text/html", "Content-Length": len(body)})
        self._send_body(request, len(body), lambda at, n: self.wfile.write(body[at : at + n]))

    def _send_file(self, request, local):
        server, headers = self.server, {"Content-Type": "application/octet-stream"}
        with open(local, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            code, start, stop = 200, 0, (size := status.st_size)
            if server.etag:
                headers["ETag"] = f'"{status.st_ino:x}-{status.st_mtime_ns:x}-{size:x}"'
            if server.last_modified:
                headers["Last-Modified"] = email.utils.formatdate(status.st_mtime, usegmt=True)
            headers.update(self._more(request))
            if server.ranges:
                headers["Accept-Ranges"] = "bytes"
                if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
                    first, last = asked.groups()
                    start = int(first) if first else max(0, size - int(last))
                    stop = min(int(last) + 1, size) if first and last else size
                    if start >= stop:
                        return self._reply(416, {**headers, "Content-Range": f"bytes */{size}"})
                    code, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{size}"
            self._reply(code, {**headers, "Content-Length": stop - start})
            send = self.connection.sendfile
            return self._send_body(request, stop - start, lambda at, n: send(file, start + at, n))

    def _send_body(self, request, length, send):
        if self.command == "HEAD":
            return
        fault = self.server._fault(request, length)
        stop = fault.after if fault else length
        piece = _PACED_PIECE if self.server.bandwidth else _PIECE
        for at in range(0, stop, piece):
            self.server._pace(request.path, count := min(piece, stop - at))
            if send(at, count) < count:  # the file was cut meanwhile
                self.close_connection = True
                return
        if fault:
            self._fail(fault.kind)


class ServerProcess:
    """A `FileServer` with these options in a process of its own, which ends with this one."""

    def __init__(self, folder, **options):
        command = [sys.executable, __file__, os.fspath(folder), json.dumps(options)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.url = self.process.stdout.readline().decode().strip()

    @property
    def requests(self):
        return collections.Counter(self._counts()["requests"])

    @property
    def sent(self):
        return collections.Counter(self._counts()["sent"])

    def reset_counts(self):
        self._counts("?reset")

    def close(self):
        with self.process:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()

    def _counts(self, query=""):
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        with contextlib.closing(connection):
            connection.request("GET", _COUNTS + query)
            return json.load(connection.getresponse())


if __name__ == "__main__":
    with FileServer(sys.argv[1], **json.loads(sys.argv[2])) as running:
        print(running.url, flush=True)
        sys.stdin.read()
