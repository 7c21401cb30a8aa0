"""Rebuilds a lost catalog from the snapshot store alone."""

import asyncio
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError

from aenv_core.catalog import restoring, stored
from aenv_core.catalog.database import Catalog
from aenv_core.catalog.garbage import DeletionOrder
from aenv_core.catalog.keys import CATALOG_KEY, chunk_key, hint_keys, index_key, pages_key
from aenv_core.catalog.manifest import Manifest
from aenv_core.catalog.sqlite import open_catalog
from aenv_core.durable import sync
from aenv_core.interfaces.storage import SnapshotStore
from aenv_core.model.errors import (
    ConflictError,
    CorruptDataError,
    DiskFullError,
    InvalidRequestError,
    NotFoundError,
    SetupError,
)
from aenv_core.model.snapshot import StoredFile
from aenv_core.snapshots.chunks import ChunkedFiles
from aenv_core.snapshots.work import batches, together

_READS_AT_ONCE = 16
_SQLITE_SUFFIXES = ("", "-wal", "-shm")


@dataclass
class RebuildReport:
    restored: list[Manifest] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """Why each manifest was skipped, by its key."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The former names of templates that lost theirs to a newer template, by id."""
    unused_blobs: int = 0


class _StoreContents:
    """What a store holds. Damaged blobs are noted, but a failure of the store is raised."""

    def __init__(self, store: SnapshotStore) -> None:
        self._store = store
        self._files = ChunkedFiles(store, Path())
        self.keys: dict[str, set[str]] = {}
        self.manifests: list[Manifest] = []
        self.skipped: dict[str, str] = {}
        self.chunks_of: dict[StoredFile, set[str]] = {}
        self._damage: dict[StoredFile, str] = {}

    async def read(self) -> None:
        for kind in ("manifests", "files", "pages", "hints", "chunks", "packages"):
            self.keys[kind] = {key async for key in self._store.keys(f"{kind}/")}
        for keys in batches(sorted(self.keys["manifests"]), _READS_AT_ONCE):
            await together(map(self._read_manifest, keys))
        files = {file for each in self.manifests for file in each.snapshot.files.values()}
        for batch in batches(list(files), _READS_AT_ONCE):
            await together(map(self._read_index, batch))
        for manifest in self.manifests:
            for file in self._damage.keys() & manifest.snapshot.files.values():
                self.skipped[manifest.key] = self._damage[file]
        self.manifests = [each for each in self.manifests if each.key not in self.skipped]

    async def _read_manifest(self, key: str) -> None:
        try:
            manifest = Manifest.model_validate_json(await self._store.get(key))
        except NotFoundError:
            return
        except ValidationError:
            self.skipped[key] = "it is damaged, or a newer aenv wrote it"
            return
        if manifest.key == key:
            self.manifests.append(manifest)
        else:
            self.skipped[key] = "it does not match its key"

    async def _read_index(self, file: StoredFile) -> None:
        try:
            names = {chunk.name for chunk in (await self._files.index(file)).chunks}
        except (NotFoundError, CorruptDataError, InvalidRequestError) as error:
            self._damage[file] = str(error)
            return
        if missing := sum(chunk_key(name) not in self.keys["chunks"] for name in names):
            self._damage[file] = f"file {file.id} lacks {missing} of its chunks"
        self.chunks_of[file] = names


def _age(manifest: Manifest) -> tuple[float, int]:
    pause = manifest.sandbox and manifest.sandbox.pause
    return pause.since.timestamp() if pause else 0, manifest.revision


def _unused(
    contents: _StoreContents, files: dict[StoredFile, set[str]]
) -> dict[DeletionOrder, set[str]]:
    used = {key for f in files for key in (index_key(f.id), pages_key(f.id), *hint_keys(f.id))}
    indexes = contents.keys["files"] | contents.keys["pages"] | contents.keys["hints"]
    chunks = contents.keys["chunks"] - {
        chunk_key(name) for names in files.values() for name in names
    }
    return {
        DeletionOrder.INDEX: indexes - used,
        DeletionOrder.CHUNK: chunks | contents.keys["packages"],
    }


def _remove_database(path: Path) -> None:
    for suffix in _SQLITE_SUFFIXES:
        Path(f"{path}{suffix}").unlink(missing_ok=True)


def _require_none(path: Path) -> None:
    if path.exists():
        raise ConflictError(f"{path} exists: move it away first, or use an empty home")


def _put_in_place(draft: Path, path: Path) -> None:
    if Path(f"{draft}-wal").exists():  # closing could not move the rows out of the log
        raise DiskFullError(f"cannot finish {draft}: free some space, and try again")
    sync(draft)
    _remove_database(path)  # SQLite would apply the log of a lost catalog to this one
    draft.rename(path)
    sync(path.parent)


async def rebuild_catalog(
    path: Path, store: SnapshotStore, node: str, *, prune: bool
) -> RebuildReport:
    """The catalog appears whole or not at all, and takes the store over from any other."""
    await asyncio.to_thread(_require_none, path)
    await asyncio.to_thread(_remove_database, draft := path.with_name(f"{path.name}.draft"))
    try:
        async with open_catalog(draft) as catalog:
            outcome = await _fill(catalog, store, node, prune)
        await asyncio.to_thread(_put_in_place, draft, path)
    finally:
        await asyncio.to_thread(_remove_database, draft)
    return outcome


async def rebuild_shared_catalog(
    catalog: Catalog, store: SnapshotStore, *, prune: bool
) -> RebuildReport:
    """Fills a cluster's catalog. Paused sandboxes have no node until a gateway gives them one."""
    if not await catalog.run(restoring.is_unused):
        raise ConflictError("the catalog is in use: name an empty database in cluster.catalog_url")
    return await _fill(catalog, store, "", prune)


async def _fill(catalog: Catalog, store: SnapshotStore, node: str, prune: bool) -> RebuildReport:
    await (contents := _StoreContents(store)).read()
    if not contents.keys["manifests"]:
        raise SetupError("the snapshot store has no manifests: check backends.snapshot_store")
    if prune and contents.skipped:
        key, cause = min(contents.skipped.items())
        raise ConflictError(f"--prune would delete what is left of {key} ({cause}): leave it out")
    newest = list({each.subject_id: each for each in sorted(contents.manifests, key=_age)}.values())
    files = {
        file: contents.chunks_of[file] for each in newest for file in each.snapshot.files.values()
    }
    unused = _unused(contents, files)
    garbage = {
        DeletionOrder.MANIFEST: {each.key for each in contents.manifests} - {e.key for e in newest}
    }
    garbage |= unused if prune else {}

    catalog_id = await catalog.run(stored.catalog_id)
    # A new id, so that a node which still has the old catalog stops deleting.
    await store.delete(CATALOG_KEY)
    await store.put(CATALOG_KEY, catalog_id.encode())
    if await store.get(CATALOG_KEY) != catalog_id.encode():
        raise ConflictError(
            "a running server has claimed the snapshot store: stop it, and try again"
        )
    renamed = await catalog.run(restoring.restore, node, newest, files, garbage)
    builds = await catalog.run(restoring.build_ids)
    restored = [each for each in newest if not each.build or each.subject_id in builds]
    names = {template.id: template.name for template in renamed}
    return RebuildReport(restored, contents.skipped, names, sum(map(len, unused.values())))
