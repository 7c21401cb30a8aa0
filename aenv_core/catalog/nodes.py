"""Queries on a cluster's nodes. A node's reports, `pulse` and `traits`, are opaque JSON here."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from aenv_core.catalog.ownership import clear_lost_node
from aenv_core.catalog.pulls import remove_unfinished
from aenv_core.catalog.schema import nodes
from aenv_core.catalog.stored import lock
from aenv_core.catalog.templates import fail_unfinished
from aenv_core.ids import new_id
from aenv_core.model.errors import ConflictError, NotFoundError
from aenv_core.model.node import NodeMode
from aenv_core.model.template import BuildFailure


class RecordedState(NamedTuple):
    """What a heartbeat tells a node: an admin's order, and how often it was declared lost."""

    mode: NodeMode
    times_lost: int


class NodeRow(NamedTuple):
    name: str
    mode: str
    is_lost: bool
    beat: int
    pulse: str
    traits_id: str


def join(db: Connection, name: str, home: str, pulse: str, traits: str) -> RecordedState:
    """Register a node. Raises ConflictError if another home has the name and is not lost."""
    lock(db)
    row = db.execute(select(nodes).filter_by(name=name).with_for_update()).first()
    if not row:
        first = {"mode": NodeMode.ACTIVE.value, "is_lost": False, "times_lost": 0, "beat": 0}
        no_reports = dict.fromkeys(("pulse", "traits", "traits_id"), "")
        db.execute(insert(nodes).values(name=name, home=home, **first, **no_reports))
    elif row.home != home:
        if not row.is_lost:
            raise ConflictError(
                f"another home is the node {name!r}, and has not been lost: set cluster.node_name"
            )
        clear_lost_node(db, name, for_good=True)
        db.execute(update(nodes).filter_by(name=name).values(home=home))
    state = beat(db, name, home, pulse, traits)
    assert state
    return state


def beat(
    db: Connection, name: str, home: str, pulse: str, traits: str | None
) -> RecordedState | None:
    """Returns None if the node was removed or replaced. `traits` is None unless they changed."""
    values = {"beat": nodes.c.beat + 1, "is_lost": False, "pulse": pulse}
    if traits:
        values |= {"traits": traits, "traits_id": new_id()}
    this = update(nodes).filter_by(name=name, home=home).values(values)
    row = db.execute(this.returning(nodes.c.mode, nodes.c.times_lost)).first()
    return RecordedState(NodeMode(row.mode), row.times_lost) if row else None


def poll(db: Connection, known: Collection[str]) -> tuple[list[NodeRow], dict[str, str]]:
    """Returns all nodes, and by id the traits whose ids are not in `known`."""
    rows = [NodeRow(*row) for row in db.execute(select(*(nodes.c[f] for f in NodeRow._fields)))]
    wanted = [row.traits_id for row in rows if row.traits_id not in known]
    query = select(nodes.c.traits_id, nodes.c.traits).where(nodes.c.traits_id.in_(wanted))
    return rows, {row.traits_id: row.traits for row in db.execute(query)} if wanted else {}


def _unknown(name: str) -> NotFoundError:
    return NotFoundError(f"node {name[:80]!r} was not found")


def set_mode(db: Connection, name: str, mode: NodeMode) -> None:
    if not db.execute(update(nodes).filter_by(name=name).values(mode=mode.value)).rowcount:
        raise _unknown(name)


def declare_lost(db: Connection, name: str, last_beat: int) -> int | None:
    """Returns how many sandboxes were lost, or None if the node has beaten since or was lost."""
    lock(db)
    silent = update(nodes).filter_by(name=name, beat=last_beat, is_lost=False)
    if not db.execute(silent.values(is_lost=True, times_lost=nodes.c.times_lost + 1)).rowcount:
        return None
    cause = f"the build was lost with its node, {name}: start it again"
    failure = BuildFailure(cause, "finalize")
    remove_unfinished(db, name, failure)
    fail_unfinished(db, name, failure)
    return clear_lost_node(db, name, for_good=False)


def remove(db: Connection, name: str) -> None:
    is_lost = db.scalar(select(nodes.c.is_lost).filter_by(name=name).with_for_update())
    if is_lost is None:
        raise _unknown(name)
    if not is_lost:
        raise ConflictError(f"node {name} is not lost: drain it, stop it, and wait until it is")
    clear_lost_node(db, name, for_good=True)
    db.execute(delete(nodes).filter_by(name=name))
