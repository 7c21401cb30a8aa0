"""The `s3` store against a real server."""

import json
import logging
import random
import socket
from pathlib import Path

import pytest

from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import SetupError
from aenv_core.testing.store import SnapshotStoreSuite
from aenv_s3.plugin import aenv_snapshot_store
from tests.support.s3 import ACCESS_KEY, DOMAIN, SECRET_KEY

PROVIDER = aenv_snapshot_store()
HOST = Host(Path(), Path(), "00000000", Path())
MIB = 1 << 20


@pytest.fixture
def settings(s3, bucket):
    return lambda **given: PROVIDER.settings(**{"endpoint_url": s3.url, "bucket": bucket} | given)


@pytest.fixture
def open_store(settings):
    return lambda **given: PROVIDER.open(settings(**given), HOST)


class TestConformance(SnapshotStoreSuite):
    @pytest.fixture
    def open_store(self, open_store):
        return lambda: open_store(prefix="team/aenv")


async def test_prefixes_keep_stores_apart(open_store, s3, bucket):
    s3.client.put_object(Bucket=bucket, Key="one/.hidden", Body=b"another program's")
    async with open_store(prefix="/one/") as one, open_store(prefix="one-more") as other:
        await one.put("files/a+b%20c", b"one")
        await other.put("files/a+b%20c", b"other")
        await other.put("files/more", b"")
        assert [key async for key in one.keys("")] == ["files/a+b%20c"]
        assert await other.get("files/a+b%20c") == b"other"
    assert s3.client.get_object(Bucket=bucket, Key="one/files/a+b%20c")["Body"].read() == b"one"


async def test_ranges_across_parts(open_store):
    data = random.Random(0).randbytes(15 * MIB)
    async with open_store(part_mb=5) as store:
        await store.put("large", data)
        await store.put("large", bytes(6 * MIB))
        for offset, length in [(0, None), (7, 10 * MIB), (5 * MIB - 1, 2), (9 * MIB, 99 * MIB)]:
            assert await store.get("large", offset, length) == data[offset:][:length]
        assert await store.get("large", len(data)) == b""


@pytest.mark.parametrize("addressing", ["auto", "path", "virtual"])
async def test_addressing(open_store, s3, bucket, monkeypatch, addressing):
    dialled, resolve = set(), socket.getaddrinfo

    def to_loopback(name, *rest, **options):
        dialled.add(name)
        return resolve("127.0.0.1", *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", to_loopback)
    url = f"http://{DOMAIN}:{s3.port}"
    async with open_store(endpoint_url=url, addressing=addressing) as store:
        await store.put("a", b"data")
        assert await store.get("a") == b"data"
    assert dialled == {f"{bucket}.{DOMAIN}" if addressing == "virtual" else DOMAIN}


def test_the_probe_passes_and_leaves_no_blob(settings, s3, bucket):
    assert [finding.level for finding in PROVIDER.probe(settings(), HOST)] == ["ok"]
    assert s3.keys(bucket) == [".conditional-write"]


def test_credentials_come_from_a_profile(settings, monkeypatch, tmp_path):
    file = tmp_path / "credentials"
    file.write_text(f"[ours]\naws_access_key_id={ACCESS_KEY}\naws_secret_access_key={SECRET_KEY}\n")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not the one")
    assert [finding.level for finding in PROVIDER.probe(settings(profile="ours"), HOST)] == ["ok"]


@pytest.mark.parametrize("helper", ["expired", "/nonexistent", "echo nonsense"])
def test_a_bad_source_of_credentials_is_a_finding(settings, monkeypatch, tmp_path, helper):
    login = {"Version": 1, "AccessKeyId": ACCESS_KEY, "SecretAccessKey": SECRET_KEY}
    (old := tmp_path / "old").write_text(json.dumps(login | {"Expiration": "2001-01-01T00:00Z"}))
    command = f"cat {old}" if helper == "expired" else helper
    (file := tmp_path / "config").write_text(f"[profile ours]\ncredential_process={command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(file))
    [finding] = PROVIDER.probe(settings(profile="ours"), HOST)
    assert finding.level == "failure"
    assert "the S3 bucket" in finding.message


async def test_a_missing_bucket_is_no_missing_blob(open_store):
    async with open_store(bucket="never-made") as store:
        for call in (store.get("a"), store.exists("a"), anext(store.keys(""))):
            with pytest.raises(SetupError, match=r"'never-made'.*does not exist.*s3\.bucket"):
                await call


@pytest.mark.parametrize(
    ("variable", "said"),
    [
        ("AWS_ACCESS_KEY_ID", "the access key is unknown"),
        ("AWS_SECRET_ACCESS_KEY", "the secret key is wrong"),
        ("AWS_SESSION_TOKEN", "answered 40"),
    ],
)
def test_wrong_credentials_are_named_and_not_shown(settings, monkeypatch, caplog, variable, said):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv(variable, "hush-hush")
    [finding] = PROVIDER.probe(settings(), HOST)
    assert finding.level == "failure"
    assert said in finding.message
    for secret in ("hush-hush", SECRET_KEY):
        assert secret not in finding.message + caplog.text


def test_a_directory_bucket_is_refused_by_name(settings):
    [finding] = PROVIDER.probe(settings().model_copy(update={"bucket": "b--usw2-az1--x-s3"}), HOST)
    assert (finding.level, "is a directory bucket" in finding.message) == ("failure", True)
