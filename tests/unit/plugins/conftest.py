import importlib
import os
import sys
from functools import partial

import pytest

from aenv_core.interfaces.provider import Host
from aenv_core.plugins.selection import select_plugins
from aenv_core.settings.sources import Sources
from tests.support.plugins import install_plugin


@pytest.fixture
def host(tmp_path):
    (tmp_path / "home").mkdir()
    return Host(tmp_path / "home", tmp_path / "cache", "00000000", tmp_path / "agent")


@pytest.fixture
def install(tmp_path, monkeypatch):
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    yield partial(install_plugin, site)
    for name in [name for name in sys.modules if name.startswith("acme_")]:
        del sys.modules[name]


@pytest.fixture
def select(tmp_path, monkeypatch, host):
    for name in [name for name in os.environ if name.startswith("AENV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AENV_HOME_PATH", str(host.home))

    def select(text=""):
        importlib.invalidate_caches()
        (tmp_path / "config.toml").write_text(text)
        sources = Sources.read(tmp_path / "config.toml")
        return select_plugins(sources, sources.settings())

    return select
