"""What keeps a guest from being dumped, in plain words. Pids are the host's unless named."""

import re
from collections.abc import Mapping
from contextlib import suppress

from aenv_container.processes import is_in_vfork, status
from aenv_core.host.cgroups import Cgroup
from aenv_core.model.errors import CannotSaveError

_ERROR = re.compile(r"^(?:\([\d.]+\) +)?(?:\d+: |pie: \d+: )?Error \([^)]*\): (.*)", re.MULTILINE)
_HARMLESS = re.compile(r"RLIMIT_NOFILE|criu\.kdat")
_PID = re.compile(r"\(pid: (\d+)\)")
_REASONS = {
    r"io_uring": "it uses io_uring",
    r"Can't dump ghost file (.*) of \d+ size": r"it holds the deleted file \1, of more than 1 GiB",
    r"ctty inheritance": "a process holds the /dev/tty of a session that it has left",
    r"Zombies with threads": "its main thread has ended while others run",
    r"The socket has data to read": "it has a netlink socket with unread data",
    r"Can't lookup mount=.* path=(.*)": r"it holds \1, a POSIX message queue or the like",
    r"Unsupported proto (\d+)": r"it has a socket of IP protocol \1",
    r"Can't dump file \d+ of that type .*\((.*)\)": r"it holds a kind of file (\1) that CRIU lacks",
}
_MAX_WORDS = 300


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else "?" for letter in text[:_MAX_WORDS])


def _named(pid: int) -> str:
    fields = status(status(pid)["Tgid"])
    return f"{_printable(fields['Name'])} (pid {fields['NSpid'].split()[-1]})"


def _refusal(pid: int | None, reason: str) -> CannotSaveError:
    with suppress(OSError):
        if pid:
            return CannotSaveError(f"process {_named(pid)} cannot be saved: {reason}")
    return CannotSaveError(f"the sandbox cannot be saved: {reason}")


def check(cgroup: Cgroup) -> None:
    """Raise for what CRIU would wait on, not put down to its process, or fail to restore."""
    family = {}
    for thread in cgroup.threads():
        fields = status(thread)
        if tracer := int(fields["TracerPid"]):
            raise _refusal(thread, f"it is being traced by {_named(tracer)}")
        if status(fields["Tgid"])["State"].startswith("Z"):
            raise _refusal(thread, _REASONS["Zombies with threads"])
        if is_in_vfork(thread, int(fields["PPid"])):
            raise _refusal(thread, "it shares its parent's memory, as after vfork")
        family[int(fields["Tgid"])] = int(fields["PPid"]), int(fields["NSsid"].split()[0])
    for pid in family:
        if _is_stranded(pid, family):
            raise _refusal(
                pid, f"it is from another session, and {_named(family[pid][0])} adopted it"
            )


def _is_stranded(pid: int, family: Mapping[int, tuple[int, int]]) -> bool:
    """`family` has each one's parent and session.

    CRIU can give a process its parent's session or one that an ancestor leads. Only for the
    children of PID 1 does it make up a leader.
    """
    parent, session = family[pid]
    if parent not in family or family[parent][0] not in family or family[parent][1] == session:
        return False
    while pid in family and pid != session:
        pid = family[pid][0]
    return pid != session


def first_error(log: str) -> str:
    """CRIU's own words."""
    errors = [error for error in _ERROR.findall(log) if not _HARMLESS.search(error)]
    return _printable(errors[0] if errors else log.strip().rpartition("\n")[2] or "CRIU crashed")


def explain(log: str) -> CannotSaveError:
    error = first_error(log)
    known = (found.expand(why) for key, why in _REASONS.items() if (found := re.search(key, error)))
    pid = _PID.search(log)
    return _refusal(int(pid[1]) if pid else None, next(known, f"CRIU says: {error}"))
