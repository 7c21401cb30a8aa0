"""An image whose name has been resolved."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

Log = Callable[[str], None]


class Content(Protocol):
    """Where an image's files come from."""

    async def write_disk(self, destination: Path, log: Log) -> None: ...


@dataclass(frozen=True)
class Image:
    key: str
    """A hex digest. Equal keys give equal disks."""
    env: Mapping[str, str]
    user: str | None
    workdir: str | None
    content: Content = field(repr=False, compare=False)
    entrypoint: Sequence[str] = ()
    shell: Sequence[str] = ()
    has_triggers: bool = False
    """Whether it has ONBUILD instructions."""
    is_built_in: bool = False
