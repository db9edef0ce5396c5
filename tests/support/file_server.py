"""A loopback server of files that misbehaves on request."""

import contextlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class FileServer(ThreadingHTTPServer):
    """Serves `files` by path. Each request first uses up one of `faults`: a status, a handler's method, or a URL."""

    def __init__(self, files=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = files or {}
        self.faults = []
        self.requests = []
        self.released = threading.Event()
        self.barrier = None
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.close_connection = True
        self.server.requests.append(self.headers)
        if self.server.barrier:
            self.server.barrier.wait(timeout=20)
        fault = self.server.faults.pop(0) if self.server.faults else "whole"
        body = self.server.files.get(self.path)
        with contextlib.suppress(ConnectionError):
            if isinstance(fault, int):
                self._head(fault, {"Content-Length": 0, "Retry-After": 7})
            elif "/" in fault:
                self._head(302, {"Content-Length": 0, "Location": fault})
            elif body is None:
                self._head(404, {"Content-Length": 0})
            else:
                getattr(self, fault)(body)

    def _head(self, status, headers):
        self.send_response(status)
        for name, value in {**headers, "Connection": "close"}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def whole(self, body):
        asked = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        if not asked:
            self.no_ranges(body)
        elif (start := int(asked[1])) >= len(body):
            self._head(416, {"Content-Length": 0})
        else:
            span = f"bytes {start}-{len(body) - 1}/{len(body)}"
            self._head(206, {"Content-Length": len(body) - start, "Content-Range": span})
            self.wfile.write(body[start:])

    def no_ranges(self, body):
        self._head(200, {"Content-Length": len(body)})
        self.wfile.write(body)

    def labelled_gzip(self, body):
        self._head(200, {"Content-Length": len(body), "Content-Encoding": "gzip"})
        self.wfile.write(body)

    def cut(self, body):
        self._head(200, {"Content-Length": len(body)})
        self.wfile.write(body[: len(body) // 2])

    def cut_chunked(self, body):
        half = body[: len(body) // 2]
        self._head(200, {"Transfer-Encoding": "chunked"})
        self.wfile.write(b"%x\r\n%b\r\n" % (len(half), half))

    def stall(self, body):
        self.cut(body)
        self.server.released.wait()
