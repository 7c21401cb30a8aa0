"""A query's cost, as SQLite counts its own steps, must not grow with the number of templates."""

from dataclasses import replace

import pytest
from sqlalchemy import update

from aenv_core.catalog import (
    garbage,
    overviews,
    pulls,
    resolving,
    schema,
    snapshots,
    stored,
    sweep,
    template_pages,
    templates,
)
from aenv_core.catalog.sqlite import open_catalog
from aenv_core.model.machine import Resources
from aenv_core.model.sandbox import SandboxPage
from aenv_core.model.snapshot import Snapshot, StartSettings, StoredFile
from aenv_core.model.template import SnapshotFilter
from tests.support.stored_sandboxes import OWNER, a_row
from tests.support.stored_templates import copy_template
from tests.unit.catalog.test_sandbox_costs import steps

SIZE = Resources(1, 256, 1024)


def add_snapshot(db, name):
    file = StoredFile(name, "ext4", 1)
    snapshot = Snapshot(name, {"image": file}, StartSettings("root", None, {}), "container")
    snapshots.add_snapshot(db, OWNER, "node", snapshot, (), [file])
    return name


def add_template(db, name):
    build = templates.add_build(db, OWNER, "node", name, ["default"], SIZE)
    templates.finish_build(db, build, add_snapshot(db, name))
    snapshots.set_step(db, OWNER, name, "node", name)
    stored.claim_manifest(db, name, "node", build.id, name)
    return build


def add_taken(db, name, **labels):
    sandbox = replace(a_row(labels=labels).sandbox, node="node")
    return templates.add_snapshot_build(db, sandbox, name, "default", add_snapshot(db, name))[0]


def costs(db, number):
    middle = templates.get_template(db, OWNER, "built-20")
    pages = {
        "first": SandboxPage(10),
        "deep": SandboxPage(10, (middle.created_at, middle.id)),
        "oldest": SandboxPage(10, oldest_first=True),
    }
    rare = add_taken(db, f"rare-{number}", step=str(number))
    filters = {
        "all": SnapshotFilter(),
        "a run": SnapshotFilter(labels={"run": "r"}),
        "a step": SnapshotFilter(labels={"step": str(number)}),
        "a name": SnapshotFilter("taken-20"),
        "a sandbox": SnapshotFilter(sandbox_id=rare.sandbox_id),
    }
    unused = sweep.Suspects(["built"], [add_snapshot(db, f"unused{number}")], ["built"], ["built"])
    queries = {
        **{name: (overviews.of_owner, OWNER, page) for name, page in pages.items()},
        **{
            name: (overviews.snapshots_of, OWNER, wanted, pages["first"])
            for name, wanted in filters.items()
        },
        "by name": (templates.ready_build, OWNER, middle.name, "default"),
        "by id": (templates.ready_build, OWNER, middle.id, "default"),
        "on a gateway": (resolving.resolve_template, OWNER, middle.name, "default"),
        "a label": (pulls.has_template, OWNER, "absent", "1"),
        "one": (overviews.of_template, OWNER, middle.name),
        "a build": (add_template, f"new-{number}"),
        "a snapshot": (add_taken, f"last-{number}"),
        "a deletion": (templates.remove_template, OWNER, f"new-{number}", None),
        "by label": (templates.remove_snapshots, [rare.id]),
        "expiry": (templates.expired_snapshots, 32),
        "publishing": (templates.unpublished, "node"),
        "a start": (templates.fail_unfinished, "node", None),
        "a start's pulls": (pulls.remove_unfinished, "node", None),
        "a round": (sweep.mark_and_sweep, sweep.HoldLease("node", 60, set(), 99), set(), unused),
        "files": (garbage.remove_files, [f"unused{number}"]),
    }
    found = {name: steps(db, *query) for name, query in queries.items()}
    templates.remove_template(db, OWNER, f"last-{number}", None)
    return found


async def test_no_cost_grows_with_the_number_of_templates(tmp_path, monkeypatch):
    monkeypatch.setattr(template_pages, "_COMMON_LABEL_ROWS", 20)
    path, found = tmp_path / "catalog.db", []
    async with open_catalog(path) as catalog:
        built = await catalog.run(add_template, "built")
        taken = await catalog.run(add_taken, "taken", run="r")
        for numbers in range(1, 50), range(50, 1000):
            for build in built, taken:
                copy_template(path, build.template.id, numbers)
            found.append(await catalog.run(costs, numbers.stop))
    few, many = found
    assert {name: (few[name], cost) for name, cost in many.items() if cost > 1.2 * few[name]} == {}


@pytest.mark.parametrize("oldest_first", [False, True])
async def test_pages_give_each_template_once_even_if_times_are_equal(tmp_path, oldest_first):
    async with open_catalog(tmp_path / "catalog.db") as catalog:
        for number in range(12):
            build = await catalog.run(add_template, f"t{number}")
            this = update(schema.templates).filter_by(id=build.template.id)
            moment = this.values(created_at=1_800_000_000.0000005 + number // 3 * 0.1234567)
            await catalog.run(lambda db, moment=moment: db.execute(moment))
        page, listed = SandboxPage(2, oldest_first=oldest_first), []
        while found := await catalog.run(overviews.of_owner, OWNER, page):
            listed += [(each.template.created_at, each.template.id) for each in found]
            assert len(listed) <= 12
            page = replace(page, after=listed[-1])
        await catalog.run(add_taken, "snapshot")
        assert await catalog.run(template_pages.count_templates, OWNER) == 12
        last = await catalog.run(overviews.of_owner, OWNER, replace(page, after=None, offset=11))
        assert [each.template.id for each in last] == [listed[-1][1]]
    assert (listed, len(listed)) == (sorted({*listed}, reverse=not oldest_first), 12)
