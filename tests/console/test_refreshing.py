"""Views follow the server, outlast its failures, and keep the reader's place."""

import re

import pytest
from e2b import Template
from playwright.sync_api import expect

from tests.support.browser import link, row
from tests.support.client import succeeded

SCROLLED = "() => document.querySelector('.wide').scrollLeft"
SELECTED = "getSelection().toString()"


@pytest.fixture
def refresh(page):
    """Has the view read again now, as it does when its tab is shown, and waits until it has."""

    def refresh():
        page.locator(".updated").evaluate("(stamp) => (stamp.textContent = '-')")
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        expect(page.locator(".updated")).to_contain_text("Updated")

    return refresh


def test_a_refresh_keeps_the_sideways_scroll_and_the_focus(visit, page, client, sandbox, refresh):
    page.set_viewport_size({"width": 420, "height": 700})
    visit("sandboxes")
    link(page, sandbox.sandbox_id).focus()
    page.locator(".wide").evaluate("(box) => (box.scrollLeft = 150)")
    with client.create() as newer:
        refresh()
        expect(row(page, newer.sandbox_id)).to_be_visible()
        assert page.evaluate(SCROLLED) == 150
        expect(link(page, sandbox.sandbox_id)).to_be_focused()

        link(page, "Nodes").click()
        expect(row(page, "container")).to_contain_text("ready2 of")
        page.locator(".wide").focus()
        page.locator(".wide").evaluate("(box) => (box.scrollLeft = 150)")
    refresh()
    expect(row(page, "container")).to_contain_text("ready1 of")
    assert page.evaluate(SCROLLED) == 150
    expect(page.locator(".wide")).to_be_focused()


def test_a_sandbox_ends_under_a_selection_and_a_healthy_end_reads_so(visit, sandbox):
    page = visit(f"sandboxes/{sandbox.sandbox_id}")
    expect(page.locator(".heading .badge")).to_have_text("running")
    page.get_by_role("heading", name=sandbox.sandbox_id).select_text()
    sandbox.kill()
    expect(page.locator(".heading .badge")).to_have_text("ended")
    assert page.evaluate(SELECTED) == sandbox.sandbox_id
    expect(page.locator(".facts")).to_contain_text("its client closed it")
    expect(page.get_by_label("Log")).to_contain_text("The sandbox ended: its client closed it")
    expect(page.locator("main")).not_to_contain_text("killed")

    page.goto("/console#/records?task=live")
    expect(row(page, sandbox.sandbox_id)).to_contain_text("its client closed it")


def test_a_build_ends_under_a_selection(visit, client):
    waiting = succeeded(client.http.post("/v3/templates", json={"name": "watched"}))
    page = visit(f"templates/{waiting['templateID']}")
    build = row(page, waiting["buildID"])
    expect(build).to_contain_text("waiting")
    link(page, waiting["buildID"]).select_text()
    path = f"/v2/templates/{waiting['templateID']}/builds/{waiting['buildID']}"
    steps = [{"type": "RUN", "args": ["echo the step; exit 1"]}]
    client.http.post(path, json={"fromTemplate": "base", "steps": steps}).raise_for_status()
    expect(build).to_contain_text("failed")
    assert page.evaluate(SELECTED) == waiting["buildID"]

    later = Template.build_in_background(Template().from_template("base"), "watched", **client.sdk)
    expect(row(page, later.build_id)).to_contain_text("ready")


@pytest.mark.parametrize("section", ["failures", "sandboxes"])
def test_a_view_whose_first_load_fails_tries_again(visit, page, section, expected_errors):
    expected_errors.append("status of 503")
    reads = re.compile(r"/api/(?!key)")
    page.route(reads, lambda call: call.fulfill(status=503, json={"message": "it is away"}))
    visit(section)
    expect(page.get_by_role("alert")).to_have_text("It is away")
    expect(page.get_by_text("Not loaded. Trying again")).to_be_visible()
    expect(page.get_by_role("heading", name=section)).to_be_visible()
    page.unroute(reads)
    expect(page.locator(".updated")).to_contain_text("Updated")
    expect(page.get_by_role("alert")).to_be_empty()
    expect(page.get_by_text("Not loaded")).to_have_count(0)


def test_a_click_on_the_current_tab_loads_it_again(visit, page, expected_errors):
    expected_errors.append("net::ERR_FAILED")
    page.add_init_script("Object.defineProperty(document, 'hidden', { value: true })")  # no polls
    for section in ("Nodes", "Templates", "Sandboxes", "Failures"):
        page.route(re.compile(r"/api/(?!key)"), lambda call: call.abort(), times=1)
        if section == "Nodes":
            visit("nodes")
        else:
            link(page, section).click()
        expect(page.get_by_role("alert")).to_have_text("The server cannot be reached")
        link(page, section).click()
        expect(page.locator(".updated")).to_contain_text("Updated")
        expect(page.get_by_role("alert")).to_be_empty()


def test_failures_and_records_refresh_and_times_have_their_zone(visit, client, refresh):
    zoned = re.compile(r"\d\d:\d\d:\d\d GMT\+5:30")
    labels = {"run": "followed", "task": "latecomer"}
    page = visit("failures?label=run%3Dfollowed")
    expect(page.get_by_text("No sandbox that matches")).to_be_visible()
    expect(page.locator(".updated")).to_contain_text(zoned)
    client.create(metadata=labels).kill()
    link(page, "latecomer").click()

    expect(page.get_by_role("table", name="Records")).to_contain_text(zoned)
    with client.create(metadata=labels) as later:
        pass
    refresh()
    link(page, later.sandbox_id).click()
    expect(page.locator(".facts")).to_contain_text(zoned)
    expect(page.locator(".log time").first).to_have_text(zoned)


def test_back_returns_to_the_place_in_a_list(visit, page, client):
    def end_one():
        with client.create(metadata={"task": "listed"}) as sandbox:
            return sandbox.sandbox_id

    oldest, *_ = [end_one() for _ in range(6)]
    page.set_viewport_size({"width": 500, "height": 200})
    visit("records?task=listed")
    chosen = link(page, oldest)
    chosen.scroll_into_view_if_needed()
    page.locator(".wide").evaluate("(box) => (box.scrollLeft = 10)")
    chosen.focus()
    before = chosen.bounding_box()
    assert page.evaluate("scrollY") > 100
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name=oldest)).to_be_visible()
    assert page.evaluate("scrollY") == 0

    newer = end_one()
    page.go_back()
    expect(link(page, newer)).to_be_attached()
    expect(chosen).to_be_focused()
    assert chosen.bounding_box() == pytest.approx(before, abs=1)
