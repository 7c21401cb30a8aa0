"""Takes the measures that the command line names, and prints their table."""

import argparse
import os
import platform
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import (
    branches,
    bursts,
    cli,
    clones,
    cluster,
    defences,
    density,
    growth,
    microvms,
    on_demand,
    packages,
    packing,
    pauses,
    rewards,
    scaling,
    second_snapshot,
    services,
    soak,
    starts,
    tampering,
    transfers,
    trials,
    workloads,
)
from benchmarks.bench import Bench
from benchmarks.host import say
from benchmarks.options import add_json_option, require_root
from benchmarks.peers import output_of
from benchmarks.report import HEADER, Row, write_json
from tests.support.server import Server

MEASURES = {
    "create": starts.create,
    "command": starts.command,
    "sustained": starts.sustained,
    "inside": workloads.inside,
    "transfer": transfers.transfer,
    "pause": pauses.pause,
    "warm": branches.warm,
    "snapshot": branches.snapshot,
    "fork": branches.fork,
    "rollback": branches.rollback,
    "growth": growth.growth,
    "second-snapshot": second_snapshot.second_snapshot,
    "bursts": bursts.bursts,
    "harbor": trials.harbor,
    "services": services.services,
    "clones": clones.clones,
    "merged-clones": clones.merged_clones,
    "density": density.density,
    "scaling": scaling.scaling,
    "soak": soak.soak,
    "cpu-queue": soak.cpu_queue,
    "defences": defences.defences,
    "packages": packages.packages,
    "cli": cli.cli,
    "on-demand": on_demand.on_demand,
    "cluster": cluster.cluster,
    "packing": packing.packing,
    "microvm": microvms.microvm,
}
COMMANDS = {"tampering": tampering.main, "rewards": rewards.main}
"""These have options and tables of their own, so each runs alone."""


def _measure(bench: Bench, name: str) -> Iterator[Row]:
    say(name)
    bench.restart()
    bench.busy_waits = 0
    try:
        for row in MEASURES[name](bench):
            doubt = " (BUSY HOST)" if bench.busy_waits else ""
            yield replace(row, measure=row.measure + doubt)
    except Exception as error:
        error.add_note(f"The server's log ends:\n{bench.server.log()[-3000:]}")
        raise
    if bench.busy_waits:
        say(f"{name} is unreliable: {bench.busy_waits} waits for a quiet host were in vain")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the home is torn down
    if sys.argv[1:] and (command := COMMANDS.get(sys.argv[1])):
        sys.exit(command(sys.argv[2:]))
    alone = f"These run alone, and each has its own --help: {', '.join(COMMANDS)}"
    parser = argparse.ArgumentParser(prog="python -m benchmarks", epilog=alone)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies samples and sandboxes")
    add_json_option(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - set(MEASURES):
        parser.error(f"unknown measure {unknown.pop()}: choose from {', '.join(MEASURES)}. {alone}")
    require_root(parser)
    runc = output_of("runc", "--version").partition("\n")[0]
    print(f"{os.cpu_count()} cores, {platform.machine()}, Linux {platform.release()}, {runc}\n")
    with Server() as server, tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        bench = Bench(server, Path(folder), arguments.scale)
        print(f"Sandboxes run on {bench.vmm}.\n\n{HEADER}", flush=True)
        rows = []
        for name in arguments.measures or MEASURES:
            for row in _measure(bench, name):
                print(row, flush=True)
                rows.append(row)
                write_json(arguments.json, rows)  # at once, since a later measure may fail
