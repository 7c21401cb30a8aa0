"""Dumps and restores a container: `python -m tests.checks.criu_round_trip CRIU`.

CRIU is the path of a criu binary, 4.2.1 or newer. The sandbox has its seccomp filter, cgroups and
three disks, and is dumped frozen. The copy gets other loop devices, cgroups and another address.
"""

import asyncio
import fcntl
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from aenv_container.launch import AGENT_SOCKET, Launcher
from aenv_container.seccomp import compile_filter
from aenv_core.host.cgroups import Cgroup
from aenv_core.host.links import plug_veth
from aenv_core.host.loop import attach_loop
from aenv_core.host.mounts import opened_filesystem
from aenv_core.host.namespaces import entered_network
from aenv_core.model.guest import Command, TerminalSize
from tests.support.rig import connected, open_rig, read_to_exit, shell

FREEZE, THAW = 0xC0045877, 0xC0045878
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
FLAGS = [
    *("--tcp-established", "--file-locks", "--link-remap", "--ghost-limit", "1G"),
    *("--manage-cgroups=ignore", "--network-lock", "skip", "--empty-ns", "net", "-v4"),
]

# Holds something on each of the three disks, and answers with the state of all of it.
WORKLOAD = r"""
import ctypes, fcntl, hashlib, os, socket
heap = os.urandom(50 << 20)
image, template = open("/etc/debian_version"), open("/opt/from-template")
private, deleted = open("/root/private", "w+"), open("/root/deleted", "w+")
for file in private, deleted: file.write("kept"); file.flush()
os.unlink("/root/deleted"); fcntl.flock(private, fcntl.LOCK_EX)
open("/dev/shm/shared", "w").write("kept")
libc = ctypes.CDLL(None); watch = libc.inotify_init(); libc.inotify_add_watch(watch, b"/opt", 0x100)
listener = socket.create_server(("", 7000)); near = socket.create_connection(("127.0.0.1", 7000))
far = listener.accept()[0]
print("ready", flush=True)
while True:
    peer = listener.accept()[0]
    near.send(b"tcp"); open("/opt/new", "w").close(); os.unlink("/opt/new")
    files = [os.pread(file.fileno(), 99, 0) for file in (image, template, private, deleted)]
    state = hashlib.sha256(heap).hexdigest(), files, far.recv(3), os.read(watch, 99)[16:19]
    peer.sendall(repr((*state, open("/dev/shm/shared").read())).encode()); peer.close()
"""
# Connections over loopback are restored before anything else could bring it up.
LOOPBACK_UP = """#!/bin/sh
PATH=/usr/sbin:/usr/bin:/sbin:/bin
[ "$CRTOOLS_SCRIPT_ACTION" = setup-namespaces ] || exit 0
nsenter -n -t $CRTOOLS_INIT_PID ip link set lo up
"""
CONFINEMENT = """
grep -E 'Seccomp:|CapBnd' /proc/self/status; nproc; stat -c %u:%g /home/user /root/private
cat /sys/fs/cgroup/memory/memory.limit_in_bytes 2>/dev/null || cat /sys/fs/cgroup/memory.max
cut -d: -f3 /proc/self/cgroup | sort -u; unshare -U true 2>&1; readlink /proc/1/fd/3; true
"""


def ask(spec):
    with socket.create_connection((str(spec.network.address), 7000), timeout=30) as connection:
        return connection.makefile().read()


def externals(cgroup):
    """Mounts from the host, by their place in the guest."""
    names = ("cpu", "cpuacct", "cpuset", "memory", "pids")
    views = {f"/sys/fs/cgroup/{name}": cgroup.v1[name] for name in names if cgroup.v1}
    return {f"/dev/{name}": f"/dev/{name}" for name in DEVICES} | (
        views or {"/sys/fs/cgroup": cgroup.v2}
    )


def run_criu(command, log):
    if subprocess.run(command, stdin=subprocess.DEVNULL, check=False).returncode:
        errors = [line for line in log.read_text().splitlines() if "Error" in line]
        sys.exit("\n".join(errors))


def set_frozen(cgroup, frozen):
    if cgroup.v1:
        Path(cgroup.v1["freezer"], "freezer.state").write_text("FROZEN" if frozen else "THAWED")
    else:
        Path(cgroup.v2, "cgroup.freeze").write_text(str(int(frozen)))


async def dump(criu, rig, machine, spec, images):
    """Returns the spec of a copy, on a clone of the private disk."""
    cgroup = Cgroup.of_home(rig.host.instance).child(f"container-{spec.id}")
    pid = Path(f"/proc/self/fdinfo/{machine._pidfd}").read_text().split("Pid:")[1].split()[0]
    set_frozen(cgroup, True)
    try:
        command = [criu, "dump", "-t", pid, "-D", images, "-o", "dump.log", "--leave-running"]
        command += ["--freeze-cgroup", cgroup.v1.get("freezer", cgroup.v2), *FLAGS]
        command += [f"--external=mnt[{point}]:{point}" for point in externals(cgroup)]
        run_criu(command, images / "dump.log")
        with ExitStack() as stack:
            root = stack.enter_context(opened_filesystem("ext4", machine._private_device))
            fcntl.ioctl(root, FREEZE)
            stack.callback(fcntl.ioctl, root, THAW)
            return await rig.spec(spec.disks.template, origin=spec.disks.private)
    finally:
        set_frozen(cgroup, False)


def restore(criu, rig, original, spec, images, stack):
    """Returns the descriptor of the copy's network namespace."""
    cgroup = Cgroup.of_home(rig.host.instance).child(f"container-{spec.id}")
    cgroup.create()
    cgroup.limit(cpus=1, memory_bytes=spec.resources.memory_mb << 20, processes=512)
    cgroup.pin(cgroup.available_cores()[:1])
    devices = {
        role: stack.enter_context(closing(attach_loop(file, read_only=role != "private"))).path
        for role, file in vars(spec.disks).items()
    }
    launcher = Launcher(images, rig.host.agent, compile_filter())
    command = [criu, "restore", "-D", images, "-o", "restore.log", "-d", "--pidfile", "pid"]
    command += ["--root", images / "stage/root", "--action-script", images / "hook", *FLAGS]
    (images / "hook").write_text(LOOPBACK_UP)
    (images / "hook").chmod(0o700)
    command += [f"--external=mnt[{point}]:{source}" for point, source in externals(cgroup).items()]
    # CRIU restores the id map that it dumped, so the disks must be mapped as the original's were.
    arguments = launcher.arguments(replace(spec, network=original.network), cgroup, devices)
    run_criu([*arguments, *(f"restorer={word}" for word in command)], images / "restore.log")
    network = os.open(f"/proc/{(images / 'pid').read_text()}/ns/net", os.O_RDONLY)
    stack.callback(os.close, network)
    plug_veth(spec.network, network)
    return network


async def main(criu):
    async with open_rig() as rig:
        spec = await rig.spec(await rig.template("echo built > /opt/from-template"))
        machine = await rig.vmm.start(spec)
        async with connected(machine.connect) as guest:
            server = await guest.processes.start(Command(["python3", "-c", WORKLOAD]))
            assert (await server.read()).data.startswith(b"ready")
            size = TerminalSize(80, 24)
            terminal = await guest.processes.start(Command(["bash"], user="user", terminal=size))
            await guest.processes.write(terminal.pid, b"kept=$((6 * 7))\n")
            state, confinement = ask(spec), await shell(guest, CONFINEMENT)
        await asyncio.sleep(0.1)  # for the agent to close its end

        images = rig.host.home / "images-of-criu"
        images.mkdir()
        copy = await dump(criu, rig, machine, spec, images)
        assert ask(spec) == state, "the original has changed"
        await machine.stop()

        with ExitStack() as stack:
            network = restore(criu, rig, spec, copy, images, stack)

            async def connect():
                with entered_network(network):
                    connection = socket.socket(socket.AF_UNIX)
                connection.connect(f"\0{AGENT_SOCKET}")
                return connection

            assert ask(copy) == state, "the copy differs"
            async with connected(connect) as guest:
                restored = await shell(guest, CONFINEMENT)
                assert restored == confinement, f"{restored} is not\n{confinement}"
                reader = await guest.processes.attach(terminal.pid)
                await guest.processes.write(terminal.pid, b"sudo -n true && exit $kept\n")
                assert (await read_to_exit(reader))[1].code == 42
        print(f"The copy is whole.\n{state}\n{confinement}")


if __name__ == "__main__":
    asyncio.run(main(os.path.abspath(sys.argv[1])))
