"""Indexes for many templates, snapshots' labels and expiry, and which nodes fetched ahead."""

import sqlalchemy as sa
from alembic import op

revision = "0008"
down_revision = "0007"


def _partial_index(name: str, columns: list[str], condition: str) -> None:
    where = sa.text(condition)
    op.create_index(name, "builds", columns, sqlite_where=where, postgresql_where=where)


def _build_id() -> sa.Column[str]:
    build = sa.ForeignKey("builds.id", ondelete="CASCADE")
    return sa.Column("build_id", sa.Text, build, primary_key=True)


def upgrade() -> None:
    op.add_column(
        "templates",
        sa.Column("only_snapshots", sa.Boolean, nullable=False, server_default=sa.false()),
    )
    op.execute(
        """UPDATE templates SET only_snapshots = TRUE WHERE NOT EXISTS
        (SELECT 1 FROM builds WHERE template_id = templates.id AND sandbox_id IS NULL)"""
    )
    op.create_index(
        "ix_templates_listed", "templates", ["owner", "only_snapshots", "created_at", "id"]
    )
    op.add_column("builds", sa.Column("labels", sa.JSON(none_as_null=True)))
    op.add_column("builds", sa.Column("expires_at", sa.Double))
    _partial_index("ix_builds_expiring", ["expires_at"], "expires_at IS NOT NULL")
    _partial_index("ix_builds_listed", ["created_at", "id"], "sandbox_id IS NOT NULL")
    op.create_index("ix_builds_sandbox_id", "builds", ["sandbox_id"])
    op.create_index("ix_builds_pending", "builds", ["state", "published"])
    op.create_index("ix_tags_build_id", "tags", ["build_id"])
    op.create_table(
        "build_labels",
        _build_id(),
        sa.Column("digest", sa.Text, primary_key=True, index=True),
    )
    op.create_table(
        "prefetches",
        _build_id(),
        sa.Column("node", sa.Text, primary_key=True),
        sa.Column("expires_at", sa.Double, nullable=False, index=True),
    )
