"""A PostgreSQL catalog of the first release is migrated with its rows."""

from dataclasses import asdict

import psycopg
from sqlalchemy import NullPool, create_engine, insert, select

from aenv_core.catalog import schema, templates
from aenv_core.catalog.overviews import TemplateReads
from aenv_core.catalog.postgres import open_shared_catalog
from aenv_core.model.machine import Resources
from aenv_core.model.template import BuildFailure
from tests.support import stored_records as stored
from tests.support.postgres import Postgres

COMMAND, MASKED = "TOKEN=hunter2 make", "TOKEN=*** make"


def fill_first_schema(db):
    stored.make_first_schema(db)
    stored.add_as_first_release(db, stored.a_run())
    template = {"id": "t", "owner": "owner", "name": "name", "created_at": 0, "starts": 0}
    db.execute(insert(schema.templates), template)
    build = {"template_id": "t", "node": "node", "resources": asdict(Resources(1, 128, 64))}
    build |= {"tags": ["tag"], "published": False, "revision": 0, "created_at": 0}
    failure = asdict(BuildFailure(COMMAND, 1))
    db.execute(insert(schema.builds), build | {"id": "b", "state": "failed", "failure": failure})
    db.execute(insert(schema.builds), build | {"id": "other", "state": "waiting"})
    line = {"build_id": "b", "at": 0, "level": "info", "message": COMMAND}
    db.execute(insert(schema.build_logs), [line | {"position": at} for at in range(1001)])
    texts = dict.fromkeys(("id", "owner", "task", "fault", "problems"), "a")
    content = {"log": [{"message": COMMAND}], "labels": {"task": "a\0b"}}
    db.execute(insert(schema.records), texts | {"ended_at": 0, "content": content})
    return "b"


async def test_its_secrets_are_masked_and_its_records_can_be_added_up():
    with Postgres() as server:
        url = server.make_database()
        engine = create_engine(
            "postgresql+psycopg://", creator=lambda: psycopg.connect(url), poolclass=NullPool
        )
        with engine.begin() as db:
            build_id = fill_first_schema(db)
        async with open_shared_catalog(url, 60) as catalog:
            build = await catalog.run(templates.get_build, "owner", build_id)
            lines = await catalog.run(templates.get_logs, "owner", build_id, 0, 2000)
            content = select(schema.records.c.content).filter_by(id="a")
            record = await catalog.run(lambda db: db.scalar(content))
            await stored.expect_the_run(catalog)
            (listed,) = await TemplateReads(catalog).list("owner")
    assert len(listed.builds) == 2
    assert [build.failure.message, *(line.message for line in lines)] == [MASKED] * 1002
    assert record == {"log": [{"message": MASKED}], "labels": {"task": "a\0b"}}
