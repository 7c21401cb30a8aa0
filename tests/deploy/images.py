"""A fresh Debian root from mmdebstrap, and aenv's image built on it by buildah."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from aenv_core.host.debian import KEYRING, MIRROR
from aenv_core.settings.schema import Settings
from tests.install.tools import CHECKOUT, run

ZIG_CACHE = Path.home() / ".cache/zig"
"""Lent to builds, which saves a minute each. tests/install builds without it."""

_HOST_CERTIFICATES = Path("/usr/local/share/ca-certificates")


@dataclass(frozen=True)
class Image:
    root: Path
    entrypoint: list[str]
    command: list[str]
    env: dict[str, str]
    health_check: list[str]


def copy_checkout(destination):
    """All that git does not ignore, as it is now."""
    git = "git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT
    names = run(*git, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in filter(None, names.split("\0")):
        if (CHECKOUT / name).exists():
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(CHECKOUT / name, destination / name, follow_symlinks=False)


def bootstrap_debian(root):
    """The least that boots, with apt. It trusts the certificates that were added to this host."""
    if not root.exists():
        draft = root.with_suffix(".draft")
        shutil.rmtree(draft, ignore_errors=True)
        run(
            *("unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"),
            *("mmdebstrap", "--mode=root", "--variant=minbase", "--dpkgopt=force-unsafe-io"),
            *(f"--keyring={KEYRING}", "--include=systemd", "bookworm", draft, MIRROR),
        )
        if _HOST_CERTIFICATES.is_dir():
            shutil.copytree(_HOST_CERTIFICATES, draft / _HOST_CERTIFICATES.relative_to("/"))
        draft.rename(root)
    return root


class Buildah:
    def __init__(self, folder):
        self._command = [
            *("buildah", "--root", folder / "storage", "--runroot", folder / "run"),
            *("--storage-driver=overlay", "--storage-opt=overlay.skip_mount_home=true"),
        ]

    def __call__(self, *arguments):
        return run(*self._command, *arguments).strip()

    def build(self, debian, source):
        base = "localhost/debian"
        if base not in self("images", "--format={{.Name}}").split():
            container = self("from", "scratch")
            self("copy", "--quiet", container, debian, "/")
            self("commit", "--quiet", "--rm", container, base)
        ZIG_CACHE.mkdir(parents=True, exist_ok=True)
        options = [
            *("--layers", "--format=docker", "--network=host", "--pull-never", "--tag=aenv"),
            *(f"--build-arg=BASE_IMAGE={base}", f"--volume={ZIG_CACHE}:/root/.cache/zig"),
            *(["--build-arg=PIP_INDEX_URL"] if "PIP_INDEX_URL" in os.environ else []),
        ]
        dockerfile = source / "deploy/docker/Dockerfile"
        subprocess.run([*self._command, "build", *options, "-f", dockerfile, source], check=True)
        config = json.loads(self("inspect", "--type=image", "aenv"))["Docker"]["config"]
        return Image(
            Path(self("mount", self("from", "--pull-never", "aenv"))),
            config["Entrypoint"],
            config["Cmd"],
            dict(pair.split("=", 1) for pair in config["Env"]),
            config["Healthcheck"]["Test"][1:],
        )

    def close(self):
        self("rm", "--all")


def lend_base_image(cache):
    """Saves the minutes of making it again, where that is not what is tested."""
    cache.mkdir(parents=True)
    run("cp", "--archive", "--reflink=auto", Settings().cache_path / "images", cache)
