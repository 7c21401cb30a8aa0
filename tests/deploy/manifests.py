"""Renders deploy/ with the tools that its users run. tests/cluster uses this too."""

import json
import os
import shutil
import subprocess

from tests.install.tools import CHECKOUT, run


def tool(name, environment=".venv-deploy"):
    folders = f"{CHECKOUT / environment / 'bin'}:{os.environ['PATH']}"
    if not (program := shutil.which(name, path=folders)):
        raise RuntimeError(f"put `{name}` on PATH, or run scripts/test")
    return program


def copy_deployment(name, destination):
    """Without the secrets of a deployment that is in use."""
    source = CHECKOUT / "deploy" / name
    return shutil.copytree(source, destination / name, ignore=shutil.ignore_patterns("*.env"))


def compose_config(folder):
    return subprocess.run(
        [tool("docker-compose"), "config", "--format=json"],
        cwd=folder,
        env={"HOME": str(folder)},
        capture_output=True,
        text=True,
    )


def compose_services(folder):
    run(folder / "make-env")
    with (folder / ".env").open("a") as variables:  # the same on a host with no resolver
        variables.write("SANDBOX_DNS_SERVERS=11.1.0.1\n")
    result = compose_config(folder)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]
