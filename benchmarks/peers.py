"""The peers: runc, and the host itself, both on a copy of the benchmark template's files."""

import itertools
import json
import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


def output_of(*command: str | Path) -> str:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


class Runc:
    """With the defaults of `runc spec`: a read-only root, and no network, filter or limits."""

    def __init__(self, folder: Path, root: Path) -> None:
        self._folder = folder
        self._root = root
        self._runc = ("runc", "--root", str(folder / "runc-state"))
        self._numbers = itertools.count()

    def bundle(self, argv: Sequence[str]) -> Path:
        bundle = self._folder / self._name()
        bundle.mkdir()
        output_of("runc", "spec", "--bundle", bundle)
        config = json.loads((bundle / "config.json").read_text())
        config["process"] |= {"terminal": False, "args": list(argv)}
        config["root"]["path"] = str(self._root)
        (bundle / "config.json").write_text(json.dumps(config))
        return bundle

    def _name(self) -> str:
        return f"aenv-benchmark-{os.getpid()}-{next(self._numbers)}"

    def run(self, bundle: Path) -> str:
        return output_of(*self._runc, "run", "--bundle", bundle, self._name())

    @contextmanager
    def running(self) -> Iterator[str]:
        name = self._name()
        bundle = str(self.bundle(["sleep", "900"]))
        command = [*self._runc, "run", "--detach", "--bundle", bundle, name]
        null = subprocess.DEVNULL
        subprocess.run(command, stdin=null, stdout=null, stderr=null, check=True)
        try:
            yield name
        finally:
            output_of(*self._runc, "delete", "--force", name)

    def exec(self, name: str, argv: Sequence[str]) -> str:
        return output_of(*self._runc, "exec", name, *argv)
