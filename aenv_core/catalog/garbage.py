"""Removes the rows of unused files and chunks, and queues their blobs for deletion."""

import time
from collections.abc import Collection, Sequence
from enum import IntEnum
from typing import Any

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Select,
    delete,
    exists,
    func,
    insert,
    select,
)

from aenv_core.catalog.keys import chunk_key, hint_keys, index_key, pages_key
from aenv_core.catalog.schema import chunks, file_chunks, files, garbage, holds, snapshot_files
from aenv_core.catalog.stored import lock

CACHE_SECONDS = 3600
# Starts wait behind each transaction.
FILES_AT_ONCE, _BLOBS_AT_ONCE = 16, 256


class DeletionOrder(IntEnum):
    """The order in which kinds of blobs are deleted, so that no blob names a deleted one."""

    MANIFEST = 1
    INDEX = 2
    CHUNK = 3


def is_held(column: Column[str]) -> ColumnElement[bool]:
    return column.in_(select(holds.c.id))


def discard(db: Connection, turn: DeletionOrder, keys: Collection[str]) -> None:
    if keys:
        db.execute(insert(garbage), [{"turn": turn.value, "key": key} for key in keys])


def _unused_files() -> Select[Any]:
    return select(files.c.id).where(
        ~exists().where(snapshot_files.c.file_id == files.c.id),
        files.c.image_key.is_(None) | (files.c.used_at < time.time() - CACHE_SECONDS),
        ~is_held(files.c.id),
    )


def unused_file_ids(db: Connection) -> Sequence[str]:
    return db.scalars(_unused_files()).all()


def remove_files(db: Connection, suspects: Sequence[str]) -> Sequence[str]:
    """Remove those files that no snapshot has, and the chunks only they use. Returns their ids."""
    lock(db)
    unused = _unused_files().where(files.c.id.in_(suspects))
    ids: Sequence[str] = db.scalars(unused.with_for_update()).all()
    if not ids:
        return ids
    link, other = file_chunks.c, file_chunks.alias().c
    is_shared = exists().where(other.chunk == link.chunk, other.file_id.not_in(ids))
    names = db.scalars(select(link.chunk).where(link.file_id.in_(ids), ~is_shared).distinct()).all()
    db.execute(delete(file_chunks).where(link.file_id.in_(ids)))
    for first in range(0, len(names), _BLOBS_AT_ONCE):
        db.execute(delete(chunks).where(chunks.c.name.in_(names[first : first + _BLOBS_AT_ONCE])))
    db.execute(delete(files).where(files.c.id.in_(ids)))
    discard(
        db, DeletionOrder.INDEX, [key(file_id) for file_id in ids for key in (index_key, pages_key)]
    )
    discard(db, DeletionOrder.INDEX, [key for file_id in ids for key in hint_keys(file_id)])
    discard(db, DeletionOrder.CHUNK, [chunk_key(name) for name in names])
    return ids


def next_blobs(db: Connection) -> Sequence[str]:
    """The next keys to delete from the store, which can go in any order."""
    turn = select(func.min(garbage.c.turn)).correlate(None).scalar_subquery()
    return db.scalars(select(garbage.c.key).filter_by(turn=turn).limit(_BLOBS_AT_ONCE)).all()


def forget_blobs(db: Connection, keys: Sequence[str]) -> None:
    turns = [turn.value for turn in DeletionOrder]
    db.execute(delete(garbage).where(garbage.c.turn.in_(turns), garbage.c.key.in_(keys)))
