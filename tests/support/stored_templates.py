"""Fills a SQLite catalog with copies of one real template, far quicker than builds could."""

import sqlite3
from contextlib import closing
from pathlib import Path

_NUMBERS = """WITH RECURSIVE numbers(n) AS
(SELECT :first UNION ALL SELECT n + 1 FROM numbers WHERE n < :last)"""
_BUILD = "SELECT build_id FROM tags WHERE template_id = :template"
_SNAPSHOT = f"SELECT snapshot_id FROM builds WHERE id IN ({_BUILD})"
# For each table: which rows are copied, and the columns that differ in a copy.
_COPIES = {
    "snapshots": (
        f"id IN ({_SNAPSHOT})",
        {"id": "id || n", "content": "json_set(content, '$.id', id || n)"},
    ),
    "snapshot_files": (f"snapshot_id IN ({_SNAPSHOT})", {"snapshot_id": "snapshot_id || n"}),
    "step_cache": (
        f"snapshot_id IN ({_SNAPSHOT})",
        {"key": "key || n", "snapshot_id": "snapshot_id || n"},
    ),
    "templates": (
        "id = :template",
        {"id": "id || n", "name": "name || '-' || n", "created_at": "created_at - n"},
    ),
    "builds": (
        f"id IN ({_BUILD})",
        {
            **{name: f"{name} || n" for name in ("id", "template_id", "snapshot_id", "sandbox_id")},
            "created_at": "created_at - n",
            "published": "1",
        },
    ),
    "tags": (
        "template_id = :template",
        {"template_id": "template_id || n", "build_id": "build_id || n"},
    ),
    "build_labels": (f"build_id IN ({_BUILD})", {"build_id": "build_id || n"}),
    "manifests": (
        f"subject_id IN ({_BUILD})",
        {name: f"{name} || n" for name in ("key", "subject_id", "snapshot_id")},
    ),
}


def copy_template(catalog: Path, template_id: str, numbers: range) -> None:
    """Adds `NAME-N` for each number. Each has a build and a snapshot, and shares the files."""
    values = {"template": template_id, "first": numbers[0], "last": numbers[-1]}
    with closing(sqlite3.connect(catalog, timeout=60)) as db, db:
        for table, (which, changed) in _COPIES.items():
            names = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
            columns = ", ".join(changed.get(name, f'"{name}"') for name in names)
            copies = f"SELECT {columns} FROM {table}, numbers WHERE {which}"
            db.execute(f"INSERT INTO {table} {_NUMBERS} {copies}", values)
