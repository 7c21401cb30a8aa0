import sqlite3
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import NullPool, create_engine

from aenv_core.catalog.schema import metadata
from aenv_core.catalog.sqlite import open_catalog
from aenv_core.model.errors import SetupError
from tests.support import stored_records
from tests.support import stored_sandboxes as stored


async def test_the_migrations_give_the_schema_and_can_be_repeated(tmp_path):
    for _ in range(2):
        async with open_catalog(tmp_path / "100% odd?.db") as catalog:
            compare = lambda db: compare_metadata(MigrationContext.configure(db), metadata)  # noqa: E731
            assert await catalog.run(compare) == []


async def test_a_newer_or_damaged_catalog_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "catalog.db"
    async with open_catalog(path):
        pass
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(SetupError, match="upgrade aenv"):
        await open_catalog(path).__aenter__()

    path.write_bytes(b"not a database" * 100)
    with pytest.raises(SetupError, match="backup"):
        await open_catalog(path).__aenter__()
    assert path.read_bytes() == b"not a database" * 100


async def test_the_first_releases_sandboxes_are_counted_and_listed(tmp_path):
    path = tmp_path / "catalog.db"
    with create_engine(f"sqlite:///{path}", poolclass=NullPool).begin() as db:
        stored_records.make_first_schema(db)
        stored.add_snapshot(db)
        stored.add_all(db, rows := stored.a_mix(), stored.add_as_first_release)
    async with open_catalog(path) as catalog:
        await stored.expect_listed(catalog, rows)
