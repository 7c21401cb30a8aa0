"""The two ways to drive a server: plain HTTP on one connection, and the official SDK."""

import base64
import http.client
import json
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from e2b import Sandbox

from tests.support.server import Server

TEMPLATE = "benchmark"


class PlainClient:
    def __init__(self, server: Server) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
        self._key = {"X-API-Key": server.api_key, "Content-Type": "application/json"}
        self._sandbox: dict[str, str] = {}

    def _send(
        self, method: str, path: str, body: bytes | Iterable[bytes] | None, headers: dict[str, str]
    ) -> http.client.HTTPResponse:
        self._connection.request(method, path, body, headers)
        response = self._connection.getresponse()
        if response.status >= 300:
            raise RuntimeError(f"{method} {path}: {response.status} {response.read()!r}")
        return response

    def create(self) -> None:
        body = json.dumps({"templateID": TEMPLATE, "timeout": 900}).encode()
        created = json.load(self._send("POST", "/v2/sandboxes", body, self._key))
        self._sandbox = {
            "E2b-Sandbox-Id": created["sandboxID"],
            "X-Access-Token": created["envdAccessToken"],
        }

    def run(self, argv: Sequence[str]) -> str:
        """Returns the output once the command has ended."""
        request = json.dumps({"process": {"cmd": argv[0], "args": argv[1:]}, "stdin": False})
        body = struct.pack(">BI", 0, len(request)) + request.encode()
        headers = {**self._sandbox, "Content-Type": "application/connect+json"}
        stream = self._send("POST", "/process.Process/Start", body, headers).read()
        events: list[dict[str, Any]] = []
        while stream:
            end = 5 + int.from_bytes(stream[1:5])
            events.append(json.loads(stream[5:end]).get("event", {}))
            stream = stream[end:]
        if not any("end" in event and not event["end"].get("exitCode") for event in events):
            raise RuntimeError(f"{argv} failed: {events}")
        output = (event.get("data", {}).get("stdout", "") for event in events)
        return b"".join(map(base64.b64decode, output)).decode()

    def upload(self, path: str, content: Iterable[bytes], size: int) -> None:
        kind = {"Content-Type": "application/octet-stream", "Content-Length": str(size)}
        self._send("POST", f"/files?path={path}", content, self._sandbox | kind).read()

    def download(self, path: str) -> http.client.HTTPResponse:
        return self._send("GET", f"/files?path={path}", None, self._sandbox)

    def kill(self) -> None:
        self._send(
            "DELETE", f"/sandboxes/{self._sandbox['E2b-Sandbox-Id']}", None, self._key
        ).read()


class SdkClient:
    sandbox: Sandbox

    def __init__(self, server: Server) -> None:
        self._options: dict[str, Any] = server.sdk

    def create(self) -> None:
        self.sandbox = Sandbox.create(TEMPLATE, timeout=900, **self._options)

    def run(self, argv: Sequence[str]) -> str:
        """The SDK runs everything as `bash -l -c SCRIPT`, so `argv` must have that form."""
        return self.sandbox.commands.run(argv[-1]).stdout

    def kill(self) -> None:
        self.sandbox.kill()
