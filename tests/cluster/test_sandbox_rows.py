"""Counts, listings and tokens on PostgreSQL. SQLite's tests of them run here too."""

import asyncio

import psycopg
import pytest
from sqlalchemy import NullPool, create_engine, text

from aenv_core.catalog import api_keys, sandboxes
from aenv_core.catalog.postgres import open_shared_catalog
from aenv_core.catalog.sandbox_reads import SandboxReads
from aenv_core.model.errors import QuotaError
from aenv_core.model.keys import Limits
from tests.support import stored_records
from tests.support import stored_sandboxes as stored
from tests.support.postgres import Postgres
from tests.support.stored_sandboxes import OWNER, a_row
from tests.unit.catalog.test_sandboxes import *  # noqa: F403


@pytest.fixture(scope="module")
def server():
    with Postgres() as server:
        yield server


@pytest.fixture
def url(server):
    return server.make_database()


@pytest.fixture
def engine(url):
    return create_engine(
        "postgresql+psycopg://", creator=lambda: psycopg.connect(url), poolclass=NullPool
    )


@pytest.fixture
async def catalog(url):
    async with open_shared_catalog(url, 60, connections=8) as catalog:
        await catalog.run(stored.add_snapshot)
        yield catalog


async def test_an_unlimited_keys_writes_do_not_wait_for_each_other(catalog, engine):
    await catalog.run(sandboxes.add, first := a_row())
    with engine.begin() as slow, engine.begin() as quick:
        sandboxes.add(slow, a_row())
        quick.execute(text("SET LOCAL lock_timeout = 1"))  # any wait for a lock is an error
        sandboxes.add(quick, a_row())
        assert sandboxes.remove(quick, stored.final_record(first))
    await stored.expect_true_counts(catalog)


async def test_racing_creates_stop_at_the_limit(catalog):
    await catalog.run(api_keys.add, OWNER, "digest", Limits(sandboxes=10), False)
    adding = (catalog.run(sandboxes.add, a_row()) for _ in range(40))
    outcomes = await asyncio.gather(*adding, return_exceptions=True)
    assert [type(each) for each in outcomes if each] == [QuotaError] * 30
    await stored.expect_true_counts(catalog)


async def test_the_first_releases_sandboxes_are_counted_and_listed(url, engine):
    with engine.begin() as db:
        stored_records.make_first_schema(db)
        stored.add_snapshot(db)
        stored.add_all(db, rows := stored.a_mix(), stored.add_as_first_release)
    async with open_shared_catalog(url, 60, connections=4) as catalog:
        listings = await asyncio.gather(*(SandboxReads(catalog).list(OWNER) for _ in range(4)))
        assert list(map(len, listings)) == [len(rows)] * 4
        await stored.expect_listed(catalog, rows)
