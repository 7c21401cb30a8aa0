"""Docker's quoting and variables, and errors that name a line."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from e2b_dockerfile_utils import ShellLex

from aenv_core.model.errors import AenvError, InvalidRequestError, UnsupportedError

# What one word could come to at worst, and what variables may really add to a Dockerfile.
_MAX_EXPANDED, _MAX_ADDED = 32 << 20, 2 << 20
# A pattern is matched by trial, and nothing else in the server runs meanwhile.
_MAX_TRIALS = 50_000_000
_WITH_PATTERN = re.compile(r"""\$\{(\w+)([#%/])(?=((?:\\.|"[^"]*"|'[^']*'|\$\{\w+\}|[^}])*))""")
_REFERENCE = re.compile(r"\$\{?(\w+)")


@contextmanager
def at_line(line: int | None) -> Iterator[None]:
    try:
        yield
    except AenvError as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else InvalidRequestError
        raise kind(f"Dockerfile line {line}: {error}") from error


class Growth:
    """Counts what variables add to the words of one Dockerfile, and the work of their patterns."""

    def __init__(self) -> None:
        self._added = self._trials = 0

    def add_trials(self, count: int) -> None:
        self._trials += count
        if self._trials > _MAX_TRIALS:
            raise InvalidRequestError("its patterns have too many * for variables this long")

    def add(self, count: int) -> None:
        self._added += max(count, 0)
        if self._added > _MAX_ADDED:
            raise InvalidRequestError(
                f"variables add over {_MAX_ADDED >> 20} MiB to the Dockerfile"
            )


@dataclass(frozen=True)
class Words:
    escape: str
    variables: Mapping[str, str] | None = None
    """With None, references to variables stay as they are written."""
    growth: Growth = field(default_factory=Growth)

    def expand(self, text: str, *, keep_quotes: bool = False) -> str:
        values = self.variables.values() if self.variables and "$" in text else ()
        if text.count("$") * max(map(len, values), default=0) > _MAX_EXPANDED:
            raise InvalidRequestError("it refers to too many variables")
        if self.variables:
            self._count_trials(text, self.variables)
        lexer = ShellLex(
            self.escape,
            skip_process_quotes=keep_quotes,
            env=self.variables,
            skip_unset_env=self.variables is None,
        )
        try:
            word = lexer.process_word(text)
        except ValueError as error:
            cause = str(error).removeprefix(f"failed to process {text!r}: ")
            raise InvalidRequestError(f"cannot read {text[:80]!r}: {cause}") from None
        self.growth.add(len(word) - len(text))
        return word

    def _count_trials(self, text: str, variables: Mapping[str, str]) -> None:
        """The most ways in which the stars of each `${NAME#PATTERN}` can share out the value."""
        for match in _WITH_PATTERN.finditer(text):
            name, operator, written = match.groups()
            parts = [written, *(variables.get(each, "") for each in _REFERENCE.findall(written))]
            stars = sum(part.count("*") for part in parts) + (operator == "/")
            length = len(variables.get(name, ""))
            self.growth.add_trials(
                100 * len(written) + math.comb(length + stars, min(stars, length, 32))
            )

    def declare(self, word: str) -> tuple[str, str | None]:
        """The name and the default in one word of an ARG."""
        name, has_default, default = word.partition("=")
        return self.expand(name), self.expand(default) if has_default else None
