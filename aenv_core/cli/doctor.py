"""`aenv doctor`."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from aenv_core.cli.home import config_option, host_of, read_settings
from aenv_core.cli.host_limits import probe_host_limits
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import AenvError
from aenv_core.model.node import Finding
from aenv_core.node_admin import probe_node
from aenv_core.plugins.selection import PluginSelection, select_plugins
from aenv_core.plugins.vmm_choice import first_failure
from aenv_core.settings.schema import Settings
from aenv_core.settings.sources import Sources

_COLORS = {"ok": "green", "warning": "yellow", "failure": "red"}


@click.command()
@config_option
@click.pass_context
def doctor(context: click.Context, config: Path | None) -> None:
    """Say what this host can do, and how to mend the rest. Exits with 1 if it cannot serve."""
    sources, settings = read_settings(config)
    failed = False
    for finding in _examine(sources, settings):
        failed |= finding.level == "failure"
        click.echo(f"{click.style(f'{finding.level:8}', _COLORS[finding.level])} {finding.message}")
        if finding.cure:
            click.echo(f"{'':8} cure: {finding.cure}")
    context.exit(int(failed))


def _examine(sources: Sources, settings: Settings) -> Iterator[Finding]:
    host = host_of(settings)
    yield Finding("ok", f"the home is {host.home}, with {sources.path or 'no settings file'}")
    if os.geteuid() == 0:
        yield Finding("ok", "running as root")
    else:
        yield Finding("failure", "not running as root, so other checks may fail too", "use sudo")
    yield from _failure_as_finding(partial(probe_node, settings, host))
    yield from probe_host_limits(settings.sandboxes.max_count)
    try:
        selection = select_plugins(sources, settings)
    except AenvError as error:
        yield Finding("failure", str(error))
        return
    yield from _examine_vmms(selection, host)
    for offer in selection.besides_vmms:
        yield from _failure_as_finding(partial(offer.probe, host))
    names = ", ".join(offer.name for offer in selection.besides_vmms)
    yield Finding("ok", f"the other plugins load: {names}")


def _examine_vmms(selection: PluginSelection, host: Host) -> Iterator[Finding]:
    refusals: list[Finding] = []
    for offer in selection.vmms:
        try:
            findings = [
                replace(finding, message=f"{offer.name}: {finding.message}")
                for finding in offer.probe(host)
            ]
        except AenvError as error:
            refusals.append(Finding("failure", str(error)))
            break
        if not first_failure(findings):
            # A VMM can run, so what the stronger VMMs lack is only a warning.
            for refusal in refusals:
                yield replace(refusal, level="warning") if refusal.level == "failure" else refusal
            yield from findings
            yield Finding("ok", f"sandboxes run on the vmm {offer.name!r}")
            return
        refusals += findings
    yield from refusals


def _failure_as_finding(probe: Callable[[], Sequence[Finding]]) -> Sequence[Finding]:
    try:
        return probe()
    except (AenvError, OSError) as error:
        return [Finding("failure", str(error))]
