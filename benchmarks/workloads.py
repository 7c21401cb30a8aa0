"""Work inside a sandbox, beside the same work in a chroot on the host."""

import os
from collections.abc import Iterator, Sequence

from benchmarks.bench import Bench, in_turns
from benchmarks.clients import PlainClient
from benchmarks.peers import output_of
from benchmarks.report import Row

_WORKLOADS = {
    "Compile 24 C files, 2 at a time": "ls ../*.c | xargs -P2 -n1 gcc -O2 -c",
    "Fork and run 1,000 programs": "for n in $(seq 1000); do /bin/true; done",
    "Unpack a tar": "tar -xf ../files.tar",
}
_TIMED = """set -e; export PATH=/usr/bin:/bin; cd "$(mktemp -d -p /work)"
began=$EPOCHREALTIME; {}; echo $began $EPOCHREALTIME"""


def _elapsed_ms(output: str) -> float:
    began, ended = map(float, output.split())
    os.sync()  # so that the next sample does not pay for this one's writes
    return (ended - began) * 1000


def _compare(bench: Bench, client: PlainClient, work: str) -> Sequence[Sequence[float]]:
    argv = ["/usr/bin/env", "-i", "/bin/bash", "-c", _TIMED.format(work)]
    return in_turns(
        bench.count(15),
        lambda: _elapsed_ms(client.run(argv)),
        lambda: _elapsed_ms(output_of("chroot", bench.root, *argv)),
    )


def inside(bench: Bench) -> Iterator[Row]:
    client = PlainClient(bench.server)
    client.create()
    for name, work in _WORKLOADS.items():
        bench.require_room()
        ours, theirs = _compare(bench, client, work)
        yield Row(name, ours, "native", theirs, "ms", 1.15)
    client.kill()
