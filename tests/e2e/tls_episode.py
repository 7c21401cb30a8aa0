"""A client that knows only E2B_API_URL, in a process of its own: the SDK loads its trust once.

Usage: tls_episode.py HOSTS_FILE CONTEXT_FOLDER. The file stands in for wildcard DNS.
"""

import os
import sys
from pathlib import Path

import httpx
from e2b import Sandbox, Template
from websockets.sync.client import connect

from tests.support.client import WEB_PORT, start_web

ENVD_PORT = 49983
MEGABYTE = 1 << 20


def check_commands_and_files(sandbox, copied):
    assert sandbox.files.read("/tmp/copied", format="bytes") == copied

    # Its first line can only arrive before its end if nothing on the way holds it back.
    command = sandbox.commands.run("echo first; head -n1", background=True, stdin=True)
    assert next(iter(command))[0] == "first\n"
    sandbox.commands.send_stdin(command.pid, "second\n")
    assert command.wait().stdout == "first\nsecond\n"

    sandbox.files.write("/tmp/sent", copied, metadata={"made_by.test": "me"})
    assert sandbox.files.get_info("/tmp/sent").metadata == {"made_by.test": "me"}
    assert httpx.get(sandbox.download_url("/tmp/sent"), timeout=60).content == copied


def check_ports(sandbox):
    start_web(sandbox)
    host = sandbox.get_host(WEB_PORT)
    with httpx.Client(base_url=f"https://{host}", timeout=60) as web:
        assert web.get("/a%2Fb?q=1").json()["path"] == "/a%2Fb?q=1"
        with web.stream("GET", "/events") as events:
            lines = filter(None, events.iter_lines())
            assert next(lines) == "data: 0"
            web.get("/tick")
            assert next(lines) == "data: 1"

    with connect(f"wss://{host}/ws", max_size=None, ping_interval=None, proxy=None) as socket:
        assert socket.recv(60) == "hello"
        messages = [os.urandom(size) for size in (8 * MEGABYTE, 1, 3 * MEGABYTE)]
        for message in messages:
            socket.send(message)
        assert [socket.recv(60) for _ in messages] == messages
        socket.close(4321, "done")
    assert (socket.close_code, socket.close_reason) == (4321, "done")


def begin(hosts, context):
    (context / "copied").write_bytes(os.urandom(3 * MEGABYTE))
    template = Template(file_context_path=context).from_template("base").copy("copied", "/tmp/")
    Template.build(template, "over-tls")
    sandbox = Sandbox.create("over-tls")
    with hosts.open("a") as names:
        for port in ENVD_PORT, WEB_PORT:
            print("127.0.0.1", sandbox.get_host(port).partition(":")[0], file=names)
    # The SDK reads the hosts file only once.
    os.execv(sys.executable, [*sys.orig_argv, sandbox.sandbox_id])


def finish(context, sandbox_id):
    with Sandbox.connect(sandbox_id) as sandbox:
        check_commands_and_files(sandbox, (context / "copied").read_bytes())
        check_ports(sandbox)


if __name__ == "__main__":
    if sys.argv[3:]:
        finish(Path(sys.argv[2]), sys.argv[3])
    else:
        begin(*map(Path, sys.argv[1:]))
