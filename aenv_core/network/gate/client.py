"""The server's side of the gate, which starts it when first needed and again after a failure."""

import asyncio
import logging
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from aenv_core.host.cgroups import Cgroup
from aenv_core.host.daemons import listening_at, start_daemon
from aenv_core.host.shared import locked_for_long
from aenv_core.host.tasks import to_completion
from aenv_core.interfaces.provider import Host
from aenv_core.model.network import Egress
from aenv_core.network.gate import calls
from aenv_core.network.gate.messages import (
    VERSION,
    GateReply,
    GateRequest,
    GateSettings,
    SlotRules,
)

logger = logging.getLogger(__name__)

_REPLY_SECONDS = 30
_REPORT_SECONDS = 10  # a sandbox's kill waits for the report


class GateDownError(OSError):
    """The gate does not start, so no older rules are in force either. `repair` keeps trying."""


def stop_gate(instance: str) -> None:
    """Blocks. Safe to repeat."""
    _cgroup(instance).remove()


def _cgroup(instance: str) -> Cgroup:
    return Cgroup.of_home(instance).child("gate")


class GateClient:
    """All but `recover` and `close_proxy` raise OSError. With no gate, no name is looked up."""

    def __init__(self, host: Host, folder: Path, settings: GateSettings) -> None:
        self._instance, self._worker = host.instance, host.worker
        self._is_own: Callable[[int], bool] = lambda _: False
        self._socket = folder.absolute() / "gate.socket"  # only root can enter the folder
        self._log = folder.absolute() / "gate.log"
        self._settings = settings
        self._lock = asyncio.Lock()
        self._proxies: dict[int, tuple[SlotRules, int] | None] = {}
        """By slot, the proxy's rules and namespace. None from `recover` until `enforce`."""

    async def recover(self, in_use: Collection[int], is_own: Callable[[int], bool]) -> None:
        """`is_own` tells the slots that this worker may close from the other workers'."""
        self._is_own = is_own
        try:
            served = set((await self._send(GateRequest(settings=self._settings))).posts)
            await self._send(GateRequest(close=list(filter(is_own, served.difference(in_use)))))
        except OSError:
            if self._worker.is_main:
                await self._stop()
        else:
            self._proxies = dict.fromkeys(served.intersection(in_use))

    async def enforce(self, index: int, namespace: int, egress: Egress) -> None:
        rules = SlotRules(index=index, egress=egress)
        async with self._lock:
            self._proxies[index] = rules, namespace
            reply = None
            with suppress(OSError):
                reply = await self._send(GateRequest(enforce=rules), namespace)
            # The error may be that of a gate which another worker is just starting.
            if not reply or (reply.error and self._worker.count > 1):
                await self._restart()
                reply = await self._send(GateRequest(enforce=rules), namespace)
        if reply.error:
            raise OSError(f"the gate failed: {reply.error}")

    async def close_proxy(self, index: int) -> None:
        async with self._lock:
            if index not in self._proxies:
                return
            del self._proxies[index]
            with suppress(OSError):  # `repair` then replaces the gate, and with it this proxy
                await self._send(GateRequest(close=[index]))

    async def report(self, index: int, since: int | None) -> GateReply:
        async with asyncio.timeout(_REPORT_SECONDS):
            reply = await self._send(GateRequest(report=index, since=since))
        if reply.error:
            raise OSError(f"the gate failed: {reply.error}")
        return reply

    async def repair(self) -> None:
        async with self._lock:
            if not self._proxies:
                return
            try:
                served = (await self._send(GateRequest())).posts
            except OSError as error:
                logger.warning("The gate is down (%s); starting it again", error)
                await self._restart()
            else:
                await self._send_missing(served)

    async def _send_missing(self, served: Collection[int]) -> None:
        if extra := list(filter(self._is_own, set(served) - self._proxies.keys())):
            await self._send(GateRequest(close=extra))
        for index in self._proxies.keys() - served:
            if known := self._proxies[index]:
                await self._send(GateRequest(enforce=known[0]), known[1])

    async def _stop(self) -> None:
        await to_completion(asyncio.to_thread(stop_gate, self._instance))

    async def _restart(self) -> None:
        async with locked_for_long(self._worker, "gate"):
            reply = None
            with suppress(OSError):
                if self._worker.count > 1:  # another may have restarted it meanwhile
                    reply = await self._send(GateRequest(settings=self._settings))
            if not reply:
                await self._stop()
                try:
                    await to_completion(asyncio.to_thread(self._start))
                    reply = await self._send(GateRequest(settings=self._settings))
                except OSError as error:
                    raise GateDownError(f"the gate does not start: {error}") from error
        await self._send_missing(reply.posts)

    def _start(self) -> None:
        home, cgroup = Cgroup.of_home(self._instance), _cgroup(self._instance)
        home.create_parent()
        cgroup.create(favoured=True)
        arguments = ["-P", "-m", __package__, str(self._log), *cgroup.join_files]
        # The settings bring these, so that a later server can also take them away.
        env = {name: text for name, text in os.environ.items() if not is_gates_variable(name)}
        with listening_at(self._socket) as listener:
            start_daemon(arguments, listener, env)

    async def _send(self, request: GateRequest, *namespace: int) -> GateReply:
        message = request.model_dump_json(exclude_defaults=True).encode()
        async with asyncio.timeout(_REPLY_SECONDS):
            answer = await calls.call(self._socket, message, namespace)
        with suppress(ValueError):
            if (reply := GateReply.model_validate_json(answer)).version == VERSION:
                return reply
        raise OSError("it has ended, or is of another version")


def is_gates_variable(name: str) -> bool:
    return name.lower() in (
        "http_proxy",
        "https_proxy",
        "no_proxy",
        "ssl_cert_file",
        "ssl_cert_dir",
    )
