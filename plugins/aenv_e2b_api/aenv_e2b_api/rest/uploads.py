"""The archives of COPY steps. The SDK uploads them without its key, so the URL is signed."""

import hmac
import json
import time
from urllib.parse import quote, urlencode

from aenv_core.interfaces.platform import Platform
from aenv_core.model.errors import UnauthenticatedError
from aenv_e2b_api.exchange import Exchange

_URL_LIFETIME_SECONDS = 3600


class UploadRoutes:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform

    async def look_up(self, exchange: Exchange, owner: str, template: str, digest: str) -> None:
        template_id = (await self._platform.templates.get(owner, template)).id
        present = await self._platform.templates.has_upload(owner, digest)
        expires = str(int(time.time()) + _URL_LIFETIME_SECONDS)
        signature = self._sign(owner, digest, expires)
        query = urlencode({"owner": owner, "expires": expires, "signature": signature})
        path = f"/templates/{template_id}/files/{quote(digest, safe='')}"
        # Safe to trust from anyone: it changes only the URL that the sender gets back.
        behind_tls = exchange.header(b"x-forwarded-proto") == "https"
        scheme = "https" if behind_tls else exchange.scope["scheme"]
        # Also when it is present: a forced upload needs the URL.
        url = f"{scheme}://{exchange.host}{path}?{query}"
        await exchange.reply(201, {"present": present, "url": url})

    async def put(self, exchange: Exchange, digest: str) -> None:
        query = exchange.query("owner", "expires", "signature")
        owner, expires = query.get("owner", ""), query.get("expires", "")
        expected = self._sign(owner, digest, expires)
        if not hmac.compare_digest(query.get("signature", "").encode(), expected.encode()):
            raise UnauthenticatedError("the upload URL's signature is wrong")
        if int(expires) < time.time():
            raise UnauthenticatedError("the upload URL has expired")
        await self._platform.templates.put_upload(owner, digest, exchange.chunks())
        await exchange.reply_empty(200)

    def _sign(self, owner: str, digest: str, expires: str) -> str:
        return self._platform.sign(json.dumps(["e2b upload", owner, digest, expires]))
