"""The secrets that the first release kept go when its catalog is opened."""

import json
import sqlite3
from contextlib import closing

from aenv_core.catalog.sqlite import open_catalog
from tests.formats.stored_home import FOLDER, unpack

COMMAND = "git clone https://me:hunter2@example.test"
MASKED = "git clone https://***@example.test"


async def test_commands_are_masked_and_deleted_rows_erased(tmp_path):
    unpack(FOLDER / "home-0.1.0.tar.zst", home := tmp_path / "home")
    with closing(sqlite3.connect(home / "catalog.db")) as db, db:
        db.execute("PRAGMA secure_delete=OFF")
        db.execute("UPDATE records SET content=json_set(content, '$.log[0].message', ?)", [COMMAND])
        failure = json.dumps({"message": COMMAND, "step": 1})
        db.execute("UPDATE builds SET failure=? WHERE sandbox_id IS NOT NULL", [failure])
        (build,) = db.execute("SELECT id FROM builds").fetchone()
        lines = [(build, 1000 + at, COMMAND) for at in range(2500)]
        db.executemany("INSERT INTO build_logs VALUES (?, ?, 0, 'info', ?)", lines)
        db.execute("INSERT INTO garbage VALUES (0, ?)", ["hunter2" * 100_000])
        db.execute("DELETE FROM garbage WHERE length(key) > 1000")

    async with open_catalog(home / "catalog.db"):
        is_erased = all(b"hunter2" not in path.read_bytes() for path in home.glob("catalog.db*"))
    assert is_erased
    with closing(sqlite3.connect(home / "catalog.db")) as db:
        for query, count in [
            ("FROM records WHERE json_extract(content, '$.log[0].message') = ?", 1),
            ("FROM builds WHERE json_extract(failure, '$.message') = ?", 1),
            ("FROM build_logs WHERE message = ?", 2500),
        ]:
            assert db.execute(f"SELECT count(*) {query}", [MASKED]).fetchone() == (count,)
