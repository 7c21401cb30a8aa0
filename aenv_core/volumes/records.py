"""The part of `Volumes` that needs only the catalog, and so is the same on a gateway."""

import hmac
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from aenv_core.catalog import volumes as queries
from aenv_core.catalog.database import Catalog
from aenv_core.keyring import sign
from aenv_core.model.errors import InvalidRequestError, NotFoundError, UnauthenticatedError
from aenv_core.model.volume import Volume

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"{name[:80]!r} is no volume name of up to 128 letters, digits, '_', '.' and '-'"
        )


def _possible(volume: str) -> str:
    """No other text need reach the database, which cannot hold all."""
    if not _NAME.fullmatch(volume):
        raise NotFoundError(f"volume {volume[:80]!r} was not found")
    return volume


@dataclass(eq=False, repr=False)
class VolumeRecords:
    _catalog: Catalog
    _secret: bytes

    async def _note_change(self) -> None:
        await self._catalog.sync()

    async def list(self, owner: str) -> Sequence[Volume]:
        return await self._catalog.run(queries.of_owner, owner)

    async def get(self, owner: str, volume: str) -> Volume:
        return await self._catalog.run(queries.get, owner, _possible(volume))

    async def token(self, volume: Volume) -> str:
        key = await self._catalog.run(queries.key_digest, volume.owner)
        return sign(self._secret, json.dumps(["volume", volume.id, key]))

    async def authorize(self, volume_id: str, token: str) -> Volume:
        if not (volume := await self._catalog.run(queries.find, _possible(volume_id))):
            raise NotFoundError(f"volume {volume_id!r} was not found")
        if not hmac.compare_digest(token.encode(), (await self.token(volume)).encode()):
            raise UnauthenticatedError("the volume's token is missing or wrong")
        return volume

    async def set_read_only(self, owner: str, volume: str, read_only: bool) -> Volume:
        found = await self._catalog.run(queries.set_read_only, owner, _possible(volume), read_only)
        await self._note_change()
        return found

    async def accept_loss(self, owner: str, volume: str) -> Volume:
        found = await self._catalog.run(queries.accept_loss, owner, _possible(volume))
        await self._note_change()
        return found

    async def delete(self, owner: str, volume: str) -> None:
        await self._catalog.run(queries.remove, owner, _possible(volume))
        await self._note_change()
