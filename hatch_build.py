"""Compiles the package's static C program into the wheel.

The wheel is for this kind of machine, or with PORTABLE_WHEELS=1 for all.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

MACHINES = ("x86_64", "aarch64")
FLAGS = ("-std=gnu11", "-O2", "-s", "-static", "-Wall", "-Wextra")


class CompileHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # Other hosts can only be clients, which run no such program.
        machines = [m for m in MACHINES if sys.platform == "linux" and m == platform.machine()]
        if version == "editable":
            for machine in machines:
                self._compile(machine, Path(self.root, self._program(machine)))
            return
        if os.environ.get("PORTABLE_WHEELS") == "1":
            machines = list(MACHINES)
        else:
            tag = f"linux_{machines[0]}" if machines else next(iter(platform_tags()))
            build_data["tag"] = f"py3-none-{tag}"
        # Not in the tree, where an editable install may be running its own.
        self._scratch = tempfile.TemporaryDirectory()
        for machine in machines:
            output = Path(self._scratch.name, machine)
            self._compile(machine, output)
            build_data["force_include"][str(output)] = self._program(machine)

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        if version != "editable":
            self._scratch.cleanup()

    def _program(self, machine: str) -> str:
        return f"{self.config['program']}-{machine}"

    def _compile(self, machine: str, output: Path) -> None:
        sources = sorted(Path(self.root, self.config["sources"]).glob("*.c"))
        output.parent.mkdir(exist_ok=True)
        library = _lasting_library()
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-musl"]
        subprocess.run(
            [*compiler, *FLAGS, "-o", output, *sources],
            cwd=library,
            env=os.environ | {"ZIG_LIB_DIR": str(library)},
            check=True,
        )


def _lasting_library() -> Path:
    """A copy of zig's library sources, kept in its cache.

    zig first compiles musl, for over a minute. It does so again whenever the sources have other
    inodes, or another path from the working directory: that is, for each package and each install.
    """
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    cache = Path(os.environ.get("ZIG_GLOBAL_CACHE_DIR") or user_cache / "zig").absolute()
    library = cache / f"aenv-lib-{metadata.version('ziglang')}"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            draft = Path(scratch, "lib")
            shutil.copytree(str(resources.files("ziglang") / "lib"), draft, ignore=_other_systems)
            try:
                draft.rename(library)
            except OSError:
                if not library.exists():  # or another build was quicker
                    raise
    return library


def _other_systems(folder: str, names: list[str]) -> list[str]:
    if Path(folder).match("lib/libc"):
        return [name for name in names if name not in ("include", "musl")]
    if Path(folder).match("lib/libc/include"):
        return [name for name in names if not name.endswith(("-musl", "-linux-any"))]
    return []
