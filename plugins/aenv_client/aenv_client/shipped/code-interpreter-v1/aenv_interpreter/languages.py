"""The languages, and the kernel of each."""

from collections.abc import Callable
from dataclasses import dataclass
from glob import glob

from aenv_interpreter import variables
from aenv_interpreter.java import JJAVA, JavaKernel
from aenv_interpreter.jupyter import JupyterKernel
from aenv_interpreter.kernel import Kernel
from aenv_interpreter.node import NODE, NodeKernel

# -P: a file in the context's folder must not take the place of a module that the kernel needs.
_PYTHON = ("/usr/bin/python3", "-P", "-m")
_ALIASES = {"js": "javascript", "ts": "typescript"}


@dataclass(frozen=True)
class Language:
    name: str
    needs: str
    """A pattern for a file that exists if the build has installed the language."""
    make_kernel: Callable[[], Kernel]

    @property
    def is_installed(self) -> bool:
        return bool(glob(self.needs))


_ALL = (
    Language("python", _PYTHON[0], lambda: JupyterKernel([*_PYTHON, "aenv_kernel", "-f", "{}"])),
    Language("javascript", NODE, lambda: NodeKernel("javascript")),
    Language("typescript", NODE, lambda: NodeKernel("typescript")),
    Language(
        "bash",
        "/usr/local/lib/python3*/dist-packages/bash_kernel",
        lambda: JupyterKernel([*_PYTHON, "bash_kernel", "-f", "{}"], variables.BASH),
    ),
    Language(
        "r",
        "/usr/lib/R/site-library/IRkernel",
        lambda: JupyterKernel(
            ["/usr/bin/R", "--no-echo", "-e", "IRkernel::main()", "--args", "{}"],
            variables.R,
            needs_tcp=True,
        ),
    ),
    Language("java", JJAVA, JavaKernel),
)


def installed() -> list[str]:
    return [each.name for each in _ALL if each.is_installed]


def find(given: str) -> Language:
    """Raises ValueError for a language that this sandbox lacks."""
    name = _ALIASES.get(lowered := given.strip().lower(), lowered)
    language = next((each for each in _ALL if each.name == name), None)
    if language and language.is_installed:
        return language
    problem = f"there is no language {given[:100]!r}"
    if language:
        problem = f"this template was built without {name}: add it to the build argument LANGUAGES"
    raise ValueError(f"{problem}. This sandbox has {', '.join(installed())}")
