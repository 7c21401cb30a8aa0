"""Calls to a server without the SDK, for what the SDK cannot send or does not show."""

import json
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import httpx
from e2b import Sandbox

STREAM = {"content-type": "application/connect+json"}


def envd_client(sandbox: Sandbox) -> httpx.Client:
    headers = {"e2b-sandbox-id": sandbox.sandbox_id, "x-access-token": sandbox._envd_access_token}
    return httpx.Client(base_url=sandbox.envd_api_url, headers=headers, timeout=60)


def frame(message: object) -> bytes:
    payload = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(payload)) + payload


def unframe(chunks: Iterable[bytes]) -> Iterator[Any]:
    """Each message, and last the stream's trailer."""
    buffer = b""
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= (end := 5 + int.from_bytes(buffer[1:5])):
            yield json.loads(buffer[5:end])
            buffer = buffer[end:]


def stream(client: httpx.Client, method: str, message: object, **headers: str) -> Iterator[Any]:
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    with client.stream("POST", method, content=frame(message), headers=STREAM | named) as response:
        assert response.status_code == 200
        yield from unframe(response.iter_bytes())


def wait_until(condition: Callable[[], object], seconds: float = 30) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)


def status_kb(status: str, field: str) -> int:
    """A figure from the text of /proc/PID/status."""
    return int(status.partition(f"{field}:")[2].split()[0])
