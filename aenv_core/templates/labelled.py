"""Decides whether a name stands for a template or for an image. Nodes and gateways share this."""

from collections.abc import Awaitable, Callable

from aenv_core.catalog import pulls as queries
from aenv_core.catalog.database import Catalog
from aenv_core.images.reference import parse_reference
from aenv_core.model.errors import ImageError, NotFoundError
from aenv_core.model.template import BASE_TEMPLATE, Pull, PullRequest
from aenv_core.templates.names import is_reference


async def names_template(catalog: Catalog, owner: str, name: str) -> bool:
    """A template that lacks the name's tag does not count: `ubuntu:24.04` is then the image."""
    template, _, tag = name.partition(":")
    if name == BASE_TEMPLATE:
        return True
    return is_reference(name) and await catalog.run(
        queries.has_template, owner, template, tag or None
    )


async def find_or_pull(
    catalog: Catalog,
    pull: Callable[[str, PullRequest, float | None], Awaitable[Pull]],
    owner: str,
    name: str,
) -> str:
    if await names_template(catalog, owner, name):
        return name
    try:
        parse_reference(name)
    except ImageError as error:
        raise NotFoundError(f"such a template does not exist, and {error}") from error
    return (await pull(owner, PullRequest(name, follows_tag=True), None)).template
