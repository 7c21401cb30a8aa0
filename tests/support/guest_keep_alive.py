"""An HTTP/1.1 server for a sandbox, which answers with the number of the request's connection.

Usage: guest_keep_alive.py ADDRESS PORT one-thread|threads
"""

import itertools
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer, ThreadingHTTPServer

numbers = itertools.count()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def setup(self):
        super().setup()
        self.number = b"%d" % next(numbers)

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", str(len(self.number)))
        self.end_headers()
        self.wfile.write(self.number)

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    address, port, kind = sys.argv[1:]
    server = (ThreadingHTTPServer if kind == "threads" else HTTPServer)(
        (address, int(port)), Handler
    )
    print("ready", flush=True)
    os.dup2(2, 1)  # nobody reads any further
    server.serve_forever()
