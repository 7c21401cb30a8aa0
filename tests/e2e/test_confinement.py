"""What a sandbox can do, what it cannot, and its limits."""

import os
import textwrap

import pytest
from e2b import CommandExitException, NotFoundException, Sandbox, Template

from tests.support.envd import wait_until


def run(sandbox, script, **options):
    return sandbox.commands.run(script, **{"user": "root"} | options).stdout.strip()


def python(sandbox, code, **options):
    sandbox.files.write("/tmp/program.py", textwrap.dedent(code), user="root")
    return run(sandbox, "python3 /tmp/program.py", **options)


@pytest.fixture(scope="module")
def small(server):
    Template.build(Template().from_template("base"), "small", cpu_count=1, memory_mb=128)
    return "small"


def test_it_has_namespaces_of_its_own(sandbox):
    names = ["user", "pid", "mnt", "net", "ipc", "uts", "cgroup"]
    links = " ".join(f"/proc/self/ns/{name}" for name in names)
    with Sandbox.create("base") as other:
        views = [run(each, f"readlink {links}").split() for each in (sandbox, other)]
        roots = {run(each, "head -1 /proc/self/uid_map").split()[1] for each in (sandbox, other)}
    views.append([os.readlink(link) for link in links.split()])
    assert len({link for view in views for link in view}) == 3 * len(names)
    assert len(roots - {"0"}) == 2


def test_writes_are_private(sandbox):
    run(sandbox, "touch /mine /dev/shm/mine; rm /etc/debian_version")
    with Sandbox.create("base") as other:
        assert run(other, "ls /mine /dev/shm/mine /etc/debian_version || true") == (
            "/etc/debian_version"
        )


def test_no_path_leads_to_the_hosts_files(sandbox, server, tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("the host's")
    run(sandbox, f"ln -s {canary} /absolute; ln -s ../../..{canary} /relative")
    ways = ["/absolute", "/relative", f"/../../..{canary}", f"/proc/self/root{canary}"]
    for way in ways:
        with pytest.raises(NotFoundException):
            sandbox.files.read(way, user="root")
    readable = f"for way in {' '.join(ways)} /proc/*/root{canary}; do cat $way; done; true"
    assert run(sandbox, readable) == ""
    assert run(sandbox, f"find /dev -type b; ls -d {server.home} || true") == ""

    sandbox.files.write(f"/../../..{canary}", "the sandbox's", user="root")
    assert (run(sandbox, "cat /absolute"), canary.read_text()) == ("the sandbox's", "the host's")
    sandbox.files.remove(f"/../../..{canary}", user="root")
    assert canary.exists()


def test_the_filter_refuses_what_docker_refuses(sandbox):
    results = python(
        sandbox,
        """
        import ctypes, errno, os
        libc = ctypes.CDLL(None, use_errno=True)
        arm = os.uname().machine == "aarch64"
        calls = {
            "unshare": lambda: libc.unshare(0x10000000),
            "clone": lambda: libc.syscall(220 if arm else 56, 0x10000011, 0, 0, 0, 0),
            "clone3": lambda: libc.syscall(435, 0, 0),
            "io_uring": lambda: libc.syscall(425, 1, 0),
            "keyctl": lambda: libc.syscall(219 if arm else 250, 0, -3, 1),
            "vsock": lambda: libc.socket(40, 1, 0),
            "crypto": lambda: libc.socket(38, 5, 0),
            "personality": lambda: libc.personality(0x0400000),
        }
        for name, call in calls.items():
            print(name, errno.errorcode[ctypes.get_errno()] if call() < 0 else "allowed")
        """,
    )
    outcomes = dict(line.split() for line in results.splitlines())
    assert len(outcomes) == 8
    assert set(outcomes.values()) <= {"EPERM", "ENOSYS"}, outcomes


@pytest.mark.parametrize(
    "script",
    [
        "mount -t tmpfs none /mnt",
        "mknod /tmp/device c 1 3",
        "sysctl -w vm.overcommit_memory=$(cat /proc/sys/vm/overcommit_memory) 2>&1 | grep -vi -e denied -e read-only",  # noqa: E501
        "ip address add 169.254.77.9/30 dev eth0",
        "echo 99999 > $(find /sys/fs/cgroup -name pids.max)",
        "readlink -v /proc/1/fd/3",
        "head -c1 /proc/1/mem",
    ],
)
def test_root_is_refused(sandbox, script):
    with pytest.raises(CommandExitException):
        run(sandbox, script)
    assert run(sandbox, "echo alive") == "alive"


def test_the_guest_cannot_use_or_end_the_agent(sandbox):
    held = sandbox.commands.run("cat", background=True, stdin=True)
    answer = python(
        sandbox,
        """
        import socket, struct
        connection = socket.socket(socket.AF_UNIX)
        connection.connect("\\0aenv-agent")
        try:
            connection.sendall(struct.pack("<IIQII", 0x766E6561, 1, 7, 0, 0))
            print(connection.recv(99))
        except ConnectionError:
            print(b"")
        """,
    )
    assert answer == "b''"
    run(sandbox, "kill -KILL 1; kill -STOP 1; kill -TERM 1")
    held.send_stdin("still here")
    held.close_stdin()
    assert held.wait().stdout == "still here"


def test_root_can_use_sudo_chroot_a_debugger_and_large_ids(sandbox):
    run(sandbox, "apt-get update && apt-get install -y --no-install-recommends gdb", timeout=280)
    assert run(sandbox, "sudo id -u", user="user") == "0"
    assert run(sandbox, "chroot / id -u") == "0"
    debugged = run(sandbox, "gdb -batch -ex 'catch syscall write' -ex run -ex 'kill' --args echo x")
    assert "Catchpoint 1 (call to syscall write)" in debugged
    owned = "touch /owned; chown 1000660000:197609 /owned; stat -c %u:%g /owned"
    assert run(sandbox, owned) == "1000660000:197609"


def test_a_user_can_reopen_its_output_and_listen_on_any_port(sandbox):
    assert run(sandbox, "echo out > /dev/stdout", user="user") == "out"
    listen = "python3 -c \"import socket; print(socket.create_server(('', 80)).getsockname()[1])\""
    assert run(sandbox, listen, user="user") == "80"


def test_image_folders_can_be_renamed_and_hard_links_stay_linked(sandbox):
    assert python(sandbox, "import os; os.rename('/usr/share/doc', '/doc'); print('ok')") == "ok"
    linked = run(sandbox, "find /usr/bin -type f -links 2 -name 'perl*' | sort").split()[:2]
    run(sandbox, f"echo changed > {linked[0]}")
    assert run(sandbox, f"cat $(find /usr/bin -samefile {linked[0]})") == "changed\nchanged"


def test_daemons_stay_and_orphans_are_reaped(sandbox):
    run(sandbox, "setsid sleep 600 >/dev/null 2>&1 & for n in 1 2 3; do (true &); done")
    wait_until(lambda: "Z" not in run(sandbox, "ps -eo stat="))
    assert run(sandbox, "pgrep -c sleep") == "1"


def test_output_that_a_pipeline_writes_just_after_the_exit_arrives(sandbox):
    assert run(sandbox, "exec > >(tee /tmp/log); seq 1000").split()[-1] == "1000"


def test_the_cpu_count_shows_and_holds(small, sandbox):
    assert int(run(sandbox, "nproc")) == min(2, len(os.sched_getaffinity(0)))
    with Sandbox.create(small) as one:
        assert run(one, "nproc") == "1"
        assert run(one, "taskset -c 0-1023 nproc") == "1"
        quota = "cd /sys/fs/cgroup; cat cpu.max 2>/dev/null || cat cpu/cpu.cfs_{quota,period}_us"
        assert run(one, quota).split() == ["100000", "100000"]


def test_a_memory_hog_dies_alone(small):
    with Sandbox.create(small) as sandbox:
        bystander = sandbox.commands.run("sleep 600", background=True)
        with pytest.raises(CommandExitException) as failure:
            run(sandbox, "exec python3 -c 'b\"x\" * (256 << 20)'")
        assert failure.value.exit_code == -1
        assert run(sandbox, "python3 -c 'print(len(b\"x\" * (64 << 20)))'") == str(64 << 20)
        assert [process.pid for process in sandbox.commands.list()] == [bystander.pid]


def test_processes_and_disk_are_limited(make_server):
    server = make_server({"AENV_SANDBOXES__MAX_PROCESSES": "40", "AENV_SANDBOXES__DISK_MB": "64"})
    with Sandbox.create("base", **server.sdk) as sandbox:
        forks = python(
            sandbox,
            """
            import os, signal
            children = []
            try:
                while len(children) < 100:
                    children.append(os.fork() or signal.pause())
            except BlockingIOError:
                print(len(children))
            for child in children:
                os.kill(child, 9)
            """,
        )
        assert 30 < int(forks) < 40
        with pytest.raises(CommandExitException, match="No space left"):
            run(sandbox, "head -c 100M /dev/zero > /filler")
        assert 50 < int(run(sandbox, "du -m /filler; rm /filler").split()[0]) <= 64


def test_the_root_is_one_file_system_as_under_docker(sandbox):
    devices = run(sandbox, "touch /new; stat -c %d / /new /usr/bin/env /etc/hostname").split()
    assert len(set(devices)) == 1
    assert "overlay" in run(sandbox, "head -1 /etc/mtab")


def test_32_bit_calls_cannot_get_around_the_list_of_socket_families(sandbox):
    # socketcall(SYS_SOCKET, NULL) would fail with EFAULT if the filter let it through.
    sandbox.files.write(
        "call.py",
        "import ctypes, mmap\n"
        "page = mmap.mmap(-1, 4096, prot=7)\n"
        "page.write(bytes.fromhex('53 b866000000 bb01000000 31c9 cd80 5b c3'))\n"
        "address = ctypes.addressof(ctypes.c_char.from_buffer(page))\n"
        "print(ctypes.CFUNCTYPE(ctypes.c_int)(address)())\n",
    )
    outcome = run(sandbox, "python3 /home/user/call.py || echo no such call on this host")
    assert outcome in ("-38", "no such call on this host")


def test_metadata_is_limited(server):
    with pytest.raises(Exception, match="metadata exceeds"):
        Sandbox.create("base", metadata={"large": "x" * 70_000})
