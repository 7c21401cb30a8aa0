"""Every route of the REST API."""

from aenv_e2b_api.rest import (
    activity,
    builds,
    creating,
    description,
    listing,
    pauses,
    sandboxes,
    snapshots,
    templates,
    uploads,
)
from aenv_e2b_api.rest.routing import Route

_MODULES = (
    creating,
    sandboxes,
    listing,
    pauses,
    activity,
    snapshots,
    builds,
    uploads,
    templates,
    description,
)

ROUTES = [
    value for module in _MODULES for value in vars(module).values() if isinstance(value, Route)
]
