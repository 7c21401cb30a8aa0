"""Compiles the package's static C program into the wheel, for both architectures."""

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        sources = sorted((root / self.config["sources"]).glob("*.c"))
        for machine in [platform.machine()] if version == "editable" else ["x86_64", "aarch64"]:
            program = f"{self.config['program']}-{machine}"
            (root / program).parent.mkdir(exist_ok=True)
            compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-musl"]
            flags = ["-std=gnu11", "-O2", "-s", "-static", "-Wall", "-Wextra"]
            subprocess.run([*compiler, *flags, "-o", root / program, *sources], check=True)
            build_data["artifacts"].append(f"/{program}")
