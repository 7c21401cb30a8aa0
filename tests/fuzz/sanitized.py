"""The real agent under AddressSanitizer and UndefinedBehaviorSanitizer, confined by jail.c."""

import re
import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.oci import BUSYBOX

HERE = Path(__file__).parent
SOURCES = sorted((HERE.parents[1] / "aenv_core/guest/agent").glob("*.c"))
FLAGS = "-std=gnu11 -g1 -fsanitize=address,undefined -static-libasan -static-libubsan"
OPTIONS = "log_path=/reports/report:symbolize=0"
ENV = {
    # No request is over 4 MiB, so a far larger allocation has believed a count.
    "ASAN_OPTIONS": f"{OPTIONS}:detect_leaks=0:max_allocation_size_mb=64:quarantine_size_mb=8",
    "UBSAN_OPTIONS": OPTIONS,
}


def build(folder):
    kit = folder / "kit"
    for name, mode in ("kit", 0o755), ("root", 0o755), ("reports", 0o1777):
        (folder / name).mkdir()
        (folder / name).chmod(mode)
    subprocess.run(["gcc", "-o", folder / "jail", HERE / "jail.c"], check=True)
    listed = subprocess.check_output(["ldd", folder / "jail"], text=True)
    loader = re.search(r"/\S+/(ld-[^/\s]+)", listed)
    linking = f"-Wl,--dynamic-linker=/kit/{loader[1]},--disable-new-dtags,-rpath=/kit"
    subprocess.run(["gcc", *FLAGS.split(), linking, "-o", kit / "agent", *SOURCES], check=True)
    needed = subprocess.check_output([loader[0], "--list", kit / "agent"], text=True)
    for library in {loader[0], *re.findall(r"=> (/\S+)", needed)}:
        shutil.copy(library, kit)
    shutil.copy(BUSYBOX, kit / "cat")
    (kit / "true").symlink_to("cat")
    for path in kit.iterdir():
        path.chmod(0o755)


class Agent:
    def __init__(self, folder, address):
        self._reports = folder / "reports"
        self._address = address

    def connect(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.settimeout(60)
        connection.connect(self._address)
        return connection

    def check(self):
        """Of the agent, or of any child of it."""
        reports = [path.read_text(errors="replace") for path in self._reports.iterdir()]
        assert not reports, "\n".join(reports)


@contextmanager
def running(folder):
    for report in (folder / "reports").iterdir():
        report.unlink()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")
        listener.listen()
        agent = Agent(folder, listener.getsockname())
        jail = subprocess.Popen(
            [folder / "jail", folder, str(listener.fileno())],
            pass_fds=[listener.fileno()],
            env=ENV,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    jail.stdin.close()
    with jail:
        try:
            yield agent
            assert jail.poll() is None
        finally:
            jail.kill()
            print(jail.stdout.read().decode(errors="replace"), end="")
            agent.check()
