"""Describes the host, aenv and its settings, for the head of a report."""

import json
import os
import platform
import re
import subprocess
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

from aenv_core.cli.home import host_of
from aenv_core.host.cgroups import hierarchies
from aenv_core.host.mounts import current_mounts
from aenv_core.settings.sources import Sources
from aenv_firecracker.assets import Assets, find_assets
from aenv_firecracker.settings import FirecrackerSettings
from benchmarks.peers import output_of
from benchmarks.privacy import scrubbed, without_names
from tests.support.server import AENV

SCRATCH = Path("/var/tmp")
"""Holds the server's home and the peers' files."""

_ROOT = Path(__file__).parents[1]
# Any other text may be a secret, a path or a host's name.
_SHOWN_TEXT = re.compile(
    r"backends\..*|log_\w+|.*\.(wait_for|on_stop)|plugins\.firecracker\.version"
)


def firecracker_assets() -> Assets:
    """Those of the server, which has this process's variables and no settings file."""
    sources = Sources.read(Path(os.devnull))
    settings = sources.plugin_settings("firecracker", FirecrackerSettings)
    return find_assets(settings, host_of(sources.settings()))


def _or_unknown(find: Callable[[], object]) -> str:
    try:
        return str(find())
    except Exception as error:  # the figures are of use without this fact
        return f"unknown ({scrubbed(str(error))})"


def _commit() -> str:
    git = ("git", "--no-optional-locks", "-C", _ROOT)  # or root would come to own the index
    commit = output_of(*git, "rev-parse", "--short=12", "HEAD").strip()
    is_changed = output_of(*git, "status", "--porcelain", "--untracked-files=no")
    return f"{commit}, with changes" if is_changed else commit


def _field(file: str, name: str) -> str:
    found = re.search(rf"^{name}\s*:\s*(.*)", Path(file).read_text(), re.MULTILINE)
    return found[1] if found else ""


def _cpu_model() -> str:
    if model := _field("/proc/cpuinfo", "model name"):
        return model
    maker, part = (_field("/proc/cpuinfo", f"CPU {name}") for name in ("implementer", "part"))
    return f"implementer {maker}, part {part}"  # Arm has no model name


def _file_system() -> str:
    above = [mount for mount in current_mounts() if SCRATCH.resolve().is_relative_to(mount.point)]
    return max(reversed(above), key=lambda mount: len(mount.point.parts)).filesystem


def _cgroup_version() -> str:
    found = hierarchies()
    return "v2" if not found.v1 else "v1, with v2 beside it" if found.v2 else "v1"


def describe_host() -> dict[str, str]:
    facts: dict[str, Callable[[], object]] = {
        "aenv": lambda: version("aenv-core"),
        "Commit": _commit,
        "CPU": lambda: f"{_cpu_model()}, {platform.machine()}",
        "Cores": lambda: f"{os.cpu_count()}, of which {len(os.sched_getaffinity(0))} may be used",
        "Memory": lambda: f"{int(_field('/proc/meminfo', 'MemTotal').split()[0]) / 2**20:.1f} GiB",
        "Kernel": lambda: f"Linux {without_names(platform.release())}",
        "File system": _file_system,
        "Cgroups": _cgroup_version,
        "Python": platform.python_version,
        "runc": lambda: output_of("runc", "--version").split()[2],
    }
    if platform.machine() == "x86_64":
        facts["In a VM"] = lambda: (
            "yes" if "hypervisor" in _field("/proc/cpuinfo", "flags") else "no"
        )
    return {name: _or_unknown(find) for name, find in facts.items()}


def describe_vmm(name: str) -> str:
    if name == "firecracker":
        return f"{name} {_or_unknown(lambda: firecracker_assets().version)}"
    return f"{name} {_or_unknown(lambda: version(f'aenv-{name}'))}"


def _settings(variables: Mapping[str, str]) -> dict[str, object]:
    command = [str(AENV), "config", "--config", os.devnull, "--output", "json"]
    rows = json.loads(subprocess.check_output(command, env=variables))
    return {row["name"]: row["value"] for row in rows}


def changed_settings() -> dict[str, str]:
    """The settings that this process's variables move from their defaults."""
    others = {name: text for name, text in os.environ.items() if not name.startswith("AENV_")}
    if len(others) == len(os.environ):
        return {}
    defaults, changed = _settings(others), {}
    for name, value in _settings(os.environ).items():
        if value != defaults.get(name):
            is_shown = isinstance(value, int | float) or _SHOWN_TEXT.fullmatch(name)
            changed[name] = json.dumps(value) if is_shown else "(not shown)"
    return changed
