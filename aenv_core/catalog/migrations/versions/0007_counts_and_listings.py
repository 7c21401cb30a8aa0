"""Each owner's counts of sandboxes, and the columns and labels by which sandboxes are listed.

Triggers keep the counts, so that these also follow what a node of an earlier release writes.
"""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_COUNTS = "sandbox_counts (owner, state, sandboxes, members, cpus, memory_mb)"
_COUNTED = "owner", "state", "members", "cpus", "memory_mb"
_COUNTS_CHANGE = " OR ".join(f"OLD.{name} <> NEW.{name}" for name in _COUNTED)
_COPY_STATE = """
    UPDATE sandbox_labels SET state = NEW.state WHERE sandbox_id = NEW.id AND state <> NEW.state;
"""


def _sums(row: str, sign: str) -> str:
    return f"""sandboxes = sandboxes {sign} 1, members = members {sign} {row}.members,
        cpus = cpus {sign} {row}.cpus, memory_mb = memory_mb {sign} {row}.memory_mb"""


def _count_on_sqlite(row: str, sign: str) -> str:
    same = f"owner = {row}.owner AND state = {row}.state"
    return f"""
        INSERT INTO {_COUNTS} SELECT {row}.owner, {row}.state, 0, 0, 0, 0
            WHERE NOT EXISTS (SELECT 1 FROM sandbox_counts WHERE {same});
        UPDATE sandbox_counts SET {_sums(row, sign)} WHERE {same};
    """


def _count_on_postgres(row: str, sign: str) -> str:
    """Changes a row that no other transaction holds, or adds one. So no writer ever waits."""
    return f"""
        UPDATE sandbox_counts SET {_sums(row, sign)} WHERE id = (
            SELECT id FROM sandbox_counts WHERE owner = {row}.owner AND state = {row}.state
            LIMIT 1 FOR UPDATE SKIP LOCKED
        );
        IF NOT FOUND THEN
            INSERT INTO {_COUNTS} VALUES ({row}.owner, {row}.state, {sign}1,
                {sign}{row}.members, {sign}{row}.cpus, {sign}{row}.memory_mb);
        END IF;
    """


def _add_triggers() -> None:
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    count = _count_on_sqlite if is_sqlite else _count_on_postgres
    added, removed = count("NEW", "+"), count("OLD", "-")
    for name, event, condition, body in (
        ("sandbox_added", "INSERT", "", added),
        ("sandbox_changed", "UPDATE", f"WHEN ({_COUNTS_CHANGE})", removed + added + _COPY_STATE),
        ("sandbox_removed", "DELETE", "", removed),
    ):
        trigger = f"CREATE TRIGGER {name} AFTER {event} ON sandboxes FOR EACH ROW {condition}"
        if is_sqlite:
            op.execute(f"{trigger} BEGIN {body} END")
        else:
            function = f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql"
            op.execute(f"{function} AS $$ BEGIN {body} RETURN NULL; END $$")
            op.execute(f"{trigger} EXECUTE FUNCTION {name}()")


def upgrade() -> None:
    # This locks the table until the commit, so no other node's write escapes the first counts.
    op.add_column("sandboxes", sa.Column("started_us", sa.BigInteger))
    for name in ("template_id", "template_name", "build_id", "task"):
        op.add_column("sandboxes", sa.Column(name, sa.Text))
    op.drop_index("ix_sandboxes_owner", "sandboxes")
    op.create_index("ix_sandboxes_listed", "sandboxes", ["owner", "state", "started_us", "id"])
    op.create_index("ix_sandboxes_started", "sandboxes", ["started_us", "id"])
    sandbox = sa.ForeignKey("sandboxes.id", ondelete="CASCADE")
    op.create_table(
        "sandbox_labels",
        sa.Column("sandbox_id", sa.Text, sandbox, primary_key=True),
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("started_us", sa.BigInteger, nullable=False),
        sa.Index(
            "ix_sandbox_labels_listed", "digest", "owner", "state", "started_us", "sandbox_id"
        ),
    )
    op.create_table(
        "sandbox_counts",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        *(
            sa.Column(name, sa.BigInteger, nullable=False)
            for name in ("sandboxes", "members", "cpus", "memory_mb")
        ),
        sa.Index("ix_sandbox_counts_owner", "owner", "state"),
    )
    op.execute(
        f"""INSERT INTO {_COUNTS}
        SELECT owner, state, count(*), sum(members), sum(cpus), sum(memory_mb)
        FROM sandboxes GROUP BY owner, state"""
    )
    _add_triggers()
