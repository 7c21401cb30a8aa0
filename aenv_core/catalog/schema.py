"""The tables as they are today. A change here needs a migration."""

from datetime import UTC, datetime

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
    text,
)

metadata = MetaData()


def to_datetime(seconds: float) -> datetime:
    """Times are stored as Unix seconds, which every database treats alike."""
    return datetime.fromtimestamp(seconds, UTC)


identity = Table(
    "identity",
    metadata,
    Column("id", Text, primary_key=True),
    Column("round", BigInteger, nullable=False),
)
"""One row: the catalog's id, and the number of the garbage collector's last round."""

files = Table(
    "files",
    metadata,
    Column("id", Text, primary_key=True),
    Column("format", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("image_key", Text, index=True),
    Column("image_node", Text),
    Column("used_at", Double, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("parent_id", Text, index=True),
    Column("has_memory", Boolean, nullable=False),
    Column("stored", Boolean, nullable=False),
    Column("condemned_in", BigInteger, index=True),
    Column("content", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
)

snapshot_files = Table(
    "snapshot_files",
    metadata,
    Column("snapshot_id", Text, ForeignKey("snapshots.id"), primary_key=True),
    Column("file_id", Text, ForeignKey("files.id"), primary_key=True, index=True),
)

chunks = Table(
    "chunks",
    metadata,
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
)

file_chunks = Table(
    "file_chunks",
    metadata,
    Column("file_id", Text, ForeignKey("files.id"), primary_key=True),
    Column("chunk", Text, ForeignKey("chunks.name"), primary_key=True, index=True),
)

manifests = Table(
    "manifests",
    metadata,
    Column("key", Text, primary_key=True),
    Column("node", Text, nullable=False),
    Column("subject_id", Text, nullable=False, index=True),
    Column("snapshot_id", Text, ForeignKey("snapshots.id"), nullable=False, index=True),
)

garbage = Table(
    "garbage",
    metadata,
    Column("turn", Integer, primary_key=True),
    Column("key", Text, primary_key=True),
)
"""Blobs that are still to be deleted from the store."""

leases = Table(
    "leases",
    metadata,
    Column("node", Text, primary_key=True),
    Column("heeded_round", BigInteger, nullable=False),
    Column("expires_at", Double, nullable=False),
)

holds = Table(
    "holds",
    metadata,
    Column("node", Text, ForeignKey("leases.node", ondelete="CASCADE"), primary_key=True),
    Column("id", Text, primary_key=True),
)

step_cache = Table(
    "step_cache",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("snapshot_id", Text, ForeignKey("snapshots.id"), nullable=False, index=True),
    Column("used_at", Double, nullable=False),
)

templates = Table(
    "templates",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("starts", BigInteger, nullable=False),
    Column("last_started_at", Double),
    Column("only_snapshots", Boolean, nullable=False, server_default=false()),
    UniqueConstraint("owner", "name"),
    Index("ix_templates_listed", "owner", "only_snapshots", "created_at", "id"),
)

_EXPIRES, _IS_SNAPSHOT = text("expires_at IS NOT NULL"), text("sandbox_id IS NOT NULL")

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
    Column("snapshot_id", Text, ForeignKey("snapshots.id"), index=True),
    Column("failure", JSON(none_as_null=True)),
    Column("sandbox_id", Text, index=True),
    Column("published", Boolean, nullable=False),
    Column("revision", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("finished_at", Double),
    Column("labels", JSON(none_as_null=True)),
    Column("expires_at", Double),
    Index("ix_builds_expiring", "expires_at", sqlite_where=_EXPIRES, postgresql_where=_EXPIRES),
    Index(
        "ix_builds_listed",
        "created_at",
        "id",
        sqlite_where=_IS_SNAPSHOT,
        postgresql_where=_IS_SNAPSHOT,
    ),
    Index("ix_builds_pending", "state", "published"),
)

build_labels = Table(
    "build_labels",
    metadata,
    Column("build_id", Text, ForeignKey("builds.id", ondelete="CASCADE"), primary_key=True),
    Column("digest", Text, primary_key=True, index=True),
)

prefetches = Table(
    "prefetches",
    metadata,
    Column("build_id", Text, ForeignKey("builds.id", ondelete="CASCADE"), primary_key=True),
    Column("node", Text, primary_key=True),
    Column("expires_at", Double, nullable=False, index=True),
)
"""The nodes that gateways prefer for a build's sandboxes."""

tags = Table(
    "tags",
    metadata,
    Column("template_id", Text, ForeignKey("templates.id"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("build_id", Text, ForeignKey("builds.id"), nullable=False, index=True),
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
    Column("node", Text, index=True),
    Column("epoch", Integer, nullable=False),
    Column("machine_id", Text),
    Column("network_slot", Integer),
    Column("origin_id", Text, ForeignKey("snapshots.id"), index=True),
    Column("snapshot_id", Text, ForeignKey("snapshots.id"), nullable=False, index=True),
    Column("content", JSON, nullable=False),
    Column("state", Text, nullable=False),
    Column("expires_at", Double, nullable=False),
    Column("cpus", Integer, nullable=False),
    Column("memory_mb", Integer, nullable=False),
    Column("access_token", Text, nullable=False),
    Column("books", JSON, nullable=False),
    Column("members", Integer, nullable=False, server_default="1"),
    Column("sidecar_machines", JSON),
    Column("started_us", BigInteger),
    Column("template_id", Text),
    Column("template_name", Text),
    Column("build_id", Text),
    Column("task", Text),
    Index("ix_sandboxes_listed", "owner", "state", "started_us", "id"),
    Index("ix_sandboxes_started", "started_us", "id"),
)
"""A sandbox without a node is wholly in the store. `epoch` rises whenever `node` changes.

The columns from `started_us` on are null in an earlier release's rows: see `listed_columns`.
The table has triggers, which a migration that copies it on SQLite must make again.
"""

sandbox_labels = Table(
    "sandbox_labels",
    metadata,
    Column("sandbox_id", Text, ForeignKey("sandboxes.id", ondelete="CASCADE"), primary_key=True),
    Column("digest", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("started_us", BigInteger, nullable=False),
    Index("ix_sandbox_labels_listed", "digest", "owner", "state", "started_us", "sandbox_id"),
)
"""The last three columns are the sandbox's. A trigger keeps `state` so."""

sandbox_counts = Table(
    "sandbox_counts",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("sandboxes", BigInteger, nullable=False),
    Column("members", BigInteger, nullable=False),
    Column("cpus", BigInteger, nullable=False),
    Column("memory_mb", BigInteger, nullable=False),
    Index("ix_sandbox_counts_owner", "owner", "state"),
)
"""The totals of `sandboxes` by owner and state, which only that table's triggers write.

In PostgreSQL a total is the sum of several rows, one for each transaction that wrote at once.
"""

receipts = Table(
    "receipts",
    metadata,
    Column("key", Text, primary_key=True),
    Column("part", Text, primary_key=True),
    Column("request", Text, nullable=False),
    Column("sandbox_id", Text, ForeignKey("sandboxes.id", ondelete="CASCADE")),
    Column("content", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("ix_receipts_sandbox", "sandbox_id", "created_at"),
)
"""`part` is empty, except that each child of an unfinished fork has a row with its id."""

_UNFILLED = text("verdict IS NULL")

records = Table(
    "records",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("ended_at", Double, nullable=False, index=True),
    Column("task", Text, nullable=False),
    Column("fault", Text, nullable=False),
    Column("problems", Text, nullable=False),
    Column("content", JSON, nullable=False),
    Column("verdict", Text),
    Column("causes", Text),
    Column("tampered_path", Text),
    Column("trial", Text),
    Column("is_seed", Boolean),
    Column("cpu_seconds", Double),
    Column("cpu_wait_seconds", Double),
    Column("wall_seconds", Double),
    Column("peak_memory_bytes", BigInteger),
    Index("ix_records_owner", "owner", "ended_at", "id"),
    Index("ix_records_unfilled", "id", sqlite_where=_UNFILLED, postgresql_where=_UNFILLED),
)
"""The records of the sandboxes that have ended.

The columns after `content` follow from it. A node of release 0.1 leaves them null.
"""

record_labels = Table(
    "record_labels",
    metadata,
    Column("record_id", Text, ForeignKey("records.id", ondelete="CASCADE"), primary_key=True),
    Column("digest", Text, primary_key=True, index=True),
)

events = Table(
    "events",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("batch", BigInteger),
    Column("owner", Text, nullable=False),
    Column("at", Double, nullable=False, index=True),
    Column("content", JSON, nullable=False),
    Index("ix_events_batch", "batch", "id"),
)

feeds = Table(
    "feeds",
    metadata,
    Column("name", Text, primary_key=True),
    Column("batch", BigInteger, nullable=False),
    Column("event_id", BigInteger, nullable=False),
    Column("holder", Text, nullable=False),
    Column("held_until", Double, nullable=False),
)
"""Positions among the events: `head` has the last batch, and `webhook` what was delivered."""

api_keys = Table(
    "api_keys",
    metadata,
    Column("name", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("is_admin", Boolean, nullable=False),
    Column("limits", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
)

nodes = Table(
    "nodes",
    metadata,
    Column("name", Text, primary_key=True),
    Column("home", Text, nullable=False),
    Column("mode", Text, nullable=False),
    Column("is_lost", Boolean, nullable=False),
    Column("times_lost", Integer, nullable=False),
    Column("beat", BigInteger, nullable=False),
    Column("pulse", Text, nullable=False),
    Column("traits", Text, nullable=False),
    Column("traits_id", Text, nullable=False),
)

recordings = Table(
    "recordings",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("task", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("requests", Integer, nullable=False),
    Column("size", BigInteger, nullable=False),
    UniqueConstraint("owner", "name"),
    Index("ix_recordings_task", "owner", "task"),
)

package_replies = Table(
    "package_replies",
    metadata,
    Column("recording_id", Text, primary_key=True),
    Column("key", Text, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("content", JSON, nullable=False),
    Column("used_at", Double, nullable=False),
    Index("ix_package_replies_digest", "digest"),
)
"""The replies of a cluster's shared cache have an empty `recording_id`."""

package_bodies = Table(
    "package_bodies",
    metadata,
    Column("digest", Text, primary_key=True),
    Column("name", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("is_stored", Boolean, nullable=False),
    Column("is_damaged", Boolean, nullable=False),
    Column("claimed_at", Double, nullable=False),
)

secrets = Table(
    "secrets",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("reference", Text, nullable=False),
    Column("version", Integer, nullable=False),
    Column("value", Text, nullable=False),
    Column("labels", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("updated_at", Double, nullable=False),
    UniqueConstraint("owner", "name"),
)
"""`value` is encrypted."""
