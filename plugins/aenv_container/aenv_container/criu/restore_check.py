"""Decides whether a save needs a restore check, and prepares the files for that check.

CRIU dumps some states that it cannot restore. So unless a guest holds only plain things, its save
is restored up to the moment at which it would run. Field numbers are those of images/*.proto.
"""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from aenv_container.criu import images
from aenv_container.criu.areas import AreaTable
from aenv_container.criu.pack import pack
from aenv_container.criu.protobuf import ProtoMessage
from aenv_container.launch import AGENT_SOCKET
from aenv_container.memory_limits import host_memory

# Images that are empty unless the guest holds something of their kind.
_UNUSUAL = ("ipcns-msg-", "ipcns-sem-", "ipcns-shm-", "sk-queues", "filelocks", "pagemap-shmem-")
_FEW_PROCESSES, _LOW_DESCRIPTOR = 32, 1024
_FILE, _PIPE, _INET, _UNIX, _EVENTFD, _EPOLL, _SIGNALFD, _TERMINAL = 1, 2, 4, 5, 6, 7, 9, 11
_FILE_ENTRY, _PATH, _INET_ENTRY, _STATE, _UNIX_ENTRY, _NAME = 3, 6, 4, 6, 16, 11
_ESTABLISHED, _LISTENING = 1, 10
_PID, _PARENT, _GROUP, _SESSION = 1, 2, 3, 4
_FILE_ID, _KIND, _DESCRIPTOR = 1, 3, 4
_TASK, _TIMERS, _POSIX = 3, 7, 4


def _messages(image: Path) -> list[ProtoMessage]:
    return list(map(ProtoMessage, images.read(image))) if image.exists() else []


def _is_plain_file(file: ProtoMessage) -> bool:
    kind = file.number(1)
    if kind == _FILE:
        return not file.message(_FILE_ENTRY).string(_PATH).startswith((b"/proc", b"/sys"))
    if kind == _INET:
        return file.message(_INET_ENTRY).number(_STATE) in (_ESTABLISHED, _LISTENING)
    if kind == _UNIX:
        return file.message(_UNIX_ENTRY).string(_NAME) in (b"", f"\0{AGENT_SOCKET}".encode())
    return kind in (_PIPE, _EVENTFD, _EPOLL, _SIGNALFD, _TERMINAL)


def _are_plain_descriptors(descriptors: list[ProtoMessage]) -> bool:
    """CRIU may restore a shared epoll in a process that lacks the files in it."""
    epolls = [each.number(_FILE_ID) for each in descriptors if each.number(_KIND) == _EPOLL]
    highest = max((each.number(_DESCRIPTOR) for each in descriptors), default=0)
    return highest < _LOW_DESCRIPTOR and len(set(epolls)) == len(epolls)


def _is_plain_family(processes: list[ProtoMessage], *, has_terminal: bool) -> bool:
    """Whether each group and session has its leader, apart from a command's background jobs."""
    groups = {process.number(_PID): process.number(_GROUP) for process in processes}
    sessions = {process.number(_PID): process.number(_SESSION) for process in processes}
    for process in processes:
        pid, parent = process.number(_PID), process.number(_PARENT)
        group, session = groups[pid], sessions[pid]
        is_left = session not in sessions and group == session and not has_terminal
        is_inherited = session in (pid, sessions.get(parent))
        is_led = groups.get(group) == group and session in sessions
        if not ((is_led and is_inherited) or (is_left and (is_inherited or parent == 1))):
            return False
    return True


def _is_plain(folder: Path, sizes: Mapping[str, int]) -> bool:
    processes = _messages(folder / "pstree.img")
    if (
        len(processes) > _FEW_PROCESSES
        or any(
            name.startswith(_UNUSUAL) and size > images.MAGIC_SIZE for name, size in sizes.items()
        )
        or len(_messages(folder / "remap-fpath.img")) > 1  # the agent runs from a deleted file
    ):
        return False
    files = _messages(folder / "files.img")
    cores = (_messages(folder / f"core-{each.number(_PID)}.img")[0] for each in processes)
    tables = [_messages(folder / name) for name in sizes if name.startswith("fdinfo-")]
    return (
        all(map(_is_plain_file, files))
        and _is_plain_family(processes, has_terminal=any(f.number(1) == _TERMINAL for f in files))
        and not any(core.message(_TASK).message(_TIMERS).string(_POSIX) for core in cores)
        and _are_plain_descriptors([descriptor for table in tables for descriptor in table])
    )


def check_if_needed(
    folder: Path,
    limit: int,
    check: Callable[[Mapping[str, Path]], None],
    *,
    has_tcp: bool,
    volumes: Sequence[str],
    earlier: Mapping[str, Path],
) -> None:
    """Unless the images in `folder` are plain, call `check` with files that are made from them.

    The files lack the guest's pages, unless it is in doubt whether the pages fit in the host.
    """
    sizes = {entry.name: entry.stat().st_size for entry in os.scandir(folder)}
    used = AreaTable.of_folder(folder).used()
    may_not_fit = sum((sizes | used).values()) > max(limit, host_memory()[0])
    if not may_not_fit and _is_plain(folder, sizes):
        return
    (stage := folder / "rehearsal").mkdir()
    try:
        for name in sizes:
            os.link(folder / name, stage / name)
        if not may_not_fit:
            images.drop_pages(stage)
        names = pack(stage, has_tcp=has_tcp, volumes=volumes, earlier=earlier)
        check({name: earlier.get(name, stage / name) for name in names})
    finally:
        shutil.rmtree(stage)
