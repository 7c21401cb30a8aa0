"""A web server for the proxy's tests. It runs in a sandbox, so it needs only Python itself.

Usage: guest_web.py ADDRESS PORT
"""

import base64
import hashlib
import itertools
import json
import os
import socket
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
MEGABYTE = 1 << 20

ticks = Queue()


class Handler(BaseHTTPRequestHandler):
    """Speaks HTTP/1.0, so a stream that is cut looks finished unless the proxy knows better."""

    def do_GET(self):
        match self.path.split("/")[1:]:
            case ["ws"]:
                self.echo_frames()
            case ["events"]:
                self.start(200, {"Content-Type": "text/event-stream"})
                for number in itertools.count():
                    self.wfile.write(b"data: %d\n\n" % number)
                    ticks.get()
            case ["tick"]:
                ticks.put(None)
                self.start(204)
            case ["redirect"]:
                self.start(302, {"Location": f"http://{self.headers['Host']}/landed"})
            case ["zeros", megabytes]:
                self.start(200)
                for _ in range(int(megabytes)):
                    self.wfile.write(bytes(MEGABYTE))
            case _:
                self.start(200)
                headers = {name.lower(): value for name, value in self.headers.items()}
                self.wfile.write(json.dumps({"path": self.path, "headers": headers}).encode())

    def do_PUT(self):
        digest = hashlib.sha256()
        for _ in range(int(self.headers["Content-Length"]) // MEGABYTE):
            digest.update(self.rfile.read(MEGABYTE))
        self.start(200)
        self.wfile.write(digest.hexdigest().encode())

    def start(self, status, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.end_headers()

    def echo_frames(self):
        key = self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
        # The greeting shares a packet with the handshake.
        self.wfile.write(
            b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n\x81\x05hello" % accept
        )
        while start := self.rfile.read(2):
            short = start[1] & 127
            extended = self.rfile.read({126: 2, 127: 8}.get(short, 0))
            size = int.from_bytes(extended, "big") if extended else short
            mask = (self.rfile.read(4) * (size // 4 + 1))[:size]
            payload = int.from_bytes(self.rfile.read(size), "big") ^ int.from_bytes(mask, "big")
            self.wfile.write(bytes([start[0], short]) + extended + payload.to_bytes(size, "big"))
            if start[0] == 0x88:
                return

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    address, port = sys.argv[1:]
    ThreadingHTTPServer.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = ThreadingHTTPServer((address, int(port)), Handler)
    print("ready", flush=True)
    os.dup2(2, 1)  # nobody reads any further
    server.serve_forever()
