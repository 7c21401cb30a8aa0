"""Encodes the model's values and errors as JSON, with their exact types.

Anything but a scalar is a pair of a type's name and its content, so the model's classes and fields
must keep their names. A field that has its default is left out. A release that adds a field can
therefore still talk to the release before.
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from datetime import datetime
from enum import Enum
from functools import cache
from typing import Any

from aenv_core.catalog.packed_errors import pack_error, unpack_error
from aenv_core.model import (
    activity,
    episode,
    errors,
    group,
    machine,
    network,
    packages,
    recipe,
    record,
    sandbox,
    template,
    traffic,
    volume,
)
from aenv_core.model.errors import AenvError, UnsupportedError

_SCALARS = frozenset({type(None), bool, int, float, str})
_SEQUENCES = {"list": list, "tuple": tuple}
_MODULES = (
    *(activity, episode, errors, group, machine, network),
    *(packages, recipe, record, sandbox, template, traffic, volume),
)
_TYPES: dict[str, Any] = {
    name: kind
    for module in _MODULES
    for name, kind in vars(module).items()
    if isinstance(kind, type) and kind.__module__ == module.__name__
}


@cache
def _defaults(kind: Any) -> list[tuple[str, object]]:
    return [
        (each.name, each.default if each.default_factory is MISSING else each.default_factory())
        for each in fields(kind)
    ]


def encode(value: Any) -> Any:
    kind: Any = type(value)
    if kind in _SCALARS:
        return value
    if kind in (list, tuple):
        return kind.__name__, [encode(item) for item in value]
    if is_dataclass(value):
        given = ((name, getattr(value, name), default) for name, default in _defaults(kind))
        return kind.__name__, {n: encode(v) for n, v, default in given if v != default}
    if isinstance(value, Mapping):
        return "dict", {key: encode(item) for key, item in value.items()}
    if isinstance(value, datetime):
        return "datetime", value.isoformat()
    if isinstance(value, Enum):
        return kind.__name__, value.value
    if isinstance(value, AenvError):
        name, message = pack_error(value)
        return name, (message, getattr(value, "sandbox_id", None))
    raise TypeError(f"a {kind.__name__} cannot be sent to another server")


def decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    name, content = value
    if name in _SEQUENCES:
        return _SEQUENCES[name](map(decode, content))
    if name == "datetime":
        return datetime.fromisoformat(content)
    try:
        if isinstance(content, dict):
            items = {key: decode(item) for key, item in content.items()}
            return items if name == "dict" else _TYPES[name](**items)
        kind = _TYPES[name]
        return unpack_error(name, *content) if issubclass(kind, AenvError) else kind(content)
    except (KeyError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"the gateway and the node differ on {name} ({error}): upgrade the older one"
        ) from error
