"""A sandbox's pages in a browser that adds headers, and under their own host name."""

import httpx
import pytest
from playwright.sync_api import expect

from tests.support.client import WEB_PORT, route

# It marks whatever it runs in, and asks to be stored for a year.
SITE = """
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_script = self.path.endswith(".js")
        self.send_response(200)
        self.send_header("Content-Type", "text/javascript" if is_script else "text/html")
        self.send_header("Cache-Control", "max-age=31536000, immutable")
        self.end_headers()
        script = b"self.marked = true"
        self.wfile.write(script if is_script else b"<h1>Sandbox</h1><script>%s</script>" % script)

    def log_message(self, *_):
        pass

server = ThreadingHTTPServer(("", 8000), Handler)
print("ready", flush=True)
server.serve_forever()
"""
REGISTER = "navigator.serviceWorker.register('/worker.js').then(() => 'left', (e) => e.message)"


@pytest.fixture(scope="module")
def site(client):
    with client.create(timeout=600) as sandbox:
        sandbox.files.write("/tmp/own_site.py", SITE)
        sandbox.commands.run("read -r < <(exec python3 /tmp/own_site.py 2> /dev/null)")
        yield sandbox


@pytest.fixture
def tab(context):
    return context.new_page()


def expect_the_real_console(tab):
    tab.goto("/console")
    expect(tab.get_by_label("API key")).to_be_visible()
    assert tab.evaluate("self.marked") is None
    assert tab.evaluate("navigator.serviceWorker.getRegistrations()") == []


def test_a_page_that_headers_name_does_not_run_and_is_not_stored(bridge, tab, site):
    with bridge.adding(route(site)):
        for path in ("/", "/console"):
            tab.goto(path)
            expect(tab.get_by_role("heading")).to_have_text("Sandbox")
            assert tab.evaluate("[origin, self.marked]") == ["null", None]
        tab.goto("/console/main.js")
    expect_the_real_console(tab)


def test_a_sandbox_cannot_answer_for_a_service_worker(bridge, tab, site):
    tab.goto("/health")
    with bridge.adding(route(site)):
        assert "(403)" in tab.evaluate(REGISTER)
    expect_the_real_console(tab)


@pytest.mark.parametrize("name", ["main.js", "format.js"])
def test_a_sandbox_cannot_answer_for_one_of_the_consoles_scripts(tab, site, name):
    def to_sandbox(call):
        call.continue_(headers=call.request.headers | route(site))

    tab.route(f"**/console/{name}", to_sandbox)
    with tab.expect_console_message(lambda line: "integrity" in line.text):
        tab.goto("/console")
    assert tab.evaluate("self.marked") is None
    expect(tab.get_by_text("The console has not loaded")).to_be_visible()
    expect(tab.get_by_label("API key")).to_be_hidden()


def test_a_page_under_its_own_host_name_has_all_its_powers(tab, site):
    origin = f"http://{site.get_host(WEB_PORT)}"
    headers = tab.goto(f"{origin}/console").headers
    assert headers["cache-control"] == "max-age=31536000, immutable"
    assert tab.evaluate("[origin, self.marked, localStorage.length]") == [origin, True, 0]
    assert tab.evaluate(REGISTER) == "left"


def test_every_other_way_to_name_a_sandbox_is_confined_and_keeps_its_body(client, site):
    label = f"{WEB_PORT}-{site.sandbox_id}"
    agentenv = {"x-agentenv-sandbox-id": site.sandbox_id, "x-agentenv-target-port": str(WEB_PORT)}
    ways = [
        (f"http://{label}.aenv:port@127.0.0.1:{client.server.port}/", {}),
        (f"{client.server.url}/proxy/", agentenv),
        (client.server.url, route(site) | {"host": "8000-another.localhost"}),
    ]
    for url, headers in ways:
        reply = httpx.get(url, headers=headers, trust_env=False)
        assert reply.text == "<h1>Sandbox</h1><script>self.marked = true</script>"
        assert reply.headers["content-security-policy"] == "sandbox; default-src 'none'"
        assert reply.headers["cache-control"].startswith("no-store")
        worker = httpx.get(url, headers=headers | {"service-worker": "script"}, trust_env=False)
        assert worker.status_code == 403
