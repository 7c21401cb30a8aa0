"""The images that the operator has imported into a home.

Each name has one JSON file, which is put in place after the layers, so readers need no lock.
"""

import hashlib
import os
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal, Self

from aenv_core.durable import sync
from aenv_core.images.archive import ArchivedImage, ArchivedLayer, read_archive
from aenv_core.images.base import BASE_IMAGE
from aenv_core.images.digests import short
from aenv_core.images.failures import as_image_error, attempting, one_line
from aenv_core.images.image import Log
from aenv_core.images.manifest import Defaults, Document, Layer, parse
from aenv_core.images.reference import Reference, parse_reference
from aenv_core.images.scratch import ScratchFolders, locked_blocking
from aenv_core.images.tarstream import DAMAGE, TarStream, too_large
from aenv_core.model.errors import CorruptDataError, ImageError
from aenv_core.settings.images import ImageSettings

RESERVED_NAMES = (BASE_IMAGE, parse_reference("scratch").name)


class ImportedImage(Document):
    version: Literal[1] = 1
    name: str
    defaults: Defaults | None
    layers: list[Layer]


class ImportedImages:
    """Adds, finds and removes imported images. It is also the `LayerSource` of their layers."""

    def __init__(self, home: Path, settings: ImageSettings) -> None:
        self.scratch = ScratchFolders(home / "images" / "scratch")
        """On the layers' file system, so that layers can be moved and linked."""
        self._folder = home / "images" / "imported"
        self._blobs = self._folder / "blobs"
        self._max_bytes = settings.max_size_mb << 20

    def find(self, reference: Reference) -> ImportedImage | None:
        return _read_record(self._record_path(str(reference)))

    def records(self) -> list[ImportedImage]:
        found = (_read_record(path) for path in self._folder.glob("*.json"))
        return sorted((record for record in found if record), key=lambda record: record.name)

    def add(self, path: Path, name: str | None) -> list[ImportedImage]:
        """Imports every image in the archive, or none. An image of the same name is replaced."""
        with attempting(f"import {one_line(path)}"), self.scratch.blocking_folder() as work:
            images = read_archive(path, work, self._max_bytes)
            names = _names(images, name)
            records = []
            for image, references in zip(images, names, strict=True):
                pairs = zip(image.layers, image.config.rootfs.diff_ids or (), strict=True)
                layers = [self._stage(layer, diff_id, work) for layer, diff_id in pairs]
                records += [
                    ImportedImage(name=str(reference), defaults=image.config.config, layers=layers)
                    for reference in references
                ]
            self._publish(records, work)
        return records

    def remove(self, name: str) -> None:
        path = self._record_path(str(parse_reference(name)))
        if not path.exists():
            raise ImageError(f"no image has been imported as {name}")
        with as_image_error(f"remove {name}"), locked_blocking(self._folder):
            path.unlink(missing_ok=True)
            self._drop_unused_blobs()

    @asynccontextmanager
    async def open(self, log: Log) -> AsyncIterator[Self]:
        yield self

    async def fetch(self, layer: Layer, destination: Path) -> None:
        """A link keeps the layer alive even if an import replaces the image meanwhile."""
        try:
            os.link(self._blobs / layer.digest, destination)
        except FileNotFoundError:
            raise ImageError("the imported image was replaced or removed: build again") from None

    async def require(self, layer: Layer) -> None:
        """An import has checked the layer, and all keys may use it."""

    def _record_path(self, name: str) -> Path:
        return self._folder / f"{hashlib.sha256(name.encode()).hexdigest()}.json"

    def _stage(self, layer: ArchivedLayer, diff_id: str, work: Path) -> Layer:
        """Checks a private copy of the layer, and leaves it in `work` under its digest."""
        if layer.file.stat().st_size > self._max_bytes:
            raise too_large()
        copy = work / "layer"
        if layer.file.parent == work:
            os.link(layer.file, copy)
        else:
            shutil.copyfile(layer.file, copy)
        subject = f"layer {short(layer.digest or diff_id)}"
        with copy.open("rb") as file:
            algorithm = (layer.digest or "sha256").partition(":")[0]
            digest = f"{algorithm}:{hashlib.file_digest(file, algorithm).hexdigest()}"
            if layer.digest not in (None, digest):
                raise CorruptDataError(f"{subject} is corrupt: its digest is {digest}")
            file.seek(0)
            try:
                TarStream(file, diff_id, self._max_bytes).verify(f"the content of {subject}")
            except DAMAGE as error:
                raise CorruptDataError(f"{subject} is corrupt: {one_line(error)}") from error
            os.fsync(file.fileno())
        (work / digest).unlink(missing_ok=True)
        return Layer(digest=digest, size=copy.rename(work / digest).stat().st_size, diff_id=diff_id)

    def _publish(self, records: Sequence[ImportedImage], work: Path) -> None:
        drafts = {work / self._record_path(record.name).name: record for record in records}
        for draft, record in drafts.items():
            draft.write_text(record.model_dump_json(by_alias=True), encoding="utf-8")
            sync(draft)
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._blobs.mkdir(exist_ok=True)
        with locked_blocking(self._folder):
            for digest in {layer.digest for record in records for layer in record.layers}:
                (work / digest).replace(self._blobs / digest)
            sync(self._blobs)
            for draft in drafts:
                draft.replace(self._folder / draft.name)
            sync(self._folder)
            self._drop_unused_blobs()

    def _drop_unused_blobs(self) -> None:
        used = {layer.digest for record in self.records() for layer in record.layers}
        for blob in self._blobs.iterdir():
            if blob.name not in used:
                blob.unlink()


def _names(images: Sequence[ArchivedImage], name: str | None) -> list[list[Reference]]:
    if name is not None and len(images) > 1:
        raise ImageError(f"it holds {len(images)} images, and --name can name only one")
    if name is None and not all(image.names for image in images):
        raise ImageError("an image in it has no name: import that image alone, with --name")
    names = [
        [parse_reference(text) for text in (image.names if name is None else [name])]
        for image in images
    ]
    for reference in (reference for references in names for reference in references):
        if reference.name in RESERVED_NAMES:
            raise ImageError(f"the name {reference.name} is reserved: choose another with --name")
        if reference.digest:
            raise ImageError(f"{reference} has a digest: give --name a name with a tag instead")
    return names


def _read_record(path: Path) -> ImportedImage | None:
    try:
        return parse(ImportedImage, path.read_bytes(), str(path))
    except FileNotFoundError:
        return None
