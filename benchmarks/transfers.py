"""1 GiB into and out of a sandbox, beside a plain copy over loopback."""

import functools
import io
import itertools
import multiprocessing
import os
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from e2b import Template

from benchmarks.bench import Bench, in_turns, milliseconds
from benchmarks.clients import TEMPLATE, PlainClient, SdkClient
from benchmarks.host import reset_peak, resident_mib
from benchmarks.report import Row

_MIB = 1 << 20
_BLOCKS = 1024
_SIZE = _BLOCKS * _MIB
_GUEST_FILE = "/large"
_ROOMY = "benchmark-roomy"


def _copy(source: io.RawIOBase | io.BufferedIOBase, write: Callable[[memoryview], object]) -> None:
    view, total = memoryview(bytearray(_MIB)), 0
    while count := source.readinto(view):
        write(view[:count])
        total += count
    if total != _SIZE:
        raise RuntimeError(f"{total} bytes arrived")


def _plain_server(listener: socket.socket, path: Path, receiving: bool) -> None:
    connection = listener.accept()[0]
    with connection, open(path, "wb" if receiving else "rb", buffering=0) as file:
        if receiving:
            _copy(connection.makefile("rb", buffering=0), file.write)
        else:
            _copy(file, connection.sendall)


def _rate(action: Callable[[], object]) -> float:
    return _BLOCKS / milliseconds(action) * 1000


def _plain_copy(path: Path, block: bytes | None) -> float:
    """Sends `block` again and again into the file, or without one reads the file."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("fork").Process(
            target=_plain_server, args=(listener, path, bool(block))
        )
        server.start()
        with socket.create_connection(listener.getsockname()) as connection:

            def transfer() -> None:
                if block:
                    for _ in range(_BLOCKS):
                        connection.sendall(block)
                    connection.shutdown(socket.SHUT_WR)
                    connection.recv(1)
                else:
                    _copy(connection.makefile("rb", buffering=0), len)

            rate = _rate(transfer)
        server.join()
    return rate


def transfer(bench: Bench) -> Iterator[Row]:
    bench.build(_ROOMY, Template().from_template(TEMPLATE), memory_mb=4096)  # caches the file
    bench.rest()
    block, host_file = os.urandom(_MIB), bench.folder / "large"
    plain, sdk = PlainClient(bench.server), SdkClient(bench.server)
    reset_peak(bench.server)
    before = resident_mib(bench.server, "VmRSS")

    def rested(client: PlainClient | SdkClient, measure: Callable[[], float]) -> float:
        bench.require_room()
        client.run(["/bin/sh", "-c", "sync"])  # a microVM has a page cache of its own
        os.sync()  # so that no sample pays for the writes of the one before
        time.sleep(0.5)
        return measure()

    def plain_upload() -> None:
        plain.upload(_GUEST_FILE, itertools.repeat(block, _BLOCKS), _SIZE)

    def sdk_upload() -> None:
        with host_file.open("rb") as file:
            sdk.sandbox.files.write(_GUEST_FILE, file)

    def sdk_download() -> None:
        if sum(map(len, sdk.sandbox.files.read(_GUEST_FILE, format="stream"))) != _SIZE:
            raise RuntimeError("the download is short")

    ways: list[tuple[str, PlainClient | SdkClient, Callable[[], None], Callable[[], None]]] = [
        ("HTTP", plain, plain_upload, lambda: _copy(plain.download(_GUEST_FILE), len)),
        ("SDK", sdk, sdk_upload, sdk_download),
    ]
    for name, client, upload, download in ways:
        client.create(_ROOMY)
        for direction, action, sent in (("Upload", upload, block), ("Download", download, None)):
            ours, theirs = in_turns(
                bench.count(5),
                functools.partial(rested, client, functools.partial(_rate, action)),
                functools.partial(rested, client, functools.partial(_plain_copy, host_file, sent)),
            )
            target = 0.25 if name == "HTTP" else None
            yield Row(f"{direction} 1 GiB, {name}", ours, "plain copy", theirs, "MiB/s", target)
        client.kill()
    peak = resident_mib(bench.server, "VmHWM")
    yield Row("Server's peak memory in those", [peak], "before them", [before], "MiB")
