"""Runs beside the agent: takes HTTP requests on the port that `launch.py` hands it, and passes them on over stdio.

It prints `ready`. Then each frame, either way, is a line of JSON and a body of `size` bytes.

Usage: relay.py SOCKET_NAME
"""

from __future__ import annotations

import hmac
import itertools
import json
import os
import queue
import signal
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

KEY = os.environ["AGEVAL_GATEWAY_KEY"].encode()
MAX_BYTES = int(os.environ["AGEVAL_GATEWAY_MAX_BYTES"])

numbers = itertools.count()
waiting: dict[int, queue.SimpleQueue[tuple[dict[str, Any], bytes]]] = {}
writing = threading.Lock()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        try:
            body = self.read_body()
        except ValueError:
            return self.refuse(400, "the length of the body is not a number")
        if body is None:
            return self.refuse(413, f"a request may hold at most {MAX_BYTES >> 20} MiB")
        # Without a container, other programs share this loopback.
        keys = (self.headers.get("x-api-key", ""), self.headers.get("authorization", "").rpartition(" ")[2])
        if not any(hmac.compare_digest(key.encode(), KEY) for key in keys):
            return self.refuse(401, "use the key in OPENAI_API_KEY or ANTHROPIC_API_KEY")
        number = next(numbers)
        answers = waiting[number] = queue.SimpleQueue()
        head = {"id": number, "path": self.path.partition("?")[0][:1000], "size": len(body)}
        with writing:
            sys.stdout.buffer.write(json.dumps(head).encode() + b"\n" + body)
            sys.stdout.buffer.flush()
        answer, content = answers.get()
        return self.answer(answer["status"], answer["type"], content)

    def do_GET(self) -> None:
        self.do_POST()

    def read_body(self) -> bytes | None:
        """Read the request's body. Return None if it is too large."""
        if self.headers.get("transfer-encoding", "").lower() != "chunked":
            size = int(self.headers.get("content-length", 0))
            return self.rfile.read(size) if 0 <= size <= MAX_BYTES else None
        body = bytearray()
        while True:
            size = int(self.rfile.readline(100).partition(b";")[0], 16)
            if not 0 <= size <= MAX_BYTES - len(body):
                return None
            body += self.rfile.read(size + 2)[:-2]
            if not size:
                return bytes(body)

    def refuse(self, status: int, message: str) -> None:
        self.close_connection = True
        error = {"type": "error", "error": {"type": "invalid_request_error", "message": message}}
        self.answer(status, "application/json", json.dumps(error).encode())

    def answer(self, status: int, media_type: str, content: bytes) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(content)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(content)


def serve_handed_ports(launchers: socket.socket) -> None:
    while True:
        with launchers.accept()[0] as launcher:
            descriptors = socket.recv_fds(launcher, 1, 1)[1]
        for descriptor in descriptors:
            server = ThreadingTCPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
            server.daemon_threads = True
            server.socket = socket.socket(fileno=descriptor)
            threading.Thread(target=server.serve_forever, daemon=True).start()


def main() -> None:
    # An agent that ends every Python process to restart a server of its own should not lose its model by it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    launchers = socket.socket(socket.AF_UNIX)
    launchers.bind(sys.argv[1])
    launchers.listen()
    print("ready", flush=True)
    threading.Thread(target=serve_handed_ports, args=(launchers,), daemon=True).start()
    while line := sys.stdin.buffer.readline():
        head = json.loads(line)
        waiting.pop(head["id"]).put((head, sys.stdin.buffer.read(head["size"])))


if __name__ == "__main__":
    main()
