"""The `s3` store behind a relay that fails, or that acts like a lesser server."""

import asyncio
import base64
import hashlib
import random
import threading
from dataclasses import replace
from pathlib import Path

import pytest

from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import AenvError, ConflictError, DiskFullError, NotFoundError
from aenv_s3 import bucket as requests
from aenv_s3.plugin import aenv_snapshot_store
from tests.support.registry import Reply
from tests.support.s3 import refusal

PROVIDER = aenv_snapshot_store()
HOST = Host(Path(), Path(), "00000000", Path())
ATTEMPTS = 3
LARGE = random.Random(0).randbytes(11 << 20)
"""Three parts."""


@pytest.fixture
def settings(relay, bucket, monkeypatch):
    monkeypatch.setattr(requests, "_FIRST_PAUSE_SECONDS", 0.001)
    return PROVIDER.settings(endpoint_url=relay.url, bucket=bucket, part_mb=5, attempts=ATTEMPTS)


@pytest.fixture
async def store(settings, relay):
    async with PROVIDER.open(settings, HOST) as store:
        await store.put("a", b"0123456789")
        relay.requests.clear()
        yield store


@pytest.fixture
def open_uploads(s3, bucket):
    return lambda: s3.client.list_multipart_uploads(Bucket=bucket).get("Uploads", [])


def is_beginning(request):
    return request.path.endswith("?uploads")


def is_part(request):
    return "partNumber=" in request.path


def is_completion(request):
    return request.method == "POST" and "uploadId=" in request.path


def spoil(relay, fault, times=1, when=lambda request: True):
    turns = iter(range(times))

    def answer(request):
        is_due = when(request) and next(turns, None) is not None
        return fault(request) if is_due else relay.forward(request)

    relay.answer = answer


def lose_reply(relay):
    return lambda request: relay.forward(request) and None


def reading_faults(relay):
    def elsewhere(request):
        reply = relay.forward(request)
        return replace(reply, headers={**reply.headers, "Content-Range": "bytes 1-10/11"})

    return {
        "busy": lambda request: refusal(503, "SlowDown"),
        "proxy": lambda request: Reply(502, b"<html>Bad Gateway"),
        "dropped": lambda request: None,
        "cut": lambda request: replace(relay.forward(request), cut_after=4),
        "short": lambda request: replace(relay.forward(request), body=b"0123"),
        "elsewhere": elsewhere,
    }


@pytest.mark.parametrize("fault", reading_faults(None))
async def test_a_read_is_repeated_within_bounds(store, relay, fault):
    spoil(relay, reading_faults(relay)[fault], 2 * ATTEMPTS - 1)
    with pytest.raises(AenvError, match="the S3 bucket") as caught:
        await store.get("a")
    assert not isinstance(caught.value, NotFoundError)
    assert len(relay.requests) == ATTEMPTS
    assert await store.get("a") == b"0123456789"


async def test_a_silent_server_is_given_up(settings, relay):
    over = threading.Event()
    relay.answer = lambda request: over.wait(60) and None
    impatient = settings.model_copy(update={"timeout_seconds": 0.05})
    async with PROVIDER.open(impatient, HOST) as store:
        with pytest.raises(AenvError, match=r"plugins\.s3\.timeout_seconds"):
            await store.exists("a")
    over.set()


async def test_a_proxys_404_is_no_missing_blob(store, relay):
    relay.answer = lambda request: Reply(404, b"no such route")
    for call in (store.get("a"), store.exists("a"), store.delete("a")):
        with pytest.raises(AenvError, match="endpoint_url") as caught:
            await call
        assert not isinstance(caught.value, NotFoundError)


async def test_a_proxys_welcome_page_is_no_success(store, relay):
    relay.answer = lambda request: Reply(200, b"<html>Back soon</html>")
    for call in (store.put("b", b"data"), store.get("a"), store.exists("b")):
        with pytest.raises(AenvError, match="not S3's"):
            await call


@pytest.mark.parametrize("when", [is_beginning, is_part, is_completion])
async def test_a_welcome_page_ends_no_step_of_an_upload(store, relay, open_uploads, when):
    spoil(relay, lambda request: Reply(200, b"<html>Back soon</html>"), when=when)
    await store.put("b", LARGE)
    assert await store.get("b", len(LARGE) - 9) == LARGE[-9:]
    assert not open_uploads()


async def test_an_expired_token_is_named_when_looking_for_a_blob(store, relay):
    relay.answer = lambda request: refusal(400, "ExpiredToken")
    with pytest.raises(AenvError, match="token has expired"):
        await store.exists("a")


async def test_a_server_may_ignore_ranges(store, relay):
    relay.answer = lambda request: relay.forward_without("Range", request)
    assert [await store.get("a", 2, 3), await store.get("a", 20)] == [b"234", b""]


async def test_a_listing_never_ends_early(store, relay):
    for body in (b"<a><IsTruncated>true</IsTruncated></a>", b"<html>Welcome</html>", b"<a><Cont"):
        relay.answer = lambda request, body=body: Reply(200, body)
        with pytest.raises(AenvError):
            await anext(store.keys(""), None)


async def test_writes_carry_md5_and_no_newer_checksum(store, relay):
    for key, data in {"empty": b"", "small": b"data", "large": LARGE}.items():
        await store.put(key, data)
    writes = [request for request in relay.requests if request.method == "PUT"]
    assert len(writes) == 5
    for write in writes:
        assert base64.b64decode(write.headers["Content-MD5"]) == hashlib.md5(write.body).digest()
        assert ("Expect" in write.headers) == bool(write.body)
    names = " ".join(name.lower() for request in relay.requests for name in request.headers)
    assert "checksum" not in names
    assert "trailer" not in names


async def test_a_body_that_is_damaged_on_its_way_is_sent_again(store, relay):
    spoil(relay, lambda request: relay.forward(replace(request, body=b"dada")))
    await store.put("b", b"data")
    assert await store.get("b") == b"data"


@pytest.mark.parametrize("data", [b"small", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("fault", ["lost reply", "conflict"])
async def test_the_last_step_of_a_write_is_repeated(store, relay, open_uploads, data, fault):
    conflict = refusal(409, "ConditionalRequestConflict")
    answer = lose_reply(relay) if fault == "lost reply" else lambda request: conflict
    spoil(relay, answer, when=lambda request: "If-None-Match" in request.headers)
    await store.put("b", data)
    assert await store.get("b") == data
    assert not open_uploads()


async def test_parts_travel_at_once(store, relay):
    def meet(request):
        barrier.wait(30)
        return relay.forward(request)

    barrier = threading.Barrier(3)
    spoil(relay, meet, 3, is_part)
    await store.put("b", LARGE)
    barrier = threading.Barrier(2)
    spoil(relay, meet, 2, lambda request: not request.headers["Range"].startswith("bytes=0-"))
    assert await store.get("b") == LARGE
    assert not barrier.broken


async def test_parts_of_two_blobs_are_never_joined(store, relay, s3, bucket):
    def replace_it(request):
        reply = relay.forward(request)
        s3.client.put_object(Bucket=bucket, Key="b", Body=bytes(len(LARGE)))
        return reply

    await store.put("b", LARGE)
    spoil(relay, replace_it)
    with pytest.raises(ConflictError):
        await store.get("b")


@pytest.mark.parametrize("when", [lambda request: "partNumber=2" in request.path, is_completion])
async def test_a_failed_upload_is_aborted(store, relay, open_uploads, when):
    spoil(relay, lambda request: refusal(500, "InternalError"), ATTEMPTS, when)
    with pytest.raises(AenvError, match="500 InternalError"):
        await store.put("b", LARGE)
    assert not open_uploads()
    assert not await store.exists("b")


@pytest.mark.parametrize("when", [is_beginning, is_part])
async def test_a_cancelled_upload_is_aborted(store, relay, open_uploads, when):
    def cancel(request):
        asyncio.run_coroutine_threadsafe(cancel_it(), loop).result()
        return relay.forward(request)

    async def cancel_it():
        putting.cancel()

    loop = asyncio.get_running_loop()
    spoil(relay, cancel, when=when)
    await asyncio.wait([putting := asyncio.create_task(store.put("b", LARGE))])
    assert putting.cancelled()
    assert not open_uploads()
    assert not await store.exists("b")


@pytest.mark.parametrize("manner", ["refuses", "ignores", "refuses for parts"])
async def test_without_conditional_writes_a_key_still_keeps_its_blob(settings, relay, manner):
    def answer(request):
        if "If-None-Match" not in request.headers:
            return relay.forward(request)
        if manner == "ignores":
            return relay.forward_without("If-None-Match", request)
        is_refused = manner == "refuses" or is_completion(request)
        return refusal(501, "NotImplemented") if is_refused else relay.forward(request)

    relay.answer = answer
    async with PROVIDER.open(settings, HOST) as store:
        for key, data in {"small": b"first", "large": LARGE}.items():
            await store.put(key, data)
            await store.put(key, bytes(len(data)))
            assert await store.get(key) == data
    findings = await asyncio.to_thread(PROVIDER.probe, settings, HOST)
    assert ("no conditional writes" in findings[-1].message) == (manner != "refuses for parts")


@pytest.mark.parametrize("answer", [(507, "XMinioStorageFull"), (403, "QuotaExceeded")])
async def test_a_full_bucket_says_so_and_stops_no_server(store, settings, relay, answer):
    spoil(relay, lambda request: refusal(*answer), 9, lambda request: request.method == "PUT")
    with pytest.raises(DiskFullError):
        await store.put("b", b"data")
    assert len(relay.requests) == 1
    [finding] = await asyncio.to_thread(PROVIDER.probe, settings, HOST)
    assert (finding.level, "no space left" in finding.message) == ("warning", True)


def test_an_outage_stops_no_server(settings, relay):
    relay.answer = lambda request: None
    assert [finding.level for finding in PROVIDER.probe(settings, HOST)] == ["warning"]


def test_the_probe_tries_the_right_to_list(settings, relay):
    denial = refusal(403, "AccessDenied", "an echo of the token")
    spoil(relay, lambda request: denial, when=lambda request: "list-type" in request.path)
    [finding] = PROVIDER.probe(settings, HOST)
    assert finding.level == "failure"
    assert "s3:ListBucket" in finding.message
    assert "echo" not in finding.message
