"""One server as a trainer sees it: the SDK, and plain HTTP for the routes that the SDK lacks."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path

import httpx
from e2b import PtySize, Sandbox, Template
from websockets.sync.client import connect

from aenv_core.cli.home import host_of
from aenv_core.host.cgroups import Cgroup
from aenv_core.settings.schema import Settings
from tests.support import leaks
from tests.support.envd import wait_until

NO_POOL = {"AENV_POOL__MAX_TOTAL": "0"}
ONE_WORKER = {"AENV_WORKERS": "1"}
"""For a test of something that each worker does by itself."""
TIERS = ["frozen", "local", "store"]
STATE_PORT = 8100
WEB_PORT = 8000
SUPPORT = Path(__file__).parent
CPU_HOG = "for n in $(seq $(nproc)); do while :; do :; done &> /dev/null & done"
TRACED = (
    "import ctypes, os, time\n"
    "if not os.fork():\n"
    "    assert ctypes.CDLL(None).ptrace(0, 0, 0, 0) == 0\n"  # PTRACE_TRACEME
    "    open('/tmp/traced', 'w').write(str(os.getpid()))\n"
    "time.sleep(600)"
)


class Client:
    def __init__(self, server):
        self.server = server
        self.sdk = server.sdk
        self.http = httpx.Client(
            base_url=server.url,
            headers={"x-api-key": server.api_key},
            timeout=600,
            verify=False,  # The URL is plain HTTP, and loading the host's certificates takes 50 ms.
            # The server may restart between two calls.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def create(self, template="base", **options):
        return Sandbox.create(template, **self.sdk, **options)

    def build(self, template, name, **options):
        Template.build(template, name, **self.sdk, **options)

    def listed(self):
        reply = self.http.get("/v2/sandboxes", params={"limit": 1000})
        return {sandbox["sandboxID"] for sandbox in reply.json()}

    def post(self, sandbox, action, **body):
        return self.http.post(_path(sandbox, action), json=body)

    def begin(self, sandbox, action, **body):
        """Send a call and read no reply. Closing what this returns is the caller's leaving."""
        text = json.dumps(body)
        connection = socket.create_connection(("127.0.0.1", self.server.port))
        connection.sendall(
            f"POST {_path(sandbox, action)} HTTP/1.1\r\nx-api-key: {self.server.api_key}\r\n"
            f"host: localhost\r\ncontent-length: {len(text)}\r\n\r\n{text}".encode()
        )
        return connection

    def info(self, sandbox):
        return succeeded(self.http.get(f"/sandboxes/{sandbox.sandbox_id}"))

    def pause(self, sandbox, tier, **options):
        assert sandbox.pause(**options)
        info = succeeded(self.post(sandbox, "wait", tier=tier))
        assert TIERS.index(info["pauseTier"]) >= TIERS.index(tier)

    def cycle(self, sandbox):
        self.pause(sandbox, "local")
        sandbox.connect()

    def rollback(self, sandbox, snapshot):
        return succeeded(self.post(sandbox, "rollback", snapshotID=snapshot.snapshot_id))

    def get(self, sandbox, port, path):
        route = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}
        return self.http.get(path, headers=route)

    def ask(self, sandbox, what="show"):
        """Call the program that `hold_state` started."""
        return succeeded(self.get(sandbox, STATE_PORT, f"/{what}"))

    def hold_state(self, sandbox, megabytes=4):
        start_program(sandbox, "state", STATE_PORT, megabytes)
        state = self.ask(sandbox)
        assert (state["locked"], state["deleted file"]) == (True, state["secret"])
        return state

    def expect_machines(self, count):
        """The host holds that many sandboxes' cgroups, disks and so on. Not for a warm pool."""
        home = self.server.home
        with suppress(AssertionError):
            wait_until(lambda: set(leaks.per_sandbox(home).values()) == {count})
        counts = leaks.per_sandbox(home)
        assert counts == dict.fromkeys(counts, count)

    def kill_all(self):
        for name in self.listed():
            self.http.delete(f"/sandboxes/{name}")


def _path(sandbox, action):
    prefix = "/aenv/v1" if action in ("rollback", "wait") else ""
    return f"{prefix}/sandboxes/{sandbox.sandbox_id}/{action}"


def home_cgroup(server):
    return Cgroup.of_home(host_of(Settings(home_path=server.home)).instance)


def succeeded(reply):
    assert reply.is_success, reply.text
    return reply.json()


def fork(sandbox, count=1):
    children = sandbox.fork(count=count, timeout=300)
    assert all(isinstance(child, Sandbox) for child in children), children
    return children


def add_busy_neighbours(client):
    for _ in range(3 * len(os.sched_getaffinity(0))):
        output(client.create(), CPU_HOG)


def output(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def open_terminal(sandbox, **options):
    return sandbox.pty.create(PtySize(rows=24, cols=200), timeout=0, **options).pid


def last_words(sandbox, pid, line):
    """Type a line and `exit` into a terminal, and give what it showed."""
    terminal, screen = sandbox.pty.connect(pid), []
    sandbox.pty.send_stdin(pid, f"{line}; exit\n".encode())
    terminal.wait(on_pty=screen.append)
    return b"".join(screen).decode()


def start_program(sandbox, name, *arguments):
    """Waits for its first line. In the lab, a loop that polls would leave it no time to start."""
    sandbox.files.write(f"/tmp/{name}.py", (SUPPORT / f"guest_{name}.py").read_text())
    program = f"python3 /tmp/{name}.py {' '.join(map(str, arguments))}"
    sandbox.commands.run(f"read -r < <(exec {program} < /dev/null 2> /tmp/{name}.log)", timeout=600)


def start_web(sandbox, address="0.0.0.0"):
    start_program(sandbox, "web", address, WEB_PORT)


def start_traced(sandbox):
    """Starts what cannot be saved, and gives its pid."""
    sandbox.commands.run(f'exec python3 -c "{TRACED}"', background=True, timeout=0)
    return output(sandbox, "until test -s /tmp/traced; do sleep 0.02; done; cat /tmp/traced")


def route(sandbox):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(WEB_PORT)}


def websocket(server, sandbox, **headers):
    return connect(
        f"ws://127.0.0.1:{server.port}/ws",
        additional_headers=route(sandbox) | headers,
        ping_interval=None,
        proxy=None,
    )
