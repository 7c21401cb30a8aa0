"""Firecracker's HTTP API. All calls block."""

import http.client
import json
import re
import socket
from typing import Any

from aenv_firecracker.requests import Request

_MAX_REPLY = 1 << 16
_OS_ERROR = re.compile(r"os error (\d{1,3})|code: (\d{1,3})")


def send(connection: socket.socket, *requests: Request) -> Any:
    """Return the last request's reply, and close. Raises OSError, with Firecracker's errno."""
    with connection:
        try:
            return [_exchange(connection, request) for request in requests][-1]
        except (http.client.HTTPException, ValueError, RecursionError) as error:
            raise ConnectionError(f"Firecracker's reply is broken: {error!r}") from error


def _exchange(connection: socket.socket, request: Request) -> Any:
    body = json.dumps(request.body).encode() if request.body else b""
    head = f"{request.method} {request.path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)  # in one piece, so that Firecracker wakes once
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        content = response.read(_MAX_REPLY)
    if response.status < 300:
        return json.loads(content) if content else None
    fault = " ".join(content.decode(errors="replace").split())
    number = _OS_ERROR.search(fault)
    message = f"Firecracker refused {request.method} {request.path}: {fault[:500]}"
    raise OSError(int(number[1] or number[2]), message) if number else OSError(message)
