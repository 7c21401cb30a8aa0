"""The `aenv` command, run as a user runs it."""

import json
import os
import subprocess
import uuid

from tests.support import oci
from tests.support.server import AENV


def run(*arguments, env=None, prefix=(), **options):
    """It finds the server in this process's variables, as the SDK does."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run(
        [*prefix, AENV, *map(str, arguments)],
        env=os.environ | (env or {}),
        capture_output=True,
        timeout=120,
        **{"text": True} | options,
    )


def aenv(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def rows(*arguments, **options):
    return json.loads(aenv(*arguments, **options))


def failure(*arguments, status=1, **options):
    return error_of(run(*arguments, **options), status)


def error_of(result, status=1):
    assert result.returncode == status, result.stderr
    (line,) = result.stderr.splitlines()
    return line


def unique(kind):
    return f"{kind}-{uuid.uuid4().hex[:12]}"


def import_image(server, folder, layer):
    """Gives its name."""
    name = f"localhost/{unique('image')}:1"
    layout = oci.write_layout(folder / unique("layout"), {None: oci.Image([layer]).manifest()})
    imported = server.aenv("image", "import", str(layout), "--name", name)
    assert imported.returncode == 0, imported.stderr
    return name
