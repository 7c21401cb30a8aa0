"""Downloads the makers' release, and takes it only if it has their published checksum."""

import hashlib
import http.client
import io
import platform
import tarfile
import urllib.request
from pathlib import Path

from aenv_core.model.errors import SetupError

PROGRAMS = ("firecracker", "jailer")

_MAX_BYTES = 256 << 20


def _get(url: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            return bytes(response.read(_MAX_BYTES))
    except (OSError, http.client.HTTPException) as error:
        raise SetupError(
            f"cannot get {url} ({error}): set plugins.firecracker.releases_url to a mirror, "
            "or firecracker and jailer there to your own"
        ) from error


def download(releases_url: str, version: str, folder: Path) -> None:
    tag = f"v{version}-{platform.machine()}"
    url = f"{releases_url.rstrip('/')}/v{version}/firecracker-{tag}.tgz"
    published, content = _get(f"{url}.sha256.txt").split()[:1], _get(url)
    if published != [hashlib.sha256(content).hexdigest().encode()]:
        raise SetupError(f"{url} does not have the SHA-256 that is published beside it")
    try:
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            for name in PROGRAMS:
                if not (member := archive.extractfile(f"release-{tag}/{name}-{tag}")):
                    raise KeyError(f"{name} is no file")
                (folder / name).write_bytes(member.read())
                (folder / name).chmod(0o755)
    except (tarfile.TarError, KeyError, EOFError) as error:
        raise SetupError(f"{url} is no release of Firecracker: {error}") from error
