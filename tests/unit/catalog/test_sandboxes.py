"""Counts, listings and tokens of sandboxes. tests/cluster runs these on PostgreSQL too."""

import random
from dataclasses import astuple, replace
from datetime import timedelta

import pytest
from sqlalchemy import text

from aenv_core.catalog import api_keys, ownership, quotas, sandbox_reads, sandboxes
from aenv_core.catalog.sandbox_reads import SandboxReads
from aenv_core.catalog.sqlite import open_catalog
from aenv_core.model.errors import QuotaError
from aenv_core.model.group import member_id, member_token
from aenv_core.model.keys import Limits
from aenv_core.model.machine import Resources
from aenv_core.model.sandbox import SandboxFilter, SandboxPage, SandboxState
from tests.support import stored_sandboxes as stored
from tests.support.stored_sandboxes import BEGAN, OWNER, a_row, in_state

RUNNING, PAUSED = (SandboxState.RUNNING,), (SandboxState.PAUSED,)
STATES = "running", "paused", "displaced"
ODD_TEXTS = "'; DROP TABLE sandboxes; --", '%_\\"', "a\0b", "$.run", ":owner", "é" * 5000, ""


@pytest.fixture
async def catalog(tmp_path):
    async with open_catalog(tmp_path / "catalog.db") as catalog:
        await catalog.run(stored.add_snapshot)
        yield catalog


async def test_a_keys_use_follows_every_change_of_its_rows(catalog):
    choose, owners = random.Random(0), (OWNER, "other")

    def change_one(db):
        rows = stored.all_rows(db)
        row = choose.choice(rows) if rows else None
        size = Resources(choose.choice((0.5, 1, 3)), choose.randrange(128, 999), 64)
        match choose.randrange(12) if row else 0:
            case 0 | 1 | 2 | 3:
                new = a_row(owner=choose.choice(owners), node=choose.choice("abc"), resources=size)
                add = choose.choice((sandboxes.add, stored.add_as_first_release))
                add(db, in_state(new, choose.choice(STATES)))
            case 4:
                sandboxes.add(db, stored.a_group_row())
            case 5 | 6 | 7 | 8 if row.sandbox.node:
                resized = replace(row, sandbox=replace(row.sandbox, resources=size))
                sandboxes.change(db, in_state(resized, choose.choice(STATES)))
            case 9:
                sandboxes.remove(db, stored.final_record(row))
            case 10:
                ownership.remove_unreachable(db, row.sandbox.id, row.sandbox.owner, "no node")
            case 11:
                ownership.clear_lost_node(db, row.sandbox.node, for_good=choose.random() < 0.5)

    for _ in range(150):
        await catalog.run(change_one)
        for owner in owners:
            await stored.expect_true_counts(catalog, owner)


async def test_a_sandbox_that_grows_is_not_counted_twice(catalog):
    await catalog.run(api_keys.add, OWNER, "digest", Limits(cpus=4), False)
    first, second = a_row(), in_state(a_row(), "paused")
    await catalog.run(stored.add_all, [first, second])

    def resize(db, row, cpus):
        sized = replace(row.sandbox, resources=Resources(cpus, 128, 64))
        sandboxes.change(db, in_state(replace(row, sandbox=sized), "running"), grows=True)

    await catalog.run(resize, first, 3)
    with pytest.raises(QuotaError, match="it has 3"):
        await catalog.run(resize, second, 2)
    await catalog.run(resize, second, 1)
    assert astuple(await catalog.run(quotas.use_of, OWNER))[:2] == (2, 4)


def passes(sandbox, wanted):
    names = None, sandbox.template_id, sandbox.template_name
    return (
        sandbox.owner == OWNER
        and sandbox.state in wanted.states
        and wanted.labels.items() <= sandbox.labels.items()
        and wanted.task in (None, sandbox.task)
        and (wanted.template in names or wanted.build_id == sandbox.build_id)
        and sandbox.started_at >= (wanted.started_after or BEGAN)
    )


async def test_pages_and_counts_agree_with_a_plain_filter(catalog, monkeypatch):
    monkeypatch.setattr(sandbox_reads, "_SANDBOXES_AT_ONCE", 11)
    choose = random.Random(1)
    rows = [
        a_row(
            owner=choose.choice((OWNER, OWNER, "other")),
            labels={name: choose.choice("xy") for name in choose.sample("abc", 2)},
            task=choose.choice(("one", "two")),
            template_name=choose.choice(("red", "blue")),
            build_id=choose.choice(("first", "second")),
            started_at=BEGAN + timedelta(microseconds=choose.randrange(30)),  # many are equal
        )
        for _ in range(160)
    ]
    await catalog.run(stored.add_all, rows[:40])
    await catalog.run(stored.add_all, rows[40:], stored.add_as_first_release)
    ended = {row.sandbox.id for row in choose.sample(rows, 20)}
    reads = SandboxReads(catalog, lambda: ended)
    assert await reads.count_matches(OWNER, SandboxFilter(task="one")) > 20
    rows = [in_state(row, choose.choice(STATES)) for row in rows]
    await catalog.run(stored.add_all, rows, sandboxes.change)
    alive = [row.sandbox for row in rows if row.sandbox.id not in ended]
    alive.sort(key=lambda each: (each.started_at, each.id), reverse=True)

    assert await reads.list(OWNER) == [each for each in alive if each.owner == OWNER]
    for wanted in (
        SandboxFilter(),
        SandboxFilter(RUNNING),
        SandboxFilter(PAUSED, {"a": "x"}),
        SandboxFilter(labels={"a": "x", "b": "y"}),
        SandboxFilter(labels={"c": "y"}, task="one", template="red"),
        SandboxFilter(template="red", build_id="first"),
        SandboxFilter(RUNNING, template="template"),
        SandboxFilter(started_after=BEGAN + timedelta(microseconds=15)),
    ):
        expected = [each for each in alive if passes(each, wanted)]
        assert await reads.count_matches(OWNER, wanted) == len(expected) > 0
        assert await reads.search(OWNER, wanted, SandboxPage(13, offset=2)) == expected[2:15]
        for oldest_first in (False, True):
            found, page = [], SandboxPage(7, oldest_first=oldest_first)
            while more := await reads.search(OWNER, wanted, page):
                found += more
                page = replace(page, after=(more[-1].started_at, more[-1].id))
            assert found == (expected[::-1] if oldest_first else expected)


async def test_a_label_is_only_text_and_goes_with_its_sandbox(catalog):
    rows = [a_row(labels={odd: odd}) for odd in ODD_TEXTS]
    await catalog.run(stored.add_all, rows[:2])
    await catalog.run(stored.add_all, rows[2:], stored.add_as_first_release)
    reads = SandboxReads(catalog)
    for row in rows:
        wanted = SandboxFilter(labels=row.sandbox.labels)
        assert await reads.search(OWNER, wanted, SandboxPage()) == [row.sandbox]
        await catalog.run(sandboxes.remove, stored.final_record(row))
    assert not await catalog.run(lambda db: db.scalar(text("SELECT count(*) FROM sandbox_labels")))


async def test_tokens_come_newest_first_without_those_of_ended_sandboxes(catalog, monkeypatch):
    monkeypatch.setattr(sandbox_reads, "_TOKENS_AT_ONCE", 2)
    rows = [a_row(), a_row(owner="other"), a_row(), stored.a_group_row()]
    await catalog.run(stored.add_as_first_release, rows[0])
    await catalog.run(stored.add_all, rows[1:])
    old, other, ended, group = (row.sandbox for row in rows)
    reads = SandboxReads(catalog, lambda: {ended.id})
    sidecar = member_id(group.id, 1), member_token(group.access_token, 1)
    expected = [(each.id, each.access_token) for each in (group, other, old)]
    expected.insert(1, sidecar)

    assert list((await reads.access_tokens()).items()) == expected
    assert [(name, await reads.access_token(name)) for name, _ in expected] == expected
    for name in (ended.id, member_id(group.id, 2), "unknown"):
        assert await reads.access_token(name) is None
