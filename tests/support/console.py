"""The console's terminal over plain HTTP."""

import base64
from contextlib import contextmanager

from tests.support.client import succeeded
from tests.support.envd import wait_until

SIZE = {"columns": 80, "rows": 24}


class Terminal:
    def __init__(self, http, path):
        self.http = http
        self.path = path
        self.typed = 0
        self.output = b""
        self.ending = None

    def exchange(self, text=""):
        """Gives why the shell has ended, if it has."""
        data = base64.b64encode(text.encode()).decode()
        asked = {"shown": len(self.output), "typed": self.typed, "input": data}
        reply = succeeded(self.http.post(self.path, json=asked))
        self.typed, self.ending = reply["typed"], reply["ending"]
        self.output += base64.b64decode(reply["output"])
        return self.ending

    def last_words(self, line):
        """Type a line and `exit`, and give what it showed."""
        self.exchange(f"{line}; exit\n")
        wait_until(self.exchange)
        assert self.ending.startswith("exited"), self.ending
        return self.output.decode()


def terminal_path(sandbox):
    return f"/console/terminals/{sandbox.sandbox_id}"


@contextmanager
def console_terminal(http, sandbox):
    name = succeeded(http.post(terminal_path(sandbox), json=SIZE))["name"]
    terminal = Terminal(http, f"{terminal_path(sandbox)}/{name}")
    try:
        yield terminal
    finally:
        http.delete(terminal.path)
