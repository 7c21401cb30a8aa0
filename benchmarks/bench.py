"""What every measure starts from: a server with the benchmark template, and its files."""

import os
import shutil
import stat
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from e2b import Template

from benchmarks.clients import TEMPLATE, PlainClient
from benchmarks.peers import Runc
from tests.support.server import Server

_MIN_FREE = 2 << 30
_WAIT_SECONDS = 300

# A C project, and an archive of some thousands of real files.
_PREPARE = r"""
apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev make
mkdir /work && cd /work
for file in $(seq 24); do
    echo '#include <stdio.h>' > part$file.c
    for n in $(seq 10); do
        echo "int f$n(int x) { for (int i = 0; i < x; i++) x += putchar(i * $n); return x; }"
    done >> part$file.c
done
tar -cf files.tar -C /usr include lib/python3.11 share/perl
"""


@dataclass(frozen=True)
class Bench:
    server: Server
    root: Path
    """The template's files, on the host's own file system."""
    runc: Runc
    scale: float

    def count(self, usual: int) -> int:
        return max(2, round(usual * self.scale))

    def restart(self, **settings: str) -> None:
        self.server.stop()
        self.server.settings.update(settings)
        self.server.start()

    def wait_for_teardown(self, live: int = 0) -> None:
        """A sandbox's disk is the last of it to go."""
        wait_until(lambda: len(list((self.server.home / "volume/private").iterdir())) <= live)

    def require_room(self) -> None:
        words = Path("/proc/meminfo").read_text().split()
        memory = int(words[words.index("MemAvailable:") + 1]) << 10
        if min(memory, shutil.disk_usage(self.root).free) < _MIN_FREE:
            raise SystemExit("stopped: the host is low on memory or disk")


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the server did not come to rest")
        time.sleep(0.005)


def prepare(server: Server, folder: Path, scale: float) -> Bench:
    template = Template().from_template("base").set_user("root").set_workdir("/").run_cmd(_PREPARE)
    options: dict[str, Any] = server.sdk
    Template.build(template, TEMPLATE, cpu_count=2, memory_mb=4096, **options)
    root = folder / "root"
    root.mkdir()
    client = PlainClient(server)
    client.create()
    client.run(["tar", "-cf", "/dev/shm/root.tar", "--one-file-system", "-C", "/", "."])
    with subprocess.Popen(["tar", "-xf", "-", "-C", root], stdin=subprocess.PIPE) as tar:
        assert tar.stdin
        shutil.copyfileobj(client.download("/dev/shm/root.tar"), tar.stdin)
    client.kill()
    os.mknod(root / "dev/null", stat.S_IFCHR | 0o666, os.makedev(1, 3))
    # Publishing the two templates would compete with the measures.
    wait_until(lambda: len(list((server.home / "store").glob("manifests/*"))) == 2)
    subprocess.run(["sync"], check=True)
    return Bench(server, root, Runc(folder, root), scale)


def milliseconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def in_turns(count: int, *measures: Callable[[], float]) -> Sequence[Sequence[float]]:
    """Alternates the measures, so that a change in the host's speed meets all alike."""
    rounds = [[measure() for measure in measures] for _ in range(count + 1)]
    return list(zip(*rounds[1:], strict=True))  # the first round warms up
