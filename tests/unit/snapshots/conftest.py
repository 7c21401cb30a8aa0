import random

import pytest

from tests.unit.snapshots.depot import open_depot


@pytest.fixture
async def depot(tmp_path):
    async with open_depot(tmp_path) as depot:
        yield depot


@pytest.fixture
def randomness():
    return random.Random(1)
