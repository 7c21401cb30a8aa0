"""The blocking client. It runs the coroutines of `Calls` over a transport that never suspends."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from aenv_client.calls import Calls
from aenv_client.transport import Transport
from aenv_client.wire import Json, Reply, checked_timeout
from aenv_core.cli.access import find_server

P = ParamSpec("P")
T = TypeVar("T")


class _CallsOverTransport(Calls):
    def __init__(self, transport: Transport) -> None:
        super().__init__(transport.read_seconds)
        self._transport = transport

    async def _send(
        self, method: str, target: str, body: Json | None, seconds: float | None
    ) -> Reply:
        return self._transport.call(method, target, body, seconds)


def blocking(
    method: Callable[Concatenate[Calls, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["BlockingCalls", P], T]:
    """A method of `Calls` as a plain method, with the same parameters and result."""

    @wraps(method)
    def run(self: "BlockingCalls", /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            method(_CallsOverTransport(self.transport), *args, **kwargs).send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        raise RuntimeError(f"{method.__qualname__} awaited something other than _send")

    return run


class BlockingCalls:
    """What `Client` and the commands share."""

    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    create_group = blocking(Calls.create_group)
    sandbox = blocking(Calls.sandbox)
    sandboxes = blocking(Calls.sandboxes)
    prefetch = blocking(Calls.prefetch)
    snapshot = blocking(Calls.snapshot)
    snapshots = blocking(Calls.snapshots)
    delete_snapshots = blocking(Calls.delete_snapshots)
    rollback = blocking(Calls.rollback)
    wait_for_tier = blocking(Calls.wait_for_tier)
    set_paused_retention = blocking(Calls.set_paused_retention)
    set_phase = blocking(Calls.set_phase)
    changes = blocking(Calls.changes)
    record = blocking(Calls.record)
    records = blocking(Calls.records)
    record_page = blocking(Calls.record_page)
    summarize_run = blocking(Calls.summarize_run)
    summarize_records = blocking(Calls.summarize_records)
    recordings = blocking(Calls.recordings)
    recording = blocking(Calls.recording)
    delete_recording = blocking(Calls.delete_recording)
    pause_run = blocking(Calls.pause_run)
    resume_run = blocking(Calls.resume_run)
    kill_run = blocking(Calls.kill_run)
    events = blocking(Calls.events)


class Client(BlockingCalls):
    """Calls an aenv server for what E2B's SDK lacks. Threads may share a client.

    Without `url` and `api_key`, it finds the server as the `aenv` command does.
    `timeout` is how many seconds a call that only reads waits for the server.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, timeout: float = 60
    ) -> None:
        super().__init__(Transport(find_server(url, api_key), checked_timeout(timeout)))

    def close(self) -> None:
        self.transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
