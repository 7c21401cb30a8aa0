"""Episodes that persist through faults, and a record of where the kernel saw each one run."""

import random
import secrets
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from e2b import Sandbox

from tests.support import leaks
from tests.support.client import STATE_PORT, SUPPORT, Client, succeeded

_MARK = b"EPISODE="
_PATIENCE_SECONDS = 200
_START = (
    "test -e /tmp/holding || "
    f"read -r < <(exec python3 /tmp/state.py {STATE_PORT} 1 < /dev/null 2> /tmp/state.log)"
)


class LostError(Exception):
    pass


@dataclass
class Episode:
    """Each call goes through any gateway, and is repeated as a trainer would repeat it."""

    clients: list[Client]
    mark: str = field(default_factory=lambda: secrets.token_hex(8))
    sandbox_id: str = ""
    state: dict | None = None
    """The last that was acknowledged."""
    snapshots: list[tuple[str, dict]] = field(default_factory=list)
    outcome: str | None = None

    def _persist(self, call):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            client = random.choice(self.clients)
            try:
                return call(client)
            except Exception:
                if time.monotonic() > deadline:
                    raise
                self._require_alive(client)
                time.sleep(0.2)

    def _require_alive(self, client):
        reply = None
        with suppress(Exception):
            reply = self.sandbox_id and client.http.get(f"/sandboxes/{self.sandbox_id}")
        if reply and reply.status_code == 404:
            raise LostError(reply.json()["message"])

    def _connect(self, client):
        return Sandbox.connect(self.sandbox_id, timeout=600, **client.sdk)

    def begin(self):
        def start(client):
            sandbox = self._connect(client)
            sandbox.files.write("/tmp/state.py", (SUPPORT / "guest_state.py").read_text())
            sandbox.commands.run(_START)
            return client.ask(self)

        options = {"envs": {"EPISODE": self.mark}, "timeout": 600}
        self.sandbox_id = self._persist(lambda client: client.create(**options)).sandbox_id
        self.state = self._persist(start)

    def step(self):
        earlier, self.state = self.state, self._persist(lambda client: client.ask(self, "change"))
        assert self.state["secret"] == earlier["secret"]
        assert self.state["changes on disk"] == self.state["changes"] > earlier["changes"]

    def snapshot(self):
        taken = self._persist(lambda client: self._connect(client).create_snapshot())
        self.snapshots.append((taken.snapshot_id, self.state))

    def store(self):
        def pause(client):
            Sandbox.pause(self.sandbox_id, **client.sdk)
            succeeded(client.post(self, "wait", tier="store"))

        self._persist(pause)

    def resume(self):
        self._persist(self._connect)
        assert self._persist(lambda client: client.ask(self)) == self.state

    def finish(self):
        self._persist(lambda client: Sandbox.kill(self.sandbox_id, **client.sdk))
        self.outcome = "finished"

    def play(self):
        try:
            self.begin()
            for action in random.sample([self.snapshot, self._pause_and_resume, self.step], 3):
                self.step()
                action()
            self.finish()
        except LostError as loss:
            self.outcome = str(loss)

    def _pause_and_resume(self):
        self.store()
        self.resume()


def running_on(node):
    """The marks of the episodes that have a process there which is not frozen."""
    marks, home = set(), leaks.home_cgroup(node.home)
    for name in home.children():
        with suppress(OSError):  # it has just ended
            group = home.child(name)
            for pid in group.processes() if group.is_thawed() else ():
                with suppress(OSError):
                    variables = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
                    marks |= {v[len(_MARK) :].decode() for v in variables if v.startswith(_MARK)}
    return marks


class Witness(threading.Thread):
    """Asks the kernel, so it also sees into a node that is cut off."""

    def __init__(self, nodes):
        super().__init__()
        self._nodes = list(nodes)
        self._leave = threading.Event()
        self.places = defaultdict(list)
        """The nodes on which each episode has run, in order."""
        self.doubles = []

    def run(self):
        while not self._leave.wait(0.03):
            seen = {}
            for node in self._nodes:
                for mark in running_on(node):
                    # The first is asked again, since it may have moved between the two looks.
                    if mark in seen and mark in running_on(seen[mark]):
                        self.doubles.append((mark, seen[mark].name, node.name))
                    seen[mark] = node
            for mark, node in seen.items():
                if self.places[mark][-1:] != [node.name]:
                    self.places[mark].append(node.name)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._leave.set()
        self.join()
