"""Docker's quoting and variables, and errors that name a line."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from e2b_dockerfile_utils import ShellLex

from aenv_core.model.errors import AenvError, InvalidRequestError, UnsupportedError

_MAX_EXPANDED = 256 << 20


@contextmanager
def at_line(line: int | None) -> Iterator[None]:
    try:
        yield
    except AenvError as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else InvalidRequestError
        raise kind(f"Dockerfile line {line}: {error}") from error


@dataclass(frozen=True)
class Words:
    escape: str
    variables: Mapping[str, str] | None = None
    """With None, references to variables stay as they are written."""

    def expand(self, text: str, *, keep_quotes: bool = False) -> str:
        longest = max(map(len, (self.variables or {}).values()), default=0)
        if text.count("$") * longest > _MAX_EXPANDED:
            raise InvalidRequestError("it refers to too many variables")
        lexer = ShellLex(
            self.escape,
            skip_process_quotes=keep_quotes,
            env=self.variables,
            skip_unset_env=self.variables is None,
        )
        try:
            return lexer.process_word(text)
        except ValueError as error:
            cause = str(error).removeprefix(f"failed to process {text!r}: ")
            raise InvalidRequestError(f"cannot read {text[:80]!r}: {cause}") from None

    def declare(self, word: str) -> tuple[str, str | None]:
        """The name and the default in one word of an ARG."""
        name, has_default, default = word.partition("=")
        return self.expand(name), self.expand(default) if has_default else None
