import base64

import httpx
import pytest

from aenv_core.model.errors import InvalidRequestError
from aenv_e2b_api.addressing import Address, Addressing


def find(domains, **headers):
    pairs = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    return Addressing(domains).find(pairs)


def test_headers_name_the_sandbox_and_stay_outside_it():
    address = find([], host="80-other.localhost", e2b_sandbox_id="abc", e2b_sandbox_port="8000")
    assert address[:2] == ("abc", 8000)
    assert {b"e2b-sandbox-id", b"e2b-sandbox-port"} <= set(address.headers)
    assert find([], e2b_sandbox_id="abc").port == 49983


def test_agentenvs_headers_outrank_e2bs_and_need_a_port():
    ours = {"x_agentenv_sandbox_id": "abc", "x_agentenv_target_port": "80"}
    assert find([], e2b_sandbox_id="other", e2b_sandbox_port="1", **ours)[:2] == ("abc", 80)
    with pytest.raises(InvalidRequestError, match="x-agentenv-target-port"):
        find([], x_agentenv_sandbox_id="abc")


@pytest.mark.parametrize("port", ["", "0", "65536", "-1", "http", "9" * 5000])
def test_a_bad_port_is_refused(port):
    with pytest.raises(InvalidRequestError, match="not a port"):
        find([], e2b_sandbox_id="abc", e2b_sandbox_port=port)


@pytest.mark.parametrize(
    "host", ["80-abc.localhost:8000", "80-abc.box.test", "80-ABC.Box.Test:443", "80-abc.box.test."]
)
def test_a_host_under_a_proxy_domain_names_the_sandbox(host):
    assert find(["box.test:8443"], host=host) == Address("abc", 80)


@pytest.mark.parametrize("host", ["box.test", "api.box.test", "80-abc.other.test", "10.0.0.1:80"])
def test_other_hosts_are_for_the_api(host):
    assert find(["box.test"], host=host) is None


@pytest.mark.parametrize("authorization", ["Bearer x", "Basic !", "Basic dXNlcjo="])
def test_ordinary_credentials_name_no_sandbox(authorization):
    assert find([], authorization=authorization) is None


@pytest.mark.parametrize("domains", [[], ["x:secret@node.test:8000"]])
def test_a_domain_can_carry_the_label_as_credentials(domains):
    url = httpx.URL(f"http://80-abc.{Addressing(domains).domain('node.test:8000')}")
    assert url.netloc == b"node.test:8000"
    authorization = "Basic " + base64.b64encode(url.userinfo).decode()
    address = find(domains, host="node.test:8000", authorization=authorization)
    assert address == Address("abc", 80, (b"authorization",))


def test_the_domain_is_the_operators_or_else_follows_the_request():
    assert Addressing(["a.test", "b.test"]).domain("127.0.0.1:8000") == "a.test"
    assert Addressing([]).domain("127.0.0.1:8000") == "localhost:8000"
    assert Addressing([]).domain("[::1]") == "localhost"
    assert Addressing([]).domain("localhost:8000", is_tls=True) == "aenv:port@localhost:8000"
