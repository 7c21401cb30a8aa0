"""Builds the OpenAPI description: the REST routes here, and the rest from `sandbox_paths`."""

import inspect
from collections import defaultdict
from functools import cache
from importlib.metadata import version

from starlette.routing import compile_path

from aenv_e2b_api.errors import Error
from aenv_e2b_api.openapi.parts import (
    BYTES,
    TEXT,
    content,
    error_responses,
    errors,
    header,
    success,
)
from aenv_e2b_api.openapi.sandbox_paths import sandbox_paths
from aenv_e2b_api.openapi.schemas import Json, Schemas
from aenv_e2b_api.rest.listing import SandboxQuery
from aenv_e2b_api.rest.routing import ApiRoute, all_routes

_ABOUT = (
    "E2B's REST API, AgentENV's additions to it, and aenv's own routes. A request that names a "
    "sandbox in a header or in its host goes to that sandbox instead: to envd, or to a port. "
    "In a body, null means absent, and fields also go by their snake_case names."
)
_ANY_ROUTE = (400, 401, 403, 404, 500, 503)
_REPEATABLE = ("/sandboxes", "/sandboxes-cold", "/fork", "/snapshots", "/v3/templates")


@cache
def document() -> Json:
    """Takes about 0.3 s of CPU, so the server makes it only at the first request for it."""
    schemas = Schemas()
    paths: dict[str, Json] = defaultdict(dict)
    for route in all_routes():
        paths[route.path][route.method.lower()] = _operation(route, schemas)
    paths |= sandbox_paths(schemas)
    responses = error_responses(schemas.of(Error))
    return {
        "openapi": "3.1.0",
        "info": {"title": "aenv", "version": version("aenv-e2b-api"), "description": _ABOUT},
        "security": [{"apiKey": []}],
        "paths": dict(sorted(paths.items())),
        "components": {
            "securitySchemes": {
                "apiKey": {"type": "apiKey", "in": "header", "name": "X-API-Key"},
                "accessToken": {"type": "apiKey", "in": "header", "name": "X-Access-Token"},
                "volumeToken": {"type": "http", "scheme": "bearer"},
            },
            "responses": responses,
            "schemas": dict(sorted(schemas.named.items())),
        },
    }


def _operation(route: ApiRoute, schemas: Schemas) -> Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": TEXT | {"minLength": 1}}
        for name in compile_path(route.path)[2]
    ]
    parameters += schemas.parameters(route.query)
    if route.method == "POST" and route.path.endswith(_REPEATABLE):
        parameters.append(header("Idempotency-Key", "A repeat with this key gets the first reply."))
    reply = content(schemas.of(route.reply)) if route.reply else {}
    is_content = route.path.startswith("/volumecontent/")
    if route.method == "GET" and not route.reply:
        reply = content(BYTES, "application/octet-stream" if is_content else "application/x-tar")
    if "next_token" in route.query.model_fields:
        next_page = {"description": "Absent on the last page.", "schema": TEXT}
        reply["headers"] = {"X-Next-Token": next_page}
    if issubclass(route.query, SandboxQuery):
        about = "How many on all pages are running. Absent if only paused ones are asked for."
        reply["headers"]["X-Total-Running"] = {"description": about, "schema": {"type": "integer"}}
    responses: Json = {}
    for status in route.statuses:
        responses |= success(status, reply)
    changing = () if route.method == "GET" and not is_content else (409, 413, 422, 429, 507)
    pulling = (424,) if route.path.endswith("/pull") else ()
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": inspect.getdoc(route.handler),
        "tags": [route.handler.__module__.rpartition(".")[2]],
        "parameters": parameters,
        "responses": responses | errors(*sorted((*_ANY_ROUTE, *changing, *pulling))),
    }
    if route.body:
        is_required = any(field.is_required() for field in route.body.model_fields.values())
        is_required |= route.method == "PUT"
        operation["requestBody"] = {"required": is_required} | content(schemas.of(route.body))
    if not route.needs_key:
        operation["security"] = [{"volumeToken": []}] if is_content else []
    if route.method == "PUT" and not route.body:
        operation["requestBody"] = content(BYTES, "application/octet-stream")
    return operation
