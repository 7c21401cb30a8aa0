"""A home of its own for each test, and real registries. These tests need root."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import pytest
import uvloop

from aenv_core.images.imported import ImportedImages
from aenv_core.images.service import Images
from aenv_core.interfaces.provider import Host
from aenv_core.settings.images import ImageSettings
from tests.support.registry import HttpServer, Registry


class Home:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.host = Host(folder / "home", folder / "cache", "00000000", folder / "agent")
        self.scratch = self.host.home / "images/scratch"
        self.settings = {"docker_config": Path(os.devnull), "plain_http": [], "attempts": 2}
        self.allowed_private = []
        self.log: list[str] = []
        self._folder = folder
        self._stack = stack
        self._disks = 0

    def trust(self, *hosts: str) -> None:
        self.settings["plain_http"] += hosts

    @property
    def imported(self) -> ImportedImages:
        return ImportedImages(self.host.home, ImageSettings(**self.settings))

    @asynccontextmanager
    async def open(self, is_alone=True):
        settings = ImageSettings(**self.settings)
        images = Images(settings, self.host, self.allowed_private)
        await images.clear_old_folders()
        try:
            yield images
        finally:
            assert not is_alone or list(self.scratch.glob("*")) == []

    async def resolve(self, reference, login=None):
        async with self.open() as images:
            return await images.resolve(reference, login, self.log.append)

    async def pull(self, reference, login=None) -> Path:
        """Gives the folder on which the image's disk is mounted."""
        self._disks += 1
        self.disk = self._folder / f"disk-{self._disks}"
        async with self.open() as images:
            image = await images.resolve(reference, login, self.log.append)
            await images.write_disk(image, self.disk, self.log.append)
        return self.mount_checked(self.disk, self.disk.with_suffix(".root"))

    def mount(self, target: Path, *arguments: str | Path) -> Path:
        target.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", *arguments, target], check=True)
        self._stack.callback(subprocess.run, ["umount", target], check=True)
        return target

    def mount_checked(self, disk: Path, target: Path) -> Path:
        checked = subprocess.run(["e2fsck", "-fn", disk], capture_output=True, text=True)
        # Some versions miss lost+found, which is left out on purpose.
        questions = [line for line in checked.stdout.splitlines() if line.endswith("? no")]
        assert "Pass 5" in checked.stdout, checked
        assert all("/lost+found not found" in line for line in questions), checked.stdout
        return self.mount(target, "-o", "loop,ro", disk)


def pytest_asyncio_loop_factories():
    """The server's loop, whose subprocesses and resolver differ from asyncio's."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(scope="session")
def registry() -> Iterator[Registry]:
    with Registry() as registry:
        yield registry


@pytest.fixture(scope="session")
def token_registry() -> Iterator[Registry]:
    with Registry("token") as registry:
        yield registry


@pytest.fixture(scope="session")
def basic_registry() -> Iterator[Registry]:
    with Registry("basic") as registry:
        yield registry


@pytest.fixture
def home(tmp_path: Path, registry: Registry) -> Iterator[Home]:
    with ExitStack() as stack:
        home = Home(tmp_path, stack)
        home.trust(registry.host)
        yield home


@pytest.fixture
def front(home: Home, registry: Registry) -> Iterator[HttpServer]:
    """Stands before `registry`, so that a test can watch and spoil its answers."""
    with HttpServer(registry.forward) as front:
        home.trust(front.host)
        yield front
