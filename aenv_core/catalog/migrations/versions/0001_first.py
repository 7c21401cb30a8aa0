"""The first tables."""

import sqlalchemy as sa
from alembic import op

from aenv_core.ids import new_id

revision = "0001"
down_revision = None


def _key(name: str, *references: str) -> sa.Column[str]:
    return sa.Column(name, sa.Text, *map(sa.ForeignKey, references), primary_key=True)


def _text(name: str, *references: str, nullable: bool = False) -> sa.Column[str]:
    return sa.Column(name, sa.Text, *map(sa.ForeignKey, references), nullable=nullable)


def _time(name: str) -> sa.Column[float]:
    return sa.Column(name, sa.Double, nullable=False)


def upgrade() -> None:
    op.create_table(
        "files",
        _key("id"),
        _text("format"),
        sa.Column("size", sa.BigInteger, nullable=False),
        _text("image_key", nullable=True),
        _text("image_node", nullable=True),
        _time("used_at"),
    )
    op.create_table(
        "snapshots",
        _key("id"),
        _text("owner"),
        _text("node"),
        _text("parent_id", nullable=True),
        sa.Column("has_memory", sa.Boolean, nullable=False),
        sa.Column("stored", sa.Boolean, nullable=False),
        sa.Column("condemned_in", sa.BigInteger),
        sa.Column("content", sa.JSON, nullable=False),
        _time("created_at"),
    )
    op.create_table(
        "step_cache",
        _key("owner"),
        _key("key"),
        _key("node"),
        _text("snapshot_id", "snapshots.id"),
        _time("used_at"),
    )
    op.create_table(
        "templates",
        _key("id"),
        _text("owner"),
        _text("name"),
        _time("created_at"),
        sa.Column("starts", sa.BigInteger, nullable=False),
        sa.Column("last_started_at", sa.Double),
        sa.UniqueConstraint("owner", "name"),
    )
    op.create_table(
        "builds",
        _key("id"),
        _text("template_id", "templates.id"),
        _text("node"),
        _text("state"),
        sa.Column("resources", sa.JSON, nullable=False),
        sa.Column("tags", sa.JSON, nullable=False),
        _text("recipe_digest", nullable=True),
        _text("snapshot_id", "snapshots.id", nullable=True),
        sa.Column("failure", sa.JSON),
        _text("sandbox_id", nullable=True),
        sa.Column("published", sa.Boolean, nullable=False),
        sa.Column("revision", sa.Integer, nullable=False),
        _time("created_at"),
        sa.Column("finished_at", sa.Double),
    )
    op.create_index("ix_builds_template_id", "builds", ["template_id"])
    op.create_table(
        "tags",
        _key("template_id", "templates.id"),
        _key("name"),
        _text("build_id", "builds.id"),
        _time("created_at"),
    )
    op.create_table(
        "build_logs",
        _key("build_id", "builds.id"),
        sa.Column("position", sa.Integer, primary_key=True),
        _time("at"),
        _text("level"),
        _text("message"),
    )
    op.create_table(
        "sandboxes",
        _key("id"),
        _text("owner"),
        _text("node", nullable=True),
        sa.Column("epoch", sa.Integer, nullable=False),
        _text("machine_id", nullable=True),
        sa.Column("network_slot", sa.Integer),
        _text("origin_id", "snapshots.id", nullable=True),
        _text("snapshot_id", "snapshots.id"),
        sa.Column("content", sa.JSON, nullable=False),
        _text("state"),
        _time("expires_at"),
        sa.Column("cpus", sa.Integer, nullable=False),
        sa.Column("memory_mb", sa.Integer, nullable=False),
        _text("access_token"),
        sa.Column("books", sa.JSON, nullable=False),
    )
    op.create_index("ix_sandboxes_node", "sandboxes", ["node"])
    op.create_index("ix_sandboxes_owner", "sandboxes", ["owner"])
    op.create_index("ix_files_image_key", "files", ["image_key"])
    _create_for_collection()
    _create_for_history()
    _create_for_operators()


def _create_for_history() -> None:
    op.create_table(
        "records",
        _key("id"),
        _text("owner"),
        _time("ended_at"),
        _text("task"),
        _text("fault"),
        _text("problems"),
        sa.Column("content", sa.JSON, nullable=False),
    )
    record = sa.ForeignKey("records.id", ondelete="CASCADE")
    op.create_table(
        "record_labels", sa.Column("record_id", sa.Text, record, primary_key=True), _key("digest")
    )
    op.create_table(
        "events",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("batch", sa.BigInteger),
        _text("owner"),
        _time("at"),
        sa.Column("content", sa.JSON, nullable=False),
    )
    feeds = op.create_table(
        "feeds",
        _key("name"),
        sa.Column("batch", sa.BigInteger, nullable=False),
        sa.Column("event_id", sa.BigInteger, nullable=False),
        _text("holder"),
        _time("held_until"),
    )
    start = {"batch": 0, "event_id": 0, "holder": "", "held_until": 0}
    op.bulk_insert(feeds, [{"name": name, **start} for name in ("head", "webhook")])
    for table, *columns in (
        ("records", "ended_at"),
        ("records", "owner", "ended_at", "id"),
        ("record_labels", "digest"),
        ("events", "at"),
        ("events", "batch", "id"),
    ):
        op.create_index(f"ix_{table}_{columns[0]}", table, columns)


def _create_for_operators() -> None:
    op.create_table(
        "api_keys",
        _key("name"),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        sa.Column("is_admin", sa.Boolean, nullable=False),
        sa.Column("limits", sa.JSON, nullable=False),
        _time("created_at"),
        sa.Column("revoked_at", sa.Double),
    )
    op.create_table(
        "nodes",
        _key("name"),
        _text("home"),
        _text("mode"),
        sa.Column("is_lost", sa.Boolean, nullable=False),
        sa.Column("times_lost", sa.Integer, nullable=False),
        sa.Column("beat", sa.BigInteger, nullable=False),
        _text("pulse"),
        _text("traits"),
        _text("traits_id"),
    )


def _create_for_collection() -> None:
    identity = op.create_table(
        "identity", _key("id"), sa.Column("round", sa.BigInteger, nullable=False)
    )
    op.bulk_insert(identity, [{"id": new_id(), "round": 0}])
    op.create_table(
        "snapshot_files", _key("snapshot_id", "snapshots.id"), _key("file_id", "files.id")
    )
    op.create_table(
        "chunks", _key("name"), sa.Column("digest", sa.Text, nullable=False, unique=True)
    )
    op.create_table("file_chunks", _key("file_id", "files.id"), _key("chunk", "chunks.name"))
    op.create_table(
        "manifests",
        _key("key"),
        _text("node"),
        _text("subject_id"),
        _text("snapshot_id", "snapshots.id"),
    )
    op.create_table("garbage", sa.Column("turn", sa.Integer, primary_key=True), _key("key"))
    op.create_table(
        "leases",
        _key("node"),
        sa.Column("heeded_round", sa.BigInteger, nullable=False),
        _time("expires_at"),
    )
    holder = sa.ForeignKey("leases.node", ondelete="CASCADE")
    op.create_table("holds", sa.Column("node", sa.Text, holder, primary_key=True), _key("id"))
    for table, column in (
        ("snapshots", "parent_id"),
        ("snapshots", "condemned_in"),
        ("snapshot_files", "file_id"),
        ("file_chunks", "chunk"),
        ("manifests", "snapshot_id"),
        ("step_cache", "snapshot_id"),
        ("builds", "snapshot_id"),
        ("sandboxes", "snapshot_id"),
        ("sandboxes", "origin_id"),
        ("manifests", "subject_id"),
    ):
        op.create_index(f"ix_{table}_{column}", table, [column])
