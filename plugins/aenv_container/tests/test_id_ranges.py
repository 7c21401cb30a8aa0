from itertools import pairwise
from types import SimpleNamespace

from aenv_container.launch import id_map

SLOTS = 20480
SUBUID_END, MICROVMS = 600_100_000, (0x3F00_0000, 0x4000_0000)


def ranges(index):
    spec = SimpleNamespace(network=SimpleNamespace(index=index))
    return [(first, first + count) for _, first, count in id_map(spec)]


def test_no_two_slots_share_their_own_ids_and_released_slots_keep_theirs():
    taken = [(0, SUBUID_END), MICROVMS, ranges(0)[1], *(ranges(each)[0] for each in range(SLOTS))]
    assert all(one[1] <= following[0] for one, following in pairwise(sorted(taken)))
    assert [ranges(each)[0][0] for each in (2, 16382)] == [0x4002_0000, 0x7FFE_0000]
