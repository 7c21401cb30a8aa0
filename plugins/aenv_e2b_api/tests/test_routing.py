from unittest.mock import AsyncMock

import httpx
import pytest

from aenv_core.model.errors import NotFoundError
from aenv_e2b_api.addressing import Addressing
from aenv_e2b_api.rest.app import RestApi
from aenv_e2b_api.rest.routing import ApiState


async def request(platform, method, path):
    transport = httpx.ASGITransport(RestApi(ApiState(platform, Addressing([]), 1024)))
    async with httpx.AsyncClient(transport=transport, base_url="http://aenv") as client:
        return await client.request(method, path, headers={"x-api-key": "key"})


@pytest.mark.parametrize(
    ("method", "path", "status", "allowed"),
    [
        ("GET", "/sandboxes/", 501, None),
        ("GET", "/teams", 501, None),
        ("HEAD", "/sandboxes", 405, "POST, GET"),
        ("PUT", "/sandboxes/id", 405, "GET, DELETE"),
        ("DELETE", "/sandboxes/metrics", 405, "GET"),
    ],
)
async def test_what_has_no_route_is_neither_redirected_nor_missing(method, path, status, allowed):
    reply = await request(AsyncMock(), method, path)
    assert (reply.status_code, reply.headers.get("allow")) == (status, allowed)


async def test_an_encoded_slash_stays_in_its_parameter_and_is_decoded_once():
    platform = AsyncMock()
    platform.templates.delete.side_effect = NotFoundError("no such template")
    reply = await request(platform, "DELETE", "/templates/a%2Fb%252F")
    assert reply.json() == {"code": 404, "message": "no such template"}
    assert platform.templates.delete.call_args.args[1] == "a/b%2F"
