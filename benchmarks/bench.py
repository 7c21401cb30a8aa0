"""What every measure starts from: a server with the benchmark template, and ways to time it."""

import os
import shutil
import stat
import subprocess
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from e2b import Template
from e2b.template.main import TemplateClass

from aenv_core.plugins.vmm_choice import recorded_vmm
from benchmarks import host
from benchmarks.clients import TEMPLATE, PlainClient
from benchmarks.peers import Runc
from tests.support.server import Server

POOL_OFF = {"AENV_POOL__MAX_TOTAL": "0"}

# Not in /dev/shm, which in a microVM holds only half of its memory.
_ARCHIVE = "/var/tmp/root.tar"
_WAIT_SECONDS = 300
_REST_SECONDS = 30
# After so many failed waits for a quiet host, more would only make a spoilt measure take hours.
_MAX_BUSY_WAITS = 3


class Bench:
    def __init__(self, server: Server, folder: Path, scale: float) -> None:
        self.server = server
        self.folder = folder
        """Scratch space on the host's own file system."""
        self.scale = scale
        self.busy_waits = 0
        """How many waits for a quiet host have failed, so that a sample began on a busy one."""
        self.remarks: list[str] = []
        """What the report says beside the measure that is being taken."""
        self.vmm = str(recorded_vmm(server.home))
        self._defaults = dict(server.settings)
        as_root = Template().from_template("base").set_user("root").set_workdir("/")
        self.build(TEMPLATE, as_root)
        self.rest()

    def build(self, name: str, template: TemplateClass, memory_mb: int = 1024) -> None:
        options: dict[str, Any] = self.server.sdk
        Template.build(template, name, cpu_count=2, memory_mb=memory_mb, **options)

    def copy_of(self, template: str) -> Path:
        """A folder with a copy of the template's files, for a peer to run on."""
        root = self.folder / template
        if root.exists():
            return root
        root.mkdir()
        client = PlainClient(self.server)
        client.create(template)
        options = ["--one-file-system", f"--exclude=.{_ARCHIVE}"]
        client.run(["tar", "-cf", _ARCHIVE, *options, "-C", "/", "."])
        with subprocess.Popen(["tar", "-xf", "-", "-C", root], stdin=subprocess.PIPE) as tar:
            assert tar.stdin
            shutil.copyfileobj(client.download(_ARCHIVE), tar.stdin)
        client.kill()
        os.mknod(root / "dev/null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
        self.rest()
        return root

    @cached_property
    def runc(self) -> Runc:
        return Runc(self.folder, self.copy_of(TEMPLATE))

    def remark(self, words: str) -> None:
        host.say(words)
        self.remarks.append(words)

    def remark_on_containers(self) -> None:
        """For a measure whose own servers run containers on every host."""
        if self.vmm != "container":
            self.remark("its sandboxes are containers")

    def count(self, usual: int) -> int:
        return scaled(self.scale, usual)

    def restart(self, **settings: str) -> None:
        """Restart the server with `settings` on its defaults. Only the warm pool is lost."""
        self.server.stop()
        self.server.settings = self._defaults | settings
        self.server.start()

    def rest(self) -> None:
        """Wait until the host is quiet: until teardown, publishing, refills and writes end."""
        self.require_room()
        limit = self.count(_REST_SECONDS) if self.busy_waits < _MAX_BUSY_WAITS else 1
        self.busy_waits += not host.wait_for_quiet(limit)

    def rested(self, action: Callable[[], object]) -> float:
        self.rest()
        return milliseconds(action)

    def settled_available_mib(self) -> float:
        self.rest()
        return host.settled_available_mib(self.count(60))

    def wait_for_teardown(self, live: int = 0) -> None:
        """Wait until at most `live` sandboxes have a disk, the last thing that is removed."""
        wait_until(lambda: len(list((self.server.home / "volume/private").iterdir())) <= live)

    def require_room(self) -> None:
        if not host.has_room(self.folder):
            raise RuntimeError(host.NO_ROOM)


def scaled(scale: float, usual: int) -> int:
    return max(2, round(usual * scale))


def wait_until(condition: Callable[[], bool], interval: float = 0.005) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the server did not come to rest")
        time.sleep(interval)


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise RuntimeError(f"expected {wanted!r}, and got {got!r}")


def milliseconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def in_turns(count: int, *measures: Callable[[], float]) -> Sequence[Sequence[float]]:
    """Sample the measures in turn, so that a change in the host's speed affects all alike."""
    rounds = [[measure() for measure in measures] for _ in range(count + 1)]
    return list(zip(*rounds[1:], strict=True))  # the first round warms up
