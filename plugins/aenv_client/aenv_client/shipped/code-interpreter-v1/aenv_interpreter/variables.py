"""Code that sets variables, for the kernels that have no other way to be told of them."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from aenv_interpreter.kernel import Cell


@dataclass(frozen=True)
class Statements:
    """Formats for one language. `name` and `value` are literals, and `slot` is a number."""

    quote: Callable[[str], str]
    assign: str
    save: str
    restore: str
    names: str = ".+"
    """The names that the language can set."""
    load: str | None = None
    """Runs the file `{}`, for a kernel that cannot be sent any text as code."""

    def around(self, cell: Cell) -> tuple[str, str]:
        """The code to run before the cell, and after it."""
        before, after = [], []
        for slot, (name, value) in enumerate([*cell.variables.items(), *cell.overrides.items()]):
            if re.fullmatch(self.names, name, re.DOTALL):
                fields = {"name": self.quote(name), "value": self.quote(value), "slot": slot}
                if slot >= len(cell.variables):
                    before.append(self.save.format_map(fields))
                    after.append(self.restore.format_map(fields))
                before.append(self.assign.format_map(fields))
        return "\n".join(before), "\n".join(after)


def _escaped(data: bytes, escape: str) -> str:
    return "".join(chr(n) if chr(n).isalnum() and n < 128 else escape % n for n in data)


def _bash_literal(text: str) -> str:
    return "$'" + _escaped(text.encode(), r"\x%02x") + "'"


def _r_literal(text: str) -> str:
    return '"' + _escaped(text.encode(), r"\x%02x") + '"'


def _java_literal(text: str) -> str:
    """A constant holds less than 64 KiB, so a long text is joined when the code runs."""
    digits = text.encode().hex()
    parts = ",".join(f'"{digits[at : at + 60000]}"' for at in range(0, len(digits) + 1, 60000))
    return f'new String(java.util.HexFormat.of().parseHex(String.join("",{parts})), "UTF-8")'


BASH = Statements(
    _bash_literal,
    assign="export {name}={value}",
    save="_aenv_saved[{slot}]=$(declare -p {name} 2>/dev/null)",
    restore='unset {name}; eval "${{_aenv_saved[{slot}]}}"',
    names="[A-Za-z_][A-Za-z0-9_]*",
    # Its kernel types the code into a terminal, which is slow and takes a tab for a key.
    load=". {} </dev/null",
)
R = Statements(
    _r_literal,
    assign="do.call(Sys.setenv, setNames(list({value}), {name}))",
    save="options(aenv.saved.{slot} = Sys.getenv({name}, NA, names = TRUE))",
    restore="local({{ old <- getOption('aenv.saved.{slot}'); "
    "if (is.na(old)) Sys.unsetenv(names(old)) else do.call(Sys.setenv, as.list(old)) }})",
)
# A JVM cannot change its environment, so these are system properties, as on E2B.
JAVA = Statements(
    _java_literal,
    assign="System.setProperty({name}, {value});",
    save="String _aenv_saved{slot} = System.getProperty({name});",
    restore="System.getProperties().compute({name}, (k, v) -> _aenv_saved{slot});",
)
