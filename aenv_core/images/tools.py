"""The `ImageTools` of plugins' commands."""

import json
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from aenv_core.images.failures import attempting
from aenv_core.images.image import Image, Log
from aenv_core.images.manifest import MANIFEST_TYPES, host_architecture
from aenv_core.images.push import check_access, push
from aenv_core.images.reference import Reference, parse_reference
from aenv_core.images.registry import RegistryClient
from aenv_core.images.service import Images
from aenv_core.images.steps import ImageSteps
from aenv_core.interfaces.images import Unpacked
from aenv_core.model.errors import ImageError

logger = logging.getLogger(__name__)


class PluginImageTools:
    def __init__(self, images: Images) -> None:
        self._images = images
        self.folder = images.folder / "converted"

    async def unpack(self, reference: str, disk: Path, log: Log) -> Unpacked:
        image = await self._images.resolve(reference, None, log)
        await self._images.write_disk(image, disk, log)
        return _unpacked(image, reference)

    async def steps(self, reference: str, log: Log) -> ImageSteps:
        image = await self._images.resolve(reference, None, log)
        steps = ImageSteps(_unpacked(image, reference), image, log)
        await steps.require()
        return steps

    async def check_target(self, reference: str) -> None:
        async with self._pushing(_tagged(reference), logger.debug) as client:
            await check_access(client)

    async def push(
        self, reference: str, manifest: Mapping[str, Any], blobs: Mapping[str, Path], log: Log
    ) -> str:
        named = parse_reference(reference) if "subject" in manifest else _tagged(reference)
        async with self._pushing(named, log) as client:
            return f"{named.name}@{await push(client, named.tag or '', manifest, blobs, log)}"

    @asynccontextmanager
    async def _pushing(self, named: Reference, log: Log) -> AsyncIterator[RegistryClient]:
        with attempting(f"push to {named.name}"):
            async with self._images.remote(named, None).open(log, "pull,push") as client:
                yield client


def _unpacked(image: Image, reference: str) -> Unpacked:
    if not (found := image.description):
        return Unpacked(_config_of(image), None)
    descriptor = {
        "mediaType": json.loads(found.manifest_data).get("mediaType", MANIFEST_TYPES[1]),
        "digest": found.digest,
        "size": len(found.manifest_data),
    }
    is_as_named = found.repository == parse_reference(reference).name
    return Unpacked(json.loads(found.config_data), descriptor if is_as_named else None)


def _tagged(reference: str) -> Reference:
    if (named := parse_reference(reference)).digest:
        raise ImageError(f"cannot push to {reference}: name a tag, and no digest")
    return named


def _config_of(image: Image) -> dict[str, Any]:
    """As much of an image's config as the home keeps."""
    defaults = {
        "Env": [f"{name}={value}" for name, value in image.env.items()],
        "User": image.user,
        "WorkingDir": image.workdir,
        "Entrypoint": list(image.entrypoint),
        "Cmd": list(image.cmd or ()),
        "Shell": list(image.shell),
    }
    kept = {name: value for name, value in defaults.items() if value}
    return {"os": "linux", "architecture": host_architecture(), "config": kept}
