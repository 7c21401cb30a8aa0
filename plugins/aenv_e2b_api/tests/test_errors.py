import pytest

from aenv_core.model import errors
from aenv_e2b_api.errors import api_failure, sandbox_failure, sandbox_refusal


def test_a_full_node_has_the_words_that_harbor_waits_on():
    failure = api_failure(errors.CapacityError("no memory"))
    assert failure.status == 429
    assert "maximum number of concurrent" in failure.message
    assert "no memory" in failure.message
    assert b"retry-after" in dict(failure.headers)


def test_a_key_at_its_limit_has_those_words_too_but_reads_as_a_quota():
    failure = api_failure(errors.QuotaError("the key 'a' is limited to 2 CPUs"))
    assert failure.status == 429
    assert failure.message.startswith("the key 'a' is limited to 2 CPUs")
    assert "maximum number of concurrent" in failure.message
    assert b"retry-after" in dict(failure.headers)


def test_an_absent_node_or_catalog_asks_for_a_retry():
    error = errors.UnavailableError("the catalog cannot be reached")
    for failure in api_failure(error), sandbox_failure(error):
        assert (failure.status, dict(failure.headers)) == (503, {b"retry-after": b"1"})
    refusal = sandbox_refusal(error)
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")


def test_a_missing_sandbox_is_404_to_the_api_and_502_to_its_traffic():
    error = errors.SandboxNotFoundError("abc")
    assert api_failure(error).status == 404
    failure = sandbox_failure(error)
    assert (failure.status, failure.rpc_code) == (502, "unavailable")
    assert "was not found" in failure.message
    assert "sandbox was killed or reached its end of life" in failure.message


def test_a_closed_port_does_not_read_as_a_dead_sandbox():
    failure = sandbox_failure(errors.PortClosedError("nothing listens on 80"))
    assert failure.status == 502
    assert "port is not open" in failure.message
    assert "was not found" not in failure.message


@pytest.mark.parametrize("describe", [api_failure, sandbox_failure])
def test_a_bug_is_logged_and_not_shown(describe, caplog):
    body = describe(KeyError("secret detail")).body
    assert body["code"] == 500
    assert "secret detail" not in body["message"]
    assert "secret detail" in caplog.text
