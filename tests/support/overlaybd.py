"""Makes overlaybd images without root or a registry."""

import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from aenv_overlaybd.convert import pack_disk
from aenv_overlaybd.formats.annotations import annotations_for
from aenv_overlaybd.formats.zfile import Algorithm
from tests.support import oci


def marked_layer(data: bytes, notes: Mapping[str, str] | None = None) -> oci.Layer:
    """`notes` are more annotations."""
    plain = oci.Layer.of(data, "plain")
    annotations = annotations_for(plain.blob.digest, len(data)) | dict(notes or {})
    return replace(plain, blob=replace(plain.blob, annotations=annotations))


def converted(
    plain: oci.Layer,
    config: Mapping[str, Any] | None = None,
    algorithm: Algorithm = Algorithm.LZ4,
) -> oci.Image:
    """An image with that layer's files, for `Registry.push`."""
    with tempfile.TemporaryDirectory() as folder:
        archive, root, disk, layer = (Path(folder, n) for n in ("tar", "root", "disk", "layer"))
        archive.write_bytes(plain.blob.data)
        root.mkdir()
        subprocess.run(["tar", "-xpf", archive, "-C", root], check=True)
        size = sum(path.lstat().st_size + 8192 for path in root.rglob("*")) * 5 // 4
        make = ["/sbin/mke2fs", "-q", "-t", "ext4", "-b", "4096", "-O", "^has_journal", "-d", root]
        subprocess.run([*make, disk, f"{(size >> 20) + 16}M"], check=True, capture_output=True)
        pack_disk(disk, layer, algorithm)
        return oci.Image([marked_layer(layer.read_bytes())], config or {})
