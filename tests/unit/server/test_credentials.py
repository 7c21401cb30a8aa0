import re

import pytest

from aenv_core.model.errors import SetupError
from aenv_core.server.credentials import ensure_api_key, ensure_signing_secret
from aenv_core.settings.schema import Settings


def test_secrets_are_made_once_and_for_root_alone(tmp_path):
    key, secret = ensure_api_key(Settings(), tmp_path), ensure_signing_secret(tmp_path)
    assert re.fullmatch("e2b_[0-9a-f]{40}", key)
    assert len(secret) == 32
    assert (ensure_api_key(Settings(), tmp_path), ensure_signing_secret(tmp_path)) == (key, secret)
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")}
    assert modes == {"secrets": 0o700, "api-key": 0o600, "signing-secret": 0o600}


def test_a_key_in_the_settings_wins_and_is_not_stored(tmp_path):
    stored = ensure_api_key(Settings(), tmp_path)
    assert ensure_api_key(Settings(api_key="e2b_1"), tmp_path) == "e2b_1"
    assert ensure_api_key(Settings(), tmp_path) == stored


def test_an_empty_file_is_never_taken_as_a_secret(tmp_path):
    (tmp_path / "secrets").mkdir()
    (tmp_path / "secrets/api-key").write_text("\n")
    (tmp_path / "secrets/signing-secret").write_text("")
    with pytest.raises(SetupError, match="api-key is damaged"):
        ensure_api_key(Settings(), tmp_path)
    with pytest.raises(SetupError, match="signing-secret is damaged"):
        ensure_signing_secret(tmp_path)
