"""API keys: who a key stands for, their management, and signatures that stand in for one."""

import asyncio
import hashlib
import hmac
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict

from aenv_core.catalog import api_keys as queries
from aenv_core.catalog.database import Catalog
from aenv_core.host.shared import ChangeCount
from aenv_core.host.tasks import Tasks
from aenv_core.ids import new_api_key
from aenv_core.model.errors import (
    AenvError,
    InvalidRequestError,
    PermissionDeniedError,
    UnauthenticatedError,
)
from aenv_core.model.keys import ADMIN, ApiKey, Limits
from aenv_core.model.worker import ALONE, Worker

_KEY_PATTERN = re.compile(r"e2b_[0-9a-f]{40}")
_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_.-]{0,62}")
_FRESH_SECONDS = 1
_MAX_LIMIT = 2**31 - 1


def sign(secret: bytes, message: str) -> str:
    return hmac.new(secret, message.encode(errors="replace"), hashlib.sha256).hexdigest()


def _digest(secret: str) -> str:
    """A secret has 160 random bits, so it needs no salt and no slow hash."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _changeable(name: str) -> str:
    if name == ADMIN:
        raise InvalidRequestError(f"{ADMIN!r} is the server's own key: the setting api_key is it")
    return name


def _checked(limits: Limits) -> Limits:
    for name, limit in asdict(limits).items():
        if limit is not None and not 0 <= limit <= _MAX_LIMIT:
            raise InvalidRequestError(f"the limit on {name} must be from 0 to {_MAX_LIMIT}")
    return limits


class Keyring:
    """Checks and manages API keys. A copy of the table keeps them valid if the catalog is away."""

    def __init__(self, catalog: Catalog, own_key: str, worker: Worker = ALONE) -> None:
        self._catalog = catalog
        self._own = _digest(own_key)
        self._valid: dict[str, tuple[str, bool]] = {}
        self._read_at = float("-inf")
        """When the query began that filled `_valid`."""
        self._reading: asyncio.Task[None] | None = None
        self._waits_until = 0.0
        self._tasks = Tasks()
        self._changes, self._known_changes = ChangeCount(worker, "keys"), 0

    async def aclose(self) -> None:
        await self._tasks.aclose()

    async def authenticate(self, api_key: str) -> str:
        digest, now = _digest(api_key), time.monotonic()
        if hmac.compare_digest(digest, self._own):
            return ADMIN
        if _KEY_PATTERN.fullmatch(api_key):
            if digest not in self._valid:
                await self._read_since(now)  # another gateway may have just made the key
            elif self._changes.read() != self._known_changes:  # by another worker
                with suppress(AenvError):
                    await self._read_since(now)
            elif now - self._read_at > _FRESH_SECONDS:
                await self._refresh()
        if digest not in self._valid:
            raise UnauthenticatedError("the API key is wrong")
        return self._valid[digest][0]

    async def _refresh(self) -> None:
        """Read the table again. If the query hangs, callers wait only in its first second."""
        reading = self._begin_reading()
        await asyncio.wait([reading], timeout=max(0, self._waits_until - time.monotonic()))

    async def _read_since(self, earliest: float) -> None:
        while self._read_at < earliest:
            await asyncio.shield(self._begin_reading())

    def _begin_reading(self) -> asyncio.Task[None]:
        async def read() -> None:
            began, changes = time.monotonic(), self._changes.read()
            self._valid = await self._catalog.run(queries.valid)
            self._read_at, self._known_changes = began, changes

        if not self._reading or self._reading.done():
            self._reading = self._tasks.keep(read())
            self._reading.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._waits_until = time.monotonic() + _FRESH_SECONDS
        return self._reading

    def _is_admin(self, owner: str) -> bool:
        return owner == ADMIN or (owner, True) in self._valid.values()

    def require_admin(self, owner: str) -> None:
        if not self._is_admin(owner):
            raise PermissionDeniedError(f"this needs an admin key, and {owner!r} is none")

    async def list(self, owner: str) -> Sequence[ApiKey]:
        if self._is_admin(owner):
            return await self._catalog.run(queries.every)
        return [await self._catalog.run(queries.get, owner)]

    async def create(
        self, owner: str, name: str, limits: Limits, *, is_admin: bool = False
    ) -> tuple[ApiKey, str]:
        self.require_admin(owner)
        if not _NAME_PATTERN.fullmatch(_changeable(name)):
            raise InvalidRequestError(
                f"{name[:80]!r} cannot name a key: use up to 63 of a-z, 0-9 and _ . -"
            )
        secret = new_api_key()
        row = name, _digest(secret), _checked(limits), is_admin
        return await self._apply_now(await self._catalog.run(queries.add, *row)), secret

    async def set_limits(self, owner: str, name: str, limits: Limits) -> ApiKey:
        self.require_admin(owner)
        key = await self._catalog.run(queries.set_limits, _changeable(name), _checked(limits))
        return await self._apply_now(key)

    async def revoke(self, owner: str, name: str) -> ApiKey:
        self.require_admin(owner)
        return await self._apply_now(await self._catalog.run(queries.revoke, _changeable(name)))

    async def rotate(self, owner: str, name: str) -> tuple[ApiKey, str]:
        self.require_admin(owner)
        secret = new_api_key()
        key = await self._catalog.run(queries.rotate, _changeable(name), _digest(secret))
        return await self._apply_now(key), secret

    async def _apply_now(self, key: ApiKey) -> ApiKey:
        self._changes.add()
        await self._catalog.sync()
        with suppress(AenvError):  # a new key's secret must reach the caller regardless
            await self._read_since(time.monotonic())
        return key
