"""With DEPLOY_CACHE=FOLDER, the Debian root and the image's layers are kept for the next run."""

import itertools
import os
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from aenv_core.host.namespaces import entered_network
from tests.deploy.containers import HOST_NETWORK, Container
from tests.deploy.images import Buildah, bootstrap_debian, copy_checkout
from tests.install.tools import run
from tests.support.cluster import open_site
from tests.support.s3 import isolate_from_aws


def _scratch():
    return tempfile.TemporaryDirectory(prefix="aenv-deploy-", dir="/var/tmp")


@pytest.fixture(scope="session")
def cache():
    with _scratch() as scratch:
        folder = Path(os.environ.get("DEPLOY_CACHE") or scratch).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


@pytest.fixture
def folder():
    with _scratch() as scratch:
        yield Path(scratch)


@pytest.fixture(scope="session")
def debian(cache):
    with entered_network(HOST_NETWORK):
        return bootstrap_debian(cache / "debian")


@pytest.fixture(scope="session")
def image(cache, debian):
    with closing(Buildah(cache / "buildah")) as buildah:
        with _scratch() as source, entered_network(HOST_NETWORK):
            copy_checkout(Path(source))
            image = buildah.build(debian, Path(source))
        yield image


@pytest.fixture(scope="session")
def site():
    with open_site() as site:
        yield site


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    isolate_from_aws(monkeypatch)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def make_container(site, image, folder):
    """From the image, with a layer of its own to write to. A failing test shows its log."""
    numbers = itertools.count()

    def make_container(command=None, env=None, entrypoint=None, **traits):
        own = folder / f"container-{next(numbers)}"
        for name in ("root", "upper", "work"):
            (own / name).mkdir(parents=True)
        layers = f"lowerdir={image.root},upperdir={own}/upper,workdir={own}/work"
        run("mount", "-t", "overlay", "-o", layers, "overlay", own / "root")
        cleanup.callback(run, "umount", "--lazy", own / "root")
        arguments = [*(entrypoint or image.entrypoint), *(command or image.command)]
        container = Container(site, own / "root", own, arguments, image.env | (env or {}), **traits)
        cleanup.callback(lambda: print(container.log()))
        cleanup.callback(container.kill)
        return container

    with ExitStack() as cleanup:
        yield make_container
