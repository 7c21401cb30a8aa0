"""The `RunningSandbox` that frontends get. A pause, a rollback or the sandbox's end closes it."""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from aenv_core.guest.streams import copy_error
from aenv_core.guest.trees import GuestTrees
from aenv_core.machines.instance import Instance
from aenv_core.model.errors import AenvError
from aenv_core.model.sandbox import Sandbox

logger = logging.getLogger(__name__)

_Callbacks = dict[object, Callable[[], None]]


class GuestAccess:
    def __init__(self, record: Sandbox, instance: Instance) -> None:
        self.record = record
        self.processes = instance.guest.processes
        self.files = instance.guest.files
        self.trees = GuestTrees(instance.guest, instance.snapshot.start.user)
        self.processes.add_variables(record.env)
        self._instance = instance
        self._ending: AenvError | None = None
        self._is_saving = False
        self._end_callbacks: _Callbacks = {}
        self._save_callbacks: _Callbacks = {}

    @property
    def ending(self) -> AenvError | None:
        return self._ending and copy_error(self._ending)

    async def dial(self, port: int) -> socket.socket:
        loopback = self.record.ingress.exposes_loopback
        connection = None if self._ending else await self._instance.dial(port, loopback=loopback)
        if self._ending:  # the address may be another sandbox's by now
            if connection:
                connection.close()
            raise copy_error(self._ending)
        assert connection
        return connection

    def on_end(self, callback: Callable[[], None]) -> Callable[[], None]:
        return _register(self._end_callbacks, callback, is_due=bool(self._ending))

    def on_save(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Like `on_end`, for the start of a save for a snapshot or a fork."""
        return _register(self._save_callbacks, callback, is_due=self._is_saving)

    @contextmanager
    def saving(self) -> Iterator[None]:
        self._is_saving = True
        try:
            self._call_all(self._save_callbacks)
            yield
        finally:
            self._is_saving = False

    def end(self, error: AenvError) -> None:
        self._ending = error
        self._call_all(self._end_callbacks)

    def _call_all(self, callbacks: _Callbacks) -> None:
        while callbacks:
            try:
                callbacks.popitem()[1]()
            except Exception:
                logger.exception("a callback of sandbox %s failed", self.record.id)


def _register(
    callbacks: _Callbacks, callback: Callable[[], None], *, is_due: bool
) -> Callable[[], None]:
    if is_due:
        return asyncio.get_running_loop().call_soon(callback).cancel
    key = object()
    callbacks[key] = callback

    def cancel() -> None:
        callbacks.pop(key, None)

    return cancel
