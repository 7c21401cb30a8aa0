"""The built-in image. It comes from the host's shared cache, and is built there if absent."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from aenv_core.images import debian
from aenv_core.images.programs import ProgramResult
from aenv_core.images.service import probe_images
from aenv_core.model.errors import ImageError
from aenv_core.settings.images import ImageSettings
from aenv_core.settings.schema import Settings
from tests.support.registry import HttpServer, Reply, processes_naming

BASE = "localhost/aenv-base"

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
async def root(home):
    home.host = replace(home.host, cache=Settings().cache_path)
    return await home.pull(BASE)


def test_it_has_what_users_expect(root):
    script = """
        id user; getent passwd user | cut -d: -f6,7; cat /etc/sudoers.d/user | tail -1
        type -P python python3 pip git curl ps flock sudo apt-get | wc -l
        python -c 'import ensurepip, ssl, venv'; ls /usr/lib/python3*/EXTERNALLY-MANAGED
        stat -c '%a %U' /code /usr/local/bin /home/user/.bashrc /usr/bin/sudo
    """
    result = subprocess.run(["chroot", root, "bash", "-c", script], capture_output=True, text=True)
    assert result.stdout.splitlines() == [
        "uid=1000(user) gid=1000(user) groups=1000(user),27(sudo)",
        "/home/user:/bin/bash",
        "user ALL=(ALL:ALL) NOPASSWD: ALL",
        *("9", "777 root", "777 root", "644 user", "4755 root"),
    ]
    assert "Traceback" not in result.stderr
    assert (root / "etc/ssl/certs/ca-certificates.crt").stat().st_size > 0


def test_it_holds_nothing_of_the_host(root):
    assert (root / "etc/hostname").read_text() == (root / "etc/resolv.conf").read_text() == ""
    assert socket.gethostname() not in set((root / "etc/hosts").read_text().split()) - {"localhost"}
    assert not any("Proxy" in path.read_text() for path in (root / "etc/apt/apt.conf.d").iterdir())
    assert "lost+found" not in os.listdir(root)


async def test_its_defaults_and_its_only_name(home, root):
    image = await home.resolve(f"{BASE}:latest")
    assert (image.user, image.workdir) == ("user", None)
    assert [finding.level for finding in probe_images(ImageSettings(), home.host)] == ["ok"]
    with pytest.raises(ImageError, match="takes no tag"):
        await home.resolve(f"{BASE}:2")


async def test_failed_builds_say_why_and_leave_nothing(home):
    with HttpServer(lambda _: Reply(404)) as mirror:
        home.settings["debian_mirror"] = f"http://{mirror.host}/debian"
        both = await asyncio.gather(home.resolve(BASE), home.resolve(BASE), return_exceptions=True)
    for error in both:
        assert isinstance(error, ImageError)
        assert "cannot build the base image" in str(error)
        assert mirror.host in str(error)
    assert [path.name for path in home.host.cache.rglob("*")] == ["images", "scratch"]
    [finding] = probe_images(ImageSettings(**home.settings), home.host)
    assert (finding.level, "aenv setup" in finding.cure) == ("warning", True)


def test_a_killed_build_takes_its_programs_along(home):
    asked, release = threading.Event(), threading.Event()

    def stall(_):
        asked.set()
        release.wait(120)
        return Reply(404)

    script = """
import pathlib, sys
from aenv_core.images.service import setup_images
from aenv_core.interfaces.provider import Host
from aenv_core.settings.images import ImageSettings
cache = pathlib.Path(sys.argv[1])
setup_images(ImageSettings(debian_mirror=sys.argv[2]), Host(cache, cache, "", cache), print)
"""
    with HttpServer(stall) as mirror:
        command = [sys.executable, "-c", script, home.host.cache, f"http://{mirror.host}"]
        with subprocess.Popen(command) as builder:
            assert asked.wait(120)
            assert processes_naming(home.host.cache / "images")
            builder.kill()
        deadline = time.monotonic() + 30
        while processes_naming(home.host.cache) and time.monotonic() < deadline:
            time.sleep(0.05)
        left = processes_naming(home.host.cache)
        release.set()
    assert left == []


def test_the_probe_fails_on_a_docker_config_that_cannot_be_read(home, tmp_path):
    findings = probe_images(ImageSettings(docker_config=tmp_path / "absent"), home.host)
    assert (findings[0].level, "absent" in findings[0].message) == ("failure", True)


async def test_an_old_keyring_is_named_with_its_cure(monkeypatch, tmp_path):
    async def fail(*arguments, **options):
        return ProgramResult(
            25, "", "W: GPG error: NO_PUBKEY 6ED0E7B82643E131\nE: It is not signed.\n"
        )

    monkeypatch.setattr(debian, "run_program", fail)
    with pytest.raises(ImageError, match=r"install the newer .*debian-archive-keyring"):
        await debian.bootstrap(tmp_path / "root", "http://mirror.test/debian", print)
