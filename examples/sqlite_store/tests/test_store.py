import pytest

from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import DiskFullError, SetupError
from aenv_core.testing.store import SnapshotStoreSuite
from aenv_sqlite_store import aenv_snapshot_store

MIB = 1 << 20


class TestSqliteStore(SnapshotStoreSuite):
    @pytest.fixture
    def open_store(self, tmp_path):
        provider = aenv_snapshot_store()
        host = Host(home=tmp_path, cache=tmp_path, instance="00000000", agent=tmp_path)
        return lambda **settings: provider.open(provider.settings(**settings), host)

    async def test_a_full_store_says_so_until_a_blob_is_deleted(self, open_store):
        async with open_store(max_size_mb=3) as store:
            await store.put("first", bytes(2 * MIB))
            with pytest.raises(DiskFullError):
                await store.put("second", bytes(2 * MIB))
            assert not await store.exists("second")
            await store.delete("first")
            await store.put("second", bytes(2 * MIB))

    async def test_the_file_shrinks(self, open_store, tmp_path):
        async with open_store() as store:
            await store.put("large", bytes(4 * MIB))
            await store.delete("large")
        assert (tmp_path / "store.db").stat().st_size < MIB

    async def test_another_kind_of_file_is_refused_and_kept(self, open_store, tmp_path):
        notes = tmp_path / "notes.txt"
        notes.write_text("not a database")
        with pytest.raises(SetupError, match=r"notes\.txt.*plugins\.sqlite\.path"):
            async with open_store(path=notes):
                pass
        assert notes.read_text() == "not a database"
