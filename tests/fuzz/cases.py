"""Cases, and ways to damage them. FUZZ_SCALE multiplies their number, and FUZZ_SEED varies them."""

import os
import random
from contextlib import contextmanager

SEED = os.environ.get("FUZZ_SEED", "0")
EDGES = (0, 1, 2, 0x7F, 0xFF, 0xFFFF, 1 << 18, 1 << 22, 2**31 - 1, 2**31, 2**32 - 2, 2**32 - 1)
WIDE_EDGES = (*EDGES, 2**53, 2**63 - 1, 2**63, 2**64 - 1)


def numbers(usual):
    return range(round(usual * float(os.environ.get("FUZZ_SCALE", "1"))))


def batches(usual, size):
    every = numbers(usual)
    return [every[start : start + size] for start in every[::size]]


@contextmanager
def case(number):
    """Gives the case's own generator, and names the case in a failure."""
    try:
        yield random.Random(f"{SEED}/{number}")
    except Exception as error:
        error.add_note(f"in case {number} of FUZZ_SEED={SEED}")
        raise


def damaged(chance, data, share=1.0):
    """That share of calls change the data, in one to three places."""
    if chance.random() >= share:
        return data
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, length = chance.randint(0, len(data)), chance.randint(1, 16)
        match chance.randrange(6):
            case 0:
                data[at : at + 1] = chance.randbytes(1)
            case 1:
                order = chance.choice(["little", "big"])
                data[at : at + 4] = chance.choice(EDGES).to_bytes(4, order)
            case 2:
                del data[at:]
            case 3:
                del data[at : at + length]
            case 4:
                data[at:at] = chance.randbytes(length)
            case 5:
                data[at:at] = data[at : at + length] * chance.choice([1, 2, 300])
    return bytes(data)


def pieces(chance, data):
    cuts = sorted(chance.randint(0, len(data)) for _ in range(chance.randrange(5)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
