"""Stands in for the module with which Miles builds templates, and has the one function we call.

Tests also copy it into a folder shaped like a checkout, where it runs without this package.
"""

import base64
import hashlib
import tomllib
from pathlib import Path

from e2b import Template

PYTHON = "/opt/envserver/bin/python"
_PACKAGE = "/opt/envserver/lib/python3.11/site-packages/tbench2_env/server"


def ensure_task_template(task):
    """The task's `server.py` becomes the environment server."""
    environment = tomllib.loads((task / "task.toml").read_text())["environment"]
    source = base64.b64encode(Path(task, "server.py").read_bytes()).decode()
    template = (
        Template()
        .from_image(environment["docker_image"])
        .set_user("root")
        .run_cmd(f"python3 -m venv --without-pip /opt/envserver && mkdir -p {_PACKAGE}")
        .run_cmd(f"base64 -d > {_PACKAGE}/app.py <<< {source}")
    )
    name = f"tb2-{task.name}-{hashlib.sha256(Template.to_json(template).encode()).hexdigest()[:10]}"
    print(f"looking for {name}", end="")  # a reader must not trip over the module's own output
    if not Template.alias_exists(name):
        Template.build(template, name, cpu_count=1, memory_mb=environment["memory_mb"])
    return name
