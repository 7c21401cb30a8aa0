"""Episodes of Miles' shape through the SDK, and `aenv tasks build --miles`."""

import asyncio
import json
import runpy
import shutil
import sys
import threading
import time
from datetime import timedelta
from types import SimpleNamespace

import httpx
import pytest
from e2b import BuildException, Sandbox, SandboxNotFoundException, TimeoutException
from websockets.sync.client import connect

from tests.support import miles
from tests.support.client import (
    CPU_HOG,
    NO_POOL,
    SUPPORT,
    Client,
    add_busy_neighbours,
    home_cgroup,
    succeeded,
)
from tests.support.envd import wait_until
from tests.support.miles_episode import Backend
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
def test_an_episode_outlives_its_launch_and_is_scored(client, tmp_path, attempt, reward):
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
    assert (record["ending"], record["task"], record["metadata"]) == ("killed", "capitals", labels)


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


SOLVE = "tr a-z A-Z < question > answer"
SHORT_DEADLINE = 15


@pytest.fixture
def guard(client, monkeypatch):
    def create_task_sandbox(task):
        small = {"image": "localhost/aenv-base", "diskSizeMB": 64, "timeout": 300}
        made = succeeded(client.http.post("/sandboxes-cold", json=small))
        sandbox = Sandbox.connect(made["sandboxID"], **client.sdk)
        if task.name == "never-ready":
            sandbox.kill()
            raise RuntimeError("its environment server did not start")
        if task.name == "broken-verifier":
            sandbox.files.make_dir("/tests", user="root")
        sandbox.files.write("/server.py", SERVER, user="root")
        seconds = SHORT_DEADLINE if task.name == "short-deadline" else 60
        launch = "bash -c 'python3 /server.py' > /tmp/server.log 2>&1"
        sandbox.commands.run(launch, background=True, user="root", timeout=seconds)
        url = f"http://{sandbox.get_host(8000)}"
        wait_until(lambda: httpx.get(f"{url}/health", trust_env=False).is_success)
        return sandbox, url

    modules = {
        "openenv_e2b_agent_function": SimpleNamespace(BACKEND=Backend()),
        "miles.rollout.filter_hub.base_types": SimpleNamespace(DynamicFilterOutput=SimpleNamespace),
        "tb2_sandbox_e2b": SimpleNamespace(
            create_task_sandbox=create_task_sandbox,
            kill_sandbox=Sandbox.kill,
            resolve_api_key=lambda: client.server.api_key,
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return SimpleNamespace(**runpy.run_path(SUPPORT.parents[1] / "examples/miles/aenv_guard.py"))


async def trained_reward(guard, *turns, **options):
    """None if the episode's group is dropped."""
    good, sample = (
        SimpleNamespace(metadata=metadata, status=SimpleNamespace(name="COMPLETED"))
        for metadata in ({"aenv_usable": True}, await guard.run(*turns, **options))
    )
    return sample.metadata["reward"] if guard.keep_group(None, [good, [sample]]).keep else None


def raising(error):
    def turn():
        raise error

    return turn


async def test_the_guard_ends_the_launch_before_its_deadline_and_the_record_is_clean(client, guard):
    running = []

    def list_commands():
        (name,) = client.listed()
        running.extend(Sandbox.connect(name, **client.sdk).commands.list())

    sample = await guard.run(SOLVE, list_commands)
    assert (sample["reward"], running) == (1, [])
    record = succeeded(client.http.get(f"/aenv/v1/records/{sample['aenv_sandbox']}"))
    assert (record["ending"], record["fault"], record["problems"]) == ("killed", "none", [])


@pytest.mark.large
async def test_the_guard_keeps_an_episode_whose_launchs_deadline_passes_under_load(client, guard):
    def load_the_host():
        add_busy_neighbours(client)

    def outlast_the_deadline():
        time.sleep(SHORT_DEADLINE)

    turns = SOLVE, f"bash -c '{CPU_HOG}'", load_the_host, outlast_the_deadline
    try:
        assert await trained_reward(guard, *turns, task="short-deadline") == 1
    finally:
        client.kill_all()


async def test_the_guard_gives_0_to_a_policy_that_wrecks_its_sandbox(client, guard):
    harms = "kill -9 $PPID", "kill -9 -1", "cat /dev/zero > /all"
    episodes = [[SOLVE], ["true"], *([SOLVE, harm] for harm in harms)]
    rewards = await asyncio.gather(*(trained_reward(guard, *turns) for turns in episodes))
    assert rewards == [1, 0, 0, 0, 0]
    run = succeeded(client.http.get("/aenv/v1/runs/summary"))
    assert run["forfeitedCauses"] == {"no_reward": 3}

    # On a busy host the episode may have been starved, and only then is its 0 not kept.
    late = await guard.run(SOLVE, raising(TimeoutError()))
    assert (late["reward"], late["aenv_usable"]) == (0, late["aenv_verdict"]["valid"])
    assert late["aenv_verdict"]["causes"] in ([], ["starved"])


async def test_the_guard_drops_what_is_not_the_policys_doing(client, guard):
    def crash():
        home = home_cgroup(client.server)
        for name in home.children():
            if name.startswith("container-"):
                home.child(name).kill()

    def delete():
        Sandbox.kill(*client.listed())

    for failure in crash, delete, raising(ConnectionError("the model server is down")):
        assert await trained_reward(guard, SOLVE, failure) is None, failure
    assert await trained_reward(guard, task="never-ready") is None
    assert await trained_reward(guard, task="broken-verifier") is None


async def test_the_guard_keeps_an_episode_that_outlived_a_restart(client, guard):
    def restart():
        sandboxes = [Sandbox.connect(name, **client.sdk) for name in client.listed()]
        # Miles can leave the stream of its server's command open.
        streams = [each.commands.run("sleep 600", background=True) for each in sandboxes]
        client.server.kill()
        client.server.start()
        for stream in streams:
            stream.disconnect()

    wait = threading.Barrier(3, restart, timeout=120).wait
    outlived = trained_reward(guard, SOLVE, wait)
    late = trained_reward(guard, SOLVE, wait, raising(TimeoutError()))
    filled = trained_reward(guard, SOLVE, wait, "cat /dev/zero > /all")
    assert await asyncio.gather(outlived, late, filled) == [1, None, 0]
