"""`aenv-agent changes`, after random work on a real overlay, against what that overlay shows."""

import os
import shutil
import stat
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from aenv_core.guest.binary import agent_path
from aenv_core.host import changes
from tests.fuzz.cases import case, numbers

NAMES = "abcd"
LAYERS = "top", "bottom"
MOUNT = """for disk in private top bottom; do mount -o loop $disk.ext4 $disk; done
mount -t overlay -o upperdir=private/upper,workdir=private/work,lowerdir=top:bottom,$0 overlay root
echo; read"""


def fill(folder, chance, depth, files):
    folder.mkdir()
    for name in chance.sample(NAMES, 3):
        if depth and name in "ab":
            fill(folder / name, chance, depth - 1, files)
        elif files and chance.random() < 0.4:
            (folder / name).hardlink_to(chance.choice(files))
        else:
            (folder / name).write_bytes(chance.randbytes(8))
            files.append(folder / name)


@contextmanager
def overlay(folder, chance, options):
    """Yields `folder` as a mount namespace of its own has it."""
    for name in LAYERS:
        fill(folder / name, chance, 3, [])
    for name in "private/upper", "private/work", "root":
        (folder / name).mkdir(parents=True)
    for name in ("private", *LAYERS):
        command = [
            "mke2fs",
            "-qtext4",
            "-I256",
            "-O^has_journal",
            f"-d{name}",
            f"{name}.ext4",
            "2M",
        ]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    command, pipe = ["unshare", "--mount", "bash", "-ec", MOUNT, options], subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout.readline()
        yield Path(f"/proc/{holder.pid}/cwd")


def work(root, chance):
    paths = sorted(root.rglob("*")) or [root / "a"]
    path = chance.choice(paths)
    other = chance.choice([root, *filter(Path.is_dir, paths)]) / chance.choice(NAMES + "ef")

    def replace():
        if other not in (path, *path.parents):
            shutil.rmtree(other, ignore_errors=True)
            path.rename(other)

    actions = (
        *[replace] * 3,
        *[lambda: path.write_bytes(chance.randbytes(8))] * 2,
        lambda: path.chmod(0o700),
        lambda: other.hardlink_to(path),
        lambda: shutil.rmtree(path),
        path.unlink,
        other.mkdir,
    )
    with suppress(OSError):
        chance.choice(actions)()


def tree(root):
    return {
        f"/{path.relative_to(root)}": (path.stat().st_mode, path.is_dir() or path.read_bytes())
        for path in root.rglob("*")
    }


def listed(folder, since_ns):
    command = [agent_path(), "changes", *(folder / each for each in ("private/upper", *LAYERS))]
    answer = subprocess.check_output(command, input=changes.to_list(since_ns))
    found = changes.changes_in(answer)
    assert len({each.path for each in found}) == len(found)
    return {each.path: each.type for each in found}


@pytest.mark.parametrize("number", numbers(16))
def test_each_difference_from_the_template_is_listed(tmp_path, number):
    # Only containers have `nfs_export`, which puts every changed file in the index.
    options = "index=on,redirect_dir=on,metacopy=off" + number % 2 * ",nfs_export=on"
    with case(number) as chance, overlay(tmp_path, chance, options) as folder:
        before, began = tree(folder / "root"), time.time_ns()
        time.sleep(0.02)  # files get their times from a coarser clock
        for _ in range(12):
            work(folder / "root", chance)
            now, found = tree(folder / "root"), listed(folder, began)
            for path, (mode, content) in now.items():
                if path not in before:
                    assert found.get(path) == "added", path
                elif content != before[path][1]:
                    assert found.get(path) == "modified", path
                elif mode != before[path][0]:
                    assert found.get(path) in ("touched", "modified"), path
                elif not stat.S_ISDIR(mode):
                    assert found.get(path) in (None, "touched"), path
            folders = {"/", *(path for path, (mode, _) in now.items() if stat.S_ISDIR(mode))}
            gone = {path for path in before.keys() - now.keys() if os.path.dirname(path) in folders}
            assert {path for path in found if path not in now} == gone
            assert {found[path] for path in gone} <= {"deleted"}
        time.sleep(0.02)
        assert listed(folder, time.time_ns()) == {}
