"""Starts ipykernel, with what this package adds."""

import gc
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp
from traitlets.config import Config

from aenv_kernel.formats import Formatter
from aenv_kernel.images import SavedImages
from aenv_kernel.randomness import Randomness


def _set_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    if "TZ" in variables:
        time.tzset()


@contextmanager
def _overridden(variables: Mapping[str, str]) -> Iterator[None]:
    saved = {name: os.environ.get(name) for name in variables}
    try:
        _set_variables(variables)
        yield
    finally:
        _set_variables(saved)


def _pack_any_text(pack: Callable[[Any], bytes], message: Any) -> bytes:
    """Jupyter would drop a whole message for one lone surrogate."""
    try:
        return pack(message)
    except UnicodeError:
        return json.dumps(message, default=str, ensure_ascii=False).encode(errors="replace")


class Kernel(IPythonKernel):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        sys.path.insert(0, "")  # only now, since the kernel has all its own modules
        self.session.pack = partial(_pack_any_text, self.session.pack)
        self._randomness, self._images = Randomness(), SavedImages()
        self.shell.display_formatter = Formatter(parent=self.shell)
        # IPython's own would end the kernel, and lose the context's state.
        self.shell.push({"exit": sys.exit, "quit": sys.exit}, interactive=False)

    async def do_execute(self, code: str, silent: bool, **options: Any) -> Any:
        given = self.get_parent()["metadata"]["aenv"]
        self._randomness.enter(given["sandbox_id"])
        self._images.begin_cell()
        _set_variables(given["variables"])
        with _overridden(given["overrides"]):
            return await super().do_execute(code, silent, **options)


class Application(IPKernelApp):
    def init_heartbeat(self) -> None:
        """The server watches the process instead, and each thread makes a restore slower."""

    def init_kernel(self) -> None:
        # No client can reach the debugger, whose import is slow and takes memory.
        sys.modules["debugpy"] = None  # type: ignore[assignment]
        super().init_kernel()
        del sys.modules["debugpy"]

    def start(self) -> None:
        gc.freeze()  # or a collection would copy the pages that clones share
        super().start()

    def init_iopub(self, context: Any) -> None:
        context.sndhwm = 0  # past this mark, output would be dropped
        super().init_iopub(context)

    def init_io(self) -> None:
        super().init_io()
        # The server reads these descriptors itself, so that no child's output comes too late.
        sys.stdout.fileno, sys.stderr.fileno = lambda: 1, lambda: 2  # type: ignore[method-assign]


if __name__ == "__main__":
    config = Config()
    config.IPKernelApp.kernel_class = Kernel
    config.IPKernelApp.capture_fd_output = False
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "nocolor"
    Application.launch_instance(config=config)
