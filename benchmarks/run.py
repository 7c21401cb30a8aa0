"""Takes the measures that the command line names, prints their table, and writes the report."""

import argparse
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

from benchmarks import (
    branches,
    bursts,
    cli,
    clones,
    cluster,
    defences,
    density,
    growth,
    interpreter,
    layers,
    many_templates,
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
    toolkits,
    transfers,
    trials,
    workers,
    workloads,
)
from benchmarks.description import changed_settings, describe_host
from benchmarks.host import say
from benchmarks.options import add_json_option, add_report_option, require_root
from benchmarks.report import HEADER
from benchmarks.report_file import Outcome, ReportFile
from benchmarks.runner import Measure, Runner, open_bench

MEASURES: dict[str, Measure] = {
    "create": starts.create,
    "toolkit": toolkits.toolkit,
    "command": starts.command,
    "sustained": starts.sustained,
    "workers": workers.workers,
    "inside": workloads.inside,
    "transfer": transfers.transfer,
    "pause": pauses.pause,
    "warm": branches.warm,
    "interpreter": interpreter.interpreter,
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
    "templates": many_templates.many_templates,
    "soak": soak.soak,
    "cpu-queue": soak.cpu_queue,
    "defences": defences.defences,
    "packages": packages.packages,
    "cli": cli.cli,
    "layers": layers.layers,
    "on-demand": on_demand.on_demand,
    "cluster": cluster.cluster,
    "packing": packing.packing,
    "microvm": microvms.microvm,
}
COMMANDS = {"tampering": tampering.main, "rewards": rewards.main}
"""These have options and tables of their own, so each runs alone."""


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the home is torn down
    if sys.argv[1:] and (command := COMMANDS.get(sys.argv[1])):
        sys.exit(command(sys.argv[2:]))
    alone = f"These run alone, and each has its own --help: {', '.join(COMMANDS)}"
    parser = argparse.ArgumentParser(prog="python -m benchmarks", epilog=alone)
    parser.add_argument("measures", nargs="*", metavar="MEASURE", help=", ".join(MEASURES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies samples and sandboxes")
    add_report_option(parser)
    add_json_option(parser)
    arguments = parser.parse_args()
    if unknown := set(arguments.measures) - set(MEASURES):
        parser.error(f"unknown measure {unknown.pop()}: choose from {', '.join(MEASURES)}. {alone}")
    require_root(parser)
    chosen = {name: MEASURES[name] for name in arguments.measures or MEASURES}
    run = {"Date": time.strftime("%F", time.gmtime()), "Scale": f"{arguments.scale:g}"}
    report = ReportFile(arguments.report, run | describe_host(), {n: Outcome() for n in chosen})
    with suppress(subprocess.CalledProcessError):  # a wrong setting fails the server's start too
        report.settings = changed_settings()
    print(HEADER, flush=True)
    try:
        has_passed = Runner(chosen, report, arguments.json).run(
            partial(open_bench, arguments.scale)
        )
    finally:
        say(f"The report is in {report.path.absolute()}")
    sys.exit(0 if has_passed else 1)
