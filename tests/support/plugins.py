"""Lays plugins out as an installer does, so that they are found through real entry points."""

from pathlib import Path
from textwrap import dedent

_PREAMBLE = """
from contextlib import nullcontext
from pydantic import BaseModel
from aenv_core.hookspecs import hookimpl
from aenv_core.interfaces.provider import CliCommand, Provider
from aenv_core.model.node import Finding

class Options(BaseModel):
    pass

def provider(**fields):
    defaults = dict(api_version=1, settings=Options, open=lambda settings, _: nullcontext(settings))
    return Provider(**defaults | fields)
"""


def install_plugin(site: Path, name: str, source: str, package: str | None = None) -> None:
    """`site` must be on the import path. `source` can use what the preamble defines."""
    package = package or f"acme-{name}"
    module = package.replace("-", "_")
    metadata = site / f"{module}-1.0.dist-info"
    metadata.mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(f"[aenv.plugins]\n{name} = {module}\n")
    (site / f"{module}.py").write_text(_PREAMBLE + dedent(source))
