"""What a request with a `RequestKey` has made."""

from collections.abc import Sequence
from dataclasses import dataclass

from aenv_core.model.errors import AenvError
from aenv_core.model.template import Build


@dataclass(frozen=True)
class Receipt:
    sandboxes: Sequence[str | AenvError] = ()
    """The id of a create's sandbox, or for each child of a fork its id or why it failed."""
    build: Build | None = None
    """A snapshot or a new build, as it was then."""
