"""A sandbox that was a blank cannot be told from one that booted with its template."""

import pytest

from aenv_core.testing.vmm_rig import run

pytestmark = pytest.mark.asyncio(loop_scope="module")

_SURROUNDINGS = r"""
ls /proc/1/fd /proc/self/fd | wc -l
awk '{ print $5, $6 }' /proc/self/mountinfo | sort
grep -E '^(Cap|Seccomp|NoNewPrivs|Umask)' /proc/self/status
stat -c '%n %a %u %g' / /proc /sys /dev /tmp /root /opt/from-template
ls -A / /dev; hostname; nproc; cat /proc/self/limits
"""


async def test_it_has_the_same_descriptors_mounts_and_powers(rig):
    template = await rig.template("echo built > /opt/from-template")
    booted = await rig.start(await rig.spec(template))
    blank = await rig.start_blank(await rig.spec(template))
    await blank.give_disks(rig.image, template)
    assert await run(blank, _SURROUNDINGS) == await run(booted, _SURROUNDINGS)
