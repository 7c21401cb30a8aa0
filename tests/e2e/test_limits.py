"""Past a limit of docs/limits.md comes a clear refusal, and the sandbox works on."""

import gzip
import json
import uuid

import httpx
import pytest
from e2b import BuildException, Template

from tests.support import oci
from tests.support.client import Client, output, succeeded
from tests.support.envd import envd_client, stream


@pytest.fixture
def api(server):
    return Client(server).http


def refusal(reply, status=400):
    assert reply.status_code == status, reply.text[:200]
    return reply.json()["message"]


@pytest.mark.parametrize(
    ("fields", "status", "words"),
    [
        ({"metadata": {"a": "x" * (16 << 20)}}, 413, "larger than 16777216 bytes"),
        ({"network": {"allowOut": [1] * 1_000_000}}, 400, "more than 100000 JSON values"),
        ({"mcp": json.loads("[" * 300 + "]" * 300)}, 400, "recursion limit"),
        ({"metadata": dict.fromkeys(map(str, range(257)), "")}, 400, "256 entries"),
        ({"envVars": {"A": "x" * (128 << 10)}}, 400, "A exceeds 128 KiB"),
        ({"envVars": dict.fromkeys("ABCDEFGHIJK", "x" * 100_000)}, 400, "1 MiB in all"),
    ],
    ids=["body", "values", "depth", "labels", "one variable", "all variables"],
)
def test_a_create(api, fields, status, words):
    reply = api.post("/v2/sandboxes", json={"templateID": "base", **fields})
    assert words in refusal(reply, status)


def test_an_idempotency_key(api):
    headers = {"idempotency-key": "k" * 1025}
    reply = api.post("/v2/sandboxes", json={"templateID": "base"}, headers=headers)
    assert "exceeds 1024 characters" in refusal(reply)


def test_a_command(sandbox):
    def trailer(*args):
        request = {"process": {"cmd": "true", "args": args}}
        return list(stream(envd, "/process.Process/Start", request))[-1]

    with envd_client(sandbox) as envd:
        # What only looks like JSON, inside strings, is not counted.
        assert trailer(*['\\",[{' * 10_000 + "\\"] * 5) == {}
        assert "JSON values" in trailer(*[""] * 100_001)["error"]["message"]
        assert "exceed 4 MiB" in trailer("x" * (4 << 20))["error"]["message"]
        assert "too long" in trailer("x" * (128 << 10))["error"]["message"]
    assert output(sandbox, "echo alive") == "alive"


def test_a_path(sandbox):
    with envd_client(sandbox) as envd:
        reply = envd.post("/filesystem.Filesystem/Stat", json={"path": "/a" * 2049})
        assert "too long" in refusal(reply)
        entry = b"E" + b" " * (64 << 10)
        reply = envd.post("/aenv/v1/tree?path=/a", content=b"\0" + len(entry).to_bytes(4) + entry)
        assert "exceeds 64 KiB" in refusal(reply)


def test_an_upload(api):
    template = succeeded(api.post("/v3/templates", json={"name": "limits"}))["templateID"]
    url = succeeded(api.get(f"/templates/{template}/files/{uuid.uuid4().hex}"))["url"]
    tar = gzip.compress(oci.tar(oci.file("a/" * 256 + "b")))
    assert "more than 256 parts" in refusal(httpx.put(url, content=tar))
    api.delete(f"/templates/{template}").raise_for_status()


@pytest.mark.parametrize(
    ("variables", "words"),
    [({"B": "$A" * 60_000}, "exceeds 128 KiB"), ({f"B{n}": "$A" for n in range(9000)}, "1 MiB")],
    ids=["one", "many"],
)
def test_variables_that_expand_to_gigabytes(server, variables, words):
    template = Template().from_template("base").set_envs({"A": "x" * 120_000}).set_envs(variables)
    with pytest.raises(BuildException, match=words):
        Template.build(template, "expanding")
