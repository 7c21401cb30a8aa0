"""Checks our requests against the OpenAPI file of each release that we support.

.venv/bin/python -m tests.support.firecracker_api PATH_OF_A_FIRECRACKER_CHECKOUT
"""

import inspect
import re
import subprocess
import sys
from dataclasses import replace
from ipaddress import IPv4Interface
from itertools import product
from pathlib import Path

import yaml
from jsonschema import Draft4Validator

from aenv_core.model.machine import Disks, MachineSpec, NetworkSlot, Resources
from aenv_firecracker import requests
from aenv_firecracker.versions import NEWEST, OLDEST, Version

_FILE = "src/firecracker/swagger/firecracker.yaml"
_ADDRESS = IPv4Interface("192.0.2.1/30")
_SLOT = NetworkSlot(0, Path(), _ADDRESS.ip, "guest", _ADDRESS, _ADDRESS, 1500)
_SPEC = MachineSpec("id", Resources(2, 1024, 1024), 16, Disks(Path(), Path(), Path()), _SLOT)


def all_requests(version):
    """From every `to_` function, with every choice of its arguments."""
    build = replace(_SPEC, disks=replace(_SPEC.disks, template=None))
    choices = {"spec": [_SPEC, build], "version": [version], "for_init": [[]], "size_mb": [0, 64]}
    choices |= dict.fromkeys(("tracked", "reporting", "diff"), (False, True))
    choices["drive"] = ["readonly0"]
    found = []
    for name, function in vars(requests).items():
        if name.startswith("to_"):
            names = inspect.signature(function).parameters
            for values in product(*(choices[each] for each in names)):
                made = function(**dict(zip(names, values, strict=True)))
                found += made if isinstance(made, list) else [made]
    return found


def _closed(node):
    """Firecracker refuses unknown fields, though its file does not say so."""
    if not isinstance(node, dict):
        return node
    closed = {key: _closed(value) for key, value in node.items()}
    return closed | {"additionalProperties": False} if "properties" in node else closed


def _problems(api, request):
    for path, operations in api["paths"].items():
        matches = re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", path), request.path)
        if matches and (operation := operations.get(request.method.lower())):
            body = next((p for p in operation.get("parameters", []) if p["in"] == "body"), None)
            if not body:
                return ["takes no body"] if request.body else []
            schema = _closed({"definitions": api["definitions"], **body["schema"]})
            return [error.message for error in Draft4Validator(schema).iter_errors(request.body)]
    return ["no such operation"]


def disagreements(api, version):
    # Older files call the list of CPUID modifiers an object, though their parser takes a list.
    cpu = api["definitions"].get("CpuConfig", {}).get("properties", {})
    if cpu.get("cpuid_modifiers", {}).get("type") == "object":
        cpu["cpuid_modifiers"] = {"type": "array"}
    return sorted(
        {
            f"{request.method} {request.path}: {problem}"
            for request in all_requests(version)
            for problem in _problems(api, request)
        }
    )


def main(checkout):
    def git(*arguments):
        return subprocess.check_output(["git", "-C", checkout, *arguments], text=True)

    tags = [tag for tag in git("tag").split() if re.fullmatch(r"v\d+\.\d+\.\d+", tag)]
    versions = sorted(v for v in map(Version.found_in, tags) if OLDEST <= v <= NEWEST)
    if not {OLDEST, NEWEST} <= set(versions):
        return f"{checkout} lacks the tags v{OLDEST} and v{NEWEST}: run `git fetch --tags` there"
    failed = False
    for version in versions:
        found = disagreements(yaml.safe_load(git("show", f"v{version}:{_FILE}")), version)
        print(f"{version}: {len(all_requests(version))} requests, {len(found)} disagreements")
        print(*(f"  {line}\n" for line in found), sep="", end="")
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 2 else __doc__)
