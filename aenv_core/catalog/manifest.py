"""The part of the catalog that a stored snapshot carries, so that a store can restore it."""

from typing import Literal, Self

from pydantic import BaseModel, model_validator

from aenv_core.catalog.keys import manifest_key
from aenv_core.model.sandbox import Sandbox
from aenv_core.model.snapshot import Snapshot
from aenv_core.model.template import Build, Tag
from aenv_core.model.volume import Volume


class Manifest(BaseModel):
    version: Literal[1] = 1
    build: Build | None = None
    sandbox: Sandbox | None = None
    volume: Volume | None = None
    snapshot: Snapshot
    revision: int = 0
    """Counts the changes of a build's tags, of a sandbox's record, or of a volume."""
    tags: list[Tag] = []

    @model_validator(mode="after")
    def _has_one_subject(self) -> Self:
        if [self.build, self.sandbox, self.volume].count(None) != 2:
            raise ValueError("it must name a build, a sandbox or a volume")
        return self

    @property
    def subject_id(self) -> str:
        subject = self.build or self.sandbox or self.volume
        assert subject
        return subject.id

    @property
    def key(self) -> str:
        return manifest_key(self.subject_id, self.snapshot.id, self.revision)
