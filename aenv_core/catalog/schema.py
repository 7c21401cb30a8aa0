"""The tables as they are today. A change here needs a migration."""

from datetime import UTC, datetime

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
)

metadata = MetaData()


def moment(seconds: float) -> datetime:
    """Times are stored as Unix seconds, which every database treats alike."""
    return datetime.fromtimestamp(seconds, UTC)


files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("format", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("image_key", Text, unique=True),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("parent_id", Text),
    Column("content", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
)

step_cache = Table(
    "step_cache",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("snapshot_id", Text, ForeignKey("snapshots.id"), nullable=False),
)

templates = Table(
    "templates",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    UniqueConstraint("owner", "name"),
)

builds = Table(
    "builds",
    metadata,
    Column("id", Text, primary_key=True),
    Column("template_id", Text, ForeignKey("templates.id"), nullable=False, index=True),
    Column("node", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("resources", JSON, nullable=False),
    Column("tags", JSON, nullable=False),
    Column("recipe_digest", Text),
    Column("snapshot_id", Text, ForeignKey("snapshots.id")),
    Column("failure", JSON(none_as_null=True)),
    Column("sandbox_id", Text),
    Column("published", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
)

tags = Table(
    "tags",
    metadata,
    Column("template_id", Text, ForeignKey("templates.id"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("build_id", Text, ForeignKey("builds.id"), nullable=False),
    Column("created_at", Double, nullable=False),
)

build_logs = Table(
    "build_logs",
    metadata,
    Column("build_id", Text, ForeignKey("builds.id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("at", Double, nullable=False),
    Column("level", Text, nullable=False),
    Column("message", Text, nullable=False),
)

sandboxes = Table(
    "sandboxes",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("node", Text, nullable=False, index=True),
    Column("epoch", Integer, nullable=False),
    Column("machine_id", Text),
    Column("network_slot", Integer),
    Column("snapshot_id", Text, ForeignKey("snapshots.id"), nullable=False),
    Column("content", JSON, nullable=False),
    Column("state", Text, nullable=False),
    Column("expires_at", Double, nullable=False),
)
