"""Corrects what CRIU has dumped of a guest's clocks and seccomp filters.

Each of these images is a header and one message. Field numbers are those of images/*.proto.
"""

import struct
from pathlib import Path

from aenv_container import clocks
from aenv_container.criu.protobuf import Message, decode, encode
from aenv_container.seccomp import SYSINFO_FILTER
from aenv_core.host.cgroups import Cgroup

_HEADER = struct.Struct("=8sI")  # the kind of image, and the size of the message
_FILTERS, _CODE, _NEXT = 1, 1, 2


def retouch(folder: Path, cgroup: Cgroup, pid: int) -> None:
    for image in folder.glob("timens-*.img"):  # none, if the kernel has no time namespaces
        times = (encode(enumerate(divmod(ns, 10**9), 1)) for ns in clocks.at_freeze(cgroup, pid))
        _replace(image, encode(enumerate(times, 1)))
    _drop_sysinfo_filter(folder / "seccomp.img")


def _drop_sysinfo_filter(image: Path) -> None:
    """CRIU would restore it with no listener, and sysinfo would fail. A restore loads it anew.

    It is each thread's oldest filter, and names the next one, which here takes its place.
    """
    fields = decode(image.read_bytes()[_HEADER.size :])
    filters = [each for _, each in fields if isinstance(each, bytes)]
    for at, each in enumerate(map(Message, filters)):
        if each.string(_CODE) == SYSINFO_FILTER:
            filters[at] = filters[each.number(_NEXT)]
    _replace(image, b"".join(encode([(_FILTERS, each)]) for each in filters))


def _replace(image: Path, message: bytes) -> None:
    kind, _ = _HEADER.unpack_from(image.read_bytes())
    image.write_bytes(_HEADER.pack(kind, len(message)) + message)
