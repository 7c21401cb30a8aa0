"""Files from Debian's archive, checked by apt against its signed index. All calls block.

The host's own sources, lists and packages are left alone. Every failure is a SetupError.
"""

import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from aenv_core.model.errors import SetupError

MIRROR = "http://deb.debian.org/debian"
KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

_SECONDS = 1200


def _run(command: list[str], folder: Path) -> str:
    try:
        result = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, timeout=_SECONDS, check=False
        )
    except (OSError, subprocess.SubprocessError) as error:
        raise SetupError(f"cannot run {command[0]}: {error}") from error
    if result.returncode:
        raise SetupError(f"{command[0]} failed: {' '.join(result.stderr.split())[-400:]}")
    return result.stdout


class Suite:
    def __init__(self, folder: Path, options: list[str]) -> None:
        self._folder = folder
        self._options = options

    def _apt(self, program: str, *arguments: str) -> str:
        return _run([program, "-q", *self._options, *arguments], self._folder)

    def dependencies(self, package: str) -> list[str]:
        listing = self._apt("apt-cache", "show", "--no-all-versions", package)
        needs = re.search(r"^Depends: (.*)", listing, re.MULTILINE)
        return [each.split()[0] for each in needs[1].split(",")] if needs else []

    def download(self, packages: Iterable[str]) -> list[Path]:
        self._apt("apt-get", "download", *packages)
        return sorted(self._folder.glob("*.deb"))

    def download_source(self, package: str) -> list[Path]:
        self._apt("apt-get", "source", "--tar-only", "--download-only", package)
        return sorted(self._folder.glob(f"{package}_*"))


@contextmanager
def debian_suite(name: str, architecture: str, mirror: str = MIRROR) -> Iterator[Suite]:
    """`architecture` is Debian's name of one, or `source`. Downloads go with the block."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        folder, is_source = Path(scratch), architecture == "source"
        (folder / "lists/partial").mkdir(parents=True)
        (folder / "status").touch()
        kind, only = ("deb-src", "") if is_source else ("deb", f" arch={architecture}")
        source = f"{kind} [signed-by={KEYRING}{only}] {mirror} {name} main\n"
        (folder / "sources.list").write_text(source)
        settings = {
            "Dir::Etc::SourceList": folder / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": folder / "lists",
            "Dir::State::Status": folder / "status",
            "Dir::Cache": folder,
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
            "Acquire::AllowInsecureRepositories": "false",
            "APT::Get::AllowUnauthenticated": "false",
            "APT::Update::Error-Mode": "any",
            **({} if is_source else {"APT::Architecture": architecture}),
        }
        options = [f"-o{setting}={value}" for setting, value in settings.items()]
        _run(["apt-get", "-qq", *options, "update"], folder)
        yield Suite(folder, options)


def unpack(packages: Iterable[Path], tree: Path) -> None:
    """None of their scripts runs."""
    for package in packages:
        _run(["dpkg-deb", "--extract", str(package), "."], tree)
