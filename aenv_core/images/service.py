"""What the rest of the core asks of images."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

from aenv_core.images import debian
from aenv_core.images.base import BASE_IMAGE, BaseImage
from aenv_core.images.failures import explained
from aenv_core.images.image import Image, Log
from aenv_core.images.programs import find_program
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import ImageError
from aenv_core.model.node import Finding
from aenv_core.model.template import RegistryLogin
from aenv_core.settings.images import ImageSettings

PROGRAM_PACKAGES = {"mke2fs": "e2fsprogs", "debugfs": "e2fsprogs", "setpriv": "util-linux"}


class Images:
    def __init__(self, base: BaseImage) -> None:
        self._base = base

    async def resolve(self, reference: str, login: RegistryLogin | None, log: Log) -> Image:
        if reference != BASE_IMAGE:
            raise ImageError(f"only {BASE_IMAGE} is available")
        with explained("build the base image"):
            return await self._base.resolve(log)

    async def write_disk(self, image: Image, destination: Path, log: Log) -> None:
        with explained("write the image's disk"):
            await image.content.write_disk(destination, log)


@asynccontextmanager
async def open_images(
    settings: ImageSettings, host: Host, allowed_private: Sequence[IPv4Network | IPv6Network]
) -> AsyncIterator[Images]:
    yield Images(BaseImage(host.cache, settings.debian_mirror))


def probe_images(settings: ImageSettings, host: Host) -> list[Finding]:
    findings = [
        Finding("failure", f"{program} is not installed", f"run `apt install {package}`")
        for program, package in PROGRAM_PACKAGES.items()
        if find_program(program) is None
    ]
    if BaseImage(host.cache, settings.debian_mirror).is_built():
        findings.append(Finding("ok", "the base image is built"))
    elif missing := debian.missing_packages():
        cure = f"run `apt install {' '.join(missing)}`, then `aenv setup`"
        findings.append(Finding("warning", "the base image cannot be built", cure))
    else:
        cure = "run `aenv setup`, or the first start will build it"
        findings.append(Finding("warning", "the base image is not built yet", cure))
    return findings


def setup_images(settings: ImageSettings, host: Host, say: Log) -> None:
    with explained("build the base image"):
        asyncio.run(BaseImage(host.cache, settings.debian_mirror).resolve(say))
