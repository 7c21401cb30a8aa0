"""The console's terminal over plain HTTP."""

import base64
import json
from contextlib import contextmanager

SIZE = {"columns": 80, "rows": 24}


class Terminal:
    def __init__(self, http, path, lines):
        self.http = http
        self.events = map(json.loads, lines)
        self.path = f"{path}/{next(self.events)['pid']}"

    def last_words(self, line):
        """Type a line and `exit`, and give what it showed."""
        self.http.post(f"{self.path}/input", content=f"{line}; exit\n").raise_for_status()
        *events, last = self.events
        assert "exit" in last, last
        return b"".join(base64.b64decode(event.get("output", "")) for event in events).decode()


def terminal_path(sandbox):
    return f"/console/terminals/{sandbox.sandbox_id}"


@contextmanager
def console_terminal(http, sandbox):
    with http.stream("POST", terminal_path(sandbox), json=SIZE) as reply:
        assert reply.is_success, reply.read()
        lines = reply.iter_lines()  # held here, since dropping it closes the connection
        yield Terminal(http, terminal_path(sandbox), lines)
