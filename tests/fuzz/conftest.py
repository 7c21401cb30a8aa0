import tracemalloc
from collections import Counter

import pytest
import uvloop


def pytest_asyncio_loop_factories():
    """The server's loop."""
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture
def outcomes(request):
    """What became of the cases. `pytest -rP` shows it."""
    counts = Counter()
    yield counts
    print(request.node.name, dict(counts.most_common()))


@pytest.fixture
def peak_mib():
    """Gives the most that Python has held at once since the test began."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1] / (1 << 20)
    tracemalloc.stop()
