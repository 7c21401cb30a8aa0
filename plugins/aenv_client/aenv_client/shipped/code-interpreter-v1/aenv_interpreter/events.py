"""The lines of a reply to `POST /execute`, as the SDKs read them."""

import re
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

Event = dict[str, Any]
Emit = Callable[[Event], Awaitable[None]]

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "application/vnd.aenv.data+json": "data",
    "application/vnd.aenv.chart+json": "chart",
}


def output(stream: str, text: str) -> Event:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def error(name: str, value: str, traceback: str = "") -> Event:
    traceback = _COLOURS.sub("", traceback)
    return {"type": "error", "name": name or "Error", "value": value, "traceback": traceback}


def result(formats: Mapping[str, object], *, is_main: bool) -> Event:
    """`formats` maps MIME types to values."""
    known = {_FIELDS[kind]: value for kind, value in formats.items() if kind in _FIELDS}
    extra = {kind: value for kind, value in formats.items() if kind not in _FIELDS}
    return {"type": "result", "is_main_result": is_main, **known, "extra": extra}


async def discard(event: Event) -> None:
    """The `Emit` for output that has no reader."""
