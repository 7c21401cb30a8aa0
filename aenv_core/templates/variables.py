"""Expands variables in a build step as a Dockerfile does. No shell runs."""

import re
from collections.abc import Mapping

_REFERENCE = re.compile(
    r"\\\$"
    r"|\$(?P<bare>[A-Za-z_]\w*)"
    r"|\$\{(?P<name>[A-Za-z_]\w*)(?:(?P<operator>:?[-+])(?P<word>(?:\$\{\w+\}|[^{}])*))?\}",
    re.ASCII,
)


def expand(text: str, env: Mapping[str, str]) -> str:
    """Knows `$A`, `${A}`, `${A:-default}`, `${A:+other}`, those without the colon, and `\\$`."""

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

    return _REFERENCE.sub(substitute, text)
