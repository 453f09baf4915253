"""A loopback HTTP proxy that delays and counts requests. Bytes pass unchanged, so signatures hold."""

import re
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from common import LOOPBACK

CHUNK = 2**20


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, upstream_port: int, delay_seconds: float) -> None:
        super().__init__((LOOPBACK, 0), Connection)
        self.upstream_port, self.delay_seconds = upstream_port, delay_seconds
        self.port = self.server_address[1]
        self.requests: list[bytes] = []  # the first line of each


class Connection(socketserver.StreamRequestHandler):
    server: Proxy
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with socket.create_connection((LOOPBACK, self.server.upstream_port)) as upstream, suppress(OSError):
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.relay_answers, args=[upstream], daemon=True).start()
            while head := self.read_head():
                self.server.requests.append(head.splitlines()[0])
                time.sleep(self.server.delay_seconds)
                upstream.sendall(head)
                # S3 requires a length on every body.
                length = re.search(rb"(?im)^content-length: *(\d+)", head)
                left = int(length[1]) if length else 0
                while left and (chunk := self.rfile.read(min(left, CHUNK))):
                    upstream.sendall(chunk)
                    left -= len(chunk)
            upstream.shutdown(socket.SHUT_RDWR)

    def read_head(self) -> bytes:
        head = b""
        for line in self.rfile:
            head += line
            if line == b"\r\n":
                return head
        return b""

    def relay_answers(self, upstream: socket.socket) -> None:
        with suppress(OSError):
            while chunk := upstream.recv(CHUNK):
                self.connection.sendall(chunk)
            self.connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def delaying(upstream_port: int, delay_seconds: float) -> Iterator[Proxy]:
    with Proxy(upstream_port, delay_seconds) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
