"""Makes small images, and writes them as OCI layouts and `docker save` archives."""

import gzip
import hashlib
import io
import json
import platform
import struct
import subprocess
import tarfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import zstandard

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
OTHER_ARCHITECTURE = "s390x"
MTIME = 1_600_000_000
INDEX_TYPE = "application/vnd.oci.image.index.v1+json"
NET_RAW_CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)
"""A security.capability value: cap_net_raw=ep."""
BUSYBOX = Path("/bin/busybox")

_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": lambda data: gzip.compress(data, 1, mtime=0),
    "zstd": zstandard.compress,
    "plain": lambda data: data,
}

Entry = tuple[tarfile.TarInfo, bytes]


def entry(
    name: str,
    kind: bytes,
    data: bytes = b"",
    xattrs: Mapping[str, bytes] | None = None,
    **attributes: Any,
) -> Entry:
    """`attributes` are those of a TarInfo."""
    info = tarfile.TarInfo(name)
    info.type, info.size, info.mtime = kind, len(data), MTIME
    info.pax_headers = {
        f"SCHILY.xattr.{key}": value.decode(errors="surrogateescape")
        for key, value in (xattrs or {}).items()
    }
    for attribute, value in attributes.items():
        setattr(info, attribute, value)
    return info, data


def file(name: str, data: bytes | str = b"", **attributes: Any) -> Entry:
    content = data.encode() if isinstance(data, str) else data
    return entry(name, tarfile.REGTYPE, content, **attributes)


def folder(name: str, mode: int = 0o755, **attributes: Any) -> Entry:
    return entry(name, tarfile.DIRTYPE, mode=mode, **attributes)


def symlink(name: str, target: str | Path, **attributes: Any) -> Entry:
    return entry(name, tarfile.SYMTYPE, linkname=str(target), **attributes)


def hard_link(name: str, target: str | Path) -> Entry:
    return entry(name, tarfile.LNKTYPE, linkname=str(target))


def whiteout(name: str) -> Entry:
    return file(str(Path(name).with_name(f".wh.{Path(name).name}")))


def opaque(name: str) -> Entry:
    return file(f"{name}/.wh..wh..opq")


def tar(*entries: Entry) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.PAX_FORMAT) as archive:
        for info, data in entries:
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


@dataclass(frozen=True)
class Blob:
    media_type: str
    data: bytes
    parts: Sequence["Blob"] = ()
    """What a manifest or an index refers to."""
    platform: Mapping[str, str] | None = None
    annotations: Mapping[str, str] | None = None

    @cached_property
    def digest(self) -> str:
        return digest_of(self.data)

    def descriptor(self) -> dict[str, Any]:
        described = {"mediaType": self.media_type, "digest": self.digest, "size": len(self.data)}
        optional = {"platform": self.platform, "annotations": self.annotations}
        return described | {name: value for name, value in optional.items() if value}

    def walk(self) -> list["Blob"]:
        """Itself, after all that it refers to."""
        return [blob for part in self.parts for blob in part.walk()] + [self]


@dataclass(frozen=True)
class Layer:
    blob: Blob
    diff_id: str

    @classmethod
    def of(cls, data: bytes, compression: str = "gzip") -> "Layer":
        suffix = "" if compression == "plain" else f"+{compression}"
        media_type = f"application/vnd.oci.image.layer.v1.tar{suffix}"
        return cls(Blob(media_type, _COMPRESSORS[compression](data)), digest_of(data))


def layer(*entries: Entry, compression: str = "gzip") -> Layer:
    return Layer.of(tar(*entries), compression)


@dataclass(frozen=True)
class Image:
    layers: Sequence[Layer]
    config: Mapping[str, Any] = field(default_factory=dict)
    """As in the image's config: Env, User, WorkingDir."""
    architecture: str = ARCHITECTURE
    variant: str | None = None
    docker_types: bool = False

    def manifest(self) -> Blob:
        target = {"os": "linux", "architecture": self.architecture}
        target |= {"variant": self.variant} if self.variant else {}
        rootfs = {"type": "layers", "diff_ids": [each.diff_id for each in self.layers]}
        config_type = "application/vnd.oci.image.config.v1+json"
        media_type = "application/vnd.oci.image.manifest.v1+json"
        blobs = [each.blob for each in self.layers]
        if self.docker_types:
            config_type = "application/vnd.docker.container.image.v1+json"
            media_type = "application/vnd.docker.distribution.manifest.v2+json"
            layer_type = "application/vnd.docker.image.rootfs.diff.tar.gzip"
            blobs = [Blob(layer_type, blob.data) for blob in blobs]
        history = [{"created_by": "a test"} for _ in self.layers]  # buildah counts them
        described = _json(**target, config=self.config, rootfs=rootfs, history=history)
        config = Blob(config_type, described)
        data = _json(
            schemaVersion=2,
            mediaType=media_type,
            config=config.descriptor(),
            layers=[blob.descriptor() for blob in blobs],
        )
        return Blob(media_type, data, [config, *blobs], target)


def index(*manifests: Blob) -> Blob:
    entries = [manifest.descriptor() for manifest in manifests]
    data = _json(schemaVersion=2, mediaType=INDEX_TYPE, manifests=entries)
    return Blob(INDEX_TYPE, data, manifests)


def write_layout(path: Path, manifests: Mapping[str | None, Blob]) -> Path:
    """The keys are the images' names."""
    (path / "blobs/sha256").mkdir(parents=True)
    entries = []
    for name, manifest in manifests.items():
        for blob in manifest.walk():
            (path / "blobs" / blob.digest.replace(":", "/")).write_bytes(blob.data)
        notes = {"annotations": {"org.opencontainers.image.ref.name": name}} if name else {}
        entries.append(manifest.descriptor() | notes)
    (path / "oci-layout").write_bytes(_json(imageLayoutVersion="1.0.0"))
    (path / "index.json").write_bytes(_json(schemaVersion=2, manifests=entries))
    return path


def write_docker_archive(path: Path, image: Image, names: Sequence[str]) -> Path:
    """The format of Docker before version 25, which links a layer that it has written already."""
    config = image.manifest().parts[0]
    config_name = f"{config.digest.removeprefix('sha256:')}.json"
    entries, paths = [file(config_name, config.data)], []
    seen: dict[str, str] = {}
    for number, each in enumerate(image.layers):
        paths.append(f"{number:064x}/layer.tar")
        first = seen.setdefault(each.diff_id, paths[-1])
        repeated = first != paths[-1]
        entries.append(
            symlink(paths[-1], f"../{first}") if repeated else file(first, each.blob.data)
        )
    listing = [{"Config": config_name, "RepoTags": list(names) or None, "Layers": paths}]
    path.write_bytes(tar(*entries, file("manifest.json", json.dumps(listing))))
    return path


def busybox_layer(*more: Entry) -> Layer:
    """Like Alpine: one static program, /bin/sh, no bash, and no account but root."""
    applets = subprocess.run([BUSYBOX, "--list"], capture_output=True, text=True, check=True)
    return layer(
        *(folder(name) for name in ("bin", "etc", "home")),
        folder("root", 0o700),
        folder("tmp", 0o1777),
        file("bin/busybox", BUSYBOX.read_bytes(), mode=0o755),
        *(symlink(f"bin/{name}", "busybox") for name in set(applets.stdout.split()) - {"busybox"}),
        file("etc/passwd", "root:x:0:0:root:/root:/bin/sh\n"),
        file("etc/group", "root:x:0:\n"),
        *more,
    )


def _json(**fields: Any) -> bytes:
    return json.dumps(fields).encode()
