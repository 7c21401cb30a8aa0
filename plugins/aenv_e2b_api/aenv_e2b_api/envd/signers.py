"""Finds the sandbox of a signed URL that names none.

With `E2B_SANDBOX_URL`, the SDK's URL holds only a path, a user, an expiry and the signature. So
tokens must be tried until one fits. Anyone can ask for that, and so the work is rationed.
"""

import asyncio
import time
from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice

from aenv_core.interfaces.platform import Sandboxes
from aenv_core.model.errors import CapacityError
from aenv_e2b_api.envd.signatures import Signature, wrong_signature

_RECENT_SIGNERS = 256
_MAX_WAITING = 1024
_SEARCHES_AT_ONCE = 32
# Wrong signatures then take at most a quarter of the server's time.
_REST_PER_WASTED_SECOND = 3
_MAX_REST_SECONDS = 5


@dataclass(eq=False)
class _Search:
    signature: Signature
    signer: str | None = None


class Signers:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes
        self._recent = OrderedDict[str, str]()
        """The tokens of the last signers. They only say which sandbox to look up."""
        self._waiting: dict[_Search, None] = {}
        self._turn = asyncio.Lock()
        self._rest_until = 0.0

    async def find(self, signature: Signature) -> str:
        """Raises UnauthenticatedError, or CapacityError if too many requests wait for a search."""
        if signer := signature.signer_among(self._recent):
            self._recent.move_to_end(signer)
            if signature.is_by(await self._sandboxes.access_token(signer) or ""):
                return signer
            raise wrong_signature()
        if len(self._waiting) >= _MAX_WAITING:
            raise CapacityError("too many signed URLs that name no sandbox are waiting")
        search = _Search(signature)
        self._waiting[search] = None
        try:
            async with self._turn:
                while search in self._waiting:  # or an earlier request's turn has served it
                    await self._search_for_oldest()
        finally:
            self._waiting.pop(search, None)
        if not search.signer:
            raise wrong_signature()
        return search.signer

    async def _search_for_oldest(self) -> None:
        """Serve several requests with one reading of the tokens."""
        await asyncio.sleep(self._rest_until - time.monotonic())
        began, taken = time.monotonic(), list(islice(self._waiting, _SEARCHES_AT_ONCE))
        unsolved = taken
        async for tokens in self._sandboxes.access_token_batches():
            for search in unsolved:
                if signer := search.signature.signer_among(tokens):
                    search.signer = signer
                    self._remember(signer, tokens[signer])
                await asyncio.sleep(0)
            if not (unsolved := [search for search in unsolved if not search.signer]):
                break
        for search in taken:
            self._waiting.pop(search, None)
        now = time.monotonic()
        wasted = (now - began) * len(unsolved) / len(taken)
        self._rest_until = now + min(wasted * _REST_PER_WASTED_SECOND, _MAX_REST_SECONDS)

    def _remember(self, signer: str, token: str) -> None:
        self._recent[signer] = token
        if len(self._recent) > _RECENT_SIGNERS:
            self._recent.popitem(last=False)
