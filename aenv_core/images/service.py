"""What the rest of the core asks of images."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network
from pathlib import Path

from aenv_core.host.programs import find_program
from aenv_core.images import debian
from aenv_core.images.base import BASE_IMAGE, BaseImage
from aenv_core.images.credentials import read_docker_config
from aenv_core.images.failures import as_image_error, attempting
from aenv_core.images.image import Image, Log
from aenv_core.images.imported import ImportedImages
from aenv_core.images.layered import Layers
from aenv_core.images.login_cipher import LoginCipher
from aenv_core.images.manifest import Layer
from aenv_core.images.manifest_cache import ManifestCache
from aenv_core.images.ready_made import ReadyMadeImages
from aenv_core.images.reference import Reference, parse_reference, rewrite
from aenv_core.images.registry import RemoteImage
from aenv_core.images.transport import AllowedHosts
from aenv_core.images.unpacking import LayerSource
from aenv_core.interfaces.images import ImageFormat
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import ImageError
from aenv_core.model.node import Finding
from aenv_core.model.recipe import RegistryLogin
from aenv_core.settings.images import ImageSettings

PROGRAM_PACKAGES = {"mke2fs": "e2fsprogs", "debugfs": "e2fsprogs", "setpriv": "util-linux"}


class Images:
    """Finds images by name, and writes their disks.

    `served` is the format of ready-made images that block storage reads, if there is one.
    `secret` encrypts the logins that such images keep. Without it, they take no build's login.
    """

    def __init__(
        self,
        settings: ImageSettings,
        host: Host,
        allowed_private: Sequence[IPv4Network | IPv6Network],
        served: ImageFormat | None = None,
        *,
        needs_trust: bool = True,
        secret: bytes | None = None,
    ) -> None:
        self._settings = settings
        self._base = BaseImage(host.cache, settings.debian_mirror)
        self._imported = ImportedImages(host.home, settings)
        self._allowed_hosts = AllowedHosts(settings, allowed_private)
        self.folder = host.home / "images"
        self._manifests = ManifestCache(self.folder / "manifests")
        self.scratch = self._imported.scratch
        self.ready_made: ReadyMadeImages | None = None
        if served:
            cipher = LoginCipher(secret) if secret else None
            self.ready_made = ReadyMadeImages(
                served, needs_trust, settings, self._allowed_hosts, host.home, cipher
            )

    async def clear_old_folders(self) -> None:
        with as_image_error("clear old working folders"):
            await self.scratch.sweep()

    async def resolve(self, reference: str, login: RegistryLogin | None, log: Log) -> Image:
        """Fetches no layer. A registry is asked every time, with this caller's login."""
        if reference == "scratch":
            return self._layers([], self._imported, "scratch").image(None)
        named = parse_reference(reference)
        with attempting(f"get the image {reference}"):
            if image := await self._resolve_local(named, log):
                return image
            target = rewrite(named, self._settings.rewrites)
            if target != named:
                log(f"Using {target} for {named}")
                if image := await self._resolve_local(target, log):
                    return image
            if login and target.registry != named.registry:
                log(f"The login for {named.registry} is not sent to {target.registry}")
                login = None
            return await self._resolve_remote(target, login, log)

    async def write_disk(self, image: Image, destination: Path, log: Log) -> None:
        """Writes an ext4, or a ready-made image's map. On failure the caller removes the file."""
        with as_image_error("write the image's disk"):
            await image.content.write_disk(destination, log)

    async def _resolve_local(self, reference: Reference, log: Log) -> Image | None:
        if reference.name == BASE_IMAGE:
            if reference != parse_reference(BASE_IMAGE):
                raise ImageError(f"{BASE_IMAGE} is built in, and takes no tag or digest")
            return await self._base.resolve(log)
        if record := await asyncio.to_thread(self._imported.find, reference):
            log(f"Using the imported image {record.name}")
            image = self._layers(record.layers, self._imported, "imported").image(record.defaults)
            has_cmd = not record.defaults or "cmd" in record.defaults.model_fields_set
            return image if has_cmd else replace(image, cmd=None)
        return None

    async def _resolve_remote(
        self, reference: Reference, login: RegistryLogin | None, log: Log
    ) -> Image:
        log(f"Looking up {reference}")
        remote, ready_made = self.remote(reference, login), self.ready_made
        async with remote.open(log) as client:
            found = await client.describe()
            if ready_made and (image := await ready_made.find(remote, client, found, log)):
                return image
        found.manifest.require_plain()
        image = self._layers(found.layers, remote, reference.name).image(found.config.config)
        return replace(image, description=found)

    def remote(self, reference: Reference, login: RegistryLogin | None) -> RemoteImage:
        return RemoteImage(reference, login, self._settings, self._allowed_hosts, self._manifests)

    def _layers(self, layers: Sequence[Layer], source: LayerSource, origin: str) -> Layers:
        return Layers(layers, source, self._imported.scratch, self._settings, origin)


def probe_images(settings: ImageSettings, host: Host) -> list[Finding]:
    findings = [
        Finding("failure", f"{program} is not installed", f"run `apt install {package}`")
        for program, package in PROGRAM_PACKAGES.items()
        if find_program(program) is None
    ]
    if settings.docker_config:
        try:
            read_docker_config(settings.docker_config)
        except ImageError as error:
            findings.append(
                Finding("failure", str(error), "mend it, or unset images.docker_config")
            )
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
    with as_image_error("build the base image"):
        asyncio.run(BaseImage(host.cache, settings.debian_mirror).resolve(say))
