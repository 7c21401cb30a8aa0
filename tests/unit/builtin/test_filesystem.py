import asyncio
import os

import pytest

from aenv_core.builtin.filesystem import aenv_snapshot_store
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import (
    ConflictError,
    DiskFullError,
    InvalidRequestError,
    NotFoundError,
    SetupError,
)


@pytest.fixture
def open_store(tmp_path):
    provider = aenv_snapshot_store()
    host = Host(tmp_path, tmp_path, "00000000", tmp_path)
    return lambda **settings: provider.open(provider.settings(**settings), host)


@pytest.fixture
async def store(open_store):
    async with open_store() as store:
        yield store


async def keys(store, prefix=""):
    return [key async for key in store.keys(prefix)]


async def test_a_blobs_life(store, tmp_path):
    assert not await store.exists("chunks/ab/abcd")
    await store.put("chunks/ab/abcd", b"first")
    await store.put("chunks/ab/abcd", b"second")
    assert await store.exists("chunks/ab/abcd")
    assert await store.get("chunks/ab/abcd") == b"first"
    assert (tmp_path / "store/chunks/ab/abcd").read_bytes() == b"first"
    await store.delete("chunks/ab/abcd")
    await store.delete("chunks/ab/abcd")
    with pytest.raises(NotFoundError):
        await store.get("chunks/ab/abcd")


@pytest.mark.parametrize(
    ("offset", "length", "data"),
    [(2, 3, b"234"), (8, None, b"89"), (8, 2**70, b"89"), (2**70, 1, b""), (0, 0, b"")],
)
async def test_ranges(store, offset, length, data):
    await store.put("a", b"0123456789")
    assert await store.get("a", offset, length) == data


async def test_keys_match_any_prefix(store):
    every = ["a/b.json", "a/b/c", "a/bc", "a/d", "ab", "z"]
    for key in reversed(every):
        await store.put(key, b"")
    for prefix in ("", "a", "a/", "a/b", "a/b/", "a/b/c", "ab/", "absent/x"):
        assert await keys(store, prefix) == [key for key in every if key.startswith(prefix)]


@pytest.mark.parametrize(
    "key", ["", "/a", "../a", "a/../../b", "a//b", "a/", ".drafts/a", "a\0", "a\n", "a" * 256]
)
async def test_keys_cannot_escape(store, key):
    for call in (store.put(key, b""), store.get(key), store.exists(key), store.delete(key)):
        with pytest.raises(InvalidRequestError):
            await call


@pytest.mark.parametrize("prefix", ["../", "/", "/etc/", "a/../../"])
async def test_prefixes_cannot_escape(store, prefix):
    with pytest.raises(InvalidRequestError):
        await keys(store, prefix)


async def test_a_folder_is_no_blob(store):
    await store.put("a/b", b"kept")
    for key in ("a", "a/b/c"):
        assert not await store.exists(key)
        await store.delete(key)
        with pytest.raises(NotFoundError):
            await store.get(key)
        with pytest.raises(ConflictError):
            await store.put(key, b"")
    assert await store.get("a/b") == b"kept"


async def test_nodes_that_race_on_a_shared_folder_agree_on_one_whole_blob(open_store):
    async def put_and_get(store, byte):
        await store.put("a/b/c", bytes([byte]) * 2**20)
        return await store.get("a/b/c")

    async with open_store() as one, open_store() as two:
        read = await asyncio.gather(*(put_and_get((one, two)[i % 2], i) for i in range(16)))
        assert set(read) == {read[0][:1] * 2**20}
        assert await keys(one) == ["a/b/c"]


async def test_a_full_disk_leaves_nothing(open_store, small_disk):
    async with open_store(path=small_disk) as store:
        with pytest.raises(DiskFullError):
            await store.put("big", bytes(2**21))
        await store.put("fits", bytes(2**19))
        assert await keys(store) == ["fits"]


async def test_opening_removes_only_abandoned_drafts(open_store, tmp_path):
    drafts = tmp_path / "store/.drafts"
    drafts.mkdir(parents=True)
    (drafts / "new").touch()
    (drafts / "old").touch()
    os.utime(drafts / "old", (0, 0))
    async with open_store() as store:
        assert await keys(store) == []
    assert os.listdir(drafts) == ["new"]


async def test_an_unusable_folder_names_the_setting(open_store):
    with pytest.raises(SetupError, match=r"plugins\.filesystem\.path"):
        async with open_store(path="/dev/null/store"):
            pass
