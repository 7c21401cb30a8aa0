"""The templates that ship with aenv. Each exists for a key only once that key has added it."""

from aenv_core.model.errors import NotFoundError

_SHIPPED = ("code-interpreter-v1",)


def missing_template(name: str) -> NotFoundError:
    cure = f": run `aenv template add {name}` once, with this API key" if name in _SHIPPED else ""
    return NotFoundError(f"template {name!r} was not found{cure}")
