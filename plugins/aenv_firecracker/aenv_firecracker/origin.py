"""The Firecracker and the CPU that a VM runs on, which a restore must match."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

from aenv_core.model.errors import UnsupportedError
from aenv_firecracker.versions import Version

_IDENTITY = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
# The flags of instructions. Others come and go with the host's kernel, and no program uses them.
_X86_FEATURES = re.compile(
    r"avx.*|amx.*|s?sse.*|bmi\d|xsave.*|fma4?|v?aes|v?pclmul.*|sha_ni|gfni|adx|f16c|movbe|popcnt"
    r"|rd(rand|seed|tscp|pid)|fsgsbase|pku|clflushopt|clwb"
)


@dataclass(frozen=True)
class Origin:
    firecracker: str
    cpu: str
    features: list[str]

    @classmethod
    def of_this_host(cls, version: Version) -> "Origin":
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        pairs = (line.partition(":") for line in first.splitlines())
        facts = {name.strip(): value.strip() for name, _, value in pairs}
        identity = (f"{name} {facts[name]}" for name in _IDENTITY if name in facts)
        x86 = filter(_X86_FEATURES.fullmatch, facts.get("flags", "").split())
        features = sorted([*x86, *facts.get("Features", "").split()])
        return cls(str(version), ", ".join([platform.machine(), *identity]), features)

    @property
    def version(self) -> Version:
        return Version.found_in(self.firecracker)

    def require_fit(self, host: "Origin") -> None:
        if self.version.series != host.version.series:
            raise UnsupportedError(
                f"its memory was saved by Firecracker {self.firecracker}, and this host has "
                f"{host.firecracker}: set plugins.firecracker.version, or start it without memory"
            )
        if self.cpu != host.cpu:
            raise UnsupportedError(
                f"its memory was saved on the CPU ({self.cpu}), and this host has ({host.cpu})"
            )
        if missing := sorted(set(self.features) - set(host.features)):
            raise UnsupportedError(
                f"its memory was saved on a CPU with {', '.join(missing)}, which this host's lacks"
            )
