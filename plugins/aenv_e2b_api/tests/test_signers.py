"""The search for the sandbox of a signed URL that names none."""

import asyncio
import time

import pytest
from e2b.sandbox.signature import get_signature

from aenv_core.model.errors import CapacityError, UnauthenticatedError
from aenv_e2b_api.envd import signers
from aenv_e2b_api.envd.signatures import Signature


class Tokens:
    """Ten batches of ten sandboxes."""

    def __init__(self):
        self.tokens = {f"box{number}": f"token{number}" for number in range(100)}
        self.batches_read = 0

    async def access_token_batches(self):
        pairs = list(self.tokens.items())
        for start in range(0, len(pairs), 10):
            self.batches_read += 1
            yield dict(pairs[start : start + 10])

    async def access_token(self, sandbox_id):
        return self.tokens.get(sandbox_id)


def signed(token, path="/a", seconds=None):
    made = get_signature(path, "read", None, token, seconds)
    expiry = {"signature_expiration": str(made["expiration"])} if seconds else {}
    return Signature({"path": path, "signature": made["signature"], **expiry}, "GET")


@pytest.fixture
def catalog():
    return Tokens()


@pytest.fixture
def find(catalog):
    return signers.Signers(catalog).find


async def test_a_search_stops_at_the_signer_and_is_not_repeated(catalog, find):
    assert await find(signed("token25")) == "box25"
    assert await find(signed("token25", "/another", 600)) == "box25"
    assert catalog.batches_read == 3
    del catalog.tokens["box25"]
    with pytest.raises(UnauthenticatedError, match="has ended"):
        await find(signed("token25"))


async def test_only_the_last_signers_are_remembered(catalog, find, monkeypatch):
    monkeypatch.setattr(signers, "_RECENT_SIGNERS", 2)
    for number, batches_read in (1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4):
        assert await find(signed(f"token{number}")) == f"box{number}"
        assert catalog.batches_read == batches_read


async def test_waiting_requests_share_a_search_and_their_number_is_bounded(
    catalog, find, monkeypatch
):
    monkeypatch.setattr(signers, "_MAX_WAITING", 20)
    asking = (find(signed(token)) for token in ["wrong"] * 19 + ["token99", "token98"])
    *wrong, right, refused = await asyncio.gather(*asking, return_exceptions=True)
    assert {type(each) for each in wrong} == {UnauthenticatedError}
    assert (right, type(refused), catalog.batches_read) == ("box99", CapacityError, 10)
    assert await find(signed("token98")) == "box98"


async def test_a_caller_that_leaves_fails_no_other(catalog, find):
    leaving, staying = (asyncio.create_task(find(signed(f"token{n}"))) for n in (98, 99))
    while not catalog.batches_read:
        await asyncio.sleep(0)
    leaving.cancel()
    assert await staying == "box99"


async def test_only_a_search_in_vain_is_followed_by_a_rest(catalog, monkeypatch):
    monkeypatch.setattr(signers, "_REST_PER_WASTED_SECOND", 1e12)
    monkeypatch.setattr(signers, "_MAX_REST_SECONDS", 3600)
    find = signers.Signers(catalog).find
    assert [await find(signed(f"token{n}")) for n in (1, 2)] == ["box1", "box2"]
    with pytest.raises(UnauthenticatedError):
        await find(signed("wrong"))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(find(signed("token3")), 0.05)
    assert await find(signed("token1")) == "box1"
    assert catalog.batches_read == 12


@pytest.mark.parametrize(
    "query",
    [
        {"signature": "wrong"},
        {"signature": "v1_" + "é" * 43},
        {"signature": "v1_" + "A" * 43, "signature_expiration": str(int(time.time()) - 5)},
    ],
)
def test_what_no_token_could_have_signed_needs_no_search(query):
    with pytest.raises(UnauthenticatedError):
        Signature(query, "GET")
