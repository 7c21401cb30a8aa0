"""Keeps connections to sandboxes' ports open for later requests.

An idle connection may occupy one of its server's few threads, or its only one. So a port keeps one
connection fewer than its server has been seen to serve at once. To see that, one connection more
is held *on trial* for a moment, unused: a reply on a new connection meanwhile is the proof.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from aenv_core.model.errors import AenvError
from aenv_core.server.proxy.upstream import Upstream

# Shorter than servers' usual timeouts, so that they seldom close a connection as it is reused.
_IDLE_SECONDS = 1.0
_TRIAL_SECONDS = 0.02
_SECONDS_BETWEEN_TRIALS = 5.0
_MAX_FOR_A_PORT = 32
_MAX_IDLE = 1024


class WatchedSandbox(Protocol):
    """One access to a sandbox. After a pause or a rollback, the sandbox has another."""

    @property
    def ending(self) -> AenvError | None: ...

    def on_end(self, callback: Callable[[], None]) -> Callable[[], None]: ...

    def on_save(self, callback: Callable[[], None]) -> Callable[[], None]: ...


PortKey = tuple[WatchedSandbox, int]


@dataclass
class _Port:
    idle: list[Upstream] = field(default_factory=list)
    lent: set[Upstream] = field(default_factory=set)
    on_trial: Upstream | None = None
    served_at_once: int = 0
    """The most connections that the server has had open at once, after a reply on each."""
    trial_ban: asyncio.TimerHandle | None = None
    """Set for a while after a trial that has proved nothing."""

    @property
    def count(self) -> int:
        return len(self.idle) + len(self.lent) + bool(self.on_trial)


class ReusedConnections:
    def __init__(self) -> None:
        self._ports: dict[PortKey, _Port] = {}
        self._watches: dict[Upstream, list[Callable[[], None]]] = {}
        """For each connection that is idle or on trial, what cancels its timer and callbacks."""

    def take(self, key: PortKey) -> Upstream | None:
        """A connection that has served an earlier request. Pass it to `release` afterwards."""
        while (port := self._ports.get(key)) and port.idle:
            if not (upstream := port.idle[-1]).is_quiet():
                self._close(key, upstream)
                continue
            self._unwatch(port.idle.pop())
            port.lent.add(upstream)
            return upstream
        return None

    def wants_another(self, key: PortKey) -> bool:
        """If not, the server should close a new connection, or this host would run out of ports."""
        port = self._ports.get(key) or _Port()
        has_room = port.count < _MAX_FOR_A_PORT and len(self._watches) < _MAX_IDLE
        return has_room and (not port.trial_ban or port.count + 1 < port.served_at_once)

    def release(self, key: PortKey, upstream: Upstream) -> None:
        """Keep or close a connection whose request is over."""
        if key[0].ending or len(self._watches) >= _MAX_IDLE or not upstream.start_next_request():
            self._close(key, upstream)
        elif (port := self._ports.get(key)) and upstream in port.lent:
            port.lent.remove(upstream)
            self._keep_idle(key, upstream)
        else:
            self._add(key, upstream)

    def _add(self, key: PortKey, upstream: Upstream) -> None:
        if known := self._ports.get(key):
            for other in filter(None, [*known.idle, known.on_trial]):
                if not other.is_quiet():  # the server may have closed it to take the new one
                    self._close(key, other)
        port = self._ports.setdefault(key, _Port())
        port.served_at_once = max(port.served_at_once, port.count + 1)
        if proven := port.on_trial:
            port.on_trial = None
            self._unwatch(proven)
            self._keep_idle(key, proven)
        if port.count + 1 < port.served_at_once:
            self._keep_idle(key, upstream)
        elif not port.trial_ban and port.count < _MAX_FOR_A_PORT:
            port.on_trial = upstream
            self._watch(key, upstream, _TRIAL_SECONDS, partial(self._end_trial, key, upstream))
        else:
            self._close(key, upstream)

    def _keep_idle(self, key: PortKey, upstream: Upstream) -> None:
        self._ports[key].idle.append(upstream)
        self._watch(key, upstream, _IDLE_SECONDS, partial(self._close, key, upstream))

    def _end_trial(self, key: PortKey, upstream: Upstream) -> None:
        port = self._ports[key]

        def allow_trials() -> None:
            port.trial_ban = None
            self._forget_if_unused(key)

        port.trial_ban = asyncio.get_running_loop().call_later(
            _SECONDS_BETWEEN_TRIALS, allow_trials
        )
        self._close(key, upstream)

    def _watch(
        self, key: PortKey, upstream: Upstream, seconds: float, expire: Callable[[], None]
    ) -> None:
        close, timer = (
            partial(self._close, key, upstream),
            asyncio.get_running_loop().call_later(seconds, expire),
        )
        self._watches[upstream] = [timer.cancel, key[0].on_end(close), key[0].on_save(close)]

    def _unwatch(self, upstream: Upstream) -> None:
        for cancel in self._watches.pop(upstream, ()):
            cancel()

    def _close(self, key: PortKey, upstream: Upstream) -> None:
        self._unwatch(upstream)
        upstream.socket.close()
        if port := self._ports.get(key):
            port.lent.discard(upstream)
            if upstream in port.idle:
                port.idle.remove(upstream)
            if upstream is port.on_trial:
                port.on_trial = None
            self._forget_if_unused(key)

    def _forget_if_unused(self, key: PortKey) -> None:
        """Another program may take the port next. Only a server with one thread is remembered."""
        port = self._ports[key]
        if port.count or (port.trial_ban and port.served_at_once == 1):
            return
        if port.trial_ban:
            port.trial_ban.cancel()
        del self._ports[key]
