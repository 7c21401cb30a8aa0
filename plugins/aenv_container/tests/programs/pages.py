"""Answers each connection with a count that a new tab of Chromium keeps in its storage."""

import queue
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import Request, urlopen

PAGE = b"<script>fetch('/count/' + (localStorage.n = +(localStorage.n || 0) + 1))</script>"
CHROMIUM = """/usr/lib/chromium/chromium --headless --no-sandbox --remote-debugging-port=9222
    --user-data-dir=/tmp/profile --no-first-run --disable-background-networking --disable-sync
    --disable-component-update --disable-quic --proxy-server=127.0.0.1:9 about:blank"""
counts = queue.Queue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(PAGE)
        if self.path.startswith("/count/"):
            counts.put(self.path.removeprefix("/count/"))


def open_tab():
    urlopen(Request("http://127.0.0.1:9222/json/new?http://127.0.0.1:8000/", method="PUT")).close()


threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", 8000), Handler).serve_forever).start()
subprocess.Popen(CHROMIUM.split())
while socket.socket().connect_ex(("127.0.0.1", 9222)):
    time.sleep(0.1)
listener = socket.create_server(("", 7000))
while True:
    with listener.accept()[0] as connection:
        open_tab()
        connection.send(f"{counts.get(timeout=150)}\n".encode())
