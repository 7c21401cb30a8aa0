"""A small home as a release wrote it.

`sudo .venv/bin/python -m tests.formats.stored_home` writes this release's.
"""

import hashlib
import io
import json
import os
import platform
import re
import socket
import sqlite3
import subprocess
import tarfile
from contextlib import ExitStack, closing
from importlib.metadata import version
from pathlib import Path

import zstandard
from e2b import Template

from aenv_core.host.cgroups import hierarchies
from aenv_core.host.cpu import this_cpu
from aenv_core.host.namespaces import CLONE_NEWNET, unshare
from tests.support import oci
from tests.support.client import NO_POOL, Client, succeeded
from tests.support.envd import wait_until
from tests.support.server import Server
from tests.support.tiny import give_base

FOLDER = Path(__file__).parent
FACTS = "facts.json"
"""In the archive beside the home's files: what a test needs to know of them."""
SETTINGS = NO_POOL | {
    "AENV_BACKENDS__VMM": "container",
    "AENV_HISTORY__RECORD_SECONDS": "3e9",
    "AENV_HISTORY__EVENT_SECONDS": "3e9",
    "AENV_NETWORK__DETECT": "false",
    "AENV_SANDBOXES__DISK_MB": "64",
    "AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "0",
}

_KEPT = ("catalog.db", "vmm.json", "secrets", "store", "images", FACTS)
_MAX_BYTES = 1 << 20
_CLONE_NEWUTS = 0x04000000
# No program, so that it suits any architecture. A test puts its own host's shell there.
_IMAGE = oci.layer(
    *(oci.folder(name) for name in ("bin", "etc", "data")),
    oci.file("bin/sh", mode=0o755),
    oci.file("data/image", "from the image"),
    oci.file("etc/passwd", "root:x:0:0:root:/:/bin/sh\n"),
    oci.file("etc/group", "root:x:0:\n"),
)


def kind_of_host():
    """Saved memory must restore wherever this is equal."""
    cpu = this_cpu()
    facts = platform.release(), bool(hierarchies().v1), cpu.model, sorted(cpu.features)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _fill(server, scratch):
    client = Client(server)
    made = succeeded(
        client.http.post("/aenv/v1/keys", json={"name": "trainer", "limits": {"cpus": 7}})
    )
    (scratch / "template").write_text("from the template")
    recipe = Template(scratch).from_template("base").copy("template", "/data/")
    client.build(recipe.set_envs({"LAYER": "template"}), "kept:v1")

    ended = client.create("kept:v1", metadata={"task": "first", "run": "old"})
    ended.files.write("/data/own", "from the snapshot")
    ended.create_snapshot(name="prepared")
    ended.kill()
    paused = client.create("kept:v1", metadata={"run": "old"}, envs={"OWN": "kept"})
    paused.files.write("/data/own", "from the disk")
    paused.files.write("/dev/shm/own", "from memory")
    client.pause(paused, "store")
    wait_until(lambda: len(list(server.home.glob("store/manifests/*"))) == 4)
    ids = {"ended": ended.sandbox_id, "paused": paused.sandbox_id}
    return ids | {"key": made["key"], "host": kind_of_host()}


def _require_anonymous(home, packed):
    chunks = (
        zstandard.decompress(path.read_bytes(), 1 << 21) for path in home.glob("store/chunks/*/*")
    )
    private = [home.parent, FOLDER.parents[1], "BEGIN CERTIFICATE"]
    pattern = re.compile(b"|".join(re.escape(os.fsencode(each)) for each in private))
    for content in (packed, *chunks):
        if found := pattern.search(content):
            raise SystemExit(f"the home holds {found[0]!r}, which is this machine's")


def write():
    # So that no resolver, address or name of this host is stored.
    unshare(CLONE_NEWNET | _CLONE_NEWUTS)
    socket.sethostname("fixture")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    server, packed = Server(SETTINGS), io.BytesIO()
    with ExitStack() as stack:
        stack.callback(server.close)
        give_base(server, oci.Image([_IMAGE]))
        server.start()
        facts = _fill(server, server.home.parent)
        server.stop()
        (server.home / FACTS).write_text(json.dumps(facts))
        with closing(sqlite3.connect(server.home / "catalog.db")) as catalog:
            catalog.execute("VACUUM")
        with tarfile.open(fileobj=packed, mode="w") as archive:
            for name in _KEPT:
                archive.add(server.home / name, name)
        _require_anonymous(server.home, packed.getvalue())
    compressed = zstandard.compress(packed.getvalue(), 19)
    if len(compressed) > _MAX_BYTES:
        raise SystemExit(f"the archive has {len(compressed)} bytes, which is too many to commit")
    (path := FOLDER / f"home-{version('aenv-core')}.tar.zst").write_bytes(compressed)
    print(f"Wrote {path.name}, of {len(compressed) >> 10} KiB")


def unpack(path, home):
    """Gives its facts."""
    home.mkdir(0o700)
    subprocess.run(["tar", "-xC", home], input=zstandard.decompress(path.read_bytes()), check=True)
    return json.loads((home / FACTS).read_text())


if __name__ == "__main__":
    write()
