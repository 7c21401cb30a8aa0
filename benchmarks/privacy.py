"""Removes what would name a host or a user, or give access, from text that goes into a report."""

import os
import pwd
import re
import socket
from contextlib import suppress
from pathlib import Path

_SECRET_NAME = re.compile("key|secret|token|password|credential", re.IGNORECASE)
_SHORTEST_SECRET = 6
_PATTERNS = {
    "(URL)": r"\b[a-z][a-z0-9+]*://[^\s'\"]+",
    # The routes of aenv's API stay, since they say which call failed.
    "(path)": r"(?<![\w)])/(?!(?:v\d|aenv/v\d|sandboxes|templates)/)[^\s'\"/]+/[^\s'\",:)]*",
    "(address)": r"[\w.+-]+@[\w.-]+|\b\d+(?:\.\d+){3}\b|\b(?:[0-9a-f]{1,4}:+){2,}[0-9a-f]{1,4}\b",
    "(host)": r"\b[a-z][\w-]*(?:\.[a-z0-9][\w-]*)*\.[a-z]{2,}\b",
    "(token)": r"\b(?=[\w-]*\d)[\w-]{20,}",
}


def _own_names() -> set[str]:
    names = {host := socket.gethostname(), host.partition(".")[0]}
    names |= {os.environ.get(variable, "") for variable in ("SUDO_USER", "USER", "LOGNAME")}
    with suppress(KeyError):
        names.add(pwd.getpwuid(Path(__file__).stat().st_uid).pw_name)
    return names - {"", "root"}


def without_names(text: str) -> str:
    """`text` without the names of this host and of its user."""
    for name in sorted(_own_names(), key=len, reverse=True):
        text = re.sub(rf"(?i)(?<![a-z0-9]){re.escape(name)}(?![a-z0-9])", "(name)", text)
    return text


def scrubbed(text: str) -> str:
    """For text that anything may have written, such as an error's. In doubt, a word goes."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "(secret)")
    for replacement, pattern in _PATTERNS.items():
        text = re.sub(pattern, replacement, text)
    return without_names(text)
