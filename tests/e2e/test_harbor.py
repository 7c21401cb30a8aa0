"""Harbor as PyPI has it, with its E2B environment. scripts/test installs it."""

import json
import os
import re
import select
import shutil
import socket
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support.server import AENV

ROOT = Path(__file__).parents[2]
HARBOR = ROOT / ".venv-harbor/bin/harbor"
EXAMPLES = ROOT / "examples/tasks"


@pytest.fixture
def harbor(server, tmp_path):
    """Runs an agent on a folder of tasks, and gives each trial's result by task."""
    # A request for any other host would end up here, and fail the test.
    with socket.create_server(("127.0.0.1", 0)) as trap:
        proxy = f"http://127.0.0.1:{trap.getsockname()[1]}"
        env = server.env | {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path),
            "HARBOR_TELEMETRY": "off",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "http_proxy": proxy,
            "https_proxy": proxy,
            "no_proxy": "127.0.0.1",
        }

        def run(agent, tasks):
            jobs = tmp_path / "jobs"
            command = [HARBOR, "run", "--env", "e2b", "--agent", agent, "--path", tasks]
            subprocess.run([*command, "--jobs-dir", jobs, "--quiet"], env=env, check=True)
            trials = [json.loads(path.read_text()) for path in jobs.glob("*/*/result.json")]
            assert [trial["exception_info"] for trial in trials if trial["exception_info"]] == []
            return {trial["task_name"]: trial["verifier_result"]["rewards"] for trial in trials}

        yield run
        assert select.select([trap], [], [], 0)[0] == [], "Harbor tried to reach another host"


@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_harbor_scores_the_examples(harbor, agent, reward):
    names = ["restore-file", "status-server", "sum-orders"]
    assert harbor(agent, EXAMPLES) == {name: {"reward": reward} for name in names}


def test_harbor_reuses_the_steps_of_a_prebuilt_task(harbor, tmp_path):
    task = shutil.copytree(EXAMPLES / "sum-orders", tmp_path / "stamped")
    with (task / "environment/Dockerfile").open("a") as dockerfile:
        dockerfile.write(f"RUN cat /proc/sys/kernel/random/uuid | tee /stamp # {uuid.uuid4()}\n")
    subprocess.run([AENV, "tasks", "build", task, "--logs", tmp_path / "logs"], check=True)
    log = (tmp_path / "logs/stamped/harbor/build.log").read_text()
    (stamp,) = re.findall("^[0-9a-f-]{36}$", log, re.MULTILINE)
    (task / "tests/test.sh").write_text(f"grep -c {stamp} /stamp > /logs/verifier/reward.txt\n")

    assert harbor("nop", task) == {"stamped": {"reward": 1}}
