"""Memory that does not restore, and that the store cannot replace."""

import pytest
from e2b import SandboxException, Template

from tests.support.client import ONE_WORKER, output


def test_a_template_is_booted_and_saved_anew_but_a_paused_sandbox_is_not(make_client):
    client = make_client(ONE_WORKER | {"AENV_SNAPSHOTS__STORE_AFTER_SECONDS": "3600"})
    files = client.server.home / "volume/files"

    def spoil_memory():
        for file in files.iterdir():
            with file.open("rb") as content:
                is_disk = content.read(1082)[1080:] == b"\x53\xef"  # ext4's mark
            if not is_disk:
                file.write_bytes(bytes(file.stat().st_size))

    def create():
        sandbox = client.create("warm")
        assert output(sandbox, "cat /tmp/starts") == "started"
        return sandbox, client.info(sandbox)["startedBy"]

    start = "echo started >> /tmp/starts; exec sleep 600"
    client.build(
        Template().from_template("base").set_start_cmd(start, "test -s /tmp/starts"), "warm"
    )
    paused, _ = create()
    client.pause(paused, "local")
    # Its own memory, then that of the copy, and then that of the one further copy.
    for later in ("restore", "restore", "boot"):
        spoil_memory()
        assert [create()[1], create()[1]] == ["boot", later]
    assert client.server.log().count("which does not restore") == 3

    with pytest.raises(SandboxException, match=r"^5\d\d"):
        paused.connect()
    assert client.info(paused)["state"] == "paused"
