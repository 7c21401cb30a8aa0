import json
import logging

import pytest

from aenv_core.operations.logs import LogFormatter
from aenv_core.settings.schema import Settings

CLUSTER = {"catalog_url": "postgresql://aenv:hunter2@db/aenv", "secret": "s3cret" * 6}


def line(message, log_format):
    record = logging.makeLogRecord({"msg": message, "levelname": "INFO"})
    return LogFormatter(Settings(log_format=log_format, cluster=CLUSTER)).format(record)


@pytest.mark.parametrize("log_format", ["text", "json"])
@pytest.mark.parametrize(
    ("message", "secret"),
    [
        (f"the key e2b_{'ab' * 20}.", "abab"),
        ("https://me:hunter2@registry/v2", "hunter2"),
        ("GET /files?path=a&signature=v1_abc&x=1", "v1_abc"),
        ("https://bucket/key?X-Amz-Signature=deadbeef", "deadbeef"),
        (f"it has {CLUSTER['secret']}", "s3cret"),
    ],
)
def test_secrets_are_hidden(message, secret, log_format):
    assert secret not in line(message, log_format)
    assert "***" in line(message, log_format)


def test_a_message_stays_one_line():
    message = "a\n2030-01-01 ERROR forged\x1b[2J"
    assert line(message, "text").isprintable()
    assert json.loads(line(message, "json"))["message"] == message
