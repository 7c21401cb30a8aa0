"""The upstreams that `aenv setup` proposes, from the host's own package managers. All blocks."""

import configparser
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from pydantic import ValidationError

from aenv_core.durable import write_file
from aenv_core.host.programs import run_in_new_session
from aenv_core.model.errors import SetupError
from aenv_core.network.cache.sites import Sites
from aenv_core.settings.file import read_file
from aenv_core.settings.packages import PackageSettings

_HEADER = """\
# `aenv setup` proposed these from this host's package managers, and never changes this file.
# They hold while the settings have no packages.upstreams. Delete the file for a new proposal.
[packages.upstreams]
"""
_ARCHIVES = {
    "debian": ("deb.debian.org/debian",),
    "debian-security": ("deb.debian.org/debian-security", "security.debian.org/debian-security"),
    "ubuntu": ("archive.ubuntu.com/ubuntu", "security.ubuntu.com/ubuntu"),
    "ubuntu-ports": ("ports.ubuntu.com/ubuntu-ports",),
}


def proposal_path(home: Path) -> Path:
    return home / "upstreams.toml"


def upstreams_of(settings: PackageSettings, home: Path) -> dict[str, str]:
    """Those of the settings, or else the proposed ones. Raises SetupError."""
    if settings.upstreams is None and (path := proposal_path(home)).exists():
        try:
            given = read_file(path).get("packages", {})
            settings = PackageSettings(upstreams=given.get("upstreams", {}))
        except (ValidationError, AttributeError) as error:
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else "no table"
            raise SetupError(f"{path} is wrong ({cause}): correct it, or delete it") from None
    return {name: url.get_secret_value() for name, url in (settings.upstreams or {}).items()}


def write_proposal(home: Path, upstreams: Mapping[str, str]) -> None:
    lines = (f"{json.dumps(name)} = {json.dumps(url)}\n" for name, url in upstreams.items())
    write_file(proposal_path(home), (_HEADER + "".join(lines)).encode(), replace=False)


def propose(root: Path, debian_mirror: str | None) -> dict[str, str]:
    """Without logins, since every sandbox can read all that lies under an upstream's URL."""
    home = root / os.path.expanduser("~").lstrip("/")
    candidates = [*_apt(root, debian_mirror), *_pypi(root, home), *_others(root, home)]
    found: dict[str, str] = {}
    for name, text in candidates:
        with suppress(ValueError):
            url = urlsplit(text.strip("\"' "))
            bare = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl().rstrip("/")
            PackageSettings.model_validate({"upstreams": {name: bare}})
            if not Sites((), {}).is_listed(url.hostname or ""):
                found.setdefault(name, bare)
    return found


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text("utf-8-sig", "replace")
    return ""


def _apt_targets(root: Path, field: str, *filters: str) -> list[list[str]]:
    """The URL of each archive, and that field of it."""
    listing = ["indextargets", "--format", f"$(REPO_URI) $({field})", "Component: main"]
    with suppress(OSError):
        result = run_in_new_session(["apt-get", f"-oDir={root}", *listing, *filters])
        return [
            line.split(maxsplit=1) for line in result.stdout.decode(errors="replace").splitlines()
        ]
    return []


def _apt(root: Path, debian_mirror: str | None) -> Iterator[tuple[str, str]]:
    if debian_mirror:
        yield _ARCHIVES["debian"][0], debian_mirror
    # As the base image finds its mirrors. This needs an earlier `apt-get update`.
    for url, *label in _apt_targets(root, "LABEL", "Origin: Debian"):
        if label in (["Debian"], ["Debian-Security"]):
            yield from ((name, url) for name in _ARCHIVES[label[0].lower()])
    for url, place in _apt_targets(root, "SOURCESENTRY", "--no-release-info"):
        # Other makers' archives are often called `debian` too, but have files of their own.
        if Path(place).stem in ("sources", *_ARCHIVES):
            last = url.rstrip("/").rpartition("/")[2]
            yield from ((name, url) for name in _ARCHIVES.get(last, ()))


def _pip_indexes(root: Path, home: Path) -> Iterator[str]:
    yield from (
        os.environ.get(n, "") for n in ("PIP_INDEX_URL", "UV_DEFAULT_INDEX", "UV_INDEX_URL")
    )
    pips = home / ".config/pip", home / ".pip", root / "etc", root / "etc/xdg/pip"
    for folder in pips:
        parser = configparser.RawConfigParser(strict=False)
        with suppress(configparser.Error):
            parser.read_string(_text(folder / "pip.conf"))
        for section in ("install", "global"):
            yield from (parser.get(section, key, fallback="") for key in ("index-url", "index_url"))
    for folder in home / ".config/uv", root / "etc/uv":
        with suppress(tomllib.TOMLDecodeError, AttributeError, TypeError):
            uv = tomllib.loads(_text(folder / "uv.toml"))
            yield from (str(each.get("url")) for each in uv.get("index", ()) if each.get("default"))
            yield str(uv.get("index-url", ""))


def _pypi(root: Path, home: Path) -> Iterator[tuple[str, str]]:
    indexes = (each for each in _pip_indexes(root, home) if each.startswith("http"))
    if index := next(indexes, "").rstrip("/"):
        yield "pypi.org/simple", index
        if urlsplit(index).path:  # its files are usually beside it
            yield "pypi.org", index.rpartition("/")[0]


def _setting(paths: list[Path], name: str) -> Iterator[str]:
    line = re.compile(rf"^{name}\s*[=:]\s*(\S+)", re.MULTILINE)
    return (url for path in paths for url in line.findall(_text(path)))


def _others(root: Path, home: Path) -> Iterator[tuple[str, str]]:
    npmrcs = [home / ".npmrc", *(root / e / "npmrc" for e in ("etc", "usr/etc", "usr/local/etc"))]
    variables = (
        os.environ.get(name, "") for name in ("NPM_CONFIG_REGISTRY", "npm_config_registry")
    )
    for url in (*variables, *_setting(npmrcs, "registry")):
        yield "registry.npmjs.org", url
    condarcs = [home / ".condarc", home / ".mambarc", *root.glob("etc/conda/*condarc")]
    for url in (os.environ.get("CONDA_CHANNEL_ALIAS", ""), *_setting(condarcs, "channel_alias")):
        yield "conda.anaconda.org", url
    yield "proxy.golang.org", re.split("[,|]", os.environ.get("GOPROXY", ""))[0]
