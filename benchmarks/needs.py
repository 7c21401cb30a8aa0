"""What each measure needs besides aenv, so that a host without it leaves the measure out."""

import sys
from pathlib import Path

from aenv_core.host.programs import find_program

_ROOT = Path(__file__).parents[1]
_TEST_TOOLS = "sudo scripts/test --notest"

_WITH_RUNC = "create command sustained pause warm snapshot fork rollback bursts services"
PROGRAMS = dict.fromkeys(_WITH_RUNC.split(), ("runc",)) | {
    "harbor": ("harbor",),
    "scaling": ("busybox",),
    "packages": ("nginx", "openssl"),
    "cli": ("uv",),
    "layers": ("docker-registry", "buildah", "busybox"),
    "on-demand": ("docker-registry",),
    "cluster": ("initdb", "minio"),
}
VMMS = {"merged-clones": "container", "microvm": "firecracker"}
"""The measures that apply to only one VMM."""

_CURES = {
    "runc": "apt install runc",
    "busybox": "apt install busybox-static",
    "openssl": "apt install openssl",
    "strace": "apt install strace",
}


def _is_installed(program: str) -> bool:
    if program == "harbor":  # only this copy has aenv's provider
        return (_ROOT / ".venv-harbor/bin/harbor").exists()
    if program == "uv":
        return Path(sys.executable).with_name("uv").exists()
    if program == "minio" and (find_program("weed") or (_ROOT / ".venv-s3/bin/minio").exists()):
        return True
    if program == "initdb" and any(Path("/usr/lib/postgresql").glob("*/bin/initdb")):
        return True
    return bool(find_program(program))


def lack_of(*programs: str) -> str | None:
    """Says which of the programs is missing, and how to get it."""
    for program in programs:
        if not _is_installed(program):
            return f"it needs {program}: run `{_CURES.get(program, _TEST_TOOLS)}`"
    return None


def why_left_out(measure: str, vmm: str) -> str | None:
    if (wanted := VMMS.get(measure, vmm)) != vmm:
        return f"it applies only to the VMM {wanted}"
    return lack_of(*PROGRAMS.get(measure, ()))
