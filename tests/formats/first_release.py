"""The first release's own code, from the repository's history."""

import site
import subprocess
import sysconfig
import venv
from pathlib import Path

COMMIT = "808605d"
CHECKOUT = Path(__file__).parents[2]

_COMPILED = (".", "plugins/aenv_container")


def install(folder):
    """Gives its `aenv` command. It has the dependencies of the Python that runs the tests."""
    (tree := folder / "tree").mkdir()
    git = "git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT
    archive = subprocess.check_output([*git, "archive", COMMIT])
    subprocess.run(["tar", "-xC", tree], input=archive, check=True)
    # The environment of scripts/setup has the compiler.
    build = CHECKOUT / ".venv/bin/python", "-m", "hatchling", "build", "--hooks-only"
    for package in _COMPILED:
        subprocess.run([*build, "--target", "wheel:editable"], cwd=tree / package, check=True)

    # An environment of its own, since the server starts other Python programs.
    venv.create(own := folder / "venv", symlinks=True)
    paths = [tree, *tree.glob("plugins/*"), *site.getsitepackages()]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": own}))
    (packages / "release.pth").write_text("".join(f"{path}\n" for path in paths))
    main = "from aenv_core.cli import main; main()"
    return "env", "-u", "PYTHONPATH", "-C", folder, own / "bin/python", "-c", main
