"""A microVM's starts and saves: beside a bare Firecracker, beside their targets, and in steps."""

import asyncio
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import sqlalchemy

from aenv_core.catalog.snapshots import get_snapshot
from aenv_core.catalog.templates import ready_build
from aenv_core.host.files import clone
from aenv_core.host.namespaces import entered_network, new_network
from aenv_core.model.guest import Command
from aenv_core.model.keys import ADMIN
from aenv_core.model.snapshot import IMAGE, MEMORY, STARTED, TEMPLATE
from aenv_core.model.template import DEFAULT_TAG
from aenv_core.network.layout import INNER_LINK
from aenv_core.testing.vmm_rig import connected, read_to_exit
from aenv_firecracker import requests
from aenv_firecracker.api import send
from aenv_firecracker.control import Control, InitCall
from aenv_firecracker.memory import read_state
from benchmarks import clients
from benchmarks.bench import POOL_OFF, Bench, expect, in_turns
from benchmarks.clients import PlainClient
from benchmarks.description import firecracker_assets
from benchmarks.needs import lack_of
from benchmarks.report import Row
from benchmarks.start_steps import count_steps, system_calls

_ECHO = ["/bin/echo", "ok"]
_SECONDS = 300
_TARGET_MS = {"Create": 40, "Resume": 50, "Pause": 85, "Snapshot": 35}


class _BareFirecracker:
    """The peer: Firecracker with no jailer, cgroup or server, and with its disk and tap ready."""

    def __init__(self, bench: Bench, stack: ExitStack) -> None:
        self._assets, home = firecracker_assets(), bench.server.home
        with sqlalchemy.create_engine(f"sqlite:///{home}/catalog.db").connect() as catalog:
            build = ready_build(catalog, ADMIN, clients.TEMPLATE, DEFAULT_TAG)
            stored = get_snapshot(catalog, str(build.snapshot_id)).files
        files = {
            role.removeprefix(MEMORY): home / "volume/files" / stored[role].id for role in stored
        }
        self._disk = files[STARTED]
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=home / "volume")))
        for name in (IMAGE, TEMPLATE, requests.PAGES):
            (self._folder / name).symlink_to(files[name])
        (self._folder / requests.STATE).write_bytes(read_state(files, build.resources.memory_mb)[2])
        self._network = new_network()
        stack.callback(os.close, self._network)
        with entered_network(self._network):
            subprocess.run(
                ["ip", "tuntap", "add", INNER_LINK, "mode", "tap", "vnet_hdr"], check=True
            )

    def _connect(self, name: str, timeout_seconds: float) -> socket.socket:
        with ExitStack() as stack:
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout_seconds)
            connection.connect(str(self._folder / name))
            stack.pop_all()
        return connection

    def _api(self) -> socket.socket:
        began = time.monotonic()
        while (waited := time.monotonic() - began) < _SECONDS:
            with suppress(FileNotFoundError, ConnectionRefusedError):
                return self._connect(requests.API_SOCKET, _SECONDS)
            time.sleep(max(waited / 20, 0.0005))  # on one CPU, asking takes time from Firecracker
        raise TimeoutError("Firecracker did not start")

    async def _reply(self) -> None:
        async def connect() -> socket.socket:
            return control.dial_agent()

        send(self._api(), requests.to_restore(self._assets.version, tracked=False))
        control = Control(self._connect, _SECONDS)
        # The snapshot holds a frozen sandbox.
        control.ask(InitCall.WAKE, mtu=1500, calls_agent=True)
        async with connected(connect) as guest:
            expect((await read_to_exit(await guest.processes.start(Command(_ECHO))))[0], b"ok\n")

    def restore(self, bench: Bench) -> float:
        for name in (requests.PRIVATE, requests.API_SOCKET, requests.VSOCK):
            (self._folder / name).unlink(missing_ok=True)
        clone(self._disk, self._folder / requests.PRIVATE)
        command = [
            str(self._assets.firecracker),
            "--api-sock",
            requests.API_SOCKET,
            "--level",
            "Error",
        ]
        with ExitStack() as stack:
            loop, null = stack.enter_context(asyncio.Runner()), subprocess.DEVNULL
            loop.get_loop()

            def start_and_ask() -> None:
                with entered_network(self._network):
                    process = subprocess.Popen(command, cwd=self._folder, stdin=null, stdout=null)
                stack.enter_context(process)
                stack.callback(process.kill)
                loop.run(self._reply())

            return bench.rested(start_and_ask)


class _Operations:
    """Each start ends with the first output of a command."""

    def __init__(self, bench: Bench) -> None:
        self.client, self.child = PlainClient(bench.server), PlainClient(bench.server)

    def create(self) -> None:
        expect(self.client.create().started_by, "restore")
        expect(self.client.run(_ECHO), "ok\n")

    def pause(self) -> None:
        self.client.pause()
        self.client.wait_for("local")

    def resume(self) -> None:
        self.client.connect()
        expect(self.client.run(_ECHO), "ok\n")

    def fork(self) -> None:
        expect(self.child.on(*self.client.fork(1)).run(_ECHO), "ok\n")


def _creates(bench: Bench, operations: _Operations) -> Iterator[Row]:
    def ours() -> float:
        taken = bench.rested(operations.create)
        operations.client.kill()
        return taken

    with ExitStack() as stack:
        peer = _BareFirecracker(bench, stack)
        creates, restores = in_turns(bench.count(30), ours, lambda: peer.restore(bench))
    measure = "Create to first output, pool off"
    yield Row(measure, creates, "bare Firecracker restore", restores, "ms", 1.3)
    yield Row.alone("MicroVM: create to first output", creates, "ms", _TARGET_MS["Create"])


def _saves(bench: Bench, operations: _Operations) -> Iterator[Row]:
    client = operations.client

    def snapshot() -> float:
        made: list[str] = []
        taken = bench.rested(lambda: made.append(client.snapshot()))
        client.delete_template(*made)
        return taken

    operations.create()
    pause, resume = (partial(bench.rested, each) for each in (operations.pause, operations.resume))
    pauses, resumes, snapshots = in_turns(bench.count(10), pause, resume, snapshot)
    client.kill()
    yield Row.alone("MicroVM: resume to first output", resumes, "ms", _TARGET_MS["Resume"])
    yield Row.alone("MicroVM: pause to local disk", pauses, "ms", _TARGET_MS["Pause"])
    yield Row.alone("MicroVM: snapshot", snapshots, "ms", _TARGET_MS["Snapshot"])


def _steps(bench: Bench, operations: _Operations) -> Iterator[Row]:
    def count(action: Callable[[], None]) -> dict[str, int]:
        bench.rest()
        return count_steps(system_calls(bench.server.pid, action))

    counts: dict[str, list[dict[str, int]]] = {"create": [], "resume": [], "fork": []}
    for _ in range(bench.count(3)):
        counts["create"].append(count(operations.create))
        operations.pause()
        counts["resume"].append(count(operations.resume))
        counts["fork"].append(count(operations.fork))
        operations.child.kill()
        operations.client.kill()
    for name, samples in counts.items():
        for step in samples[0]:
            yield Row.alone(f"Steps of a {name}: {step}", [each[step] for each in samples], "")


def _idle_clones(bench: Bench, operations: _Operations) -> Row:
    before, clones = bench.settled_available_mib(), []
    for _ in range(bench.count(20)):
        bench.require_room()
        operations.create()
        clones.append(operations.client.sandbox)
    each = (before - bench.settled_available_mib()) / len(clones)
    for sandbox in clones:
        operations.client.on(sandbox).kill()
    return Row.alone(f"{len(clones)} idle clones, memory for each", [each], "MiB", 25)


def microvm(bench: Bench) -> Iterator[Row]:
    # No save is copied to the store meanwhile, which would only keep the host from coming to rest.
    bench.restart(**POOL_OFF, AENV_SNAPSHOTS__STORE_AFTER_SECONDS="36000")
    operations = _Operations(bench)
    yield from _creates(bench, operations)
    yield _idle_clones(bench, operations)
    yield from _saves(bench, operations)
    if lack := lack_of("strace"):
        bench.remark(f"the count of steps is left out, since {lack}")
    else:
        yield from _steps(bench, operations)
