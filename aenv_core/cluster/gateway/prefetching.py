"""Chooses the nodes that pull an image or fetch a template ahead, alike on all gateways."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

from aenv_core.cluster.gateway.placing import placement_of
from aenv_core.cluster.gateway.remote import RemoteNode
from aenv_core.cluster.gateway.resolver import TemplateResolver
from aenv_core.interfaces.platform import Templates
from aenv_core.model.errors import AenvError, ImageError, NotFoundError
from aenv_core.model.template import Prefetch
from aenv_core.templates.names import image_template_name, is_reference


def _template_of_image(name: str) -> str:
    with suppress(ImageError):
        return image_template_name(name)
    return name


def nodes_for(name: str, nodes: Iterable[RemoteNode]) -> list[RemoteNode]:
    """The nodes in this name's own order. A node that joins or leaves moves few names."""
    key = _template_of_image(name)
    return sorted(nodes, key=lambda node: hashlib.sha256(ascii((node.name, key)).encode()).digest())


async def _suited(
    resolver: TemplateResolver, owner: str, name: str, nodes: Sequence[RemoteNode]
) -> Sequence[RemoteNode]:
    for reference in filter(is_reference, (name, _template_of_image(name))):
        with suppress(NotFoundError):
            found = await resolver.find(owner, reference)
            placement = placement_of(found.snapshot, [found.resources])
            return [node for node in nodes if node.report.suits(placement)] or nodes
    # The first node pulls the image, and the template is then for that node's VMM.
    return [node for node in nodes if node.traits.vmm == nodes[0].traits.vmm]


async def prefetch_on_nodes(
    resolver: TemplateResolver,
    nodes: Sequence[RemoteNode],
    owner: str,
    names: Sequence[str],
    copies: int,
) -> Sequence[Prefetch]:
    are_alike = all(
        (node.traits.vmm, node.traits.cpu) == (nodes[0].traits.vmm, nodes[0].traits.cpu)
        for node in nodes
    )
    shares = defaultdict(list)
    for name in dict.fromkeys(names):
        ranked: Sequence[RemoteNode] = nodes_for(name, nodes)
        if not are_alike:
            ranked = await _suited(resolver, owner, name, ranked)
        for node in ranked[:copies]:
            shares[node].append(name)
        await asyncio.sleep(0)  # ranking many nodes for many names must not hold up other requests

    async def ask(node: RemoteNode, share: Sequence[str]) -> Sequence[Prefetch]:
        try:
            return await node.call(Templates.prefetch, owner, share, 1)
        except AenvError as error:
            return [Prefetch(name, "failed", (node.name,), str(error)) for name in share]

    parts = defaultdict(list)
    for results in await asyncio.gather(*(ask(*share) for share in shares.items())):
        for result in results:
            parts[result.name].append(result)
    return [_joined(parts[name]) for name in names]


def _joined(parts: Sequence[Prefetch]) -> Prefetch:
    """One name's result on all its nodes."""
    worst = min(parts, key=lambda part: ("failed", "pending", "ready").index(part.state))
    nodes = tuple(sorted(node for part in parts for node in part.nodes))
    return Prefetch(worst.name, worst.state, nodes, worst.problem)
