"""Several processes on one `filesystem` store."""

import asyncio
import sys
from contextlib import aclosing

import pytest

from aenv_core.builtin.filesystem.backend import FilesystemStore

NODE = """
import asyncio, itertools, sys
from pathlib import Path
from aenv_core.builtin.filesystem.backend import FilesystemStore
from aenv_core.model.errors import NotFoundError

async def main(root, mark):
    print("ready", flush=True)
    sys.stdin.readline()
    await (store := FilesystemStore(Path(root))).prepare()
    blob = mark.encode() * 100_000
    for turn in itertools.count():
        await store.put(f"kept/{turn}/blob", blob)
        kept = await store.get(f"kept/{turn}/blob")
        await store.put("churn/blob", blob)
        try:
            churned = await store.get("churn/blob")
            assert churned == churned[:1] * len(blob)
        except NotFoundError:
            pass
        await store.delete("churn/blob")
        assert {key async for key in store.keys("churn/")} <= {"churn/blob"}
        print(kept[:1].decode(), flush=True)

asyncio.run(main(*sys.argv[1:]))
"""
TURNS = 25


@pytest.fixture
async def nodes(tmp_path):
    pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE}
    command = sys.executable, "-c", NODE, tmp_path / "store"
    started = [await asyncio.create_subprocess_exec(*command, mark, **pipes) for mark in "abc"]
    yield started
    for node in started:
        if node.returncode is None:
            node.kill()
        await node.communicate()


async def test_nodes_agree_on_whole_blobs_and_a_killed_one_leaves_no_part(nodes, tmp_path):
    async def watch(node):
        seen = [(await node.stdout.readline()).strip() for _ in range(TURNS)]
        assert all(seen), "the node failed"
        node.kill()
        await node.wait()
        return seen

    for node in nodes:
        await node.stdout.readline()
    for node in nodes:
        node.stdin.write(b"\n")
    first, *others = await asyncio.gather(*map(watch, nodes))
    assert others == [first, first]
    async with aclosing(FilesystemStore(tmp_path / "store")) as store:
        assert [await store.get(f"kept/{turn}/blob", 0, 1) for turn in range(TURNS)] == first
        async for key in store.keys(""):
            blob = await store.get(key)
            assert blob == blob[:1] * 100_000
