"""Expands variables in a build step as a Dockerfile does. No shell runs."""

import re
from collections.abc import Mapping

from aenv_core.model.errors import InvalidRequestError

# No variable, path or name may be longer.
_MAX_LENGTH = 128 << 10

_REFERENCE = re.compile(
    r"\\\$"
    r"|\$(?P<bare>[A-Za-z_]\w*)"
    r"|\$\{(?P<name>[A-Za-z_]\w*)(?:(?P<operator>:?[-+])(?P<word>(?:\$\{\w+\}|[^{}])*))?\}",
    re.ASCII,
)


def expand(text: str, env: Mapping[str, str]) -> str:
    """Knows `$A`, `${A}`, `${A:-default}`, `${A:+other}`, those without the colon, and `\\$`."""
    added = 0

    def counted(match: re.Match[str]) -> str:
        nonlocal added
        added += len(value := substitute(match))
        _check_length(added, text)
        return value

    def substitute(match: re.Match[str]) -> str:
        name, operator = match["bare"] or match["name"], match["operator"]
        if not name:
            return "$"
        value = env.get(name, "")
        if not operator:
            return value
        is_set = bool(value) if operator.startswith(":") else name in env
        if operator.endswith("-"):
            return value if is_set else expand(match["word"], env)
        return expand(match["word"], env) if is_set else ""

    _check_length(len(text), text)
    return _REFERENCE.sub(counted, text)


def _check_length(length: int, text: str) -> None:
    if length > _MAX_LENGTH:
        raise InvalidRequestError(
            f"{text[:80]!r} exceeds {_MAX_LENGTH >> 10} KiB with its variables expanded"
        )
