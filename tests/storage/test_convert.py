"""`aenv overlaybd convert`, and sandboxes from what it pushes."""

import json
import os
from dataclasses import replace

import pytest
from e2b import Template

from tests.support import oci
from tests.support.client import NO_POOL, Client
from tests.support.oci import busybox_layer, file, layer, whiteout
from tests.support.registry import BASIC, Registry
from tests.support.server import Server

IMAGE = oci.Image(
    [
        busybox_layer(file("kept", "old"), file("gone", "old")),
        layer(file("kept", "new", uid=7, mode=0o640), whiteout("gone")),
    ],
    {"Env": ["GREETING=hello"], "WorkingDir": "/home", "Cmd": ["sh"]},
)


@pytest.fixture(scope="module")
def registry():
    with Registry("token") as registry:
        yield registry


@pytest.fixture(scope="module")
def server(registry, tmp_path_factory):
    logins = tmp_path_factory.mktemp("docker") / "config.json"
    logins.write_text(json.dumps({"auths": {registry.host: {"auth": BASIC.split()[1]}}}))
    settings = {
        "AENV_BACKENDS__VMM": "container",
        "AENV_BACKENDS__BLOCK_STORAGE": "overlaybd",
        "AENV_IMAGES__PLAIN_HTTP": json.dumps(registry.plain_http),
        "AENV_IMAGES__TRUSTED_REGISTRIES": json.dumps([registry.host]),
        "AENV_IMAGES__DOCKER_CONFIG": str(logins),
    }
    with Server(NO_POOL | settings) as server:
        yield server


def convert(server, *arguments):
    result = server.aenv("overlaybd", "convert", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def refusal(server, *arguments):
    result = server.aenv("overlaybd", "convert", *arguments)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def check_sandbox(server, image, name):
    client, log = Client(server), []
    client.build(Template().from_image(image), name, on_build_logs=log.append)
    assert any("overlaybd layers" in entry.message for entry in log)
    sandbox = client.create(name)
    command = "echo $GREETING $(pwd) $(cat /kept) $(stat -c %u:%a /kept) $(ls /gone)"
    assert sandbox.commands.run(command).stdout == "hello /home new 7:640\n"
    sandbox.kill()


def test_a_sandbox_runs_from_a_converted_image(server, registry):
    target = f"{registry.host}/converted:1"
    printed = convert(server, registry.push("source", IMAGE), target, "--compression", "zstd")
    manifest = registry.manifest("converted", "1")
    assert registry.manifest("converted", printed.partition("@")[2]) == manifest
    config = json.loads(registry.stored(manifest["config"]["digest"]).read_bytes())
    assert config["config"] == IMAGE.config
    assert config["rootfs"]["diff_ids"] == [each["digest"] for each in manifest["layers"]]
    assert sum(not step.get("empty_layer") for step in config["history"]) == 2
    check_sandbox(server, printed, "converted")
    assert "overlaybd blocks" in refusal(server, target)


def test_converted_images_share_their_lower_layers(server, registry):
    def converted(name):
        own = layer(whiteout("large"), file(name, contents := os.urandom(1 << 20)))
        image = replace(IMAGE, layers=[*IMAGE.layers, shared, own])
        target = convert(server, registry.push(name, image), f"{registry.host}/{name}-converted")
        return target, contents, registry.manifest(f"{name}-converted", "latest")["layers"]

    shared = layer(file("large", os.urandom(4 << 20)))
    *_, first = converted("first")
    target, contents, second = converted("second")
    assert first[:3] == second[:3]
    assert second[3]["size"] < 1.3 * len(contents)
    check_sandbox(server, target, "second")
    sandbox = Client(server).create("second")
    assert sandbox.files.read("/second", "bytes") == contents
    assert not sandbox.files.exists("/large")
    assert not sandbox.files.exists("/first")
    sandbox.kill()
    (kept,) = server.home.glob(f"images/converted/*/*.{first[2]['digest'][7:]}")
    kept.write_bytes(kept.read_bytes()[:-1] + b"!")
    target, _, third = converted("third")
    assert (third[:2], third[2] == first[2]) == (first[:2], False)
    check_sandbox(server, target, "third")


def test_without_a_target_the_plain_name_comes_to_load_on_demand(server, registry):
    name = registry.push("referred:1", oci.index(IMAGE.manifest()))
    before = registry.manifest("referred", "1")
    digest = convert(server, name).partition("@")[2]
    assert registry.manifest("referred", "1") == before
    assert registry.manifest("referred", digest)["subject"]["digest"] == IMAGE.manifest().digest
    check_sandbox(server, name, "referred")


def test_an_imported_image_needs_a_target(server, registry, tmp_path):
    layout = oci.write_layout(tmp_path / "layout", {"localhost/imported:1": IMAGE.manifest()})
    assert server.aenv("image", "import", str(layout)).returncode == 0
    assert "name a TARGET" in refusal(server, "localhost/imported:1")
    check_sandbox(server, convert(server, "localhost/imported:1", f"{registry.host}/own"), "own")


def test_a_bad_target_is_refused_before_the_source_is_fetched(server, registry, monkeypatch):
    absent, target = f"{registry.host}/absent", f"{registry.host}/target"
    assert "name a tag" in refusal(server, absent, f"{target}@{IMAGE.manifest().digest}")
    monkeypatch.setitem(server.settings, "AENV_IMAGES__DOCKER_CONFIG", "/dev/null")
    assert f"cannot push to {target}: access was denied" in refusal(server, absent, target)
