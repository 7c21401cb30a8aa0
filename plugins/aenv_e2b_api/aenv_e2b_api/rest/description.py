"""Serves the OpenAPI description."""

import json
from functools import cache
from importlib.resources import files

from aenv_e2b_api.rest.routing import Call, route


@route("GET /openapi.json", needs_key=False)
async def get_description(call: Call) -> dict[str, object]:
    """This description."""
    return _description()


@cache
def _description() -> dict[str, object]:
    return dict(json.loads(files("aenv_e2b_api").joinpath("openapi.json").read_bytes()))
