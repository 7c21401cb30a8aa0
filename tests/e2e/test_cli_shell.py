"""The interactive shell, and what else the commands do on a real terminal."""

import json
import os
import signal
import stat
import termios
import time
from contextlib import ExitStack
from datetime import UTC, datetime

import pexpect
import pytest
from e2b import Sandbox

from tests.support.cli import aenv
from tests.support.client import output
from tests.support.envd import wait_until
from tests.support.server import AENV
from tests.support.signals import restore_signals

PROMPT = r"user@\S+\$ "


class Terminal(pexpect.spawn):
    """Runs `aenv` once the terminal's settings are noted, and stays to show them afterwards."""

    def __init__(self, arguments, env):
        script = 'read go; "$@"; echo "status=$?."; read end'
        super().__init__(
            "sh",
            ["-c", script, "sh", str(AENV), *map(str, arguments)],
            env=os.environ | {"TERM": "xterm-ghostty"} | env,
            dimensions=(31, 117),
            encoding="utf-8",
            timeout=60,
            preexec_fn=restore_signals,
        )
        self.delaybeforesend = None
        self.settings = termios.tcgetattr(self.child_fd)
        self.sendline()

    def ask(self, command):
        self.sendline(f'echo "<$({command})>"')
        self.expect(r"<([^$<>]*)>\r\n")
        return self.match[1]

    def signal_aenv(self, number):
        with open(f"/proc/{self.pid}/task/{self.pid}/children") as children:
            os.kill(int(children.read()), number)

    def finish(self):
        """The exit status. The terminal must be as it was."""
        self.expect(r"status=(\d+)\.")
        assert termios.tcgetattr(self.child_fd) == self.settings
        assert "Traceback" not in self.before
        return int(self.match[1])


@pytest.fixture
def terminal(server):
    with ExitStack() as stack:
        yield lambda *arguments, **env: stack.enter_context(Terminal(arguments, env))


@pytest.fixture
def shell(terminal, sandbox):
    shell = terminal("connect", sandbox.sandbox_id)
    shell.expect(PROMPT)
    return shell


def programs(sandbox):
    return output(sandbox, "cat /proc/[0-9]*/comm; true").split()


def test_start_opens_a_shell_that_keeps_its_sandbox_alive(terminal):
    shell = terminal("start", "base", "--timeout", 5)
    shell.expect(r"Started sandbox (\w+)\r")
    name = shell.match[1]
    first_end = Sandbox.get_info(name).end_at
    shell.expect(PROMPT)
    assert shell.ask("stty size; printf é") == "31 117\r\né"
    assert shell.ask("printenv TERM") == "xterm-256color"
    shell.setwinsize(50, 132)
    wait_until(lambda: shell.ask("stty size") == "50 132")
    time.sleep(max((first_end - datetime.now(UTC)).total_seconds() + 1, 0))
    assert shell.ask("printenv E2B_SANDBOX_ID") == name
    shell.sendline("exit 42")
    assert shell.finish() == 42
    assert Sandbox.kill(name)


def test_keys_reach_the_sandbox_one_by_one_and_ctrl_c_stops_only_the_job(shell, sandbox):
    shell.sendline("stty raw; echo re''ady; head -c4 | od -An -tx1; stty sane")
    shell.expect("ready")
    shell.send("\r\x13\x1a\x1c")
    shell.expect("0d 13 1a 1c")
    shell.expect(PROMPT)
    shell.sendline("sleep 600")
    wait_until(lambda: "sleep" in programs(sandbox))
    shell.sendintr()
    shell.expect(PROMPT)
    assert shell.ask("echo $?") == "130"
    shell.expect(PROMPT)
    shell.send("\x04")
    assert shell.finish() == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_restores_the_terminal_and_ends_the_shell(shell, sandbox, number):
    shell.sendline("sleep 600")
    wait_until(lambda: "sleep" in programs(sandbox))
    shell.signal_aenv(number)
    assert shell.finish() == 128 + number
    wait_until(lambda: "sleep" not in programs(sandbox))


def test_closing_the_terminal_ends_the_shell(shell, sandbox):
    shell.close()
    wait_until(lambda: not sandbox.commands.list())


def test_a_pause_cuts_the_shell_off_and_connect_resumes(shell, sandbox, terminal):
    sandbox.pause()
    assert shell.finish() == 130
    assert "it is paused" in shell.before
    assert "\x1b[?25h" in shell.before
    again = terminal("cn", sandbox.sandbox_id[:10], "--user", "root")
    assert again.ask("whoami") == "root"
    sandbox.kill()
    assert again.finish() == 130


def test_the_shell_outlives_a_restart_of_the_server(shell, server):
    shell.sendline("kept=yes")
    assert shell.ask("echo $kept") == "yes"
    server.stop()
    server.start()

    def answers():
        shell.sendline("echo kept:$kept")
        return shell.expect(["kept:yes", pexpect.TIMEOUT], timeout=0.5) == 0

    wait_until(answers)
    shell.sendline("exit")
    assert shell.finish() == 0


def test_a_terminal_gets_tables_and_progress_bars(terminal, sandbox, tmp_path):
    listing = terminal("list")
    assert listing.finish() == 0
    assert "SANDBOX ID" in listing.before
    assert sandbox.sandbox_id in listing.before
    (tmp_path / "data").write_bytes(bytes(3 << 20))
    for arguments in (
        ("upload", sandbox.sandbox_id, tmp_path / "data", "/tmp/data"),
        ("download", sandbox.sandbox_id, "/tmp/data", tmp_path / "back"),
    ):
        transfer = terminal(*arguments)
        assert transfer.finish() == 0
        assert "3.0/3.0 MiB" in transfer.before


def test_auth_does_not_show_the_key(terminal, server, tmp_path):
    env = {"XDG_CONFIG_HOME": str(tmp_path)} | dict.fromkeys(server.env, "")
    auth = terminal("auth", **env)
    auth.expect_exact("AENV server URL [http://localhost:8000]: ")
    auth.sendline(server.url)
    auth.expect("API key: ")
    assert auth.waitnoecho()
    auth.sendline(server.api_key)
    assert auth.finish() == 0
    assert server.api_key not in auth.before
    assert stat.S_IMODE((tmp_path / "aenv/credentials").stat().st_mode) == 0o600
    assert "base" in [row["names"][0] for row in json.loads(aenv("template", "ls", env=env))]
