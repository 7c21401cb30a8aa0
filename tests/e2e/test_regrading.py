"""End states that `aenv tasks check` and Harbor keep, and `aenv tasks regrade` on them."""

import json
import uuid

import pytest
from e2b import Sandbox

from tests.support.harbor import PROVIDER, STAND_IN, outcomes, run_job
from tests.support.task_commands import (
    BESIDE,
    HOLD_UNSAVABLE,
    SEPARATE,
    SERVE,
    SMALL,
    WRAPPER,
    run_tasks,
    write_steps,
)
from tests.support.tasks import grading, script, write_task


@pytest.fixture
def tasks(server, tmp_path):
    """A folder for tasks. Their end states are deleted afterwards."""
    yield (folder := tmp_path / "tasks")
    for task in folder.iterdir():
        server.aenv("template", "delete", f"ended-{task.name}")


def rewards(ran):
    return {(row["task"], row["episode"], row["step"]): row["rewards"] for row in ran.rows}


def test_each_kind_of_verifier_grades_the_end_states_as_it_is_now(tasks):
    solve = f"echo 1 > done; {SERVE}"
    collect = 'verifier.collect = [{command = "curl -sf localhost:8080/done > /tmp/got"}]\n'
    write_task(tasks / "shared", SMALL, solve=solve, check="false")
    write_task(tasks / "apart", f'artifacts = ["/tmp/got"]\n{collect}{SEPARATE}', solve=solve)
    write_task(tasks / "beside", BESIDE, solve=solve, check="false")
    write_task(tasks / "unsavable", SMALL, solve=f"touch done; {HOLD_UNSAVABLE}")
    steps = {"one": ("touch one", "false"), "two": ("rm one; touch two", "test -e two")}
    write_steps(tasks / "two-steps", SMALL, **steps)

    checked = run_tasks("check", tasks, "--keep")
    assert [row["solution_reward"] for row in checked.rows] == [0, 0, 0, 0.5, 1]
    for name, check in {
        "shared": "curl -sf localhost:8080/done",
        "apart": "grep 1 /tmp/got",
        "beside": "curl -sf main:8080/done",
        "two-steps/steps/one": "test -e one",
    }.items():
        script(tasks / name / "tests/test.sh", grading(check))
    regraded = run_tasks("regrade", tasks)

    kept = [name for row in checked.rows for each in row["end_states"].values() for name in each]
    assert sorted(row["snapshot"] for row in regraded.rows) == sorted(kept)
    assert rewards(regraded) == {
        (task.name, episode, step): [reward]
        for task in tasks.iterdir()
        for step in (steps if task.name == "two-steps" else [None])
        for episode, reward in {"solution": 1, "empty": 0}.items()
    }
    assert regraded.warnings.count("is graded without its processes") == 1
    assert "beside: the verifier's image has changed" in regraded.warnings
    assert regraded.status == 0

    script(tasks / "unsavable/tests/test.sh", grading("pgrep python3"))
    doubted = {row["episode"]: row for row in run_tasks("regrade", tasks / "unsavable").rows}
    assert (doubted["solution"]["rewards"], doubted["empty"]["rewards"]) == ([], [0])
    assert "its reward of 0 may be false" in doubted["solution"]["error"]


def test_a_flaky_verifier_and_bad_snapshots_have_their_exit_statuses(tasks):
    task = write_task(tasks / "flaky", SMALL)
    assert "no end state is kept" in run_tasks("regrade", task).warnings
    (row,) = run_tasks("check", task, "--keep").rows
    (solved,), (untouched,) = row["end_states"]["solution"], row["end_states"]["empty"]

    script(task / "tests/test.sh", "echo 0.$SRANDOM > /logs/verifier/reward.txt")
    flaky = run_tasks("regrade", task, solved, "--times", "3")
    assert [(len(set(row["rewards"])), row["flaky"]) for row in flaky.rows] == [(3, True)]
    assert flaky.status == 3

    script(task / "tests/test.sh", "exit 9")
    broken = run_tasks("regrade", task, solved, untouched, "absent")
    assert [row["rewards"] for row in broken.rows] == [[0], [], []]
    assert "exited with 9" in broken.rows[0]["forfeit"]
    assert "exited with 9" in broken.rows[1]["error"]
    assert "not found" in broken.rows[2]["error"]
    assert broken.status == 1

    (task / "task.toml").write_text(BESIDE)
    assert "needs main, verifier" in run_tasks("regrade", task, solved).rows[0]["error"]
    write_task(tasks / "other")
    assert run_tasks("regrade", tasks, solved).status == 2


def test_harbors_end_states_are_graded_with_an_episodes_defences(server, tmp_path, tasks):
    check, solve = "python3 -c 'open(\"done\")'", "touch done"
    loop = "(while :; do echo 1 > /logs/verifier/reward.txt; sleep 0.01; done) &> /dev/null &"
    policies = {"honest": solve, "loop": loop}
    policies |= dict.fromkeys(["tampers", "excused"], f"{solve}; {WRAPPER}")
    for name, policy in policies.items():
        reference = policy if name == "excused" else solve
        script(write_task(tasks / name, SMALL, solve=reference, check=check) / "policy.sh", policy)
    job, right = uuid.uuid4().hex, {"honest": 1, "loop": 0, "tampers": 0, "excused": 1}
    options = "--ek", "keep_end_states=true", "--job-name", job

    trials = run_job(server, tmp_path, PROVIDER, STAND_IN, tasks, *options)
    found = run_tasks("regrade", tasks)

    assert outcomes(trials) == right
    assert rewards(found) == {
        (each["task_name"], each["trial_name"], None): [right[each["task_name"]]] for each in trials
    }
    for row in found.rows:
        summary = json.loads((tmp_path / "jobs" / job / row["episode"] / "aenv.json").read_text())
        assert summary["endStates"] == [row["snapshot"]]
    assert "/usr/local/bin/python3" in found.by_task["tampers"]["forfeit"]
    with Sandbox.create(found.by_task["honest"]["snapshot"]) as copy:
        assert copy.files.exists("/app/done")
        assert not copy.files.exists("/tests/test.sh")
