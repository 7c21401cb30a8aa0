"""Faults that show only after many pauses. A cycle is a pause to the local disk, and a connect."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Template

from tests.support.client import fork, last_words, open_terminal, output


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("turns", [10, pytest.param(50, marks=pytest.mark.large)])
def test_ten_sandboxes_cycle_without_delay(client, turns):
    def cycle(sandbox):
        for turn in range(1, turns + 1):
            client.cycle(sandbox)
            assert output(sandbox, "echo >> /dev/shm/turns; wc -l < /dev/shm/turns") == str(turn)
        assert sandbox.kill()

    with ThreadPoolExecutor(10) as threads:
        list(threads.map(cycle, [client.create() for _ in range(10)]))


def test_a_resume_straight_after_a_pause_takes_effect(client):
    sandbox = client.create()
    for turn in range(50):
        assert sandbox.pause()
        with client.begin(sandbox, "wait", tier="local"):
            time.sleep(turn % 5 / 500)
            assert output(sandbox.connect(), f"echo {turn}") == str(turn)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("count", [40, pytest.param(200, marks=pytest.mark.large)])
def test_many_sandboxes_each_keep_their_own_channel(client, count):
    def episode(_):
        value = uuid.uuid4().hex
        sandbox = client.create(envs={"VALUE": value})
        assert output(sandbox, "echo $VALUE") == value
        client.cycle(sandbox)
        assert output(sandbox, "echo $VALUE") == value
        assert sandbox.kill()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(episode, range(count)))


def test_changed_memory_is_right_after_each_cycle(client):
    sandbox = client.create(memory_mb=4096)
    seen = [client.hold_state(sandbox, megabytes=64)]
    for _ in range(2):
        seen.append(client.ask(sandbox, "change"))
        client.pause(sandbox, "store")
        assert client.ask(sandbox.connect()) == seen[-1]
    assert len({state["heap"] for state in seen}) == 3


def test_later_variables_still_win_after_a_cycle_a_fork_and_a_snapshot(client):
    envs = {"A": "template", "B": "template", "C": "template", "PATH": "/template:$PATH"}
    client.build(Template().from_template("base").set_envs(envs), "variables")
    sandbox = client.create("variables", envs={"B": "create", "C": "create"})
    client.cycle(sandbox)
    show = "echo =$A,$B,$C,${PATH%%:*},$E2B_SANDBOX_ID="
    own = {"C": "command", "PATH": "/command:/usr/bin:/bin"}
    for each in (sandbox, *fork(sandbox), client.create(sandbox.create_snapshot().snapshot_id)):
        for given, values in (({}, "create,/template"), (own, "command,/command")):
            expected = f"=template,create,{values},{each.sandbox_id}="
            assert output(each, show, envs=given) == expected
            assert expected in last_words(each, open_terminal(each, envs=given), show)


def test_clocks_are_right_and_randomness_is_new_after_every_restore(client):
    sandbox = client.create()
    client.hold_state(sandbox)
    saved = client.ask(sandbox, "clocks")
    snapshot = sandbox.create_snapshot()
    drawn = [saved["random"]]

    def check(restored):
        earliest = time.time()
        clocks = client.ask(restored, "clocks")
        assert earliest - 0.5 < clocks["wall"] < time.time() + 0.5
        assert clocks["monotonic"] > saved["monotonic"]
        drawn.append(clocks["random"])

    client.pause(sandbox, "local")
    time.sleep(2)
    for child in fork(sandbox, 2):
        check(child)
    check(sandbox.connect())
    check(client.create(snapshot.snapshot_id))
    client.rollback(sandbox, snapshot)
    check(sandbox)
    assert len(set(drawn)) == len(drawn)
