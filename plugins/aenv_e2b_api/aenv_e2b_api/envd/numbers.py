"""Protobuf's unsigned integers, which JSON gives as numbers or as their digits."""

from typing import Annotated

from pydantic import BeforeValidator, Field, WithJsonSchema


def _number_or_digits(value: object) -> object:
    if isinstance(value, bool) or (isinstance(value, str) and not value.isdigit()):
        raise ValueError("expected a whole number")
    return value


def _schema(limit: int) -> WithJsonSchema:
    number = {"type": "integer", "minimum": 0, "exclusiveMaximum": limit}
    return WithJsonSchema({"anyOf": [number, {"type": "string", "pattern": "^[0-9]+$"}]})


Uint16 = Annotated[int, Field(ge=0, lt=2**16), BeforeValidator(_number_or_digits), _schema(2**16)]
Uint32 = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_number_or_digits), _schema(2**32)]
