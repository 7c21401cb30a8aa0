"""Serves the OpenAPI description."""

import asyncio
from functools import cache

from aenv_e2b_api.rest.routing import Call, route


@route("GET /openapi.json", needs_key=False)
async def get_description(call: Call) -> dict[str, object]:
    """This description."""
    return await asyncio.to_thread(_document)


@cache
def _document() -> dict[str, object]:
    from aenv_e2b_api.openapi.document import document  # which imports every route

    return document()
