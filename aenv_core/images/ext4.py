"""Packs a folder into a sparse ext4 file, without mounting anything."""

import asyncio
import os
import stat
from pathlib import Path

from aenv_core.host.files import data_ranges
from aenv_core.host.tasks import to_completion
from aenv_core.images.failures import disk_full
from aenv_core.images.programs import ProgramResult, run_program

BLOCK = 4096
INODE = 256
# Named in full, so that the host's mke2fs.conf adds nothing that a guest's kernel may lack.
FEATURES = (
    "none,dir_index,dir_nlink,ext_attr,extent,extra_isize,filetype,flex_bg,huge_file,large_file,"
    "sparse_super,uninit_bg"
)
ACTION = "write the image's disk"
_SET_ASIDE = ".wh.lost+found"  # no unpacked file has a whiteout's name


async def write_ext4(
    root: Path, destination: Path, *, spare_bytes: int = 0, spare_inodes: int = 0
) -> None:
    blocks, inodes = await to_completion(asyncio.to_thread(_measure, root))
    # Unused blocks are holes, so a generous margin costs nothing.
    blocks, inodes = blocks + spare_bytes // BLOCK, inodes + spare_inodes + 1024
    blocks = (blocks + inodes * INODE // BLOCK) * 11 // 10 + 4096
    await to_completion(asyncio.to_thread(_create, destination, blocks * BLOCK))
    fixes = _root_fixes(root)
    packed = await run_program(
        *("mke2fs", "-q", "-F", "-t", "ext4", "-T", "default", "-O", FEATURES, "-m", "0"),
        *("-b", str(BLOCK), "-I", str(INODE), "-N", str(inodes), "-U", "random"),
        *("-E", "lazy_itable_init=1", "-d", root, "--", destination),
    )
    _check(packed, destination)
    fixed = await run_program("debugfs", "-w", "-f", "-", "--", destination, stdin=fixes)
    # debugfs exits with 0 whatever happens. Its stderr should have only its version.
    complaints = fixed.errors.partition("\n")[2].strip()
    _check(ProgramResult(fixed.status or bool(complaints), "", fixed.errors), destination)


def _check(result: ProgramResult, destination: Path) -> None:
    # e2fsprogs reports a full disk in many ways, most of which don't name it.
    if result.status and os.statvfs(destination).f_bavail < 256:
        raise disk_full(ACTION)
    result.check(ACTION)


def _create(destination: Path, size: int) -> None:
    with open(destination, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.truncate(size)


def _root_fixes(root: Path) -> str:
    """Commands for debugfs: mke2fs drops the root's mode, owner and time, and adds lost+found."""
    status = root.stat()
    own = root / "lost+found"
    commands = [] if own.is_dir() and not own.is_symlink() else ["rmdir lost+found"]
    if commands and os.path.lexists(
        own
    ):  # such as a whiteout, which mke2fs would add beside its own
        own.rename(root / _SET_ASIDE)
        commands += [f"link {_SET_ASIDE} lost+found", f"unlink {_SET_ASIDE}"]
    commands += [
        f"set_inode_field / mode 0{status.st_mode:o}",
        f"set_inode_field / uid {status.st_uid}",
        f"set_inode_field / gid {status.st_gid}",
        f"set_inode_field / mtime @{int(status.st_mtime)}",
    ]
    return "\n".join(commands) + "\n"


def _measure(root: Path) -> tuple[int, int]:
    """Upper bounds for the blocks and inodes that the tree takes."""
    blocks = inodes = 0
    linked: set[int] = set()
    folders = [str(root)]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                status = entry.stat(follow_symlinks=False)
                inodes += 1
                blocks += 3  # Its name, its extended attributes, and its last or only block.
                if stat.S_ISDIR(status.st_mode):
                    folders.append(entry.path)
                elif stat.S_ISREG(status.st_mode) and status.st_ino not in linked:
                    blocks += _data_blocks(entry.path, status)
                    if status.st_nlink > 1:
                        linked.add(status.st_ino)
    return blocks, inodes


def _data_blocks(path: str, status: os.stat_result) -> int:
    if status.st_blocks * 512 >= status.st_size:
        return status.st_size // BLOCK
    with open(path, "rb") as file:
        return sum((end - start) // BLOCK + 1 for start, end in data_ranges(file.fileno()))
