"""Sandboxes' rows for tests of the catalog, and a check of their counts for each database."""

from dataclasses import astuple, replace
from datetime import UTC, datetime, timedelta
from itertools import count

from sqlalchemy import insert, select

from aenv_core.catalog import quotas, sandboxes, schema
from aenv_core.catalog.sandbox_reads import SandboxReads
from aenv_core.ids import new_id
from aenv_core.model.group import Group, Layout, Sidecar
from aenv_core.model.machine import Resources
from aenv_core.model.network import Egress
from aenv_core.model.sandbox import Pause, Sandbox, SandboxFilter, SandboxState, Tier

OWNER, SIZE = "owner", Resources(1, 128, 64)
BEGAN, _NUMBERS = datetime(2030, 1, 1, tzinfo=UTC), count()


def add_snapshot(db):
    row = dict.fromkeys(("id", "owner", "node"), "snapshot")
    rest = {"has_memory": False, "stored": True, "content": {}, "created_at": 0}
    db.execute(insert(schema.snapshots), row | rest)


def a_row(**changes):
    """It runs, and started after all that were made before it."""
    at = BEGAN + timedelta(seconds=next(_NUMBERS))
    about = OWNER, "node", SandboxState.RUNNING, "template", "name", "build", SIZE, {}, {}, Egress()
    sandbox = replace(Sandbox(new_id(), *about, new_id(), at, at), **changes)
    return sandboxes.SandboxRow(sandbox, "snapshot", "machine", 2)


def a_group_row():
    sidecar = Sidecar(Layout("db"), "template", "name", "build", SIZE, {})
    return a_row(group=Group(Layout("main"), (sidecar,)))


def in_state(row, state):
    if state == "running":
        sandbox = replace(row.sandbox, state=SandboxState.RUNNING, pause=None)
        return replace(row, sandbox=sandbox, machine_id="machine")
    pause = Pause(Tier.STORE, BEGAN, is_displaced=state == "displaced")
    sandbox = replace(row.sandbox, state=SandboxState.PAUSED, pause=pause)
    return replace(row, sandbox=sandbox, machine_id=None)


def final_record(row):
    return replace(row.totals.record_of(row.sandbox), ended_at=BEGAN)


def add_all(db, rows, write=sandboxes.add):
    for row in rows:
        write(db, row)


def add_as_first_release(db, row):
    values = sandboxes._changing(row)
    del values["members"], values["sidecar_machines"]
    named = {name: getattr(row.sandbox, name) for name in ("id", "owner", "node", "access_token")}
    db.execute(insert(schema.sandboxes), values | named | {"epoch": 1})


def all_rows(db):
    ids = db.scalars(select(schema.sandboxes.c.id).order_by(schema.sandboxes.c.expires_at)).all()
    return [sandboxes.find(db, each) for each in ids]


def a_mix():
    states = "running", "running", "paused", "displaced"
    return [in_state(a_row(labels={"run": "a\0b"}), state) for state in states]


async def expect_true_counts(catalog, owner=OWNER):
    owned = [row.sandbox for row in await catalog.run(all_rows) if row.sandbox.owner == owner]
    sizes = [size for each in owned if not each.pause or each.is_displaced for size in each.sizes]
    use = len(sizes), sum(each.cores for each in sizes), sum(each.memory_mb for each in sizes)
    assert astuple(await catalog.run(quotas.use_of, owner))[:3] == use
    paused = await SandboxReads(catalog).count_matches(owner, SandboxFilter((SandboxState.PAUSED,)))
    assert paused == sum(bool(each.pause) for each in owned)


async def expect_listed(catalog, rows):
    await expect_true_counts(catalog)
    reads, labelled = SandboxReads(catalog), SandboxFilter(labels=rows[0].sandbox.labels)
    assert await reads.list(OWNER) == [row.sandbox for row in reversed(rows)]
    assert await reads.count_matches(OWNER, labelled) == len(rows)
