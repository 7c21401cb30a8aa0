"""Episodes of Miles' shape through the SDK, and `aenv tasks build --miles`."""

import asyncio
import json
import runpy
import shutil
import sys
from dataclasses import dataclass
from datetime import timedelta
from types import SimpleNamespace

import httpx
import pytest
from e2b import BuildException, Sandbox, SandboxNotFoundException, TimeoutException
from websockets.sync.client import connect

from tests.support import miles
from tests.support.client import NO_POOL, SUPPORT, Client, home_cgroup, succeeded
from tests.support.envd import wait_until
from tests.support.server import Server

SERVER = (SUPPORT / "guest_environment.py").read_text()
CONFIG = '[environment]\ndocker_image = "localhost/aenv-base"\nmemory_mb = 320\n'
LAUNCH = f"bash -c '{miles.PYTHON} -m tbench2_env.server.app' > /tmp/server.log 2>&1"


@pytest.fixture(scope="module")
def client():
    """Its domain is the one that a client on another host gets."""
    domain = {"AENV_SANDBOX_PROXY_DOMAINS": "aenv:port@127.0.0.1:{port}"}
    with (
        Server({"AENV_BACKENDS__VMM": "container"} | NO_POOL | domain) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield Client(server)


def write_task(folder, server=SERVER, config=CONFIG):
    folder.mkdir(parents=True)
    (folder / "task.toml").write_text(config)
    (folder / "server.py").write_text(server)
    return folder


def prebuild(client, folder, *options):
    checkout = folder / ".miles"
    module = checkout / "examples/experimental/openenv/tb2_sandbox_e2b.py"
    module.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(miles.__file__, module)
    options = ("--miles", checkout, "--miles-python", sys.executable, *options)
    result = client.server.aenv("tasks", "build", folder, *options, env=client.server.env)
    assert result.stdout, result.stderr
    return result.returncode, {row.pop("task"): row for row in json.loads(result.stdout)}


def builds_of(client, name):
    return succeeded(client.http.get(f"/templates/{name}/builds"))


def ask(socket, kind, **fields):
    socket.send(json.dumps({"type": kind, **fields}))
    return json.loads(socket.recv(timeout=120))


@pytest.mark.parametrize(("attempt", "reward"), [("tr a-z A-Z < question > answer", 1), ("", 0)])
def test_an_episode_is_scored_and_leaves_a_clean_record(client, tmp_path, attempt, reward):
    name = miles.ensure_task_template(write_task(tmp_path / "capitals"))
    assert len(builds_of(client, name)) == 1
    labels = {"openenv-tbench2-task": "capitals", "openenv-run-id": f"run-{reward}"}
    sandbox = Sandbox.create(name, timeout=600, metadata=labels)

    # Miles leaves this command the SDK's deadline of a minute, and episodes last longer.
    launch = sandbox.commands.run(LAUNCH, background=True, user="root", timeout=3)
    host = sandbox.get_host(8000)
    assert host == f"8000-{sandbox.sandbox_id}.aenv:port@127.0.0.1:{client.server.port}"
    wait_until(lambda: httpx.get(f"http://{host}/health", trust_env=False).is_success)

    with connect(f"ws://{host}/ws", proxy=None) as socket:
        assert ask(socket, "reset", word="quiet") == "ready"
        with pytest.raises(TimeoutException):
            launch.wait()
        wait_until(lambda: not sandbox.commands.list())
        assert ask(socket, "step", command="id -un; cat question") == "root\nquiet"
        for seconds in (1200, 1800):
            sandbox.set_timeout(seconds)
            info = sandbox.get_info()
            assert info.end_at - info.started_at >= timedelta(seconds=seconds)
        assert ask(socket, "step", command=attempt) == ""
        assert ask(socket, "evaluate") == reward

    assert sandbox.kill()
    with pytest.raises(SandboxNotFoundException):  # Miles renews until that has failed thrice
        sandbox.set_timeout(1800)
    record = succeeded(client.http.get(f"/aenv/v1/records/{sandbox.sandbox_id}"))
    assert (record["ending"], record["fault"], record["problems"]) == ("killed", "none", [])
    assert (record["task"], record["metadata"]) == ("capitals", labels)


def test_miles_finds_what_was_prebuilt_and_failures_stay_with_their_tasks(client, tmp_path):
    sound = write_task(tmp_path / "sound")
    built_by_miles = miles.ensure_task_template(write_task(tmp_path / "capitals"))
    write_task(tmp_path / "no-image", config="[environment]\n")
    write_task(tmp_path / "broken-server", server="import a_lost_dependency")

    status, rows = prebuild(client, tmp_path)
    assert status == 1
    assert "KeyError: 'docker_image'" in rows["no-image"]["error"]
    assert "No module named 'a_lost_dependency'" in rows["broken-server"]["error"]
    assert rows["capitals"] == {"template": built_by_miles, "reused": True, "error": None}
    name = miles.ensure_task_template(sound)
    assert rows["sound"] == {"template": name, "reused": False, "error": None}
    assert len(builds_of(client, name)) == 1
    with Sandbox.create(name) as sandbox:
        assert sandbox.get_info().memory_mb == 320
        assert sandbox.commands.run("find /opt/envserver -name 'app.*.pyc'").stdout

    assert prebuild(client, sound, "--rebuild") == (0, {"sound": rows["sound"]})
    assert len(builds_of(client, name)) == 2


def test_miles_builds_again_after_a_failure(client, tmp_path):
    task = write_task(tmp_path / "lost", config=CONFIG.replace("localhost/aenv-base", "scratch"))
    for _ in range(2):
        with pytest.raises(BuildException):
            miles.ensure_task_template(task)


@dataclass
class Backend:
    """Like Miles', it starts a sandbox in a thread, and gives None for an episode that failed."""

    start_sandbox: object = None

    async def run(self, result, meanwhile):
        close, _ = await asyncio.to_thread(self.start_sandbox, "task", "tasks")
        meanwhile()
        close()
        return result


async def test_the_guard_keeps_only_groups_with_verdicts_and_clean_records(client, monkeypatch):
    modules = {
        "openenv_e2b_agent_function": SimpleNamespace(BACKEND=Backend()),
        "miles.rollout.filter_hub.base_types": SimpleNamespace(DynamicFilterOutput=SimpleNamespace),
        "tb2_sandbox_e2b": SimpleNamespace(
            create_task_sandbox=lambda _: (client.create(), ""),
            kill_sandbox=Sandbox.kill,
            resolve_api_key=lambda: client.server.api_key,
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    guard = runpy.run_path(SUPPORT.parents[1] / "examples/miles/aenv_guard.py")

    async def sample(result, meanwhile=lambda: None):
        metadata = await guard["run"](result, meanwhile)
        return SimpleNamespace(metadata=metadata, status=SimpleNamespace(name="COMPLETED"))

    def crash():
        home = home_cgroup(client.server)
        for name in home.children():
            if name.startswith("container-"):
                home.child(name).kill()
        wait_until(lambda: not client.listed())

    unsolved, no_verdict = await asyncio.gather(sample({"reward": 0}), sample(None))
    harmed = await sample({"reward": 1}, crash)
    assert unsolved.metadata["reward"] == 0
    assert unsolved.metadata["aenv_sandbox"] != no_verdict.metadata["aenv_sandbox"]
    groups = [unsolved, [unsolved]], [unsolved, no_verdict], [unsolved, [harmed]]
    assert [guard["keep_group"](None, group).keep for group in groups] == [True, False, False]

    def restart():
        (name,) = client.listed()  # Miles leaves the stream of its server's command open
        stream = Sandbox.connect(name, **client.sdk).commands.run("sleep 600", background=True)
        client.server.kill()
        client.server.start()
        stream.disconnect()

    outlived = await sample({"reward": 0, "exit_status": "completed"}, restart)
    late = await sample({"reward": 0, "exit_status": "timeout"}, restart)
    assert [guard["keep_group"](None, [each]).keep for each in (outlived, late)] == [True, False]
