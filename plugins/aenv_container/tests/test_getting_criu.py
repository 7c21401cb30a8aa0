"""Finding, downloading, building and probing CRIU. A tiny source stands in for the real one."""

import hashlib
import io
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from aenv_container.criu import binary, build, source
from aenv_container.criu.binary import built_path, find_criu
from aenv_container.criu.self_test import working_criu
from aenv_container.probe import probe
from aenv_container.settings import ContainerSettings
from aenv_core.guest.binary import agent_path
from aenv_core.interfaces.provider import Host
from aenv_core.model.errors import SetupError
from aenv_core.settings.schema import Settings

DEFAULTS = ContainerSettings()


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path / "home", tmp_path / "cache", "0" * 8, agent_path())


def script(version):
    return f"#!/bin/sh\necho Version: {version}\n"


def install(path, version):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script(version))
    path.chmod(0o755)
    return path


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    """An old CRIU hides any that the host has."""
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:/usr/bin:/bin")
    return install(tmp_path / "bin/criu", "3.17.1")


@pytest.fixture
def offer(tmp_path, monkeypatch, on_path):
    """Offers a source at the last of three places. The first has none, the second another."""

    def offer(recipe):
        archive = tmp_path / "source.tar.xz"
        with tarfile.open(archive, "w:xz") as tar:
            files = {"Makefile": f".PHONY: criu\ncriu:\n\t{recipe}\n", "script": script("4.2.1")}
            for name, text in files.items():
                member = tarfile.TarInfo(f"criu-4.2.1/{name}")
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
        places = [path.as_uri() for path in (tmp_path / "absent", on_path, archive)]
        monkeypatch.setattr(build, "PATCHES", ())
        monkeypatch.setattr(source, "_PLACES", places)
        monkeypatch.setattr(source, "_DEBIAN", (tmp_path / "absent").as_uri())
        monkeypatch.setattr(source, "_SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
        return archive

    return offer


def set_up(host, settings=DEFAULTS):
    said = []
    build.setup(settings, host, said.append)
    return "\n".join(said)


def test_the_setting_comes_before_the_cache_and_the_path_never(host, on_path, tmp_path):
    install(on_path, "4.10")
    with pytest.raises(SetupError, match="has not been built"):
        find_criu(host.cache)
    assert install(built_path(host.cache), "4.2.1") == find_criu(host.cache)
    assert install(tmp_path / "own", "5.0") == find_criu(host.cache, tmp_path / "own")
    with pytest.raises(SetupError, match=r"plugins\.container\.criu"):
        set_up(host, ContainerSettings(criu=install(tmp_path / "own", "4.2")))


def test_set_ups_at_once_build_once(host, offer):
    offer("install -D script criu/criu")
    with ThreadPoolExecutor() as threads:
        said = "".join(threads.map(set_up, [host] * 3))
    assert said.count("Building CRIU") == said.count("expected SHA-256") == 1
    assert find_criu(host.cache) == built_path(host.cache)
    assert set_up(host) == ""


def test_a_source_that_is_not_verified_is_not_built(host, offer):
    archive = offer("install -D script criu/criu")
    archive.write_bytes(archive.read_bytes() + bytes(4))
    assert "cannot be downloaded" in set_up(host)
    assert not built_path(host.cache).exists()


def test_a_source_that_our_fixes_do_not_fit_is_not_built(host, offer, monkeypatch):
    offer("install -D script criu/criu")
    monkeypatch.setattr(build, "PATCHES", binary.PATCHES)
    assert "fixes do not fit this release of CRIU (01-file-locks.patch)" in set_up(host)
    assert not built_path(host.cache).exists()


def test_a_changed_patch_needs_a_new_build_but_a_changed_header_does_not(tmp_path, monkeypatch):
    before, (first, *others) = built_path(tmp_path), binary.PATCHES
    monkeypatch.setattr(binary, "PATCHES", [copy := tmp_path / first.name, *others])
    copy.write_text(f"Another header\n{first.read_text()}")
    assert built_path(tmp_path) == before
    copy.write_text(first.read_text().replace("aenv_lock_count", "count"))
    assert built_path(tmp_path) != before


def test_a_failed_build_leaves_its_log_and_no_program(host, offer):
    offer("install -D script criu/criu; echo broken; false")
    assert "build.log says why" in set_up(host)
    assert "broken" in (host.cache / "criu/build.log").read_text()
    assert {path.stem for path in (host.cache / "criu").iterdir()} == {"build"}


def test_missing_packages_are_named_and_sandboxes_still_run(host, on_path, monkeypatch):
    monkeypatch.setitem(build._HEADERS, "libnet1-dev", "absent.h")
    assert "apt install libnet1-dev" in set_up(host)
    containers, criu = probe(DEFAULTS, host)
    assert (containers.level, criu.level) == ("ok", "warning")
    assert "apt install libnet1-dev" in criu.cure


def test_only_a_criu_that_restores_passes_and_it_is_tried_once(host, monkeypatch):
    install(built_path(host.cache), "4.2.1")
    assert "failed a trial" in working_criu(DEFAULTS, host).message
    assert list((host.cache / "criu/passed").iterdir()) == []
    settings = ContainerSettings(criu=find_criu(Settings().cache_path))
    passed = working_criu(settings, host).kernel_facts.stat()
    assert working_criu(settings, host).kernel_facts.stat() == passed
    assert probe(settings, host)[1].level == "ok"
    monkeypatch.setattr("aenv_container.criu.self_test.has_patches", lambda _: False)
    _, criu = probe(settings, host)
    assert (criu.level, "lacks aenv's fixes" in criu.message) == ("warning", True)
