"""Holds what only a memory snapshot can keep, and reports it over HTTP. Runs in a sandbox.

Usage: guest_state.py PORT HEAP_MEGABYTES
"""

import fcntl
import hashlib
import json
import os
import random
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

PAGE = 4096


class State:
    def __init__(self, megabytes):
        self.secret = os.urandom(8).hex()
        self.heap = bytearray(os.urandom(megabytes << 20))
        self.changes = 0
        self.deleted, path = tempfile.mkstemp()
        os.write(self.deleted, self.secret.encode())
        os.unlink(path)
        fcntl.flock(os.open("/tmp/lock", os.O_CREAT | os.O_RDWR), fcntl.LOCK_EX)
        listener = socket.create_server(("127.0.0.1", 0))
        self.near = socket.create_connection(listener.getsockname())
        self.far = listener.accept()[0]
        self.thread = ThreadPoolExecutor(1)

    def change(self):
        """A twentieth of the heap, and a file."""
        pages = len(self.heap) // PAGE
        for page in random.SystemRandom().sample(range(pages), pages // 20):
            self.heap[page * PAGE : (page + 1) * PAGE] = os.urandom(PAGE)
        self.changes += 1
        Path("/tmp/changes").write_text(str(self.changes))
        return self.show()

    def show(self):
        self.near.sendall(b"!")
        with open("/tmp/lock") as other:
            try:
                fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_locked = False
            except BlockingIOError:
                is_locked = True
        file = Path("/tmp/changes")
        return {
            "secret": self.secret,
            "pid": os.getpid(),
            "heap": hashlib.sha256(self.heap).hexdigest(),
            "changes": self.changes,
            "changes on disk": int(file.read_text()) if file.exists() else 0,
            "deleted file": os.pread(self.deleted, 100, 0).decode(),
            "locked": is_locked,
            "loopback": self.thread.submit(self.far.recv, 1).result().decode(),
        }

    def clocks(self):
        return {"wall": time.time(), "monotonic": time.monotonic(), "random": os.urandom(16).hex()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps(getattr(state, self.path[1:])()).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    port, megabytes = map(int, sys.argv[1:])
    state = State(megabytes)
    server = HTTPServer(("", port), Handler)
    Path("/tmp/holding").touch()
    print("ready", flush=True)
    os.dup2(2, 1)  # nobody reads any further
    server.serve_forever()
