"""An image as steps that change one ext4, for a converter whose layers hold a disk's blocks."""

from dataclasses import dataclass, field
from pathlib import Path

from aenv_core.images.changeset import MAX_ENTRIES
from aenv_core.images.ext4 import write_ext4
from aenv_core.images.failures import as_image_error
from aenv_core.images.image import Image, Log
from aenv_core.images.layered import Layers
from aenv_core.images.roots import make_empty_root
from aenv_core.interfaces.images import Unpacked

# A converter reads the whole disk after each step.
_MAX_STEPS = 16
_MAX_SPARE_MB = 256 << 10
_ACTION = "write the image's disk"


@dataclass
class ImageSteps:
    """The `UnpackingSteps` of an image. One that is not made of plain layers has a single step."""

    unpacked: Unpacked
    _image: Image
    _log: Log
    keys: list[str] = field(init=False)

    def __post_init__(self) -> None:
        content = self._image.content
        self._layers = content if isinstance(content, Layers) and content.layers else None
        self._runs = self._layers.runs(_MAX_STEPS) if self._layers else []
        # Small files take more room on a disk than in a tar.
        limit_mb = self._layers.settings.max_size_mb if self._layers else 0
        self._spare_mb = min(limit_mb + limit_mb // 4, _MAX_SPARE_MB)
        self.keys = [f"{run.key}.{self._spare_mb}" for run in self._runs] or [self._image.key]

    async def require(self) -> None:
        if self._layers:
            with as_image_error(_ACTION):
                async with self._layers.unpacker(self._log) as unpacker:
                    await unpacker.require(self._layers.layers)

    async def apply(self, step: int, disk: Path) -> None:
        with as_image_error(_ACTION):
            if not self._layers:
                await self._image.content.write_disk(disk, self._log)
                return
            layers = self._runs[step].layers
            async with self._layers.unpacker(self._log) as unpacker:
                if step:
                    await unpacker.change_disk(layers, disk)
                    return
                async with self._layers.scratch.folder() as work:
                    await unpacker.unpack(layers, root := make_empty_root(work / "root"))
                    spare = self._spare_mb << 20
                    await write_ext4(root.path, disk, spare_bytes=spare, spare_inodes=MAX_ENTRIES)
