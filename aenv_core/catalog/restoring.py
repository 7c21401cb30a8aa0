"""Fills an empty catalog with what a store's manifests say."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace

from sqlalchemy import Connection, insert, select

from aenv_core.catalog import sandboxes as sandbox_queries
from aenv_core.catalog import snapshots as snapshot_queries
from aenv_core.catalog import volumes as volume_queries
from aenv_core.catalog.garbage import DeletionOrder, discard
from aenv_core.catalog.manifest import Manifest
from aenv_core.catalog.schema import (
    builds,
    chunks,
    file_chunks,
    files,
    manifests,
    nodes,
    tags,
    templates,
)
from aenv_core.catalog.stored import mark_stored
from aenv_core.catalog.templates import label_snapshot, remove_untagged_snapshots
from aenv_core.model.sandbox import Pause, Sandbox, SandboxState, Tier
from aenv_core.model.snapshot import StoredFile
from aenv_core.model.template import Build, BuildState, Tag, Template

_DIGEST_LENGTH = 64


def restore(
    db: Connection,
    node: str,
    found: Sequence[Manifest],
    chunks_of: Mapping[StoredFile, Collection[str]],
    garbage: Mapping[DeletionOrder, Collection[str]],
) -> list[Template]:
    """Returns the templates whose name a newer template has taken. Their ids become their names.

    With an empty `node`, the sandboxes are left for a cluster's nodes to adopt.
    """
    _add_files(db, chunks_of)
    added = set()
    for manifest in found:
        if manifest.snapshot.id not in added:
            added.add(manifest.snapshot.id)
            built = manifest.build.template if manifest.build else None
            subject = built or manifest.sandbox or manifest.volume
            assert subject
            snapshot_queries.add_snapshot(db, subject.owner, node, manifest.snapshot, (), ())
            mark_stored(db, manifest.snapshot.id)
        ids = {"subject_id": manifest.subject_id, "snapshot_id": manifest.snapshot.id}
        db.execute(insert(manifests).values(key=manifest.key, node=node, **ids))
    known = [each.build.template for each in found if each.build]
    # Only some manifests of a template say that an earlier rebuild took its name.
    unique = {each.id: each for each in sorted(known, key=lambda each: each.name == each.id)}
    renamed = _add_templates(db, unique.values())
    _add_volumes(db, found)
    claims: list[tuple[str, Tag]] = []
    for manifest in found:
        if manifest.build:
            _add_build(db, node, manifest.build, manifest)
            claims += [(manifest.build.template.id, tag) for tag in manifest.tags]
        elif manifest.sandbox:
            _add_sandbox(db, node, manifest.sandbox, manifest.snapshot.id)
    claims.sort(key=lambda claim: claim[1].created_at)
    for (template_id, name), tag in {(owner, tag.name): tag for owner, tag in claims}.items():
        values = {"build_id": tag.build_id, "created_at": tag.created_at.timestamp()}
        db.execute(insert(tags).values(template_id=template_id, name=name, **values))
    for template in unique.values():  # a replaced snapshot's manifest stays until it is collected
        remove_untagged_snapshots(db, template)
    for turn, keys in garbage.items():
        discard(db, turn, keys)
    return renamed


def is_unused(db: Connection) -> bool:
    return not any(
        db.execute(select(table).limit(1)).first() for table in (files, nodes, templates)
    )


def build_ids(db: Connection) -> set[str]:
    return set(db.scalars(select(builds.c.id)).all())


def _add_files(db: Connection, chunks_of: Mapping[StoredFile, Collection[str]]) -> None:
    snapshot_queries.add_files(db, chunks_of)
    names: dict[str, str] = {}
    for name in {name for used in chunks_of.values() for name in used}:
        # Of two chunks with one content, new files reuse the first.
        digest = name[:_DIGEST_LENGTH]
        names[name if digest in names else digest] = name
    if names:
        db.execute(insert(chunks), [{"digest": d, "name": name} for d, name in names.items()])
    for file, used in chunks_of.items():
        if used:
            db.execute(insert(file_chunks), [{"file_id": file.id, "chunk": name} for name in used])


def _add_templates(db: Connection, found: Collection[Template]) -> list[Template]:
    renamed = []
    for template in sorted(found, key=lambda each: each.created_at, reverse=True):
        same = select(templates.c.id).filter_by(owner=template.owner, name=template.name)
        if is_taken := db.scalar(same):
            renamed.append(template)
        db.execute(
            insert(templates).values(
                id=template.id,
                owner=template.owner,
                name=template.id if is_taken else template.name,
                created_at=template.created_at.timestamp(),
                starts=0,
            )
        )
    return renamed


def _add_volumes(db: Connection, found: Sequence[Manifest]) -> None:
    """A deleted volume's manifest may remain. It goes by its id if a newer one has its name."""
    names = set()
    known = [(each.volume, each.revision) for each in found if each.volume]
    for volume, revision in sorted(known, key=lambda each: each[0].created_at, reverse=True):
        name = volume.id if (volume.owner, volume.name) in names else volume.name
        names.add((volume.owner, name))
        state = {"writer_id": volume.writer, "stored_id": volume.snapshot_id, "published": True}
        volume_queries.insert_row(db, volume, name=name, revision=revision, **state)


def _add_build(db: Connection, node: str, build: Build, manifest: Manifest) -> None:
    db.execute(
        insert(builds).values(
            id=build.id,
            template_id=build.template.id,
            node=node,
            state=BuildState.READY,
            resources=asdict(build.resources),
            tags=list(build.tags),
            snapshot_id=manifest.snapshot.id,
            sandbox_id=build.sandbox_id,
            published=True,
            revision=manifest.revision,
            created_at=build.created_at.timestamp(),
            finished_at=(build.finished_at or build.created_at).timestamp(),
        )
    )
    label_snapshot(db, build.id, build.labels, build.expires_at)


def _add_sandbox(db: Connection, node: str, sandbox: Sandbox, snapshot_id: str) -> None:
    pause = sandbox.pause or Pause(Tier.STORE, sandbox.started_at)
    stored = replace(pause, tier=Tier.STORE, problem=None)
    record = replace(sandbox, node=node, state=SandboxState.PAUSED, pause=stored)
    sandbox_queries.add(db, sandbox_queries.SandboxRow(record, snapshot_id, None, None))
