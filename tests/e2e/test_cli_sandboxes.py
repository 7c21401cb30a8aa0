"""The client commands for sandboxes and snapshots."""

import json
import os
import re
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from e2b import Sandbox

from tests.support.cli import aenv, failure, rows, run, unique
from tests.support.client import output
from tests.support.server import AENV

# It may read, because the tests' own Python may lie in a folder of root's.
AS_NOBODY = [
    "setpriv",
    *("--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
]
LINUX_ONLY = ["fcntl", "grp", "pty", "pwd", "pyroute2", "resource", "termios", "tty", "uvloop"]
SLOW = ["asyncio", "e2b", "httpx", "pydantic", "rich", "sqlalchemy", "starlette"]

pytestmark = pytest.mark.usefixtures("server")


def listed(sandbox_id):
    return next((row for row in rows("ls") if row["sandboxID"] == sandbox_id), None)


def expires_after(sandbox_id, seconds):
    return Sandbox.get_info(sandbox_id).end_at > datetime.now(UTC) + timedelta(seconds=seconds)


def test_a_sandboxs_life():
    printed = aenv("start", "-d", "--secure", "--timeout", 900, "--cpu", 1, "--mem", 512, "base")
    assert re.fullmatch("[a-z0-9]{20}\n", printed)
    name = printed.strip()
    row = listed(name)
    assert [row[key] for key in ("alias", "cpuCount", "memoryMB")] == ["base", 1, 512]
    assert expires_after(name, 600)
    assert aenv("pause", name[:10]) == f"Paused {name}\n"
    assert re.search(f"^{name} +base +paused +1 +512", aenv("list", "--output", "table"), re.M)
    assert f"run `aenv resume {name}`" in failure("exec", name, "true", status=125)
    assert aenv("resume", name, "--timeout", 3000) == f"Resumed {name}\n"
    assert expires_after(name, 2000)
    assert aenv("timeout", name, 600) == f"Timeout for {name} set to 600s\n"
    assert not expires_after(name, 600)
    assert aenv("rm", name) == f"Deleted sandbox {name}\n"
    assert listed(name) is None
    assert "was not found" in failure("delete", name)


def test_snapshot_rollback_and_fork(sandbox):
    name, saved = sandbox.sandbox_id, unique("saved")
    sandbox.files.write("/tmp/state", "before")
    assert (
        aenv("snapshot", "create", name, "--name", saved) == f"Created snapshot {saved}:default\n"
    )
    unnamed = aenv("snap", "create", name).split()[-1]
    found = rows("snap", "ls", "--sandbox-id", name[:10])
    assert [row["snapshotID"] for row in found] == [unnamed, f"{saved}:default"]
    assert "IMAGE REF" in aenv("snapshot", "list", "--output", "table")
    sandbox.files.write("/tmp/state", "after")
    aenv("rollback", name, unnamed[:10])
    copies = [*aenv("fork", name, "--count", 2).split(), aenv("start", "-d", saved).strip()]
    assert [output(Sandbox.connect(each), "cat /tmp/state") for each in copies] == ["before"] * 3
    aenv("rm", *copies)
    aenv("template", "delete", saved)
    aenv("templates", "rm", unnamed)
    assert rows("snapshot", "list", "--sandbox-id", name) == []


def test_an_ambiguous_or_empty_id_deletes_nothing(sandbox):
    started = [sandbox]
    try:
        while len({each.sandbox_id[0] for each in started}) == len(started):
            started.append(Sandbox.create("base"))
        assert "is ambiguous" in failure("rm", sandbox.sandbox_id, started[-1].sandbox_id[0])
        assert "is empty" in failure("rm", "", status=2)
        assert all(each.is_running() for each in started)
    finally:
        for each in started:
            each.kill()


def test_a_prefix_that_fits_nothing_does_not_spare_the_others(sandbox):
    assert "gone- was not found" in failure("rm", "gone-", sandbox.sandbox_id)
    assert not sandbox.is_running()


def test_logs_are_shown_without_escapes_and_followed_to_the_end(sandbox):
    name = sandbox.sandbox_id
    sandbox.commands.run("# marker \x1b]0;title\x07 \x9b2J")
    text = aenv("logs", name, "--search", "marker", "--output", "table")
    assert "marker" in text
    assert text.replace("\n", "").isprintable()
    with subprocess.Popen([AENV, "logs", "-f", name], stdout=subprocess.PIPE) as follower:
        entries = [json.loads(follower.stdout.readline())]
        sandbox.kill()
        entries += map(json.loads, follower.stdout)
    assert (follower.returncode, entries[-1]["fields"]["event"]) == (0, "ended")
    assert entries == rows("logs", name)


def test_env_points_the_sdk_at_the_local_server(server, sandbox):
    code = f"import e2b; print(e2b.Sandbox.connect('{sandbox.sandbox_id}').files.exists('/etc'))"
    script = 'eval "$1"; exec "$2" -c "$3"'
    command = ["sh", "-c", script, "sh", server.aenv("env").stdout, sys.executable, code]
    assert subprocess.check_output(command, env={"PATH": os.defpath}, text=True) == "True\n"


def test_bash_completes_commands_and_ids(sandbox):
    script = f"""
        source <(aenv completion bash)
        try() {{ COMP_WORDS=(aenv "$@") COMP_CWORD=$# COMPREPLY=(); _aenv_completion aenv
                 echo "${{COMPREPLY[*]}}"; }}
        try pau; try pause {sandbox.sandbox_id[:10]}; try resume {sandbox.sandbox_id[:10]}
        try start bas; try start --det; E2B_API_KEY=wrong try pause ""
    """
    env = os.environ | {"PATH": f"{AENV.parent}:{os.defpath}"}
    result = subprocess.run(["bash", "-c", script], env=env, capture_output=True, text=True)
    commands, running, paused, templates, *rest = result.stdout.split("\n")
    assert (commands, paused, rest, result.stderr) == ("pause", "", ["--detach", "", ""], "")
    assert (running, "base" in templates.split()) == (sandbox.sandbox_id, True)


def test_a_wrong_key_or_name_is_one_line(server):
    line = failure("list", env={"E2B_API_KEY": "wrong"})
    assert line == f"Error: {server.url} refused the key in E2B_API_KEY"
    assert "absent" in failure("start", "-d", "absent")
    assert "\x1b" not in failure("pause", "../templates/\x1b[2J?x=#" + "x" * 20)


def test_clients_need_no_root_nor_a_module_that_is_slow_or_for_linux(server, tmp_path):
    os.chown(tmp_path, 65534, 65534)
    blocked = dict.fromkeys(LINUX_ONLY + SLOW)
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({blocked})")
    (tmp_path / "tree/locked").mkdir(parents=True)
    (tmp_path / "tree/locked/file").write_text("content")
    (tmp_path / "tree/locked").chmod(0o555)
    env = dict.fromkeys(["PYTHONPATH", "XDG_CONFIG_HOME"], str(tmp_path))
    env |= dict.fromkeys(server.env, "")
    user = {"env": env, "prefix": AS_NOBODY, "cwd": tmp_path}
    aenv("auth", input=f"{server.url}\n{server.api_key}\n", **user)
    name = aenv("start", "-d", "base", **user).strip()
    aenv("upload", name, "tree", "/tmp/", **user)
    assert aenv("connect", name, input="cat /tmp/tree/locked/file", **user) == "content"
    aenv("download", name, "/tmp/tree", "copy", **user)
    assert (tmp_path / "copy/locked/file").stat().st_uid == 65534
    assert run("exec", name, "false", **user).returncode == 1
    aenv("rm", name, **user)
    for command in ("pull", "template", "snapshot", "logs"):
        aenv(command, "--help", **user)
