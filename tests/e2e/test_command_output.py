"""What becomes of output that nobody reads, and how a command says that it ran out of memory."""

import json
import socket
import struct
from contextlib import ExitStack
from pathlib import Path

import pytest
from e2b import CommandExitException

from aenv_core.guest.budget import WINDOWS_BYTES
from tests.support.client import fork, output
from tests.support.envd import wait_until

GO = "until test -e /tmp/go; do sleep 0.02; done"


def start(sandbox, script):
    """Returns once its first line has been delivered."""
    handle = sandbox.commands.run(f"echo first; {GO}; {script}", background=True, timeout=0)
    assert next(iter(handle))[0] == "first\n"
    return handle


def test_a_command_that_ends_while_cut_keeps_its_output_its_exit_and_its_pid(client):
    sandbox = client.create()
    handle = start(sandbox, "echo out; echo err >&2; exit 7")
    client.cycle(sandbox)
    client.cycle(sandbox)  # with no reader in between
    sandbox.files.write("/tmp/go", "")
    wait_until(lambda: not sandbox.commands.list())
    client.cycle(sandbox)  # a restored sandbox may start its pids anew
    others = [sandbox.commands.run("exec sleep 600", background=True) for _ in range(handle.pid)]
    assert handle.pid not in [each.pid for each in others]

    for expected in [("out\n", "err\n", 7), ("", "", 7)]:
        with pytest.raises(CommandExitException) as ended:
            sandbox.commands.connect(handle.pid).wait()
        assert (ended.value.stdout, ended.value.stderr, ended.value.exit_code) == expected


def test_a_writer_waits_for_the_reader_that_a_pause_cut_off(client):
    sandbox = client.create()
    handle = start(sandbox, "exec head -c 40000000 /dev/zero")
    sandbox.pause()
    sandbox.connect()
    sandbox.files.write("/tmp/go", "")
    written = f"awk '/^wchar/ {{print $2}}' /proc/{handle.pid}/io"
    wait_until(lambda: int(output(sandbox, written)) > 16_000_000)
    result = sandbox.commands.connect(handle.pid).wait()
    assert (len(result.stdout), result.stderr) == (40_000_000, "")


def test_a_copy_keeps_output_from_the_fork_on_and_says_what_did_not_fit(client):
    sandbox = client.create()
    quiet, noisy = start(sandbox, "echo after"), start(sandbox, "head -c 40000000 /dev/zero")
    (child,) = fork(sandbox)
    child.files.write("/tmp/go", "")
    wait_until(lambda: not child.commands.list())  # nobody is expected, so neither waits
    assert child.commands.connect(quiet.pid).wait().stdout == "after\n"
    result = child.commands.connect(noisy.pid).wait()
    notice = "[aenv: 40000000 bytes of output were dropped while nobody read]\n"
    assert (result.stdout, result.stderr) == ("", notice)


def test_a_client_that_disconnects_asks_for_nothing_to_be_kept(client):
    sandbox = client.create()
    handle = start(sandbox, "head -c 40000000 /dev/zero; touch /tmp/done; read -r < <(sleep 600)")
    handle.disconnect()
    sandbox.files.write("/tmp/go", "")
    wait_until(lambda: sandbox.files.exists("/tmp/done"))
    again = sandbox.commands.connect(handle.pid)
    again.kill()
    with pytest.raises(CommandExitException) as ended:
        again.wait()
    assert ended.value.stderr == ""
    assert len(ended.value.stdout) <= 1 << 16  # what was still in the pipe


def test_unread_streams_share_one_budget(client):
    def resident_bytes():
        status = Path(f"/proc/{client.server.pid}/status").read_text()
        return int(status.partition("RssAnon:")[2].split()[0]) << 10

    def written():
        return output(sandbox, "for pid in $(pidof yes); do grep wchar /proc/$pid/io; done")

    sandbox, count = client.create(), 200
    body = json.dumps({"process": {"cmd": "yes"}, "stdin": False}).encode()
    request = (
        f"POST /process.Process/Start HTTP/1.1\r\nhost: localhost\r\n"
        f"content-type: application/connect+json\r\ncontent-length: {len(body) + 5}\r\n"
        f"e2b-sandbox-id: {sandbox.sandbox_id}\r\ne2b-sandbox-port: 49983\r\n"
        f"x-access-token: {sandbox._envd_access_token}\r\n\r\n"
    ).encode() + (struct.pack(">BI", 0, len(body)) + body)
    before = resident_bytes()
    with ExitStack() as stack:
        for _ in range(count):
            address = ("127.0.0.1", client.server.port)
            stack.enter_context(socket.create_connection(address)).sendall(request)
        wait_until(lambda: (now := written()).count("wchar") == count and now == written(), 120)
        assert resident_bytes() - before < WINDOWS_BYTES + count * (512 << 10)
        assert output(sandbox, "head -c 10000000 /dev/zero | tr '\\0' a") == "a" * 10_000_000


HOG = "python3 -c 'b\"x\" * (256 << 20)'"


@pytest.mark.parametrize(("script", "code"), [(f"exec {HOG}", -1), (f"{HOG}; exit $?", 137)])
def test_a_command_says_that_it_ran_out_of_memory(client, script, code):
    sandbox = client.create(memory_mb=128)
    with pytest.raises(CommandExitException) as ended:
        sandbox.commands.run(script)
    assert ended.value.exit_code == code
    assert ended.value.error.endswith("the sandbox ran out of memory at its limit of 128 MB")

    with pytest.raises(CommandExitException) as ended:
        sandbox.commands.run("kill -9 $$")
    assert ended.value.error == "signal: killed"
