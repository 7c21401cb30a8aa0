"""Every usual way to ask a machine's size gives the sandbox's."""

import json
import os

from tests.support import leaks
from tests.support.client import SUPPORT, fork, output, succeeded
from tests.support.envd import wait_until

MB = 1 << 20


def ask(sandbox):
    """Asks a new process, and one that has held the files open from the start."""
    fresh = json.loads(output(sandbox, "python3 /tmp/size.py once"))
    held = json.loads(output(sandbox, "echo > /tmp/question; cat /tmp/answer"))
    return fresh, held


def start_holder(sandbox):
    sandbox.files.write("/tmp/size.py", (SUPPORT / "guest_size.py").read_text())
    output(sandbox, "mkfifo /tmp/question /tmp/answer")
    sandbox.commands.run("python3 /tmp/size.py held", background=True, timeout=0)


def expect_size(sandbox, cpus, memory_mb):
    cpus = min(cpus, len(os.sched_getaffinity(0)))
    for answers in ask(sandbox):
        assert set(answers["cpus"].values()) == {cpus}, answers
        assert set(answers["memory"].values()) == {memory_mb * MB}, answers
    assert output(sandbox, "getconf _NPROCESSORS_ONLN; nproc").split() == [str(cpus)] * 2
    assert output(sandbox, "lscpu | awk '/^CPU\\(s\\)/ {print $2}'") == str(cpus)
    pages, size = map(int, output(sandbox, "getconf _PHYS_PAGES; getconf PAGESIZE").split())
    assert pages * size == memory_mb * MB
    totals = output(sandbox, "free -m | awk 'NR > 1 {print $2}'")
    assert totals.split() == [str(memory_mb), "0"]


def test_at_a_boot_in_forks_after_a_pause_to_disk_and_after_a_resize(client):
    sandbox = client.create(cpu_count=1, memory_mb=300)
    start_holder(sandbox)
    expect_size(sandbox, 1, 300)
    (child,) = fork(sandbox)
    (grandchild,) = fork(child)
    client.cycle(sandbox)
    for each in (sandbox, child, grandchild):
        expect_size(each, 1, 300)
        assert output(each, "grep Seccomp_filters /proc/self/status").split()[1] == "2"
    succeeded(client.post(child, "connect", timeout=300, cpu_count=2, memory_mb=400))
    expect_size(child, 2, 400)
    client.kill_all()
    wait_until(lambda: not leaks.home_cgroup(client.server.home).child("sizers").processes())


def test_used_memory_and_cpu_time_are_live_while_the_server_is_down(client):
    sandbox = client.create(cpu_count=1, memory_mb=512)
    sandbox.files.write("/tmp/size.py", (SUPPORT / "guest_size.py").read_text())
    (agent,) = leaks.init_pids(client.server.home)
    folder = f"/proc/{agent}/root/dev/shm"
    waiting = "until test -x go; do sleep 0.05; done"
    job = f"{waiting}; python3 /tmp/size.py grow > draft; mv draft grown"
    output(sandbox, "touch /dev/shm/go")
    sandbox.commands.run(job, background=True, timeout=0, cwd="/dev/shm")
    client.server.stop()
    try:
        os.chmod(f"{folder}/go", 0o755)
        wait_until(lambda: os.path.exists(f"{folder}/grown"))
    finally:
        client.server.start()
    grown = json.loads(sandbox.files.read("/dev/shm/grown"))
    assert 190 * MB < grown["meminfo"] < 220 * MB
    assert 190 * MB < grown["sysconf"] < 220 * MB
    assert grown["ticks"] >= 10
