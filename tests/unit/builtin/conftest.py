import subprocess

import pytest

from tests.support.envd import wait_until


@pytest.fixture
def small_disk(tmp_path):
    """A file system of 1 MiB."""
    path = tmp_path / "small"
    path.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", path], check=True)
    yield path
    # A write in a thread can outlive the call that failed, by a moment. A leak still fails here.
    wait_until(lambda: subprocess.run(["umount", path], check=False).returncode == 0)
