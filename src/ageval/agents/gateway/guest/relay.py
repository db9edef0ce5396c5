"""Runs beside the agent: takes HTTP requests on loopback and passes them to the host over stdio.

It prints its port on a line. Then each frame, either way, is a line of JSON and a body of `size` bytes.
"""

from __future__ import annotations

import hmac
import itertools
import json
import os
import queue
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


class Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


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
        """None if it is too large."""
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


def main() -> None:
    server = Server(("127.0.0.1", 0), Handler)
    print(server.server_address[1], flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    while line := sys.stdin.buffer.readline():
        head = json.loads(line)
        waiting.pop(head["id"]).put((head, sys.stdin.buffer.read(head["size"])))


if __name__ == "__main__":
    main()
