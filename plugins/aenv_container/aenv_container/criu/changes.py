"""Adds our fixes to CRIU's source before it is built.

Some add optional fields to its images, numbered from 1000. Images without them still restore, and
another build ignores them.
"""

import hashlib
from pathlib import Path

from aenv_container.criu.fixes import (
    deleted_files,
    locks,
    memory,
    owners,
    proc_files,
    queues,
    sysinfo,
    terminals,
    timers,
)
from aenv_core.model.errors import SetupError

_SUBJECTS = (locks, terminals, deleted_files, memory, owners, proc_files, queues, timers, sysinfo)
INSERTIONS = tuple(insertion for subject in _SUBJECTS for insertion in subject.INSERTIONS)


def digest() -> str:
    return hashlib.sha256(repr(INSERTIONS).encode()).hexdigest()[:12]


def apply(tree: Path) -> None:
    for insertion in INSERTIONS:
        path = tree / "criu" / insertion.file
        source = path.read_text() if path.is_file() else ""
        if source.count(insertion.before) != 1:
            raise SetupError(f"aenv's fixes do not fit {insertion.file} of this release of CRIU")
        path.write_text(source.replace(insertion.before, f"{insertion.code}\n{insertion.before}"))
