"""What becomes of the pulls of a node that is declared lost."""

from datetime import UTC, datetime

from sqlalchemy import select

from aenv_core.catalog import nodes, pulls, schema, templates
from aenv_core.model.machine import Resources
from aenv_core.model.template import LogLine
from tests.unit.snapshots.depot import open_depot

SIZE = Resources(1, 256, 1024)


def lose_a_node(db):
    for node in "well", "lost":
        nodes.join(db, node, "home", "{}", "{}")
        pull, _ = pulls.begin(db, "key", node, f"pull-on-{node}", lambda _: SIZE, "digest")
    own = templates.add_build(db, "key", "lost", "own", ["default"], SIZE)
    templates.begin_build(db, "key", "lost", own.id, "recipe")
    nodes.declare_lost(db, "lost", 1)
    late = LogLine(datetime.now(UTC), "info", "from a node that was only cut off")
    templates.add_logs(db, pull.id, [late])
    states = select(schema.templates.c.name, schema.builds.c.state)
    return dict(db.execute(states.select_from(schema.templates.outerjoin(schema.builds))).all())


async def test_a_lost_nodes_pull_leaves_no_template_and_its_build_fails(tmp_path):
    async with open_depot(tmp_path, "well") as depot:
        states = await depot.catalog.run(lose_a_node)
    assert states == {"pull-on-well": "building", "own": "failed"}
