"""Work inside a sandbox, beside the same work in a chroot on the host."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from e2b import Template

from benchmarks.bench import Bench, in_turns
from benchmarks.clients import TEMPLATE, PlainClient
from benchmarks.peers import output_of
from benchmarks.report import Row

_TOOLS = "benchmark-tools"
# A C project, and an archive of some thousands of real files.
PREPARE = r"""
apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev make
mkdir /work && cd /work
for file in $(seq 24); do
    echo '#include <stdio.h>' > part$file.c
    for n in $(seq 10); do
        echo "int f$n(int x) { for (int i = 0; i < x; i++) x += putchar(i * $n); return x; }"
    done >> part$file.c
done
tar -cf files.tar -C /usr include lib/python3.11 share/perl
"""
WORKLOADS = {
    "Compile 24 C files, 2 at a time": "ls ../*.c | xargs -P2 -n1 gcc -O2 -c",
    "Fork and run 1,000 programs": "for n in $(seq 1000); do /bin/true; done",
    "Unpack a tar": "tar -xf ../files.tar",
}
# A microVM has a page cache of its own, which the host's sync does not reach.
_TIMED = """set -e; export PATH=/usr/bin:/bin; cd "$(mktemp -d -p /work)"
began=$EPOCHREALTIME; {}; echo $began $EPOCHREALTIME; sync"""


def timed(run: Callable[[Sequence[str]], str], work: str) -> float:
    """Time the work in milliseconds, by the clock of the shell that does it."""
    output = run(["/usr/bin/env", "-i", "/bin/bash", "-c", _TIMED.format(work)])
    began, ended = map(float, output.split())
    os.sync()  # so that the next sample does not pay for this one's writes
    return (ended - began) * 1000


def in_chroot(root: Path, argv: Sequence[str]) -> str:
    return output_of("chroot", root, *argv)


def inside(bench: Bench) -> Iterator[Row]:
    bench.build(_TOOLS, Template().from_template(TEMPLATE).run_cmd(PREPARE), memory_mb=4096)
    root = bench.copy_of(_TOOLS)
    client = PlainClient(bench.server)
    client.create(_TOOLS)
    bench.rest()
    for name, work in WORKLOADS.items():
        bench.require_room()
        ours, theirs = in_turns(
            bench.count(15),
            partial(timed, client.run, work),
            partial(timed, partial(in_chroot, root), work),
        )
        yield Row(name, ours, "native", theirs, "ms", 1.15)
    client.kill()
