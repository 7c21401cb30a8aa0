"""Fetches manifests and blobs from a registry: verified, bounded and retried."""

import asyncio
import os
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeVar

import httpx

from aenv_core.host.retries import backoff, retry
from aenv_core.host.tasks import to_completion
from aenv_core.images import manifest
from aenv_core.images.credentials import find_login
from aenv_core.images.digests import DigestVerifier, short, verified
from aenv_core.images.failures import one_line
from aenv_core.images.image import Log
from aenv_core.images.manifest import ImageDescription, Layer
from aenv_core.images.manifest_cache import ManifestCache
from aenv_core.images.reference import DOCKER_HUB, DOCKER_HUB_API, Reference
from aenv_core.images.session import AbsentError, BusyError, RegistrySession, read_body
from aenv_core.images.tarstream import CHUNK_BYTES
from aenv_core.images.transport import AllowedHosts, CheckedTransport
from aenv_core.interfaces.images import Blob
from aenv_core.model.errors import CorruptDataError, ImageError
from aenv_core.model.recipe import RegistryLogin
from aenv_core.settings.images import DIGEST, ImageSettings

T = TypeVar("T")

FIRST_DELAY_SECONDS = 0.5
MAX_DELAY_SECONDS = 30
_ACCEPT_MANIFESTS = {"Accept": ", ".join(manifest.MANIFEST_TYPES)}


def _tls_context() -> ssl.SSLContext:
    """Reading the trust store takes longer than a near registry's answers, so it is kept."""
    paths = ssl.get_default_verify_paths()
    changed_at = (os.stat(path).st_ctime_ns for path in (paths.cafile, paths.capath) if path)
    return _context_of(paths, *changed_at)


@lru_cache(maxsize=1)
def _context_of(*trust_store: object) -> ssl.SSLContext:
    return ssl.create_default_context()


@dataclass(frozen=True)
class RemoteImage:
    """An image in a registry, with the login and the settings for reaching it."""

    reference: Reference
    login: RegistryLogin | None
    settings: ImageSettings = field(repr=False)
    allowed_hosts: AllowedHosts = field(repr=False)
    manifests: ManifestCache | None = field(default=None, repr=False)

    @asynccontextmanager
    async def open(self, log: Log, actions: str = "pull") -> AsyncIterator["RegistryClient"]:
        """Each client authenticates anew, so no caller can use another caller's token."""
        registry = self.reference.registry
        host = DOCKER_HUB_API if registry == DOCKER_HUB else registry
        tls = await asyncio.to_thread(_tls_context)
        transport = CheckedTransport(self.allowed_hosts, tls, self.settings.timeout_seconds)
        try:
            base_url = f"{self.allowed_hosts.scheme(registry)}://{host}"
            repository = self.reference.repository
            session = RegistrySession(transport, base_url, repository, self._find_login, actions)
            yield RegistryClient(session, self, log)
        finally:
            await to_completion(transport.aclose())

    async def _find_login(self) -> RegistryLogin | None:
        return self.login or await find_login(self.settings, self.reference.registry)


class RegistryClient:
    """Reads one repository."""

    def __init__(self, session: RegistrySession, remote: RemoteImage, log: Log) -> None:
        self.session = session
        self._remote = remote
        self._log = log

    async def describe(self, digest: str | None = None) -> ImageDescription:
        version = digest or self._remote.reference.digest or self._remote.reference.tag
        assert version
        for _ in range(manifest.MAX_INDEX_DEPTH + 1):
            data = await self.read_manifest(version, "the manifest")
            found = manifest.parse_manifest(data)
            if isinstance(found, manifest.ImageManifest):
                break
            version = found.choose().digest
        else:
            raise manifest.too_deep()
        config = await self.read(f"blobs/{found.config.digest}", "the config")
        parsed = manifest.parse_config(config, len(found.blobs))
        return ImageDescription(self._remote.reference.name, found, parsed, data, config)

    async def read(self, path: str, subject: str) -> bytes:
        return await self.retry(partial(self._read, path, subject))

    async def read_manifest(self, version: str, subject: str) -> bytes:
        """The registry is always asked, but sends only a manifest that it has not sent before."""
        cache, name = self._remote.manifests, self._remote.reference.name
        path = f"manifests/{version}"
        if not cache:
            return await self.read(path, subject)
        async with cache.first_lookup_alone(name, version):
            if await asyncio.to_thread(cache.has_any, name):
                digest = await self._ask_digest(version)
                if digest and (data := await asyncio.to_thread(cache.find, name, digest)):
                    return data
            data = await self.read(path, subject)
            await asyncio.to_thread(cache.keep, name, data)
            return data

    async def _ask_digest(self, version: str) -> str | None:
        """Asks by HEAD. None if the registry does not tell: a GET then works, or says why not."""
        url = self.session.url(f"manifests/{version}")

        async def ask() -> str:
            try:
                async with self.session.request(url, _ACCEPT_MANIFESTS, "HEAD") as response:
                    await read_body(response, 0, "the answer to a HEAD")  # frees the connection
            except (AbsentError, BusyError):
                raise
            except ImageError:
                return ""
            return str(response.headers.get("Docker-Content-Digest", ""))

        claimed = await self.retry(ask)
        digest = version if claimed and re.fullmatch(DIGEST, version) else claimed
        return digest if re.fullmatch(DIGEST, digest) else None

    async def fetch(self, layer: Layer, destination: Path) -> None:
        with destination.open("wb") as file:
            await self.download(Blob(layer.digest, layer.size), file)
        self._log(f"Downloaded layer {short(layer.digest)} ({layer.size / (1 << 20):.1f} MiB)")

    async def require(self, layer: Layer) -> None:
        """Raises unless the repository gives this login the layer. Does not download it."""
        url = self.session.url(f"blobs/{layer.digest}")

        async def ask() -> None:
            try:
                async with self.session.request(url, {}, "HEAD") as response:
                    await read_body(response, 0, "the answer to a HEAD")  # frees the connection
            except (AbsentError, BusyError):
                raise
            except ImageError:  # as from a redirect's target that is signed for GET alone
                async with self.session.request(url, {"Range": "bytes=0-0"}):
                    pass

        await self.retry(ask)

    async def download(self, blob: Blob, file: BinaryIO) -> None:
        await self.retry(partial(self._download, _Download(blob, file)))

    async def _read(self, path: str, subject: str) -> bytes:
        accept = {"Accept": "*/*"} if path.startswith("blobs/") else _ACCEPT_MANIFESTS
        async with self.session.request(self.session.url(path), accept) as response:
            data = await read_body(response, manifest.MAX_DOCUMENT_BYTES, subject)
        if re.fullmatch(DIGEST, wanted := path.partition("/")[2]):
            return verified(data, wanted, subject)
        if re.fullmatch(DIGEST, claimed := response.headers.get("Docker-Content-Digest", "")):
            manifest.parse_manifest(data)  # Schema 1 is hashed differently: refuse it by name.
            return verified(data, claimed, subject)
        return data

    async def _download(self, download: "_Download") -> None:
        """Goes on from where a broken attempt stopped, if the registry can."""
        if download.is_finished:
            download.restart()
        headers = {"Range": f"bytes={download.size}-"} if download.size else {}
        url = self.session.url(f"blobs/{download.layer.digest}")
        async with self.session.request(url, headers) as response:
            if not response.headers.get("Content-Range", "").startswith(f"bytes {download.size}-"):
                download.restart()
            async for chunk in response.aiter_raw(CHUNK_BYTES):
                await to_completion(asyncio.to_thread(download.append, chunk))
        download.finish()

    async def retry(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeats `attempt` after broken connections, corrupt data and a busy registry."""
        not_before = 0.0

        async def attempt_once() -> T:
            if (seconds := not_before - time.monotonic()) > 0:
                await asyncio.sleep(seconds)
            try:
                return await attempt()
            except (httpx.TransportError, ssl.SSLError) as error:
                is_lasting = re.search("CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER", str(error))
                kind = ImageError if is_lasting else BusyError
                raise kind(f"the connection failed: {_cause(error)}") from error

        def may_pass(error: Exception) -> bool:
            nonlocal not_before
            if isinstance(error, BusyError):
                not_before = time.monotonic() + min(error.retry_after, MAX_DELAY_SECONDS)
            elif not isinstance(error, CorruptDataError):
                return False
            self._log(f"Trying again: {error}")
            return True

        waits = backoff(FIRST_DELAY_SECONDS, MAX_DELAY_SECONDS)
        try:
            return await retry(
                attempt_once, islice(waits, self._remote.settings.attempts - 1), may_pass
            )
        except BusyError as error:  # so that no caller takes the failure for a passing one
            raise ImageError(str(error)) from error


class _Download:
    def __init__(self, layer: Blob, file: BinaryIO) -> None:
        self.layer = layer
        self._file = file
        self._subject = f"layer {short(layer.digest)}"
        self.restart()

    @property
    def is_finished(self) -> bool:
        """If a finished download needs another attempt, none of its bytes can be trusted."""
        return self._ended or self.size >= self.layer.size

    def restart(self) -> None:
        # The file needs no truncating: it never grows beyond what a good attempt overwrites.
        self._file.seek(0)
        self._ended = False
        self.size = 0
        self._verifier = DigestVerifier(self.layer.digest)

    def append(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self.size > self.layer.size:
            raise self._wrong_size("more")
        self._verifier.update(chunk)
        self._file.write(chunk)

    def finish(self) -> None:
        self._ended = True
        if self.size < self.layer.size:
            raise self._wrong_size("less")
        self._verifier.check(self._subject)

    def _wrong_size(self, comparison: str) -> CorruptDataError:
        return CorruptDataError(
            f"{self._subject} is corrupt: it has {comparison} than its {self.layer.size} bytes"
        )


def _cause(error: Exception) -> str:
    if isinstance(error, httpx.TimeoutException):
        return "it timed out"
    if isinstance(error, httpx.ProxyError):  # It names the proxy, which may be the one at fault.
        return str(error)
    if "WRONG_VERSION_NUMBER" in str(error):
        return "the server does not speak TLS, and images.plain_http does not list it"
    return one_line(error) or "it was cut off"
