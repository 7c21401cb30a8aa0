"""Settings for sandboxes, their warm pool, pauses, snapshots and template builds."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from aenv_core.settings.values import Section

MIN_MEMORY_MB = 64
MIN_DISK_MB = 64


class SandboxSettings(Section):
    cpus: PositiveInt = 2
    memory_mb: int = Field(1024, ge=MIN_MEMORY_MB)
    disk_mb: int = Field(10240, ge=MIN_DISK_MB)
    max_processes: int = Field(4096, ge=16)
    max_count: int = Field(1024, ge=1, le=16384)
    queue_seconds: float = Field(3, ge=0, le=600)
    queue_length: NonNegativeInt = 256
    max_timeout_seconds: PositiveInt = 7 * 24 * 3600
    agent_timeout_seconds: PositiveFloat = 300
    metrics_seconds: NonNegativeFloat = 5
    reserved_memory_mb: NonNegativeInt = 512
    memory_overcommit: PositiveFloat = 64
    max_memory_pressure: float = Field(20, gt=0, le=100)
    max_runnable_per_cpu: PositiveFloat = 8
    cpu_queue_seconds: float = Field(2, ge=0, le=600)
    grading_cpus: PositiveFloat | None = None
    max_grading_seconds: PositiveFloat = 3600
    reserved_disk_mb: NonNegativeInt = 1024
    on_stop: Literal["keep", "save", "drain"] = "keep"


class PoolSettings(Section):
    max_per_template: NonNegativeInt = 8
    max_total: NonNegativeInt = 64
    idle_seconds: PositiveFloat = 300


class PauseSettings(Section):
    frozen_seconds: NonNegativeFloat = 30
    counted_seconds: NonNegativeFloat = 1
    wait_for: Literal["frozen", "local", "store"] = "frozen"


class SnapshotSettings(Section):
    wait_for: Literal["local", "store"] = "local"
    store_after_seconds: NonNegativeFloat = 2
    collect_seconds: PositiveFloat = 60
    max_local_mb: NonNegativeInt | None = None


class TemplateSettings(Section):
    base_image: str = "localhost/aenv-base"
    image_check_seconds: NonNegativeFloat = 60
    max_parallel_builds: PositiveInt = 4
    build_timeout_seconds: PositiveFloat = 7200
    ready_timeout_seconds: PositiveFloat = 600
    max_upload_mb: PositiveInt = 10240
