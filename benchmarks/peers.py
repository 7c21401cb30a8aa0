"""The peers: runc, and the host itself, both on a copy of the benchmark template's files."""

import itertools
import json
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path


def output_of(*command: str | Path) -> str:
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


class Runc:
    """runc with the defaults of `runc spec`: a read-only root; no network, filter or limits."""

    def __init__(self, folder: Path, root: Path) -> None:
        self._folder = folder
        self._root = root
        self._runc = ("runc", "--root", str(folder / "runc-state"))
        self._numbers = itertools.count()

    def bundle(self, argv: Sequence[str], annotations: Mapping[str, str] | None = None) -> Path:
        bundle = self._folder / self.new_name()
        bundle.mkdir()
        output_of("runc", "spec", "--bundle", bundle)
        config = json.loads((bundle / "config.json").read_text())
        config["process"] |= {"terminal": False, "args": list(argv)}
        config["root"]["path"] = str(self._root)
        config["annotations"] = annotations or {}
        (bundle / "config.json").write_text(json.dumps(config))
        return bundle

    def new_name(self) -> str:
        return f"aenv-benchmark-{os.getpid()}-{next(self._numbers)}"

    def call(
        self,
        *arguments: str | Path,
        prefix: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Run runc without pipes, which a detached container would inherit."""
        log, null = self._folder / "runc.log", subprocess.DEVNULL
        command = [*prefix, *self._runc, "--log", log, *arguments]
        if subprocess.call(command, env=env, stdin=null, stdout=null, stderr=null):
            raise RuntimeError(f"runc {arguments} failed: {log.read_text()[-2000:]}")

    def run(self, bundle: Path) -> str:
        return output_of(*self._runc, "run", "--bundle", bundle, self.new_name())

    def begin(self, bundle: Path) -> subprocess.Popen[str]:
        command = [*self._runc, "run", "--bundle", str(bundle), self.new_name()]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    @contextmanager
    def running(self) -> Iterator[str]:
        name = self.new_name()
        self.call("run", "--detach", "--bundle", self.bundle(["sleep", "900"]), name)
        try:
            yield name
        finally:
            self.call("delete", "--force", name)

    def exec(self, name: str, argv: Sequence[str]) -> str:
        return output_of(*self._runc, "exec", name, *argv)

    def succeeds(self, name: str, argv: Sequence[str]) -> bool:
        command = [*self._runc, "exec", name, *argv]
        return not subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode
