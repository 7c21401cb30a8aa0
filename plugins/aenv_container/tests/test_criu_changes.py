"""States that CRIU, without our changes, refuses or restores wrongly."""

import asyncio

import pytest

from aenv_core.testing.vmm_rig import run, start_python

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def second_copy(rig, code):
    """Of a machine whose Python has run the code, and whose `check` SIGUSR1 then calls."""
    spec = await rig.spec(await rig.template("true"))
    machine = await rig.start(spec)
    wait = """
import signal
def report(*_): open("/draft", "w").write(str(check())); os.rename("/draft", "/result")
signal.signal(signal.SIGUSR1, report); print("ready")
while True: signal.pause()"""
    pid = await start_python(machine, f"import os\n{code}{wait}")
    for _ in range(2):
        spec = await rig.copy_of(await rig.save(machine, spec))
        machine = await rig.start(spec)
    return machine, pid


async def result(machine, pid):
    async with asyncio.timeout(60):
        script = f"kill -USR1 {pid}; until cat /result 2>/dev/null; do sleep 0.02; done"
        return (await run(machine, script)).strip()


async def test_sqlite_keeps_out_a_second_writer(rig):
    code = """
import sqlite3
db = sqlite3.connect("/db", isolation_level=None)
db.executescript("pragma journal_mode=wal; create table t(a); begin; insert into t values (1)")
def check(): db.execute("commit"); return db.execute("select * from t").fetchall()"""
    machine, pid = await second_copy(rig, code)
    write = "sqlite3.connect('/db', 0, isolation_level=None).execute('insert into t values (2)')"
    assert "locked" in await run(machine, f'python3 -c "import sqlite3; {write}" 2>&1; true')
    assert await result(machine, pid) == "[(1,)]"


@pytest.mark.parametrize("inner", ["bash --norc", "sudo -u user -i"])
async def test_a_nested_shell_keeps_its_terminal_and_job_control(rig, inner):
    code = f"""
import pty, time
leader, terminal = pty.fork()
if not leader: os.execlp("bash", "bash", "--norc")
def say(line, reply):
    os.write(terminal, line); seen = b""
    while reply not in seen: seen += os.read(terminal, 999)
say(b"{inner}\\n", b"\\n"); time.sleep(1); say(b"nested=in; echo ${{nested}}side\\n", b"inside")
def check():
    say(b"echo ${{nested}}tact > /dev/tty\\n", b"intact")
    say(b"sh -c 'echo a$0; exec sleep 999' sleep\\n", b"asleep")
    say(b"\\x03", b"^C")
    say(b"echo ${{nested}}terrupted\\n", b"interrupted")
    return True"""
    assert await result(*await second_copy(rig, code)) == "True"


@pytest.mark.parametrize(
    ("folder", "change"),
    [
        ("/a/b", "rm -r /a/b; mkdir /a/b; touch /a/b/new"),
        ("/a/b", "rm -r /a/b; mkdir /a/b"),
        ("/a/b", "rm -r /a"),
        ("/a/b", "rm -r /a/b; touch /a/b"),
        ("/a/b", "rm -r /a/b; ln -s {host} /a/b"),
        ("/usr/share/doc/bash", "rm -r /usr/share/doc"),
    ],
)
async def test_a_deleted_folder_in_use_leaves_the_files_as_they_are(rig, tmp_path, folder, change):
    code = f"""
os.dup2(os.open("/dev/null", os.O_WRONLY), 2)  # shells complain of the folder
os.makedirs("{folder}", exist_ok=True); os.chdir("{folder}")
held = open("log", "w+"); held.write("kept"); held.flush()
os.system("{change.format(host=tmp_path)}")
listing = lambda: os.popen("ls -A /; find /a /usr/share/doc -printf '%p %y' 2>&1").read()
open("/draft", "w"); earlier = listing()
def check(): return os.pread(held.fileno(), 9, 0), listing() == earlier"""
    touched = tmp_path.stat().st_mtime_ns
    assert await result(*await second_copy(rig, code)) == "(b'kept', True)"
    assert tmp_path.stat().st_mtime_ns == touched
