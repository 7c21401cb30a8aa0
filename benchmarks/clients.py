"""The two ways to drive a server: plain HTTP on one connection, and the official SDK."""

import base64
import http.client
import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from e2b import Sandbox

from tests.support.server import Server

TEMPLATE = "benchmark"
_LIFETIME = 3600
# In the lab, storing a first snapshot takes minutes.
_TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Created:
    id: str
    token: str
    started_by: str


def _created(reply: dict[str, str]) -> Created:
    return Created(reply["sandboxID"], reply["envdAccessToken"], reply["startedBy"])


class PlainClient:
    sandbox: Created
    """The sandbox that this client's calls go to."""

    def __init__(self, server: Server) -> None:
        self._connection = http.client.HTTPConnection(
            urlsplit(server.url).netloc, timeout=_TIMEOUT_SECONDS
        )
        self._key = {"X-API-Key": server.api_key, "Content-Type": "application/json"}

    def _send(
        self, method: str, path: str, body: bytes | Iterable[bytes] | None, headers: dict[str, str]
    ) -> http.client.HTTPResponse:
        self._connection.request(method, path, body, headers)
        response = self._connection.getresponse()
        if response.status >= 300:
            raise RuntimeError(f"{method} {path}: {response.status} {response.read()!r}")
        return response

    def _call(self, method: str, path: str, **fields: object) -> Any:
        body = json.dumps(fields).encode() if method == "POST" else None
        return json.loads(self._send(method, path, body, self._key).read() or "null")

    @property
    def _envd(self) -> dict[str, str]:
        return {"E2b-Sandbox-Id": self.sandbox.id, "X-Access-Token": self.sandbox.token}

    def create(self, template: str = TEMPLATE, **more: object) -> Created:
        reply = self._call("POST", "/v2/sandboxes", templateID=template, timeout=_LIFETIME, **more)
        self.sandbox = _created(reply)
        return self.sandbox

    def create_from_image(self, image: str) -> None:
        reply = self._call("POST", "/sandboxes-cold", image=image, timeout=_LIFETIME)
        self.sandbox = _created(reply)

    def make_volume(self, name: str) -> None:
        self._call("POST", "/volumes", name=name)

    def check_health(self) -> None:
        self._call("GET", "/health")

    def on(self, sandbox: Created) -> Self:
        self.sandbox = sandbox
        return self

    def run(self, argv: Sequence[str]) -> str:
        """Returns the output once the command has ended."""
        request = json.dumps({"process": {"cmd": argv[0], "args": argv[1:]}, "stdin": False})
        body = struct.pack(">BI", 0, len(request)) + request.encode()
        headers = {**self._envd, "Content-Type": "application/connect+json"}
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
        self._send("POST", f"/files?path={path}", content, self._envd | kind).read()

    def download(self, path: str) -> http.client.HTTPResponse:
        return self._send("GET", f"/files?path={path}", None, self._envd)

    def kill(self) -> None:
        self._call("DELETE", f"/sandboxes/{self.sandbox.id}")

    def get(self, port: int, path: str) -> str:
        """Get a page from a port of the sandbox, through the port proxy."""
        headers = {"E2b-Sandbox-Id": self.sandbox.id, "E2b-Sandbox-Port": str(port)}
        return self._send("GET", path, None, headers).read().decode()

    def pause(self) -> None:
        self._call("POST", f"/sandboxes/{self.sandbox.id}/pause")

    def wait_for(self, tier: str) -> None:
        self._call("POST", f"/aenv/v1/sandboxes/{self.sandbox.id}/wait", tier=tier)

    def connect(self) -> None:
        self._call("POST", f"/v2/sandboxes/{self.sandbox.id}/connect", timeout=_LIFETIME)

    def snapshot(self) -> str:
        return str(self._call("POST", f"/sandboxes/{self.sandbox.id}/snapshots")["snapshotID"])

    def fork(self, count: int) -> list[Created]:
        path = f"/sandboxes/{self.sandbox.id}/fork"
        results = self._call("POST", path, count=count, timeout=_LIFETIME)
        if errors := [result["error"] for result in results if result.get("error")]:
            raise RuntimeError(f"POST {path}: {errors}")
        return [_created(result["sandbox"]) for result in results]

    def rollback(self, snapshot_id: str) -> None:
        self._call("POST", f"/aenv/v1/sandboxes/{self.sandbox.id}/rollback", snapshotID=snapshot_id)

    def delete_template(self, template_id: str) -> None:
        self._call("DELETE", f"/templates/{template_id}")


class SdkClient:
    sandbox: Sandbox

    def __init__(self, server: Server) -> None:
        self._options: dict[str, Any] = server.sdk

    def create(self, template: str = TEMPLATE) -> None:
        self.sandbox = Sandbox.create(template, timeout=_LIFETIME, **self._options)

    def run(self, argv: Sequence[str]) -> str:
        """The SDK runs everything as `bash -l -c SCRIPT`, so `argv` must have that form."""
        return self.sandbox.commands.run(argv[-1]).stdout

    def kill(self) -> None:
        self.sandbox.kill()
