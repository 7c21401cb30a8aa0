"""Counts the steps of a microVM's start, from the system calls of the server and its children.

Unlike times, most of these counts are the same in the lab and on hardware.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from aenv_core.host.programs import find_program

_TRACED = (
    "execve,mount,umount2,pivot_root,write,ioctl,sendfile,copy_file_range,sendto,connect,"
    "?poll,ppoll,nanosleep,clock_nanosleep"
)
# A line counts as one, or as the number of bytes that its pattern captures.
_STEPS = {
    "programs run": r"execve\(.* = 0$",
    "mount calls": r"(?:mount|umount2|pivot_root)\(",
    "cgroup writes": r"write\(\d+</sys/fs/cgroup/",
    "files cloned": r"ioctl\(.*FICLONE",
    "bytes copied": r"(?:sendfile|copy_file_range)\(.* = (\d+)$",
    "requests to Firecracker": r'sendto\(.*?, "(?:GET|PUT|PATCH) /',
    "connections to the guest": r'sendto\(.*?, "CONNECT \d',
    "sleeps and expired waits": r"p?poll\(.*tv_nsec=[1-9].*\(Timeout\)|poll\(.*, [1-9]\d*\) += 0 "
    r"|\w*nanosleep\(.*tv_n?sec=[1-9]",
}


def system_calls(pid: int, action: Callable[[], object]) -> list[str]:
    """strace's lines for `pid` and the children that it starts, while `action` runs."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["-ff", "-y", "-e", f"trace={_TRACED}", "-o", f"{folder}/trace", "-p", str(pid)]
        command = [find_program("strace") or "strace", *options]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as strace:
            try:
                if "attached" not in (said := strace.stderr.readline() if strace.stderr else ""):
                    raise RuntimeError(f"strace did not attach: {said}")
                action()
            finally:
                strace.terminate()
                strace.communicate()
        return [line for file in Path(folder).iterdir() for line in file.read_text().splitlines()]


def count_steps(calls: Iterable[str]) -> dict[str, int]:
    counts = dict.fromkeys(_STEPS, 0)
    for call in calls:
        for step, pattern in _STEPS.items():
            if found := re.match(pattern, call):
                counts[step] += int(found[1]) if found.lastindex else 1
    return counts
