"""The built-in base image: built once per host, and kept as a finished disk."""

import asyncio
import hashlib
import os
from pathlib import Path

from aenv_core.durable import write_file
from aenv_core.host.programs import SYSTEM_PATH
from aenv_core.host.tasks import to_completion
from aenv_core.images import debian
from aenv_core.images.ext4 import write_ext4
from aenv_core.images.image import Image, Log
from aenv_core.images.programs import run_program
from aenv_core.images.scratch import ScratchFolders, locked

BASE_IMAGE = "localhost/aenv-base"


class BaseImage:
    """Builds the image when it is first resolved. A host's homes share the disk."""

    def __init__(self, cache: Path, mirror: str | None) -> None:
        self._mirror = mirror
        self._cache = cache / "images"
        self._folder = self._cache / f"base-{debian.recipe_digest(mirror)[:16]}"
        self._disk = self._folder / "disk.ext4"
        self._key = self._folder / "key"

    def is_built(self) -> bool:
        return self._key.exists() and self._disk.exists()

    async def resolve(self, log: Log) -> Image:
        if not self.is_built():
            self._cache.mkdir(parents=True, exist_ok=True)
            async with locked(self._cache):
                if not self.is_built():
                    await self._build(log)
        key = self._key.read_text()
        # No WORKDIR, as in E2B's base: each user's commands then start in that user's home, where
        # the file calls also resolve a relative path.
        return Image(key, {"PATH": SYSTEM_PATH}, "user", None, self, is_built_in=True)

    async def write_disk(self, destination: Path, log: Log) -> None:
        copied = await run_program(
            "cp", "--reflink=auto", "--no-target-directory", "--", self._disk, destination
        )
        copied.check("copy the base image")

    async def _build(self, log: Log) -> None:
        scratch = ScratchFolders(self._cache / "scratch")
        await scratch.sweep()
        async with scratch.folder() as work:
            await debian.bootstrap(work / "root", self._mirror, log)
            await write_ext4(work / "root", work / "disk.ext4")
            await to_completion(asyncio.to_thread(self._publish, work / "disk.ext4"))
        log("Built the base image.")

    def _publish(self, disk: Path) -> None:
        """The key is the disk's own hash, since one recipe gives newer packages on a later day."""
        with disk.open("rb") as file:
            key = hashlib.file_digest(file, "sha256").hexdigest()
            os.fsync(file.fileno())
        self._folder.mkdir(exist_ok=True)
        self._key.unlink(missing_ok=True)
        disk.replace(self._disk)
        write_file(self._key, key.encode(), replace=True, mode=0o666, scratch=disk.parent)
