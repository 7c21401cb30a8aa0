"""Volumes."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.create_table(
        "volumes",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("size_mb", sa.Integer, nullable=False),
        sa.Column("read_only", sa.Boolean, nullable=False),
        sa.Column("vmm", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("changed_at", sa.Double, nullable=False),
        sa.Column(
            "snapshot_id", sa.Text, sa.ForeignKey("snapshots.id"), nullable=False, index=True
        ),
        sa.Column("stored_id", sa.Text, sa.ForeignKey("snapshots.id"), index=True),
        sa.Column("writer_id", sa.Text),
        sa.Column("is_saved", sa.Boolean, nullable=False),
        sa.Column("revision", sa.BigInteger, nullable=False),
        sa.Column("published", sa.Boolean, nullable=False, index=True),
        sa.UniqueConstraint("owner", "name"),
    )
