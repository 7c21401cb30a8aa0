"""The container backend on the lab's kernel, which has only cgroup v2."""

import pytest_asyncio

from aenv_core.testing.vmm import VmmSuite
from tests.support.rig import open_rig


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_rig():
    async with open_rig() as rig:
        yield rig


class TestContainer(VmmSuite):
    generations, busy_saves = 2, 3
    # These are not about cgroups, and the `unit` suite runs them on the host.
    large = (
        "test_a_kept_disk_is_a_valid_lower_layer",
        "test_a_members_volume_is_in_its_copy",
        "test_a_traced_process_is_saved_or_named",
        "test_all_state_survives_generations_of_clones",
        "test_an_images_disks_stack_in_order",
        "test_an_outside_connection_outlasts_a_save_and_is_reset_in_a_copy",
        "test_damaged_memory_is_refused",
    )
