"""Images that are made of layers, and how the layers become a disk."""

import hashlib
import json
import posixpath
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from aenv_core.host.programs import SYSTEM_PATH
from aenv_core.images.ext4 import write_ext4
from aenv_core.images.image import Image, ImageContent, Log
from aenv_core.images.manifest import Defaults, Layer
from aenv_core.images.roots import make_empty_root
from aenv_core.images.runs import Run, plan_runs
from aenv_core.images.scratch import ScratchFolders
from aenv_core.images.tarstream import too_large
from aenv_core.images.unpacking import LayerSource, Unpacker
from aenv_core.interfaces.images import Blob
from aenv_core.model.snapshot import Healthcheck
from aenv_core.settings.images import ImageSettings

DISK_FORMAT = 1
"""Part of every image's key. Raise this number if the same layers come to give another disk."""


def check_size(layers: Sequence[Layer | Blob], settings: ImageSettings) -> None:
    if sum(layer.size for layer in layers) > settings.max_size_mb << 20:
        raise too_large()


def make_image(identity: object, defaults: Defaults | None, content: ImageContent) -> Image:
    defaults = defaults or Defaults.model_validate({})
    pairs = (variable.partition("=") for variable in defaults.env or ())
    return Image(
        key=hashlib.sha256(json.dumps(identity).encode()).hexdigest(),
        env={"PATH": SYSTEM_PATH} | {name: text for name, sign, text in pairs if name and sign},
        user=defaults.user or None,
        workdir=posixpath.join("/", defaults.workdir) if defaults.workdir else None,
        content=content,
        entrypoint=_words(defaults.entrypoint),
        cmd=_words(defaults.cmd),
        healthcheck=_healthcheck(defaults),
        shell=tuple(defaults.shell or ()),
        has_triggers=bool(defaults.triggers),
    )


def _words(given: list[str] | str | None) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def _healthcheck(defaults: Defaults) -> Healthcheck | None:
    config = defaults.healthcheck
    if not (config and config.test and config.test[1:]):  # such as ["NONE"]
        return None
    form, *words = config.test
    shell = defaults.shell or ("/bin/sh", "-c") if form == "CMD-SHELL" else ()
    times = config.model_dump(exclude={"test", "retries"})
    options = {name.replace("_", "-"): f"{count}ns" for name, count in times.items()}
    return Healthcheck((*shell, *words), options | {"retries": str(config.retries)})


@dataclass(frozen=True)
class Layers:
    """The `ImageContent` of a plain image."""

    layers: Sequence[Layer]
    source: LayerSource
    scratch: ScratchFolders
    settings: ImageSettings
    origin: str
    """The image's repository, or a word for an image that has none."""

    def image(self, defaults: Defaults | None) -> Image:
        """`origin` is in the key because anyone can write a config that claims a diff id.

        Without `origin`, such a config would be given the cached disk of another's private image.
        """
        check_size(self.layers, self.settings)
        identity = [DISK_FORMAT, self.origin, [layer.diff_id for layer in self.layers]]
        return make_image(identity, defaults, self)

    def runs(self, limit: int) -> list[Run]:
        """The repositories of one registry share runs. See `Unpacker.require`."""
        registry, slash, _ = self.origin.partition("/")
        return plan_runs(self.layers, registry + slash, limit)

    @asynccontextmanager
    async def unpacker(self, log: Log) -> AsyncIterator[Unpacker]:
        async with (
            self.scratch.folder() as blobs,
            self.source.open(log) as fetcher,
            aclosing(Unpacker(fetcher, blobs, self.settings, log)) as unpacker,
        ):
            yield unpacker

    async def write_disk(self, destination: Path, log: Log) -> None:
        """Writes the whole image as one disk."""
        async with self.scratch.folder() as work:
            root = make_empty_root(work / "root")
            if self.layers:
                async with self.unpacker(log) as unpacker:
                    await unpacker.unpack(self.layers, root)
            await write_ext4(root.path, destination)
