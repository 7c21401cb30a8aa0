"""`aenv exec`."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.cli import aenv, failure, run
from tests.support.client import output
from tests.support.envd import wait_until
from tests.support.server import AENV
from tests.support.signals import restore_signals

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


def begin(sandbox, script):
    """Returns once the script has printed a line."""
    process = subprocess.Popen(
        [AENV, "exec", sandbox.sandbox_id, "sh", "-c", script],
        preexec_fn=restore_signals,
        **PIPES,
    )
    assert process.stdout.readline(), process.stderr.read()
    return process


def expect_none_named(sandbox, name):
    wait_until(lambda: name not in output(sandbox, "cat /proc/[0-9]*/comm; true").split())


def test_large_binary_input_comes_back_on_both_streams(sandbox):
    data = os.urandom(9 << 20)
    script = "tee /tmp/copy; cat /tmp/copy /tmp/copy >&2; exit 7"
    result = run("exec", sandbox.sandbox_id, "sh", "-c", script, input=data, text=False)
    assert (result.returncode, result.stdout == data, result.stderr == data * 2) == (7, True, True)


def test_arguments_are_passed_as_they_are(sandbox):
    words = ["--help", "--", "-u", "", "a  b", "$HOME", "*", "'\"\\", "\n", "é;🙂"]
    show = ["python3", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *words]
    assert json.loads(aenv("exec", sandbox.sandbox_id, *show)) == words
    assert json.loads(aenv("exec", sandbox.sandbox_id, "--", *show)) == words
    options = ["--user", "root", "--cwd", "/etc", "-e", "A=b=c"]
    script = 'echo "$USER $PWD $A"'
    assert aenv("exec", *options, sandbox.sandbox_id, "sh", "-c", script) == "root /etc b=c\n"
    assert "not UTF-8" in failure("exec", sandbox.sandbox_id, "echo", "\udcff", status=125)


def test_exit_statuses_are_a_shells(sandbox):
    name = sandbox.sandbox_id
    assert run("exec", name, "sh", "-c", "kill -9 $$").returncode == 137
    assert run("exec", name, "sh", "-c", "kill -SYS $$").returncode == 159
    assert "absent" in failure("exec", name, "absent", status=127)
    assert "/etc/passwd" in failure("exec", name, "/etc/passwd", status=126)
    assert "was not found" in failure("exec", "0" * 20, "true", status=125)


def test_input_that_is_not_read_or_is_closed_holds_nothing_up(sandbox):
    with open("/dev/zero") as endless:
        assert aenv("exec", sandbox.sandbox_id, "head", "-c1", stdin=endless) == "\0"
    assert aenv("exec", sandbox.sandbox_id, "cat", preexec_fn=lambda: os.close(0)) == ""
    with begin(sandbox, "echo done") as process:
        assert process.wait() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_command_and_ends_its_children(sandbox, number):
    script = f"trap 'echo cleaned; exit' {int(number)}; sleep 600 & echo ready; wait"
    with begin(sandbox, script) as process:
        process.send_signal(number)
        assert process.wait() == 128 + number
        assert (process.stdout.read(), process.stderr.read()) == (b"cleaned\n", b"")
    expect_none_named(sandbox, "sleep")


def test_a_command_that_ignores_ctrl_c_is_killed(sandbox):
    with begin(sandbox, "trap '' INT TERM; echo ready; sleep 600; true") as process:
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    expect_none_named(sandbox, "sleep")


def test_a_reader_that_leaves_ends_the_command(sandbox):
    with begin(sandbox, "yes") as process:
        process.stdout.close()
        assert (process.wait(), process.stderr.read()) == (141, b"")
    expect_none_named(sandbox, "yes")


def test_the_end_of_the_sandbox_is_no_exit_status_of_the_command(sandbox):
    with begin(sandbox, "echo ready; sleep 600") as process:
        sandbox.kill()
        assert process.wait() == 125
        (line,) = process.stderr.readlines()
    assert b"was killed" in line
