import asyncio
from functools import partial

import pytest

from aenv_core.host import rate_limits
from aenv_core.host.rate_limits import RateLimiter, naming_wait
from aenv_core.model.errors import ImageError

REFUSAL = "cannot get the image a: registry.test answered 429: slow down"


async def test_after_a_refusal_one_tries_alone_and_then_more(monkeypatch):
    monkeypatch.setattr(rate_limits, "_FIRST_PAUSE_SECONDS", 0.01)
    limiter, running, beside = RateLimiter(), set(), []

    async def work(number):
        running.add(number)
        beside.append(len(running))
        is_refused = len(beside) <= 9
        await asyncio.sleep(0.01)
        running.remove(number)
        if is_refused:
            raise ImageError(REFUSAL)
        return number

    runs = (limiter.run(partial(work, number), 600, lambda _: None) for number in range(8))
    assert await asyncio.gather(*runs) == list(range(8))
    assert beside[:10] == [1, 2, 3, 4, 5, 6, 7, 8, 1, 1]
    assert max(beside[10:]) > 1
    assert limiter.refusal is None


@pytest.mark.parametrize("message", ["it was not found (404)", naming_wait(REFUSAL, 1000)])
async def test_another_error_or_a_wait_beyond_the_patience_is_raised_at_once(message):
    tries = []

    async def work():
        tries.append(1)
        raise ImageError(message)

    with pytest.raises(ImageError):
        await RateLimiter().run(work, 600, pytest.fail)
    assert tries == [1]
