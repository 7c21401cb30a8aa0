"""The catalog on PostgreSQL. The tests of collection and publishing run here as on SQLite."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import cache

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from aenv_core.catalog import nodes, ownership, sandboxes, stored, templates
from aenv_core.catalog.postgres import open_shared_catalog
from aenv_core.catalog.schema import metadata
from aenv_core.model.errors import InvalidRequestError, SetupError, UnavailableError
from tests.support.postgres import Postgres
from tests.unit.snapshots import depot as depots
from tests.unit.snapshots.conftest import depot, randomness  # noqa: F401
from tests.unit.snapshots.test_collector import *  # noqa: F403
from tests.unit.snapshots.test_generations import (
    test_what_is_kept_stays_whole_and_all_else_goes as _random_history,
)

PATIENCE = 60


@pytest.fixture(scope="module")
def postgres():
    """Its own, since a test here stops it."""
    with Postgres() as server:
        yield server


@pytest.fixture(autouse=True)
def _depots_on_postgres(postgres, monkeypatch):
    database = cache(lambda path: postgres.make_database())
    monkeypatch.setattr(
        depots, "open_catalog", lambda path: open_shared_catalog(database(path), PATIENCE)
    )


async def test_a_random_history_on_two_connections(tmp_path):
    await _random_history(tmp_path, seed=0)


async def test_servers_that_start_at_once_get_one_schema_and_one_template(postgres):
    url = postgres.make_database()
    async with AsyncExitStack() as stack:
        opening = (stack.enter_async_context(open_shared_catalog(url, PATIENCE)) for _ in range(4))
        catalogs = await asyncio.gather(*opening)
        compare = lambda db: compare_metadata(MigrationContext.configure(db), metadata)  # noqa: E731
        assert await catalogs[0].run(compare) == []
        request = "owner", "node", "name", ["tag"], depots.RESOURCES
        builds = await asyncio.gather(*(c.run(templates.add_build, *request) for c in catalogs))
        assert len({build.template.id for build in builds}) == 1
        with pytest.raises(InvalidRequestError):
            await catalogs[0].run(templates.get_template, "owner", "a\0b")
        await catalogs[0].run(
            lambda db: db.execute(text("UPDATE alembic_version SET version_num=9"))
        )
    with pytest.raises(SetupError, match="upgrade aenv"):
        await open_shared_catalog(url, PATIENCE).__aenter__()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("password", "secret", "authentication"),
        ("/postgres", "/none", "not exist"),
        ("@", "%z@", ""),
    ],
)
async def test_a_wrong_url_is_explained_without_its_password(postgres, old, new, words):
    url = postgres.url().removeprefix("postgresql://").replace(old, new)
    with pytest.raises(SetupError, match=r"cluster\.catalog_url") as failure:
        await open_shared_catalog(f"postgresql://{url}", 3600).__aenter__()
    assert words in str(failure.value)
    assert "tests-" not in str(failure.value)


async def test_a_query_waits_for_a_restart_but_not_for_ever(postgres):
    url = postgres.make_database()
    async with open_shared_catalog(url, PATIENCE) as patient, open_shared_catalog(url, 1) as hasty:
        identity = await patient.run(stored.catalog_id)
        postgres.crash()
        try:
            waiting = asyncio.create_task(patient.run(stored.catalog_id))
            with pytest.raises(UnavailableError):
                await hasty.run(stored.catalog_id)
        finally:
            postgres.start()
        assert [await waiting, await hasty.run(stored.catalog_id)] == [identity] * 2


async def test_one_node_adopts_a_sandbox_and_its_earlier_node_is_fenced(tmp_path):
    async with AsyncExitStack() as stack:
        old, *others = [
            await stack.enter_async_context(depots.open_depot(tmp_path, name)) for name in "abcd"
        ]
        for each in (old, *others):
            await each.catalog.run(nodes.join, each.node, "home", "{}", "{}")
        snapshot = await old.add({depots.HEAP: b"memory"})
        sandbox = await old.place(snapshot)
        adopt = lambda by: by.catalog.run(ownership.adopt, sandbox.id, by.node)  # noqa: E731
        await old.publisher.publish(snapshot, sandbox)
        assert await adopt(others[0]) is None
        assert await old.catalog.run(nodes.declare_lost, old.node, 0) is None  # it has beaten since
        assert await old.catalog.run(nodes.declare_lost, old.node, 1) == 0
        with pytest.raises(UnavailableError):
            await adopt(old)
        (winner,) = filter(None, await asyncio.gather(*map(adopt, others)))

        with pytest.raises(sandboxes.DisownedError):
            await old.place(snapshot, sandbox, running=True)
        assert not await old.kill(replace(sandbox, node=old.node))
        assert not await old.catalog.run(stored.claim_manifest, "k", "a", sandbox.id, snapshot.id)
        await old.catalog.run(ownership.release, sandbox.id, 1)
        assert await old.catalog.run(sandboxes.find, sandbox.id) == winner
