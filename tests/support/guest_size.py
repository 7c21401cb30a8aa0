"""Runs in a sandbox, and asks its size in the ways that runtimes do."""

import json
import os
import re
import sys
import time
from pathlib import Path

PAGE = os.sysconf("SC_PAGE_SIZE")
CPU = "/sys/devices/system/cpu"
PATHS = ("/proc/meminfo", "/proc/cpuinfo", "/proc/stat", f"{CPU}/online", f"{CPU}/present")
FILES = {path: os.open(path, os.O_RDONLY) for path in PATHS}


def read(path):
    """In small pieces, and leaves the file open in its middle."""
    os.lseek(FILES[path], 0, os.SEEK_SET)
    text = b"".join(iter(lambda: os.read(FILES[path], 100), b""))
    os.lseek(FILES[path], 1, os.SEEK_SET)
    return text.decode()


def meminfo(name):
    return int(re.search(rf"^{name}: +(\d+) kB$", read("/proc/meminfo"), re.MULTILINE)[1]) << 10


def count(listed):
    spans = [span.split("-") for span in listed.split(",")]
    return sum(int(span[-1]) - int(span[0]) + 1 for span in spans)


def cgroup(controller, v1_name, v2_name):
    """As Java and Go find it: by the process's cgroup, below the root of the mount that has it."""
    rows = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    v1 = [path for _, names, path in rows if controller in names.split(",")]
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        _, _, _, root, point, *_, kind, _, options = line.split()
        if (v1 and kind == "cgroup" and controller in options.split(",")) or (
            not v1 and kind == "cgroup2"
        ):
            own = Path(v1[0] if v1 else rows[-1][2]).relative_to(root)
            return int(Path(point, own, v1_name if v1 else v2_name).read_text().split()[0])
    raise LookupError(controller)


def size():
    cpus = {
        "cpu_count": os.cpu_count(),
        "affinity": len(os.sched_getaffinity(0)),
        "cpuinfo": len(re.findall(r"^processor", read("/proc/cpuinfo"), re.MULTILINE)),
        "stat": len(re.findall(r"^cpu\d", read("/proc/stat"), re.MULTILINE)),
        "online": count(read(f"{CPU}/online")),
        "present": count(read(f"{CPU}/present")),
        "cgroup": cgroup("cpu", "cpu.cfs_quota_us", "cpu.max") // 100_000,
    }
    memory = {
        "meminfo": meminfo("MemTotal"),
        "sysconf": os.sysconf("SC_PHYS_PAGES") * PAGE,
        "cgroup": cgroup("memory", "memory.limit_in_bytes", "memory.max"),
    }
    return json.dumps({"cpus": cpus, "memory": memory})


def use():
    return {
        "meminfo": -meminfo("MemAvailable"),
        "sysconf": -os.sysconf("SC_AVPHYS_PAGES") * PAGE,
        "ticks": sum(map(int, read("/proc/stat").split()[1:4])),
    }


if sys.argv[1] == "once":
    print(size())
elif sys.argv[1] == "grow":
    before, began = use(), time.process_time()
    heap = b"x" * (200 << 20)
    while time.process_time() < began + 0.2:
        heap.count(b"y")
    print(json.dumps({name: now - before[name] for name, now in use().items()}))
else:
    while Path("/tmp/question").read_text():
        Path("/tmp/answer").write_text(size())
