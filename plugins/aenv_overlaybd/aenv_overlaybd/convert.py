"""Turns a plain image into an overlaybd image, and pushes it. Related images share layers."""

import asyncio
import errno
import hashlib
import heapq
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO
from uuid import UUID, uuid4

from aenv_core.host.files import data_ranges, error_kind
from aenv_core.interfaces.images import Blob, ImageTools, UnpackingSteps
from aenv_core.model.errors import ImageError
from aenv_overlaybd.converted_layers import ConvertedLayer, ConvertedLayers, restore_disk
from aenv_overlaybd.formats import lsmt, wrapper, zfile
from aenv_overlaybd.formats.annotations import ARTIFACT_TYPE
from aenv_overlaybd.formats.zfile import Algorithm, Packing

# Compresses better and decodes faster than overlaybd's usual 4 KiB. At the format's limit of
# 64 KiB, a block that grows would not fit in overlaybd's own buffer.
BLOCK_BYTES = 32 << 10

_MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
_CONFIG_TYPE = "application/vnd.oci.image.config.v1+json"
_LAYER_TYPE = "application/vnd.oci.image.layer.v1.tar"

BlockHashes = dict[int, bytes]
"""The hash of each block of a disk that is not all zeros, by offset."""


def convert(
    tools: ImageTools,
    source: str,
    target: str | None,
    algorithm: Algorithm,
    log: Callable[[str], None],
) -> str:
    """Returns the new image's name. With no target, the image becomes a referrer of the source."""
    if target is not None:
        asyncio.run(tools.check_target(target))
    steps = asyncio.run(tools.steps(source, log))
    if target is None and steps.unpacked.manifest is None:
        raise ImageError(
            f"{source} is imported, built in or from a mirror, so it cannot be given a "
            "referrer: name a TARGET"
        )
    with tempfile.TemporaryDirectory(prefix="aenv-convert-") as folder, ExitStack() as held:
        try:
            kept = ConvertedLayers(tools.folder / "overlaybd", held)
            layers = _layers_of(steps, kept, Path(folder), algorithm, log)
        except OSError as error:
            room = f"it needs room in {tools.folder} and in $TMPDIR"
            cause = f"{error}; {room}" if error.errno == errno.ENOSPC else error
            raise error_kind(error)(f"cannot convert {source}: {cause}") from error
        config = Path(folder, "config")
        manifest = _describe([layer.blob for layer in layers], config, steps.unpacked.config)
        if target is None:
            manifest |= {"artifactType": ARTIFACT_TYPE, "subject": steps.unpacked.manifest}
        blobs = {layer.blob.digest: layer.path for layer in layers}
        blobs[manifest["config"]["digest"]] = config
        return asyncio.run(tools.push(target or source, manifest, blobs, log))


def _layers_of(
    steps: UnpackingSteps,
    kept: ConvertedLayers,
    folder: Path,
    algorithm: Algorithm,
    log: Callable[[str], None],
) -> list[ConvertedLayer]:
    """A layer for each step, with the blocks that the step changed."""
    disk, draft = folder / "disk", folder / "layer"
    layers: list[ConvertedLayer] = []
    hashes: BlockHashes = {}
    layers_on_disk = 0
    for step, step_key in enumerate(steps.keys):
        # Blocks fit only on the very layers that they were written on.
        identity = [step_key, algorithm.name, [layer.blob.digest for layer in layers]]
        key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        with kept.turn(key):
            if layer := kept.find(key):
                log(f"Reusing converted layer {step + 1} of {len(steps.keys)}")
            else:
                if layers_on_disk != step:
                    asyncio.run(restore_disk(layers, disk))
                    with disk.open("rb") as plain:
                        hashes = {offset: _hash(block) for offset, block in _writes(plain)}
                asyncio.run(steps.apply(step, disk))
                log(f"Compressing with {algorithm.name.lower()}")
                pack_disk(disk, draft, algorithm, hashes)
                layer, layers_on_disk = kept.keep(key, draft), step + 1
        layers.append(layer)
    return layers


def pack_disk(
    disk: Path, layer: Path, algorithm: Algorithm, below: BlockHashes | None = None
) -> None:
    """With `below`, packs only the blocks that differ from those, and updates `below`."""
    try:
        with disk.open("rb") as plain, layer.open("wb") as packed:
            size = disk.stat().st_size
            writes = _changes(plain, size, {} if below is None else below)
            write_layer(packed, writes, size, uuid4(), Packing(algorithm, BLOCK_BYTES))
    except OSError as error:
        cure = "set TMPDIR to a folder with room for the image's disk and its layer"
        raise error_kind(error)(f"cannot write {layer}: {error.strerror}; {cure}") from error


def write_layer(
    file: BinaryIO,
    writes: Iterable[tuple[int, bytes | int]],
    disk_size: int,
    uuid: UUID,
    packing: Packing | None,
) -> None:
    """Writes a tar to an empty file. `writes` are as `lsmt.encode` takes them."""
    pieces = lsmt.encode(writes, disk_size, uuid)
    file.seek(wrapper.HEADER_BYTES)
    file.writelines(zfile.encode(pieces, packing) if packing else pieces)
    length = file.tell() - wrapper.HEADER_BYTES
    file.write(wrapper.ending(length))
    file.seek(0)
    file.write(wrapper.header(length))


def _writes(disk: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Each block that is not all zeros."""
    offset, zeros = 0, bytes(BLOCK_BYTES)
    for start, end in data_ranges(disk.fileno()):
        offset = max(offset, start - start % BLOCK_BYTES)
        while offset < end:
            block = os.pread(disk.fileno(), BLOCK_BYTES, offset)
            if not zeros.startswith(block):
                yield offset, block
            offset += BLOCK_BYTES


def _hash(block: bytes) -> bytes:
    return hashlib.sha256(block).digest()


def _changes(disk: BinaryIO, size: int, hashes: BlockHashes) -> Iterator[tuple[int, bytes | int]]:
    """Each block that differs from `hashes`, or its length if it is now zeros."""
    offset_of = itemgetter(0)
    earlier = ((offset, b"") for offset in sorted(hashes))
    for offset, found in groupby(heapq.merge(_writes(disk), earlier, key=offset_of), offset_of):
        if not (block := next(found)[1]):
            del hashes[offset]
            yield offset, min(BLOCK_BYTES, size - offset)
        elif hashes.get(offset) != (new := _hash(block)):
            hashes[offset] = new
            yield offset, block


def _describe(layers: Sequence[Blob], config: Path, plain: Mapping[str, Any]) -> dict[str, Any]:
    """Writes the config, and gives the manifest."""
    # Tools match the history's entries to the layers.
    steps = plain["history"] if isinstance(plain.get("history"), list) else []
    history = [step | {"empty_layer": True} for step in steps if isinstance(step, dict)]
    changed = {
        "rootfs": {"type": "layers", "diff_ids": [layer.digest for layer in layers]},
        "history": [*history, *({"created_by": "aenv overlaybd convert"} for _ in layers)],
    }
    config.write_text(json.dumps({**plain, **changed}))
    return {
        "schemaVersion": 2,
        "mediaType": _MANIFEST_TYPE,
        "config": _descriptor(_CONFIG_TYPE, config),
        "layers": [{"mediaType": _LAYER_TYPE, **asdict(layer)} for layer in layers],
    }


def _descriptor(media_type: str, path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": path.stat().st_size}
