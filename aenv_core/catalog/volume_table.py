"""The table of volumes. A change here needs a migration."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Double,
    ForeignKey,
    Integer,
    Table,
    Text,
    UniqueConstraint,
    exists,
)

from aenv_core.catalog.schema import metadata

volumes = Table(
    "volumes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("size_mb", Integer, nullable=False),
    Column("read_only", Boolean, nullable=False),
    Column("vmm", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("changed_at", Double, nullable=False),
    Column("snapshot_id", Text, ForeignKey("snapshots.id"), nullable=False, index=True),
    Column("stored_id", Text, ForeignKey("snapshots.id"), index=True),
    Column("writer_id", Text),
    Column("is_saved", Boolean, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("published", Boolean, nullable=False, index=True),
    UniqueConstraint("owner", "name"),
)
"""`stored_id` is the last version that has reached the store, and is kept until the next has.

`writer_id` is the last writer, which holds the volume for as long as its own row exists. So however
that row goes, a volume that is not saved then shows that it has lost writes.
"""


def is_kept_version(
    snapshot: ColumnElement[str], *which: ColumnElement[bool]
) -> ColumnElement[bool]:
    """Whether `snapshot` is the present or the last stored version of one of those volumes."""
    is_present = exists().where(volumes.c.snapshot_id == snapshot, *which)
    return is_present | exists().where(volumes.c.stored_id == snapshot, *which)
