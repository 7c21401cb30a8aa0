"""States that ordinary programs hold. Each is kept through two forks, or the save is refused."""

import asyncio
import logging
import re
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest

from aenv_container import restoring
from aenv_container.criu import dump, pack, restore_check, worker
from aenv_core.host.cgroups import Cgroup
from aenv_core.model.errors import AenvError, CannotSaveError, CapacityError
from aenv_core.testing.vmm_rig import RESOURCES, run, start_python

pytestmark = pytest.mark.asyncio(loop_scope="module")

# A state is code that makes it, a line of dashes, and code that asserts that it is still there.
PROGRAM = """
import ctypes, errno, fcntl, mmap, os, queue, select, signal, socket, struct, sys, threading, time
import traceback
libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = libc.syscall.restype = ctypes.c_long
def call(number, *numbers): return libc.syscall(number, *map(ctypes.c_long, numbers))
def thread(work=lambda: time.sleep(9999)):
    (started := threading.Thread(target=work, daemon=True)).start()
    return started
def child(work=lambda: time.sleep(9999)):
    if not (pid := os.fork()): work(); os._exit(0)
    return pid
def timer(tid, clock=1):
    made, event = ctypes.c_void_p(), struct.pack("qiii44x", 0, signal.SIGUSR2, 4, tid)
    assert not libc.timer_create(clock, event, ctypes.byref(made))
    return lambda: libc.timer_settime(made, 0, struct.pack("4q", 0, 0, 0, 1000), None)
def peer(end): return struct.unpack("3i", end.getsockopt(1, socket.SO_PEERCRED, 12))[1:]
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGUSR2])
os.chdir("/tmp"); name = str(os.getpid())
{make}
print("ready"); signal.sigwait([signal.SIGUSR1])
try: exec({check!r}); result = "kept"
except BaseException: result = traceback.format_exc()
with open(name + ".draft", "w") as file: file.write(result)
os.rename(name + ".draft", name + ".result"); time.sleep(9999)
"""

KEPT = {
    "SQLite's connections, apart from those opened later": """
        import sqlite3
        def connect(path): return sqlite3.connect(path, isolation_level=None, timeout=0)
        modes = {f"{name}.wal": "wal", f"/dev/shm/{name}.db": "delete", f"{name}.new": None}
        first = {path: connect(path) for path in modes}
        for path, mode in modes.items():
            if mode: first[path].executescript(f"pragma journal_mode={mode}; create table t(a)")
            first[path].execute("begin immediate")
        pair = struct.pack("QQ", *(about := os.stat(f"{name}.wal"))[2:0:-1])
        lookalike = memoryview(bytearray(pair)); in_words = pair.hex()
        ---
        for path, db in first.items():
            try: connect(path).execute("create table other(a)")
            except sqlite3.OperationalError as error: assert "locked" in str(error), error
            else: raise AssertionError(f"a second writer got into {path}")
            db.execute("create table own(a)"); db.execute("commit")
            connect(path).execute("insert into own values (1)")
            assert db.execute("select * from own").fetchall() == [(1,)]
        assert lookalike.hex() == in_words""",
    "a thread's file in /proc": """
        tid = thread().native_id
        paths = f"self/task/{tid}/stat", f"{tid}/stat", f"self/task/{tid}/../{tid}/stat"
        held = [os.open(f"/proc/{path}", 0) for path in paths]
        folder = os.open(f"/proc/self/task/{tid}", 0); os.set_inheritable(folder, True)
        os.read(held[0], 1); child()
        ---
        assert all(int(os.pread(fd, 99, 0).split()[0]) == tid for fd in held)
        assert os.lseek(held[0], 0, 1) == 1 and "stat" in os.listdir(folder)
        assert os.get_inheritable(folder) and not os.get_inheritable(held[0])""",
    "the files of a dead thread and a dead process": """
        done = threading.Event(); tid, pid = thread(done.wait).native_id, child()
        held = [os.open(f"/proc/{path}/stat", 0) for path in (f"self/task/{tid}", pid)]
        done.set(); os.kill(pid, 9); os.wait()
        while os.path.exists(f"/proc/{tid}"): time.sleep(0.01)
        ---
        for fd in held:
            assert libc.read(fd, bytes(9), 9) == -1 and ctypes.get_errno() == errno.ESRCH""",
    "its own folder and descriptors in /proc": """
        folder = os.open("/proc/self", 0); os.dup2(folder, 99)
        about = os.open("/proc/self/fdinfo/99", 0)
        ---
        assert "stat" in os.listdir(folder) and os.read(about, 4) == b"pos:" """,
    "the owner of its output": """
        out, into = os.pipe()
        ---
        assert not os.system("echo a > /dev/stdout; echo a > /dev/stderr")
        assert os.fstat(out)[0:5:4] == (0o10600, os.getuid())""",
    "a port that it shares": """
        listen = lambda: socket.create_server(("", 7100), reuse_port=True)
        held = listen(), listen()
        ---
        listen()""",
    "who is at the other end": """
        pair, server = socket.socketpair(), socket.socket(1)
        server.bind("peers"); server.listen()
        ---
        (client := socket.socket(1)).connect("peers")
        assert peer(pair[0]) == peer(client) == (os.getuid(), os.getgid())""",
    "a listener that would take MPTCP": """
        def listener():
            try: return socket.socket(socket.AF_INET, socket.SOCK_STREAM, 262)
            except OSError: return socket.socket()
        held = listener(); held.bind(("", 7101)); held.listen()
        ---
        socket.create_connection(("127.0.0.1", 7101)); held.accept()
        assert listener().proto == 0""",
    "timers for threads": """
        asked, got = queue.Queue(), queue.Queue()
        def wait():
            got.put(timer(threading.get_native_id(), time.CLOCK_THREAD_CPUTIME_ID)); asked.get()
            while signal.SIGUSR2 not in signal.sigpending(): pass
            got.put(True)
        thread(wait); start_own, start_other = timer(os.getpid()), got.get()
        thread(lambda: timer(threading.get_native_id())).join()
        ---
        start_own(); assert signal.sigtimedwait([signal.SIGUSR2], 50)
        start_other(); asked.put(1); assert got.get(timeout=50)""",
    "timerfds and an interval timer": """
        def timerfd(flags, *times):
            fd = libc.timerfd_create(1, 0)
            libc.timerfd_settime(fd, flags, struct.pack("4q", *times), None)
            return fd
        fd, spent = timerfd(0, 0, 10**8, 0, 1), timerfd(1, 0, 0, 0, 1)
        os.read(spent, 8)
        signal.setitimer(signal.ITIMER_REAL, 9000, 5)
        ---
        for _ in range(2): assert select.select([fd, spent], [], [], 50)[0] == [fd]; os.read(fd, 8)
        left, interval = signal.getitimer(signal.ITIMER_REAL)
        assert 8000 < left < 9000 and interval == 5""",
    "a protection key, if the CPU has them": """
        page = libc.mmap(None, 4096, 3, 0x22, -1, 0)
        key = call(330, 0, 0) if os.uname().machine == "x86_64" else -1
        keys = lambda: [l for l in open("/proc/self/smaps") if "Key:" in l and int(l.split()[1])]
        assert key < 0 or not call(329, page, 4096, 3, key); earlier = keys()
        ---
        assert keys() == earlier
        assert key < 0 or (call(329, page, 4096, 1, key), call(330, 0, 0)) == (0, key + 1)""",
    "a reservation larger than the host": """
        assert (start := libc.mmap(None, ctypes.c_long(1 << 38), 0, 0x22, -1, 0)) != -1
        child()
        ---
        assert f"{start:x}-" in open("/proc/self/maps").read()""",
    "unread UDP datagrams": """
        ends = []
        for family, own, other in (2, "", "127.0.0.1"), (10, "::", "::1"), (10, "::", "127.0.0.1"):
            receiver, sender = socket.socket(family, 2), socket.socket(10 if ":" in other else 2, 2)
            receiver.bind((own, 0)); ends.append((receiver, sender))
            for data in b"one", bytes(9000): sender.sendto(data, (other, receiver.getsockname()[1]))
        ---
        for receiver, sender in ends:
            receiver.settimeout(50); sender.settimeout(50)
            data, address = receiver.recvfrom(99); receiver.sendto(data, address)
            assert (sender.recv(99), receiver.recv(9999)) == (b"one", bytes(9000))
            assert not select.select([receiver], [], [], 0)[0]""",
    "unix datagrams after an empty one": """
        near, far = socket.socketpair(1, socket.SOCK_DGRAM); near.send(b""); near.send(b"next")
        ---
        far.setblocking(False); assert (far.recv(9) or far.recv(9)) == b"next" """,
    "a descriptor on its way": """
        near, far = socket.socketpair(); out, into = os.pipe(); os.write(into, b"kept")
        os.dup2(out, 200); os.close(out); child(); socket.send_fds(near, [b"x"], [200])
        os.close(200); far.setsockopt(1, socket.SO_RCVTIMEO, struct.pack("2q", 50, 0))
        ---
        assert os.read(socket.recv_fds(far, 9, 1)[1][0], 9) == b"kept" """,
    "what a closed socket sent": """
        server = socket.create_server(("", 7102)); near, far = socket.socketpair()
        client = socket.create_connection(("127.0.0.1", 7102)); accepted = server.accept()[0]
        for end in client, near: end.send(b"last"); end.close()
        ---
        for end in accepted, far: assert (end.recv(9), end.recv(9)) == (b"last", b"")""",
    "an empty POSIX message queue": """
        os.close(libc.mq_open(b"/empty", 0o102, 0o600, struct.pack("8q", 0, 3, 99, *[0] * 5)))
        ---
        assert not libc.mq_getattr(libc.mq_open(b"/empty", 2), shape := bytes(64))
        assert struct.unpack("8q", shape)[1:4] == (3, 99, 0)""",
    "over a thousand pipes": """
        pipes = [os.pipe() for _ in range(1100)]
        for out, into in pipes: os.write(into, b"kept"); os.close(into)
        ---
        assert {os.read(out, 9) for out, _ in pipes} == {b"kept"}""",
    "sockets and extended attributes in /dev/shm": """
        os.mkdir("/dev/shm/a"); os.chdir("/dev/shm/a"); socket.socket(1).bind("unbound")
        server = socket.socket(1); server.bind("bound"); server.listen(); open("file", "w").close()
        # An ACL that also lets user 7 read. tmpfs has `user.` attributes only from Linux 6.6.
        entries = (1, 7, -1), (2, 4, 7), (4, 0, -1), (16, 4, -1), (32, 0, -1)
        acl = struct.pack("I", 2) + b"".join(struct.pack("HHi", *each) for each in entries)
        os.setxattr("file", "system.posix_acl_access", acl)
        os.setxattr(".", "system.posix_acl_default", acl); name = "/tmp/" + name
        ---
        socket.socket(1).connect("bound")
        assert sorted(os.listdir()) == ["bound", "file", "unbound"] and not os.listxattr("unbound")
        assert os.getxattr("file", "system.posix_acl_access") == acl
        assert os.getxattr(".", "system.posix_acl_default") == acl""",
    "a connection on its own address": """
        (probe := socket.socket(2, 2)).connect(("192.0.2.1", 9))  # sends nothing
        server = socket.create_server((probe.getsockname()[0], 7103))
        near, far = socket.create_connection(server.getsockname()), server.accept()[0]
        ---
        near.send(b"kept"); assert far.recv(9) == b"kept" """,
    "eventfds": """
        counter, semaphore = os.eventfd(0), os.eventfd(2, os.EFD_SEMAPHORE)
        os.eventfd_write(counter, 1 << 40)
        is_shown = "semaphore" in open(f"/proc/self/fdinfo/{semaphore}").read()
        ---
        assert os.eventfd_read(counter) == 1 << 40
        assert os.eventfd_read(semaphore) == (1 if is_shown else 2)""",
}

REFUSED = {
    "has unread inotify events": """
        libc.inotify_add_watch(libc.inotify_init(), b"/tmp", 0x100); open(name, "w")""",
    "has not accepted a connection to its port 7000": """
        held = socket.create_server(("", 7000)), socket.create_connection(("127.0.0.1", 7000))""",
    "has not read what a closed socket is still sending": """
        server = socket.create_server(("", 7000))
        with socket.create_connection(("127.0.0.1", 7000)) as client:
            held = server.accept(); client.setblocking(False); client.send(bytes(8 << 20))""",
    "has messages in the POSIX queue /left": """
        fd = libc.mq_open(b"/left", 0o102, 0o600, 0); libc.mq_send(fd, b"x", 1, 0); os.close(fd)""",
    # CRIU dumps this one without complaint.
    "could not be restored .*proc/[0-9]+/task": """
        os.chdir(f"/proc/self/task/{thread().native_id}")""",
}
UNRESTORABLE = list(REFUSED.values())[-1]


async def hold(machine, state):
    make, _, check = textwrap.dedent(state).partition("\n---\n")
    return await start_python(machine, PROGRAM.format(make=make, check=check), "user")


async def outcome(machine, pid):
    script = f"kill -USR1 {pid} && until cat /tmp/{pid}.result 2>/dev/null; do sleep 0.02; done"
    async with asyncio.timeout(200):
        return await run(machine, script)


async def started(rig, **changes):
    spec = replace(await rig.spec(), **changes)
    return await rig.start(spec), spec


async def copied(rig, machine, spec):
    copy = await rig.copy_of(await rig.save(machine, spec))
    await machine.stop()
    return await rig.start(copy), copy


def cgroup_of(rig, spec):
    return Cgroup.of_home(rig.host.instance).child(f"container-{spec.id}")


async def test_states_are_kept(rig):
    machine, spec = await started(rig)
    pids = {name: await hold(machine, state) for name, state in KEPT.items()}
    machine, _ = await copied(rig, *await copied(rig, machine, spec))
    outcomes = {name: await outcome(machine, pid) for name, pid in pids.items()}
    assert {name: text for name, text in outcomes.items() if text != "kept"} == {}


@pytest.mark.parametrize("reason", REFUSED)
async def test_a_refusal_says_why_and_the_guest_lives_on(rig, reason):
    machine, spec = await started(rig)
    pid = await hold(machine, REFUSED[reason])
    who = "the sandbox" if "queue" in reason else rf"process python3 \(pid {pid}\)"
    with pytest.raises(CannotSaveError, match=f"{who} cannot be saved: it {reason}"):
        await rig.save(machine, spec)
    assert not cgroup_of(rig, spec).is_thawed()
    assert rig.traces(replace(spec, id=f"{spec.id}-rehearsal")) == []
    await machine.thaw()
    await run(machine, f"kill -0 {pid}")


async def test_a_save_waits_for_an_obstacle_that_passes(rig):
    state = """
        watch = libc.inotify_init(); libc.inotify_add_watch(watch, b"/etc/shells", 1)  # IN_ACCESS
        reader = thread(lambda: os.read(watch, 99))
        ---
        reader.join(50); assert not reader.is_alive()"""
    machine, spec = await started(rig)
    pid = await hold(machine, state)
    await machine.freeze()
    Path(f"/proc/{machine.blocking.pid}/root/etc/shells").read_text()
    assert await outcome((await copied(rig, machine, spec))[0], pid) == "kept"


async def test_a_save_wakes_no_sleeper(rig):
    state = """
        libc.sem_init(semaphore := bytes(32), 0, 0); until = struct.pack("2q", 1 << 32, 0)
        sleepers = [thread(work) for work in ({})]
        is_asleep = lambda tid: ") S" in open(f"/proc/{{tid}}/stat").read()
        while not all(is_asleep(each.native_id) for each in sleepers): time.sleep(0.01)
        ---
        for each in sleepers: each.join(0.2); assert each.is_alive()"""
    sleeps = "lambda: libc.sleep(9000), lambda: libc.usleep(2 * 10**9),"
    machine, spec = await started(rig)
    pids = [await hold(machine, state.format(sleeps))]
    await machine.freeze()  # after which the kernel no longer tells which call they are in
    await machine.thaw()
    waits = sleeps + "lambda: libc.sem_timedwait(semaphore, until)"
    pids.append(await hold(machine, state.format(waits)))
    copy = await rig.start(await rig.copy_of(await rig.save(machine, spec)))
    await machine.thaw()
    assert [await outcome(each, pid) for each in (machine, copy) for pid in pids] == ["kept"] * 4


async def test_a_plain_guest_is_saved_without_a_restore_check(rig, monkeypatch):
    monkeypatch.delattr(restore_check, "pack")
    machine, spec = await started(rig)
    await run(machine, "sleep 999 >/dev/null 2>&1 &")
    await hold(
        machine, "import asyncio; held = socket.create_server(('', 80)), asyncio.new_event_loop()"
    )
    await copied(rig, *await copied(rig, machine, spec))


async def test_a_failed_restore_says_why(rig, monkeypatch, caplog):
    monkeypatch.setattr(restore_check, "_is_plain", lambda *_: True)
    machine, spec = await started(rig)
    pid = await hold(machine, UNRESTORABLE)
    cause = rf"Can't open file proc/{pid}/task/\d+ on restore: No such file"
    with pytest.raises(AenvError, match=f"in process {pid}, {cause}"):
        await copied(rig, machine, spec)
    assert any(r.levelno >= logging.WARNING and re.search(cause, r.message) for r in caplog.records)


POOL = """
    import multiprocessing
    data = b"x" * (40 << 20)
    def use(_): return len(data)
    pool = multiprocessing.Pool(16); del data
    ---
    assert pool.map_async(use, range(64)).get(50) == [40 << 20] * 64
    b"z" * (40 << 20)"""


async def saved_pool(rig):
    """Its images hold four times its limit."""
    machine, spec = await started(rig, resources=replace(RESOURCES, memory_mb=192))
    pid = await hold(machine, POOL)
    return await rig.save(machine, spec), pid


def save_as_first_released(monkeypatch):
    """With a file of pages for each process, and no note of the guest's free memory."""
    run_criu = worker.run

    def run_without_areas(criu, command, *rest):
        return run_criu(criu, [word.replace("AENV_PAGES", "UNUSED") for word in command], *rest)

    monkeypatch.setattr(worker, "run", run_without_areas)
    monkeypatch.setattr(dump, "room_left", lambda *_: None)


@pytest.mark.parametrize("is_old", [False, True])
async def test_pages_that_only_children_share_restore_and_leave_room(rig, monkeypatch, is_old):
    with monkeypatch.context() as patch:
        if is_old:
            save_as_first_released(patch)
        saved, pid = await saved_pool(rig)
    machine = await rig.start(spec := await rig.copy_of(saved))
    index = pack.read_index(spec.memory)
    assert (index.room is None, not index.area_bytes) == (is_old, is_old)
    assert await outcome(machine, pid) == "kept"
    assert cgroup_of(rig, spec).oom_kills() == 0

    monkeypatch.setattr(restoring, "host_memory", lambda: (1 << 40, 0))
    with pytest.raises(CapacityError, match=r"needs up to \d+ MiB of memory, and ran out with 448"):
        await rig.start(copy := await rig.copy_of(saved, "a key that has no holder yet"))
    assert rig.traces(copy) == []


async def test_what_no_restore_could_fit_in_the_host_is_refused(rig, monkeypatch):
    for module in restore_check, restoring:
        monkeypatch.setattr(module, "host_memory", lambda: (384 << 20, 384 << 20))
    with pytest.raises(CannotSaveError, match=r"needs up to \d+ MiB of memory"):
        await saved_pool(rig)


async def test_hundreds_of_processes_in_one_pipeline(rig):
    machine, spec = await started(rig)
    chain = "cat /tmp/first | " + "cat | " * 200 + "cat > /tmp/last"
    await run(machine, f"mkfifo /tmp/first /tmp/last; sh -c '{chain}' >/dev/null 2>&1 &")
    await run(machine, "until [ $(pgrep -cx cat) = 201 ]; do sleep 0.1; done")
    machine, _ = await copied(rig, machine, spec)
    assert await run(machine, "echo through > /tmp/first; cat /tmp/last") == "through\n"
