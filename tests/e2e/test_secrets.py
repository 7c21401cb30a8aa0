"""No secret of a command is kept, and none of a sandbox after its end."""

import uuid

import pytest
from e2b import BuildException, Template

from tests.support.client import fork, succeeded
from tests.support.envd import wait_until

# The collector's usual interval, on a loaded machine.
ERASING_SECONDS = 150


def catalog_files(server):
    return b"".join(path.read_bytes() for path in server.home.glob("catalog.db*"))


def expect_erased(server, *secrets):
    def is_erased():
        stored = catalog_files(server)
        return not any(secret.encode() in stored for secret in secrets)

    wait_until(is_erased, ERASING_SECONDS)


def test_commands_are_logged_without_their_secrets(client):
    sandbox, secret = client.create(), uuid.uuid4().hex
    sandbox.commands.run(f": git clone https://me:{secret}@example.test/a")
    sandbox.commands.run(f": {'x' * 240} https://me:{secret}@example.test/a")
    sandbox.commands.run(f": curl -H 'Authorization: Bearer {secret}'; TOKEN={secret}")
    log = client.http.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").text
    sandbox.kill()
    record = client.http.get(f"/aenv/v1/records/{sandbox.sandbox_id}").text

    lines = []
    failing = Template().from_template("base").run_cmd(f"echo https://me:{secret}@a.test; false")
    with pytest.raises(BuildException, match=r"https://\*\*\*@a.test") as failure:
        client.build(failing, name := uuid.uuid4().hex, on_build_logs=lines.append)
    kept = catalog_files(client.server).decode("latin-1")
    assert client.http.delete(f"/templates/{name}").is_success

    assert "git clone https://***@example.test/a" in log
    assert "git clone https://***@example.test/a" in record
    for text in (log, record, str(lines), str(failure.value), client.server.log(), kept):
        is_hidden = secret[:8] not in text
        assert is_hidden


def test_variables_and_tokens_go_with_their_sandbox_or_snapshot(client):
    server, (plain, saved) = client.server, (uuid.uuid4().hex for _ in range(2))
    sandbox = client.create(envs={"A": plain}, network={"allow_public_traffic": False})
    sandbox.set_timeout(600)
    assert plain.encode() in catalog_files(server)
    sandbox.kill()
    expect_erased(server, plain, sandbox._envd_access_token, sandbox.traffic_access_token)

    sandbox = client.create(envs={"A": saved})
    snapshot = succeeded(client.post(sandbox, "snapshots"))["snapshotID"]
    fork(sandbox)
    client.pause(sandbox, "local")
    client.kill_all()
    assert client.http.delete(f"/templates/{snapshot}").is_success
    expect_erased(server, saved, sandbox._envd_access_token)
