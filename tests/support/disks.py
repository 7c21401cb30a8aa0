"""Small file systems of a test's own, so that filling one harms nothing else."""

import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def small_filesystem(size_mb, *mkfs):
    with tempfile.TemporaryDirectory(prefix="aenv-test-", dir="/var/tmp") as folder:
        image, point = Path(folder, "image"), Path(folder, "disk")
        point.mkdir()
        with image.open("wb") as file:
            file.truncate(size_mb << 20)
        subprocess.run([*mkfs, "-q", image], check=True)
        subprocess.run(["mount", "-o", "loop", image, point], check=True)
        try:
            yield point.resolve()
        finally:
            subprocess.run(["umount", "--lazy", point], check=True)
