"""The terminal in Chromium."""

import os
import re
import shlex
import signal

from playwright.sync_api import expect

from tests.support.browser import MARKUP, link
from tests.support.client import output, succeeded
from tests.support.envd import wait_until


def screen_of(page):
    screen = page.frame_locator("iframe").locator(".xterm-rows")
    expect(screen).to_contain_text("$")
    return screen


def open_terminal(visit, sandbox):
    page = visit(f"sandboxes/{sandbox.sandbox_id}")
    link(page, "Terminal").click()
    return page, screen_of(page)


def type_line(page, line):
    page.keyboard.insert_text(line)
    page.keyboard.press("Enter")


def test_the_terminal_takes_keys_follows_its_size_and_ends_with_its_page(visit, sandbox):
    page, screen = open_terminal(visit, sandbox)
    page.keyboard.type("echo $((6 * 7)) $$ > pid; cat pid\n")
    expect(screen).to_contain_text("42 ")
    type_line(page, f"printf 'h\\303\\251llo %s\\n' {shlex.quote(MARKUP)}")
    expect(screen).to_contain_text(f"héllo {MARKUP}")
    expect(screen.locator("img, em")).to_have_count(0)

    type_line(page, "yes flood$((1 + 1))")
    expect(screen).to_contain_text("flood2")
    page.keyboard.press("Control+c")
    type_line(page, "echo calm$((1 + 2))")
    expect(screen).to_contain_text("calm3")

    width = "stty size < /proc/$(cut -d' ' -f2 pid)/fd/0 | cut -d' ' -f2"
    assert int(output(sandbox, width)) > 100
    page.set_viewport_size({"width": 600, "height": 600})
    wait_until(lambda: int(output(sandbox, width)) < 80)

    assert page.frames[1].evaluate("origin") == "null"
    page.keyboard.press("Shift+Tab")
    expect(link(page, sandbox.sandbox_id)).to_be_focused()
    assert len(sandbox.commands.list()) == 1
    page.keyboard.press("Enter")
    expect(page.get_by_role("figure")).to_have_count(3)
    wait_until(lambda: not sandbox.commands.list())


def test_a_terminal_says_why_it_closed(visit, sandbox):
    page, screen = open_terminal(visit, sandbox)
    status, again = page.get_by_role("status"), page.get_by_role("button", name="New shell")
    type_line(page, "echo first$((0 + 1)); exit 5")
    expect(status).to_have_text("Closed: exited with 5")
    expect(screen).to_contain_text("first1")
    again.click()
    expect(status).to_have_text("Connected")

    paused = "Closed: the sandbox is paused. Resume it for a new shell"
    sandbox.pause()
    expect(status).to_have_text(paused)
    with page.expect_response(f"**/terminals/{sandbox.sandbox_id}"):
        again.click()
    expect(status).to_have_text(paused)
    sandbox.connect()
    again.click()
    expect(status).to_have_text("Connected")

    sandbox.kill()
    expect(status).to_contain_text("Closed: the sandbox has ended")


def test_more_terminals_work_than_a_browser_has_connections(visit, context, page, sandbox):
    address = f"sandboxes/{sandbox.sandbox_id}/terminal"
    tabs = [visit(address, tab=context.new_page()) for _ in range(7)]
    for number, tab in enumerate(tabs):
        screen = screen_of(tab)
        type_line(tab, f"echo tab$(({number} + 10))")
        expect(screen).to_contain_text(f"tab{number + 10}")
    expect(link(visit("sandboxes"), sandbox.sandbox_id)).to_be_visible()
    assert len(sandbox.commands.list()) == 7

    for tab in tabs:
        expect(tab.get_by_role("status")).to_have_text("Connected")
        tab.close()
    wait_until(lambda: not sandbox.commands.list(), 90)


def test_a_terminal_says_when_the_server_is_silent_and_loses_nothing(
    visit, client, sandbox, expected_errors
):
    expected_errors.append("net::ERR_FAILED")
    page, screen = open_terminal(visit, sandbox)
    status = page.get_by_role("status")
    os.kill(client.server.pid, signal.SIGSTOP)
    try:
        type_line(page, "echo a >> typed")
        expect(status).to_have_text("Reconnecting: the server does not answer")
    finally:
        os.kill(client.server.pid, signal.SIGCONT)
    expect(status).to_have_text("Connected")

    page.route("**/terminals/**", lambda route: route.abort())
    type_line(page, "echo b >> typed; echo all: $(cat typed).")
    expect(status).to_contain_text("Reconnecting")
    page.unroute("**/terminals/**")
    expect(screen).to_contain_text("all: a b.")
    expect(status).to_have_text("Connected")


def test_a_restart_closes_a_terminal_and_ends_its_shell(visit, client, sandbox, expected_errors):
    expected_errors.append("net::ERR_")
    page, _ = open_terminal(visit, sandbox)
    client.server.stop()
    client.server.start()
    expect(page.get_by_role("status")).to_contain_text("Closed: the server has restarted")
    assert not sandbox.commands.list()
    page.get_by_role("button", name="New shell").click()
    expect(page.get_by_role("status")).to_have_text("Connected")


def test_what_a_terminal_uses_for_a_while_is_in_the_plot(visit, client, sandbox):
    def is_idle():
        shown = succeeded(client.http.get(f"/console/api/sandboxes/{sandbox.sandbox_id}"))
        return shown["live"]["samples"][-1]["cpu_share"] < 0.002

    page, screen = open_terminal(visit, sandbox)
    wait_until(is_idle)
    program = "import time; held = b'x' * (600 << 20); time.sleep(7)"
    type_line(page, f"python3 -c {shlex.quote(program)}; echo done$((1 + 1))")
    expect(screen).to_contain_text("done2")
    link(page, sandbox.sandbox_id).click()
    plot = page.get_by_role("figure", name="Memory")
    expect(plot).to_contain_text(re.compile(r"peak 6\d\d MiB of 1 GiB"))
    depths = re.findall(r",([\d.]+)", plot.locator("polyline").get_attribute("points"))
    assert min(map(float, depths)) < 45
