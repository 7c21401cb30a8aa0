"""Requests to `aenv-agent changes`, which reads a machine's disks, and its answers.

A request is a time and the size of a list, each in 8 bytes, and then that list: paths, each with a
NUL after it. With no path, the answer has an entry for all that changed after the time. Each entry
is `KIND MODE SIZE TIME PATH` and a NUL, with KIND in lower case for what only came with a moved
folder. Otherwise the answer has, for each path, the size of the template's file and the size of
its first part, each in 8 bytes, and then that part.
"""

import struct
from collections.abc import Sequence

from aenv_core.model.episode import Change, ChangeType, Original
from aenv_core.model.errors import AenvError

READ_SECONDS = 120
MAX_ANSWER_BYTES = 512 << 20

_HEAD = struct.Struct("<qQ")
_TYPES: dict[str, ChangeType] = {
    "A": "added",
    "M": "modified",
    "D": "deleted",
    "T": "touched",
    "F": "entered",
}


def to_list(since_ns: int) -> bytes:
    return _HEAD.pack(since_ns, 0)


def changes_in(answer: bytes) -> list[Change]:
    """Slow for a long list, so call it in a thread."""
    entries = (each.split(" ", 4) for each in answer.decode(errors="surrogateescape").split("\0"))
    try:
        return [
            Change(path, _TYPES[kind.upper()], int(mode), int(size), int(changed), kind.islower())
            for kind, mode, size, changed, path in filter(any, entries)
        ]
    except (KeyError, ValueError):
        raise AenvError("the sandbox's list of changes is malformed") from None


def to_read_originals(paths: Sequence[str]) -> bytes:
    listed = "".join(f"{path}\0" for path in paths).encode(errors="surrogateescape")
    return _HEAD.pack(0, len(listed)) + listed


def originals_in(answer: bytes, paths: Sequence[str]) -> dict[str, Original]:
    """By path, for those that are plain files in the template."""
    found, at = {}, 0
    for path in paths:
        if len(answer) < at + _HEAD.size:
            raise AenvError("the sandbox's list of files is cut short")
        size, length = _HEAD.unpack_from(answer, at)
        at += _HEAD.size + length
        if size >= 0:
            found[path] = Original(size, answer[at - length : at])
    return found
