"""Pieces of OpenAPI that the descriptions of the REST API and of envd share."""

from http import HTTPStatus

from aenv_e2b_api.openapi.schemas import Json

_ERRORS = {
    400: "The request is wrong, or names something that is not supported",
    401: "The key, token, signature or user is wrong",
    403: "The key may not do this, or the sandbox's kernel refuses",
    404: "It does not exist",
    409: "The request does not fit the current state",
    413: "The body is too large",
    415: "The body's type or encoding is not supported",
    416: "The range is beyond the file's end",
    422: "The sandbox holds something that cannot be saved",
    424: "The image's registry stays busy or out of reach",
    429: "There is no room now, on the nodes or within the key's limits",
    500: "A fault, named in the message or in the server's log",
    502: "The sandbox is paused or gone, or its port is closed",
    503: "The sandbox's agent, its node or the catalog does not answer",
    504: "The call's deadline has passed",
    507: "A disk is full",
}

TEXT = {"type": "string"}
BYTES = {"type": "string", "format": "binary"}


def content(schema: Json, media_type: str = "application/json") -> Json:
    return {"content": {media_type: {"schema": schema}}}


def success(status: int, body: Json | None = None) -> Json:
    return {str(status): {"description": HTTPStatus(status).phrase} | (body or {})}


def errors(*statuses: int) -> Json:
    return {str(status): {"$ref": f"#/components/responses/{status}"} for status in statuses}


def error_responses(schema: Json) -> Json:
    return {str(status): {"description": why} | content(schema) for status, why in _ERRORS.items()}


def header(name: str, description: str, *, required: bool = False, schema: Json = TEXT) -> Json:
    return {
        "name": name,
        "in": "header",
        "required": required,
        "description": description,
        "schema": schema,
    }
