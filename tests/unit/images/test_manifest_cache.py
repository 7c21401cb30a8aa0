"""Docker Hub counts each GET of a manifest as a pull. Every `home.resolve` is a new start."""

import asyncio
import os
from dataclasses import replace
from itertools import pairwise

import pytest

from aenv_core.images import manifest_cache
from aenv_core.images.digests import digest_of
from aenv_core.model.errors import ImageError
from aenv_core.model.recipe import RegistryLogin
from tests.support import oci
from tests.support.registry import PASSWORD, USERNAME, Reply


def marked(mark):
    return oci.Image([oci.layer(oci.file("mark", mark))], {"User": mark})


def pulls(front):
    """Since the last call."""
    counted = [
        each for each in front.requests if each.method == "GET" and "/manifests/" in each.path
    ]
    front.requests.clear()
    return len(counted)


@pytest.mark.parametrize("has_index", [False, True])
async def test_only_a_new_version_costs_a_pull(home, registry, front, has_index):
    def push(tag, mark):
        top = oci.index(marked(mark).manifest()) if has_index else marked(mark).manifest()
        registry.push(f"counted:{tag}", top)
        return top.digest

    async def look_up(version):
        return (await home.resolve(f"{front.host}/counted{version}")).user, pulls(front)

    digest = push("a", "first")
    push("b", "first")
    assert await look_up(":a") == ("first", 1 + has_index)
    for version in (":a", ":b", f"@{digest}"):
        assert await look_up(version) == ("first", 0)
    push("a", "moved")
    assert await look_up(":a") == ("moved", 1 + has_index)
    assert await look_up(":a") == ("moved", 0)
    with pytest.raises(ImageError, match="it was not found"):
        await look_up(":absent")
    assert pulls(front) == 0


async def test_builds_that_start_together_share_a_pull(home, registry, front):
    registry.push("together", oci.index(marked("x").manifest()))
    async with home.open() as images:
        name = f"{front.host}/together"
        await asyncio.gather(*(images.resolve(name, None, home.log.append) for _ in range(6)))
    assert pulls(front) == 2


async def test_a_kept_manifest_still_needs_its_login(home, basic_registry):
    home.trust(basic_registry.host)
    name = basic_registry.push("kept", top := marked("private").manifest())
    await home.resolve(name, RegistryLogin(USERNAME, PASSWORD))
    for reference in (name, f"{name}@{top.digest}"):
        with pytest.raises(ImageError, match="access was denied"):
            await home.resolve(reference)


@pytest.mark.parametrize("reply", [Reply(405), Reply(501), Reply(200)])
async def test_a_registry_that_tells_no_digest_is_asked_in_full(home, registry, front, reply):
    front.answer = lambda request: reply if request.method == "HEAD" else registry.forward(request)
    for mark in ("first", "moved"):
        registry.push("silent", marked(mark))
        assert (await home.resolve(f"{front.host}/silent")).user == mark


async def test_a_repository_gets_only_what_it_sent_itself(home, registry, front):
    await home.resolve(registry.push("theirs", theirs := marked("theirs").manifest()))
    registry.push("own", marked("own"))

    def answer(request):
        reply = registry.forward(request)
        claim = {"docker-content-digest": theirs.digest}
        return replace(reply, headers=claim) if request.method == "HEAD" else reply

    front.answer = answer
    assert [(await home.resolve(f"{front.host}/own")).user for _ in range(2)] == ["own"] * 2


async def test_a_damaged_copy_is_fetched_again(home, registry, front):
    registry.push("damaged", marked("whole"))
    await home.resolve(name := f"{front.host}/damaged")
    (kept,) = home.host.home.glob("images/manifests/*/*")
    kept.write_bytes(kept.read_bytes()[:50])
    assert [(await home.resolve(name)).user for _ in range(2)] == ["whole"] * 2
    assert pulls(front) == 2


@pytest.mark.parametrize("limit", ["MAX_MANIFESTS", "MAX_BYTES"])
def test_the_least_used_go_first(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(manifest_cache, limit, 2)
    cache = manifest_cache.ManifestCache(tmp_path)
    for name in "ab":
        cache.keep(name, name.encode())
    for path in tmp_path.glob("*/*"):
        os.utime(path, (1, 1))
    assert cache.find("a", digest_of(b"a")) == b"a"
    cache.keep("c", b"c")
    assert [cache.has_any(name) for name in "abc"] == [True, False, True]


def test_a_full_cache_is_seldom_searched(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest_cache, "MAX_MANIFESTS", 100)
    cache, counts = manifest_cache.ManifestCache(tmp_path), [0]
    for number in range(200):
        cache.keep("a", b"%d" % number)
        counts.append(len(list(tmp_path.glob("*/*"))))
    assert max(counts) == 100
    assert sum(later <= earlier for earlier, later in pairwise(counts)) == 10
