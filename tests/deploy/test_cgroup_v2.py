"""The image's handling of cgroup v2, in the emulated lab if this host has v1."""

import subprocess
from pathlib import Path

import pytest

from aenv_core.settings.schema import Settings
from tests.deploy.containers import IS_CGROUP_V2
from tests.lab.vm import emulator
from tests.support.server import AENV


@pytest.mark.timeout(1800)
def test_a_sandbox_is_saved_and_restored_inside_a_containers_cgroup():
    script = Path(__file__).with_name("in_cgroup_v2.sh")
    command = [str(word) for word in (script, AENV, Settings().cache_path / "criu")]
    assert ([subprocess.call(command)] if IS_CGROUP_V2 else emulator.run([command])) == [0]
