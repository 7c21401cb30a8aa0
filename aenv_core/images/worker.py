"""The process that unpacks layers, chrooted so that no path or link leads out of the image.

    python -m aenv_core.images.worker ROOT BLOBS MAX_BYTES MAX_ENTRIES

The worker reads a line per layer (its digest and diff id), and answers each with a `WorkerReply`.
"""

import errno
import json
import os
import resource
import sys
from typing import Literal, TypedDict

from aenv_core.images.changeset import Changeset
from aenv_core.images.digests import short
from aenv_core.images.failures import one_line
from aenv_core.images.tarstream import DAMAGE, TarStream
from aenv_core.model.errors import CorruptDataError, ImageError

MAX_MEMORY_BYTES = 4 << 30


class WorkerReply(TypedDict):
    outcome: Literal["unpacked", "corrupt", "disk full", "failed"]
    message: str


class Unpacker:
    def __init__(self, blobs: int, max_bytes: int, max_entries: int) -> None:
        self._blobs = blobs
        self._bytes_left = max_bytes
        self._entries_left = max_entries

    def unpack(self, digest: str, diff_id: str) -> WorkerReply:
        subject = f"layer {short(digest)}"
        try:
            return WorkerReply(outcome="unpacked", message=self._apply(digest, diff_id, subject))
        except CorruptDataError as error:
            return WorkerReply(outcome="corrupt", message=str(error))
        except DAMAGE as error:
            return WorkerReply(
                outcome="corrupt", message=f"{subject} is corrupt: {one_line(error)}"
            )
        except Exception as error:  # A traceback would read source files from inside the image.
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                return WorkerReply(outcome="disk full", message="")
            cause = str(error) if isinstance(error, ImageError) else one_line(repr(error))
            return WorkerReply(outcome="failed", message=f"cannot unpack {subject}: {cause}")

    def _apply(self, digest: str, diff_id: str, subject: str) -> str:
        with open(os.open(digest, os.O_RDONLY, dir_fd=self._blobs), "rb") as file:
            stream = TarStream(file, diff_id, self._bytes_left)
            changeset = Changeset(stream, self._entries_left)
            changeset.apply()
            stream.verify(f"the content of {subject}")
        self._bytes_left -= stream.size
        self._entries_left = changeset.entries_left
        if dropped := one_line(", ".join(sorted(changeset.dropped_xattrs))):
            return f"Unpacked {subject}, without its attributes {dropped}"
        return f"Unpacked {subject}"


def _confine(root: str) -> None:
    if resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    os.chroot(root)
    os.chdir("/")
    # From here on, an import would run the image's code as the host's root.
    sys.meta_path.clear()
    sys.path.clear()


def main(root: str, blobs: str, max_bytes: str, max_entries: str) -> None:
    unpacker = Unpacker(
        os.open(blobs, os.O_RDONLY | os.O_DIRECTORY), int(max_bytes), int(max_entries)
    )
    _confine(root)
    try:
        for line in sys.stdin:
            print(json.dumps(unpacker.unpack(*line.split())), flush=True)
    finally:
        os._exit(0)  # Exit handlers, too, would take the image for the host.


if __name__ == "__main__":
    main(*sys.argv[1:])
