"""Queries on a cluster's nodes. What they say of themselves is opaque here."""

from collections.abc import Collection
from typing import NamedTuple

from sqlalchemy import Connection, delete, insert, select, update

from aenv_core.catalog.ownership import take_from
from aenv_core.catalog.schema import nodes
from aenv_core.catalog.stored import lock
from aenv_core.catalog.templates import fail_unfinished
from aenv_core.ids import new_id
from aenv_core.model.errors import ConflictError, NotFoundError
from aenv_core.model.node import NodeMode
from aenv_core.model.template import BuildFailure


class Standing(NamedTuple):
    mode: NodeMode
    times_lost: int


class NodeRow(NamedTuple):
    name: str
    mode: str
    is_lost: bool
    beat: int
    pulse: str
    traits_id: str


def join(db: Connection, name: str, home: str, pulse: str, traits: str) -> Standing:
    """A new home may take the name of a lost node. Raises ConflictError for any other's."""
    lock(db)
    row = db.execute(select(nodes).filter_by(name=name).with_for_update()).first()
    if not row:
        first = {"mode": NodeMode.ACTIVE.value, "is_lost": False, "times_lost": 0, "beat": 0}
        unsaid = dict.fromkeys(("pulse", "traits", "traits_id"), "")
        db.execute(insert(nodes).values(name=name, home=home, **first, **unsaid))
    elif row.home != home:
        if not row.is_lost:
            raise ConflictError(
                f"another home is the node {name!r}, and has not been lost: set cluster.node_name"
            )
        take_from(db, name, for_good=True)
        db.execute(update(nodes).filter_by(name=name).values(home=home))
    standing = beat(db, name, home, pulse, traits)
    assert standing
    return standing


def beat(db: Connection, name: str, home: str, pulse: str, traits: str | None) -> Standing | None:
    """None if the node has been removed or replaced. `traits` are given when they have changed."""
    values = {"beat": nodes.c.beat + 1, "is_lost": False, "pulse": pulse}
    if traits:
        values |= {"traits": traits, "traits_id": new_id()}
    this = update(nodes).filter_by(name=name, home=home).values(values)
    row = db.execute(this.returning(nodes.c.mode, nodes.c.times_lost)).first()
    return Standing(NodeMode(row.mode), row.times_lost) if row else None


def poll(db: Connection, known: Collection[str]) -> tuple[list[NodeRow], dict[str, str]]:
    """All nodes, and by their ids the traits that the caller does not know."""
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
    """Gives the count of lost sandboxes, or None if it has beaten since or is lost already."""
    lock(db)
    silent = update(nodes).filter_by(name=name, beat=last_beat, is_lost=False)
    if not db.execute(silent.values(is_lost=True, times_lost=nodes.c.times_lost + 1)).rowcount:
        return None
    cause = f"the build was lost with its node, {name}: start it again"
    fail_unfinished(db, name, BuildFailure(cause, "finalize"))
    return take_from(db, name, for_good=False)


def remove(db: Connection, name: str) -> None:
    is_lost = db.scalar(select(nodes.c.is_lost).filter_by(name=name).with_for_update())
    if is_lost is None:
        raise _unknown(name)
    if not is_lost:
        raise ConflictError(f"node {name} is not lost: drain it, stop it, and wait until it is")
    take_from(db, name, for_good=True)
    db.execute(delete(nodes).filter_by(name=name))
