"""Ready-made images, which block storage reads from their registry on demand.

Terms:

- A *plain image* is an OCI image whose layers are tars. The core unpacks it into a disk.
- A *ready-made image* has layers that already hold the blocks of an ext4 disk, as overlaybd's do.
- A *map* is a backend's own description of where each block of that disk lies in the layers.
- A *referrer* is a manifest that names another as its `subject`. A registry can so offer a
  ready-made version of a plain image.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Blob:
    """One layer of an image, as the image's manifest describes it."""

    digest: str
    size: int
    annotations: Mapping[str, str] = field(default_factory=dict)


class Repository(Protocol):
    """One repository of a registry, with the login that is needed to read it."""

    @property
    def registry(self) -> str:
        """The registry's host name."""

    async def read(self, blob: Blob, offset: int, length: int) -> bytes:
        """Read exactly this range of a layer, unverified. Raises AenvError after a few tries."""


class ImageFormat(Protocol):
    """One format of ready-made images. A block storage backend may offer one."""

    @property
    def name(self) -> str:
        """The `StoredFile.format` of the files that stand for images in this format."""

    @property
    def artifact_type(self) -> str:
        """The `artifactType` of a referrer that holds a plain image converted to this format."""

    def recognises(self, layers: Sequence[Blob]) -> bool:
        """Whether the layers are in this format. Raises ImageError for an unsupported variant."""

    async def map(self, layers: Sequence[Blob], repository: Repository) -> bytes:
        """Make the image's map, which the core stores. Raises AenvError for unreadable layers."""


@dataclass(frozen=True)
class MappedImage:
    """A ready-made image that is open for reading: its map, and the repository with its layers."""

    map: bytes
    repository: Repository


@dataclass(frozen=True)
class Unpacked:
    """What `ImageTools.unpack` found out about an image."""

    config: Mapping[str, Any]
    """The image's configuration, as OCI defines it."""
    manifest: Mapping[str, Any] | None
    """The manifest's descriptor, or None unless the image came from the registry in its name."""


class UnpackingSteps(Protocol):
    """A plain image as a few steps, each of which applies some layers to one ext4."""

    @property
    def unpacked(self) -> Unpacked:
        """What `ImageTools.unpack` would return."""

    @property
    def keys(self) -> Sequence[str]:
        """One for each step. Images whose first keys are equal have equal files up to that step."""

    async def apply(self, step: int, disk: Path) -> None:
        """Step 0 writes the sparse file `disk`. Any other changes what the step before it left.

        The host's kernel mounts `disk`, so its bytes must have come from this host's own steps.
        """


class ImageTools(Protocol):
    """Pulls and pushes images for a plugin's command, with this host's image settings and logins.

    Every method raises AenvError if it fails. `log` receives lines of progress.
    """

    async def unpack(self, reference: str, disk: Path, log: Callable[[str], None]) -> Unpacked:
        """Write a plain image to the file `disk`, as a sparse ext4. Needs root."""

    async def steps(self, reference: str, log: Callable[[str], None]) -> UnpackingSteps:
        """`unpack` in steps, whose results a caller may keep by key, and use for other images.

        Downloads no layer, but checks that the image's repository would supply each.
        """

    @property
    def folder(self) -> Path:
        """A folder in the home for what commands keep. The operator may delete it."""

    async def check_target(self, reference: str) -> None:
        """Raise now, before any long work, if an image cannot be pushed as `reference`."""

    async def push(
        self,
        reference: str,
        manifest: Mapping[str, Any],
        blobs: Mapping[str, Path],
        log: Callable[[str], None],
    ) -> str:
        """Push a manifest and its `blobs`, given by digest. Returns the image's name with digest.

        A manifest with a `subject` becomes a referrer in the repository, and moves no tag.
        """
