"""A light episode of the shape that Miles gives one, for tests and benchmarks."""

import asyncio
import base64
import json
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidMessage, InvalidStatus

from tests.support.envd import STREAM, frame, unframe

T = TypeVar("T")

PROGRAM = Path(__file__).with_name("guest_environment.py")
LIFETIME = 1800

_PORT = 8000
_AS_ROOT = {"authorization": f"Basic {base64.b64encode(b'root:').decode()}"}
# The shell stays, since the command's deadline kills it and not its child.
_LAUNCH = 'python3 -I -S -c "$0" > /tmp/environment.log 2>&1; exit'
# The limits are Miles', and the WebSocket client's own for a ping.
_LAUNCH_MS, _HEALTH_SECONDS, _POLL_SECONDS = 60_000, 300, 2
_HANDSHAKE_SECONDS, _PING_SECONDS, _REPLY_SECONDS = 10, 20, 1200
_BETWEEN_PINGS_SECONDS = 5
_CUT = (httpx.NetworkError, httpx.RemoteProtocolError, ConnectionError, InvalidMessage)


class EpisodeError(Exception):
    pass


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise EpisodeError(f"expected {wanted!r}, and got {got!r}")


@dataclass(frozen=True)
class Handle:
    id: str
    token: str

    @classmethod
    def of(cls, reply: dict[str, str]) -> "Handle":
        return cls(reply["sandboxID"], reply["envdAccessToken"])

    @property
    def route(self) -> dict[str, str]:
        return {"e2b-sandbox-id": self.id, "e2b-sandbox-port": str(_PORT)}


@dataclass
class Timings:
    milliseconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.milliseconds[name].append((time.perf_counter() - began) * 1000)


class Trainer:
    """One rollout worker, over plain HTTP, so that nothing is repeated behind a test's back.

    With `on_cut`, a call whose connection breaks is repeated once that returns. An open WebSocket
    never is. `patience` multiplies the time limits, for a host that is slow by design.
    """

    def __init__(
        self,
        url: str,
        api_key: str,
        timings: Timings | None = None,
        on_cut: Callable[[], Awaitable[object]] | None = None,
        patience: float = 1,
    ) -> None:
        self._patience = patience
        self._socket_url = url.replace("http", "ws", 1) + "/ws"
        self._key = {"x-api-key": api_key}
        self._on_cut = on_cut
        self.timings = timings or Timings()
        # Without TLS, so no authorities are loaded.
        self._http = httpx.AsyncClient(
            base_url=url, timeout=_REPLY_SECONDS, trust_env=False, verify=False
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _persist(self, attempt: Callable[[bool], Awaitable[T]]) -> T:
        is_repeat = False
        while True:
            try:
                return await attempt(is_repeat)
            except _CUT:
                if not self._on_cut:
                    raise
                await self._on_cut()
                is_repeat = True

    async def call(
        self, method: str, path: str, *, if_done: Collection[int] = (), **body: object
    ) -> Any:
        """`if_done` has the statuses that a repeat gets when the first attempt had its effect."""

        async def attempt(is_repeat: bool) -> Any:
            content = body if method == "POST" else None
            reply = await self._http.request(method, path, json=content, headers=self._key)
            if not (reply.is_success or (is_repeat and reply.status_code in if_done)):
                raise EpisodeError(f"{method} {path}: {reply.status_code} {reply.text}")
            return reply.json() if reply.content else None

        return await self._persist(attempt)

    async def create(self, template: str, **labels: str) -> Handle:
        fields = {"templateID": template, "timeout": LIFETIME, "metadata": labels}
        with self.timings.of("create"):
            return Handle.of(await self.call("POST", "/v2/sandboxes", if_done=(), **fields))

    async def kill(self, sandbox: Handle) -> None:
        await self.call("DELETE", f"/sandboxes/{sandbox.id}", if_done=[404])

    async def record(self, sandbox: Handle) -> Any:
        return await self.call("GET", f"/aenv/v1/records/{sandbox.id}")

    async def run(
        self, sandbox: Handle, script: str, *arguments: str, background: bool = False
    ) -> str:
        """As root. Gives its output."""
        process = {"cmd": "/bin/sh", "args": ["-c", script, *arguments]}
        request = frame({"process": process, "stdin": False})
        headers = {"e2b-sandbox-id": sandbox.id, "x-access-token": sandbox.token}
        headers |= STREAM | _AS_ROOT | {"connect-timeout-ms": str(_LAUNCH_MS)}

        async def attempt(_: bool) -> str:
            path, received = "/process.Process/Start", b""
            async with self._http.stream("POST", path, content=request, headers=headers) as reply:
                async for chunk in reply.aiter_bytes():
                    received += chunk
                    if background and b'"start"' in received:
                        return ""
            events = [message.get("event", {}) for message in unframe([received])]
            if not any("end" in event and not event["end"].get("exitCode") for event in events):
                raise EpisodeError(f"{script!r} failed in {sandbox.id}: {received!r}")
            output = (event.get("data", {}).get("stdout", "") for event in events)
            return b"".join(map(base64.b64decode, output)).decode().strip()

        return await self._persist(attempt)

    async def launch(self, sandbox: Handle) -> None:
        """Start the environment server, and poll until it is healthy."""
        with self.timings.of("launch"):
            await self.run(sandbox, _LAUNCH, PROGRAM.read_text(), background=True)
            pause = 0.1
            async with asyncio.timeout(_HEALTH_SECONDS * self._patience):
                while not await self.is_healthy(sandbox):
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, _POLL_SECONDS)

    async def is_healthy(self, sandbox: Handle) -> bool:
        reply = await self._persist(lambda _: self._http.get("/health", headers=sandbox.route))
        if not reply.is_success and "port is not open" not in reply.text:
            raise EpisodeError(f"/health of {sandbox.id}: {reply.status_code} {reply.text}")
        return reply.is_success

    @asynccontextmanager
    async def session(self, sandbox: Handle) -> AsyncIterator["Session"]:
        def dial(_: bool) -> connect:
            return connect(
                self._socket_url,
                additional_headers=sandbox.route,
                open_timeout=_HANDSHAKE_SECONDS * self._patience,
                ping_interval=None,
                proxy=None,
            )

        with self.timings.of("handshake"):
            try:
                socket = await self._persist(dial)
            except InvalidStatus as error:
                error.add_note(error.response.body.decode())
                raise
        async with socket, asyncio.TaskGroup() as group:
            session = Session(socket, self.timings, _PING_SECONDS * self._patience)
            pinging = group.create_task(session.keep_pinging())
            yield session
            pinging.cancel()

    async def episode(
        self,
        template: str,
        run: str,
        *,
        solves: bool,
        steps: Sequence[tuple[str, str]] = (),
    ) -> tuple[int, Any]:
        """Gives the reward, which should be 1 if it `solves` and else 0, and the record.

        `steps` are further commands, each with its right output.
        """
        task = "solved" if solves else "unsolved"
        sandbox = await self.create(template, **{"openenv-tbench2-task": task, "run": run})
        try:
            await self.launch(sandbox)
            async with self.session(sandbox) as session:
                word = f"word{secrets.token_hex(8)}"
                expect(await session.ask("reset", word=word), "ready")
                for command, output in [("cat question", word), *steps]:
                    expect(await session.ask("step", command=command), output)
                await self.call("POST", f"/sandboxes/{sandbox.id}/timeout", timeout=LIFETIME)
                attempt = "tr a-z A-Z" if solves else "cat"
                expect(await session.ask("step", command=f"{attempt} < question > answer"), "")
                reward = await session.ask("evaluate")
        except Exception as error:
            error.add_note(f"in sandbox {sandbox.id}")
            await self.kill(sandbox)
            raise
        await self.kill(sandbox)
        return reward, await self.record(sandbox)


class Session:
    def __init__(self, socket: ClientConnection, timings: Timings, ping_seconds: float) -> None:
        self._ping_seconds = ping_seconds
        self._socket = socket
        self._timings = timings

    async def ask(self, kind: str, **fields: str) -> Any:
        with self._timings.of(kind):
            async with asyncio.timeout(_REPLY_SECONDS):
                await self._socket.send(json.dumps({"type": kind, **fields}))
                return json.loads(await self._socket.recv())

    async def ping(self) -> None:
        with self._timings.of("ping"):
            async with asyncio.timeout(self._ping_seconds):
                await (await self._socket.ping())

    async def keep_pinging(self) -> None:
        while True:
            await self.ping()
            await asyncio.sleep(_BETWEEN_PINGS_SECONDS)
