"""Ready-made block images: those that block storage reads from their registry, on demand."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Blob:
    """A layer, as its manifest describes it."""

    digest: str
    size: int
    annotations: Mapping[str, str] = field(default_factory=dict)


class Repository(Protocol):
    """One repository of a registry, with the right to read it."""

    @property
    def registry(self) -> str: ...

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        """Exactly that range, unverified. Retries within bounds, then raises AenvError."""


class ImageFormat(Protocol):
    @property
    def name(self) -> str:
        """The format of the stored files that stand for such images."""

    @property
    def artifact_type(self) -> str:
        """Of a referrer that is a plain image in this format."""

    def recognises(self, layers: Sequence[Blob]) -> bool:
        """Raises ImageError for a variant that cannot be served."""

    async def map(self, layers: Sequence[Blob], repository: Repository) -> bytes:
        """All that it takes to find any block of the image's ext4. Raises AenvError."""


@dataclass(frozen=True)
class MappedImage:
    map: bytes
    repository: Repository


@dataclass(frozen=True)
class Unpacked:
    config: Mapping[str, Any]
    """The image's, as OCI defines it."""
    manifest: Mapping[str, Any] | None
    """Its descriptor, if it came from the registry that its name says."""


class ImageTools(Protocol):
    """For commands. They use this host's image settings and logins, and raise AenvError."""

    async def unpack(self, reference: str, disk: Path, log: Callable[[str], None]) -> Unpacked:
        """Write a plain image as a sparse ext4. Needs root."""

    async def check_target(self, reference: str) -> None:
        """Fail now if an image cannot be pushed under that name."""

    async def push(
        self,
        reference: str,
        manifest: Mapping[str, Any],
        blobs: Mapping[str, Path],
        log: Callable[[str], None],
    ) -> str:
        """`blobs` are by digest. Gives the new image's name, with its digest.

        A manifest with a `subject` becomes a referrer in that repository, and moves no tag.
        """
