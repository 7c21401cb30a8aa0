"""Pulls from a real registry, in good times and bad."""

import asyncio
import json
import os
import socket
import threading
from dataclasses import replace

import pytest

from aenv_core.model.errors import CorruptDataError, DiskFullError, ImageError
from tests.support import oci
from tests.support.oci import file, layer
from tests.support.registry import Registry, Reply, processes_naming


def marked(mark, **options):
    return oci.Image([layer(file("mark", mark))], **options)


@pytest.mark.parametrize("docker_types", [False, True])
async def test_resolve_gives_the_defaults_and_fetches_no_layer(home, registry, front, docker_types):
    config = {"Env": ["A=1", "B=x=y", "A=2", "EMPTY=", "BARE"], "User": "7:8", "WorkingDir": "app"}
    image = marked("x", config=config, docker_types=docker_types)
    registry.push("defaults:v1", image)
    found = await home.resolve(f"{front.host}/defaults:v1")
    path = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    assert found.env == {"PATH": path, "A": "2", "B": "x=y", "EMPTY": ""}
    assert (found.user, found.workdir) == ("7:8", "/app")
    fetched = [request.path.rpartition("/")[2] for request in front.requests]
    assert fetched == ["v1", image.manifest().parts[0].digest]


async def test_the_key_follows_the_content_within_one_repository(home, registry):
    async def key(name, image):
        return (await home.resolve(registry.push(name, image))).key

    first = await key("keys:a", marked("1"))
    assert await key("keys:b", marked("1", config={"User": "x"})) == first
    assert await key("keys:a", marked("2")) != first
    # Claiming the diff ids of a private image must not earn its cached disk.
    assert await key("claimant", marked("1")) != first


async def test_scratch_is_empty(home):
    assert os.listdir(await home.pull("scratch")) == []


async def test_an_index_gives_this_hosts_plainest_platform(home, registry):
    foreign = marked("foreign", architecture=oci.OTHER_ARCHITECTURE).manifest()
    top = oci.index(foreign, marked("new", variant="v9").manifest(), marked("ours").manifest())
    name = registry.push("multi", top)
    for reference in (name, f"{name}:ignored@{top.digest}"):
        assert (await home.pull(reference) / "mark").read_text() == "ours"
    for wrong in (oci.index(foreign), foreign):
        with pytest.raises(ImageError, match=f"linux/{oci.ARCHITECTURE}: it offers linux/s390x"):
            await home.resolve(registry.push("multi:foreign", wrong))


async def test_a_rewrite_leads_to_the_mirror(home, registry, front):
    registry.push("hub/library/tool:1", marked("mirrored"))
    home.settings["rewrites"] = {front.host: f"{registry.host}/hub"}
    assert (await home.pull(f"{front.host}/library/tool:1") / "mark").read_text() == "mirrored"
    assert front.requests == []


async def test_a_missing_image_is_named_and_not_retried(home, front):
    with pytest.raises(ImageError, match=r"absent:1: it was not found .*manifest unknown"):
        await home.resolve(f"{front.host}/absent:1")
    assert len(front.requests) == 1


async def test_tls_is_verified_against_the_registrys_name(home, monkeypatch):
    with Registry(tls=True) as registry:
        name = registry.push("secure", marked("secure"))
        by_address = f"127.0.0.1:{registry.port}"
        home.settings["rewrites"] = {host: host for host in (registry.host, by_address)}
        with pytest.raises(ImageError, match="certificate verify failed"):
            await home.resolve(name)
        monkeypatch.setenv("SSL_CERT_FILE", str(registry.certificate))
        assert (await home.pull(name) / "mark").read_text() == "secure"
        with pytest.raises(ImageError, match="mismatch"):
            await home.resolve(f"{by_address}/secure")


async def test_each_request_is_retried(home, registry, front):
    registry.push("flaky", marked("flaky"))
    troubles = [Reply(429, headers={"Retry-After": "1"}), Reply(503), Reply(body=b"wrong")]

    def answer(request):
        is_first = [earlier.path for earlier in front.requests].count(request.path) == 1
        return troubles.pop(0) if is_first else registry.forward(request)

    front.answer = answer
    assert (await home.pull(f"{front.host}/flaky") / "mark").read_text() == "flaky"
    assert len(front.requests) == 6


@pytest.mark.parametrize("honours_ranges", [True, False])
async def test_a_broken_download_goes_on(home, registry, front, honours_ranges):
    data = os.urandom(3 << 20)
    image = oci.Image([layer(file("big", data))])
    registry.push("broken", image)

    def answer(request):
        if "Range" not in request.headers:
            return replace(registry.forward(request), cut_after=5 << 19)
        ranges.append(request.headers["Range"])
        if not honours_ranges:
            del request.headers["Range"]
        return registry.forward(request)

    ranges = []
    front.answer = answer
    assert (await home.pull(f"{front.host}/broken") / "big").read_bytes() == data
    assert ranges == [f"bytes={2 << 20}-"]


async def test_retries_end(home, front):
    front.answer = lambda _: Reply(500, b"<html>an internal page</html>")
    with pytest.raises(ImageError, match=r"answered 500$"):
        await home.resolve(f"{front.host}/down")
    assert len(front.requests) == 2


async def test_a_dead_or_silent_registry_gives_an_error(home):
    home.settings["timeout_seconds"] = 0.2
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        home.trust(host := f"127.0.0.1:{listener.getsockname()[1]}")
        with pytest.raises(ImageError, match="the connection failed"):
            await home.resolve(f"{host}/dead")
        listener.listen()
        with pytest.raises(ImageError, match="it timed out"):
            await home.resolve(f"{host}/silent")


@pytest.mark.parametrize("part", ["manifest", "config", "layer"])
@pytest.mark.parametrize("change", ["longer", "altered"])
async def test_content_is_checked_against_its_digest(home, registry, front, part, change):
    image = marked("digest")
    registry.push("spoilt", image)
    manifest = image.manifest()
    target = dict(zip(("config", "layer", "manifest"), manifest.walk(), strict=True))[part]
    spoilt = target.data + b" " if change == "longer" else target.data.replace(b" ", b"\t", 1)
    if spoilt == target.data:
        spoilt = target.data[:-1] + b"?"

    def answer(request):
        reply = registry.forward(request)
        return replace(reply, body=spoilt) if reply.body == target.data else reply

    front.answer = answer
    for version in (":latest", f"@{manifest.digest}"):
        home.settings["attempts"] = 1
        with pytest.raises(CorruptDataError, match=f"{part}.* is corrupt"):
            await home.pull(f"{front.host}/spoilt{version}")


def _manifest(**changes):
    return json.dumps(json.loads(marked("x").manifest().data) | changes).encode()


def _blob(media_type="application/vnd.oci.image.layer.v1.tar", **changes):
    return oci.Blob(media_type, b"").descriptor() | changes


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"<html>", "the manifest is malformed"),
        (b"[" * 100_000, "the manifest is malformed"),
        (b" " * (5 << 20), "larger than 4 MiB"),
        (b'{"schemaVersion": 1}', "schema 1"),
        (b'{"manifests": []}', "it offers nothing"),
        (oci.index(oci.Blob(oci.INDEX_TYPE, b"", platform={"os": "windows"})).data, "windows"),
        (_manifest(config=_blob("application/vnd.cncf.helm.config.v1+json")), "not a container"),
        (_manifest(layers=[_blob("application/x.tar+gzip+encrypted")]), "not supported"),
        (_manifest(layers=[_blob(digest="sha256:../../x")]), r"layers\.0\.digest"),
        (_manifest(layers=[_blob(digest=oci.digest_of(b"") + "\n")]), r"layers\.0\.digest"),
        (_manifest(layers=[_blob()] * 513), "at most 512"),
        (_manifest(layers=[_blob()] * 2), "2 layers, but the config has 1"),
        (_manifest(layers=[_blob(size=1 << 50)]), "max_size_mb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_manifest_is_refused_in_one_line(home, registry, front, body, message):
    registry.push("bad", marked("x"))
    front.answer = lambda r: Reply(body=body) if "/manifests/" in r.path else registry.forward(r)
    with pytest.raises(ImageError, match=rf"^cannot get the image \S+: .*{message}.*\Z"):
        await home.resolve(f"{front.host}/bad")


@pytest.mark.parametrize("host", ["999.1.1.1", "[:::]", "xn--a.invalid", "a" * 64 + ".invalid"])
async def test_a_name_that_can_be_no_host_is_refused(home, host):
    with pytest.raises(ImageError, match="malformed"):
        await home.resolve(f"{host}/app")


async def test_layers_download_side_by_side_and_a_cancelled_pull_leaves_nothing(
    home, registry, front, tmp_path
):
    image = oci.Image([layer(file(name)) for name in "abc"])
    registry.push("slow", image)
    stalled = {each.blob.digest for each in image.layers[1:]}
    release = threading.Event()

    def answer(request):
        if (digest := request.path.rpartition("/")[2]) in stalled:
            stalled.remove(digest)
            release.wait(60)
        return registry.forward(request)

    front.answer = answer
    async with home.open() as images, asyncio.timeout(60):
        found = await images.resolve(f"{front.host}/slow", None, home.log.append)
        tasks = asyncio.all_tasks()
        pull = asyncio.create_task(images.write_disk(found, tmp_path / "disk", home.log.append))
        while stalled or not any("Unpacked" in line for line in home.log):
            await asyncio.sleep(0.01)
        assert processes_naming(home.scratch)
        while pull.cancel():
            await asyncio.sleep(0.001)
        release.set()
        assert pull.cancelled()
        assert (processes_naming(home.scratch), asyncio.all_tasks()) == ([], tasks)


@pytest.mark.parametrize("compressible", [False, True], ids=["download", "unpack"])
async def test_a_full_home_is_reported(home, registry, compressible):
    home.mount(home.host.home, "-t", "tmpfs", "-o", "size=2m", "tmpfs")
    data = b"x" * (4 << 20) if compressible else os.urandom(4 << 20)
    with pytest.raises(DiskFullError, match="disk is full"):
        await home.pull(registry.push("full", oci.Image([layer(file("big", data))])))


@pytest.mark.parametrize("room", ["4k", "2m"])
async def test_a_full_destination_is_reported(home, registry, tmp_path, room):
    small = home.mount(tmp_path / "small", "-t", "tmpfs", "-o", f"size={room}", "tmpfs")
    name = registry.push("full", oci.Image([layer(file("big", b"x" * (4 << 20)))]))
    async with home.open() as images:
        image = await images.resolve(name, None, home.log.append)
        with pytest.raises(DiskFullError, match="disk is full"):
            await images.write_disk(image, small / "disk", home.log.append)


async def test_opening_clears_what_a_crash_left_but_not_anothers_work(home):
    (home.scratch / "crashed/root").mkdir(parents=True)
    with home.imported.scratch.blocking_folder() as busy:
        await home.imported.scratch.sweep()
        assert list(home.scratch.iterdir()) == [busy]
    (home.scratch / "crashed/root").mkdir(parents=True)
    async with home.open():
        assert list(home.scratch.iterdir()) == []
