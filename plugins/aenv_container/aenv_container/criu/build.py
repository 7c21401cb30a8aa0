"""Builds CRIU into the cache, with our patches."""

import fcntl
import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from aenv_container.criu import source
from aenv_container.criu.binary import ADDITIONS, PATCHES, built_path, find_criu, is_new_enough
from aenv_container.settings import ContainerSettings
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import SetupError

# What each Debian package brings: a program, or a header.
_PROGRAMS = {
    "gcc": "gcc",
    "make": "make",
    "patch": "patch",
    "pkg-config": "pkg-config",
    "protobuf-c-compiler": "protoc-gen-c",
    "protobuf-compiler": "protoc",
    "xz-utils": "xz",
}
_HEADERS = {
    "libc6-dev": "stdio.h",
    "libcap-dev": "sys/capability.h",
    "libnet1-dev": "libnet.h",
    "libnl-3-dev": "libnl3/netlink/attr.h",
    "libprotobuf-c-dev": "protobuf-c/protobuf-c.h",
    "libprotobuf-dev": "google/protobuf/descriptor.proto",
    "uuid-dev": "uuid/uuid.h",
}


def missing_packages() -> list[str]:
    programs = [package for package, name in _PROGRAMS.items() if not shutil.which(name)]
    headers = [package for package, h in _HEADERS.items() if not Path("/usr/include", h).exists()]
    return programs + headers


def how_to_build() -> str:
    missing = " ".join(missing_packages())
    return f"run `apt install {missing}`, then `aenv setup`" if missing else "run `aenv setup`"


def setup(settings: ContainerSettings, host: Host, say: Callable[[str], None]) -> None:
    """Sandboxes run without CRIU, so only a wrong setting is an error."""
    if settings.criu:
        find_criu(host.cache, settings.criu)
        return
    if is_new_enough(program := built_path(host.cache)):
        return
    if missing_packages():
        say(f"Memory cannot be saved until CRIU is built: {how_to_build()}.")
        return
    program.parent.mkdir(parents=True, exist_ok=True)
    with open(program.with_name("build.lock"), "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_new_enough(program):
            try:
                _build(program, say)
            except SetupError as error:
                say(f"Memory cannot be saved: {error}. Try again, or set plugins.container.criu.")


def _build(program: Path, say: Callable[[str], None]) -> None:
    say("Building CRIU, which takes about a minute")
    folder, log = program.with_name("building"), program.with_name("build.log")
    shutil.rmtree(folder, ignore_errors=True)  # left by a build that was killed
    tree = folder / "source"
    tree.mkdir(parents=True)
    try:
        archive = source.download(folder, say)
        with log.open("wb") as output:

            def run(*command: str, failure: str = "CRIU did not build") -> None:
                result = subprocess.run(
                    command,
                    cwd=tree,
                    env={"PATH": os.environ.get("PATH", os.defpath)},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    check=False,
                )
                if result.returncode:
                    raise SetupError(f"{failure}, and {log} says why")

            run("tar", "--extract", "--strip-components=1", "--no-same-owner", f"--file={archive}")
            for patch in PATCHES:
                misfit = f"aenv's fixes do not fit this release of CRIU ({patch.name})"
                run("patch", "--strip=1", "--fuzz=0", "--force", f"--input={patch}", failure=misfit)
            (tree / "criu").mkdir(exist_ok=True)
            for addition in ADDITIONS:
                shutil.copy(addition, tree / "criu")
            run("make", f"-j{len(os.sched_getaffinity(0))}", "criu", "WERROR=0", "NO_GNUTLS=1")
        with open(tree / "criu/criu", "rb") as built:
            os.fsync(built.fileno())
        (tree / "criu/criu").replace(program)
    finally:
        shutil.rmtree(folder)
