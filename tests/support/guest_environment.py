"""An environment server on port 8000: `/health`, and a WebSocket that carries a task's steps.

It runs in a sandbox, so it needs only Python itself, and imports little since thousands start.
"""

import binascii
import hashlib
import json
import os
import socket
import subprocess
import threading

GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
TEXT, CLOSE, PING, PONG = 1, 8, 9, 10
FOLDER = "/tmp/task"


class Session:
    def __init__(self, connection):
        self.connection = connection
        self.reader = connection.makefile("rb")
        self.sending = threading.Lock()
        self.answer = None

    def serve(self):
        with self.connection, self.reader:
            key = None
            while line := self.reader.readline().strip():
                name, _, value = line.partition(b":")
                if name.lower() == b"sec-websocket-key":
                    key = value.strip()
            if key:
                self.converse(key)
            else:
                self.connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    def converse(self, key):
        accept = binascii.b2a_base64(hashlib.sha1(key + GUID).digest(), newline=False)
        self.connection.sendall(
            b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
            b"Sec-WebSocket-Accept: %s\r\n\r\n" % accept
        )
        while start := self.reader.read(2):
            kind, size = start[0] & 15, start[1] & 127
            if size > 125:
                size = int.from_bytes(self.reader.read(2 if size == 126 else 8), "big")
            mask = self.reader.read(4)
            payload = bytes(byte ^ mask[at % 4] for at, byte in enumerate(self.reader.read(size)))
            if kind == TEXT:  # in a thread, so that pings are answered meanwhile
                threading.Thread(target=self.reply, args=[json.loads(payload)]).start()
            elif kind == PING:
                self.send(PONG, payload)
            elif kind == CLOSE:
                self.send(CLOSE, payload)
                return

    def send(self, kind, payload):
        size = len(payload)
        length = bytes([size]) if size < 126 else b"\x7e" + size.to_bytes(2, "big")
        with self.sending:
            self.connection.sendall(bytes([128 | kind]) + length + payload)

    def reply(self, request):
        result = getattr(self, request.pop("type"))(**request)
        self.send(TEXT, json.dumps(result).encode())

    def reset(self, word):
        """The task: put the word from `question`, in capitals, into `answer`."""
        os.makedirs(FOLDER)
        with open(f"{FOLDER}/question", "w") as file:
            file.write(word)
        self.answer = word.upper()
        return "ready"

    def step(self, command):
        done = subprocess.run(command, shell=True, cwd=FOLDER, capture_output=True, text=True)
        return (done.stdout + done.stderr).strip()

    def evaluate(self):
        return int(self.step("cat answer") == self.answer)


if __name__ == "__main__":
    listener = socket.create_server(("", 8000))
    while True:
        threading.Thread(target=Session(listener.accept()[0]).serve).start()
