"""The base of every table of settings, and the values that need more checking than a type."""

import ipaddress
import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, SecretStr

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<name>[\w.-]+)):(?P<port>[0-9]{1,5})")
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_NAME = rf"{_LABEL}(?:\.{_LABEL})*"
# After a user and password, a sandbox's label is no part of the host, which may then be an address.
_CARRIED = rf"[a-z0-9-]+:[a-z0-9-]+@(?:{_NAME}|\[[0-9a-f:.]+\])"
_DOMAIN = re.compile(rf"(?:{_NAME}|{_CARRIED})(?::(?P<port>[0-9]{{1,5}}))?")
_MAX_PORT = 65535
_MAX_NAME = 253


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if not match or int(match["port"]) > _MAX_PORT:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:8000 or [::1]:8000")
    return match["ipv6"] or match["name"], int(match["port"])


def _address(address: str) -> str:
    split_address(address)
    return address


def _domain(domain: str) -> str:
    match = _DOMAIN.fullmatch(domain.lower())
    if not match or not 0 < int(match["port"] or 1) <= _MAX_PORT:
        raise ValueError(
            "write a domain and at most a port, such as sandboxes.example.com:8000, "
            "or aenv:port@HOST:8000"
        )
    return match[0]


def domain_host(domain: str) -> str:
    """A proxy domain without its credentials and its port."""
    return urlsplit(f"//{domain}").hostname or ""


def _host(host: str) -> str:
    with suppress(ValueError):
        address = ipaddress.ip_address(host.removeprefix("[").removesuffix("]"))
        if not address.is_unspecified and "%" not in host:
            return str(address)
    name = host.lower().removesuffix(".")
    if not re.fullmatch(_NAME, name) or name.rpartition(".")[2].isdigit() or len(name) > _MAX_NAME:
        raise ValueError(
            "write a name or an address that clients call, with no port and no *, "
            "such as aenv.example.com or 10.0.0.5"
        )
    return name


def _api_key(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("write at least one ASCII character, and no spaces")
    return key


def _not_blank(kind: str, path: object) -> object:
    # Path("") is the working directory, which nobody means.
    if isinstance(path, str) and (not path.strip() or "\0" in path):
        raise ValueError(f"write the path of a {kind}")
    return path


def _absolute(path: Path) -> Path:
    try:
        os.fsencode(path)
        return path.expanduser().absolute()
    except UnicodeEncodeError:
        raise ValueError("write the path in ASCII, or run aenv in a UTF-8 locale") from None
    except RuntimeError:
        raise ValueError("write the path in full, since its ~ names no user's home") from None


ApiKey = Annotated[SecretStr, AfterValidator(_api_key)]
Domain = Annotated[str, AfterValidator(_domain)]
File = Annotated[Path, BeforeValidator(partial(_not_blank, "file")), AfterValidator(_absolute)]
Folder = Annotated[Path, BeforeValidator(partial(_not_blank, "folder")), AfterValidator(_absolute)]
HostName = Annotated[str, AfterValidator(_host)]
ListenAddress = Annotated[str, AfterValidator(_address)]
