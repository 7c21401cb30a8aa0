"""Gives each clone of a kernel its own random numbers, unless a cell has chosen a seed."""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from aenv_kernel.import_hooks import after_import


class _Generator:
    """The global generator of a module. This notes whether code has set its state."""

    def __init__(self, module: ModuleType, *setters: str) -> None:
        self._seed = module.seed
        self._is_chosen = False
        for name in setters:
            setattr(module, name, self._noting(module, name))

    def renew(self) -> None:
        if not self._is_chosen:
            self._seed()

    def _noting(self, module: ModuleType, name: str) -> Callable[..., Any]:
        setter = getattr(module, name)

        @functools.wraps(setter)
        def note_and_set(*arguments: Any, **options: Any) -> Any:
            self._is_chosen = any(each is not None for each in (*arguments, *options.values()))
            return setter(*arguments, **options)

        # pickle finds a function by these.
        note_and_set.__module__, note_and_set.__qualname__ = module.__name__, name
        return note_and_set


class Randomness:
    def __init__(self) -> None:
        self._sandbox_id = ""
        self._generators: list[_Generator] = []
        self._watch("random", "seed", "setstate")
        self._watch("numpy.random", "seed", "set_state")

    def enter(self, sandbox_id: str) -> None:
        """Called before each cell. A new id means that this process is a clone."""
        if sandbox_id == self._sandbox_id:
            return
        is_new, self._sandbox_id = not self._sandbox_id, sandbox_id
        for generator in self._generators:
            generator.renew()
        if ssl := sys.modules.get("ssl"):
            ssl.RAND_add(os.urandom(48), 48)
        if tempfile := sys.modules.get("tempfile"):
            vars(tempfile)["_name_sequence"] = None
        # Not after a fork, where running children hold the key too.
        if is_new and (multiprocessing := sys.modules.get("multiprocessing")):
            multiprocessing.current_process().authkey = os.urandom(32)

    def _watch(self, name: str, *setters: str) -> None:
        after_import(name, lambda module: self._generators.append(_Generator(module, *setters)))
