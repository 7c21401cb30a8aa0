import pytest

from tests.support.readings import check_readings


@pytest.mark.asyncio(loop_scope="module")
async def test_a_machine_reports_its_peak_and_what_a_freeze_holds(rig):
    await check_readings(rig, await rig.spec(await rig.template("true")))
