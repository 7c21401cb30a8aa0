"""A kernel that allows few ublk devices, of which the lab has none."""

import errno
import platform
from unittest.mock import Mock

import pytest

from aenv_overlaybd import provider
from aenv_overlaybd.server import ublk_control
from aenv_overlaybd.settings import OverlaybdSettings


@pytest.fixture(autouse=True)
def two_devices(tmp_path, monkeypatch):
    (tmp_path / "ublks_max").write_text("2\n")
    monkeypatch.setattr(ublk_control, "_LIMIT", tmp_path / "ublks_max")
    monkeypatch.setattr(ublk_control, "_DEVICES", tmp_path)


def test_a_refusal_at_the_limit_names_it(tmp_path, monkeypatch):
    monkeypatch.setattr(ublk_control, "_call", Mock(side_effect=OSError(errno.EACCES, "denied")))
    for number, cause in enumerate(["denied", "all 2 ublk devices .* higher ublks_max"]):
        (tmp_path / f"ublkc{number}").touch()
        with pytest.raises(OSError, match=cause):
            ublk_control.add("0123abcd", 1, 4096)


@pytest.mark.parametrize(("kernel", "warns"), [("6.8.0", True), ("6.18.0", False)])
def test_doctor_names_the_limit(monkeypatch, kernel, warns):
    monkeypatch.setattr(platform, "release", lambda: kernel)
    monkeypatch.setattr(provider, "why_no_ublk", lambda: None)
    findings = provider.probe(OverlaybdSettings(), Mock())
    assert any("only 2 ublk devices" in finding.message for finding in findings) == warns
