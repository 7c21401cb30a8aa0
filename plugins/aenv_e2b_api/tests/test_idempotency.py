import asyncio
import itertools

import pytest

from aenv_core.model.errors import CapacityError
from aenv_e2b_api.rest import idempotency
from aenv_e2b_api.rest.idempotency import Replies


def counter(failing=()):
    numbers = itertools.count()

    async def work():
        number = next(numbers)
        await asyncio.sleep(0)
        if number in failing:
            raise CapacityError("full")
        return number

    return work


async def test_after_a_failure_one_of_the_repeats_tries_again():
    replies, work = Replies(), counter(failing=[0])
    calls = [replies.once(("owner", "key"), b"", work) for _ in range(3)]
    first, *others = await asyncio.gather(*calls, return_exceptions=True)
    assert (type(first), others) == (CapacityError, [1, 1])


@pytest.mark.parametrize(("owner", "reply"), [("owner", 0), ("other", 1)])
async def test_a_key_is_its_owners_alone(owner, reply):
    replies, work = Replies(), counter()
    await replies.once(("owner", "key"), b"", work)
    assert await replies.once((owner, "key"), b"", work) == reply


async def test_the_oldest_keys_are_forgotten(monkeypatch):
    monkeypatch.setattr(idempotency, "_KEPT_KEYS", 2)
    replies, work = Replies(), counter()
    assert [await replies.once(("owner", key), b"", work) for key in "abcba"] == [0, 1, 2, 1, 3]
