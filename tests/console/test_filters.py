"""What is typed into the filter, and what a link holds."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import link


@pytest.fixture(scope="module")
def runs(client):
    """Two runs, each with a sandbox that lives and one that has ended. Gives the live ones' ids."""
    labels = [{"batch": name, "task": f"of-{name}"} for name in "ab"]
    for each in labels:
        client.create(metadata=each).kill()
    with client.create(metadata=labels[0]) as a, client.create(metadata=labels[1]) as b:
        yield a.sandbox_id, b.sandbox_id


def submit(page, text):
    page.get_by_label("Label", exact=True).fill(text)
    page.keyboard.press("Enter")


def expect_only(page, task, chips):
    expect(page.locator(".filters .chip")).to_have_text(chips)
    expect(page.locator("tbody tr")).to_contain_text([task])
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_role("alert")).to_be_empty()


@pytest.mark.parametrize("section", ["failures", "records", "sandboxes"])
def test_spaces_around_a_typed_label_do_not_count(visit, runs, section):
    page = visit(section)
    submit(page, " batch=a ")
    expect_only(page, "of-a", ["batch=a"])
    submit(page, "batch = b")
    expect_only(page, "of-b", ["batch=b"])


def test_an_id_finds_its_sandbox_live_or_ended(visit, client, runs):
    with client.create() as ended:
        pass
    page = visit()
    for section, sandbox_id in (("Sandboxes", runs[0]), ("Failures", ended.sandbox_id)):
        link(page, section).click()
        expect(page.get_by_role("heading", name=section)).to_be_visible()
        for text in ("nosuch", "../key"):
            submit(page, text)
            expect(page.get_by_role("note")).to_contain_text(f"No sandbox has the id {text}.")
        submit(page, f" {sandbox_id} ")
        expect(page.get_by_role("heading", name=sandbox_id)).to_be_visible()


def test_a_links_chips_are_the_filters_that_apply(visit, runs):
    twice = "label=batch%3Da&label=batch%3Db"
    later = "Ignored label=batch=a: a later value applies."
    links = [
        (f"failures?{twice}", "of-b", ["batch=b"], later),
        ("sandboxes?task=of-a", "of-a", ["task: of-a"], ""),
        (f"sandboxes?{twice}", "of-b", ["batch=b"], later),
        ("records?label=batch%3Da&label=batch%3Da&task=", "of-a", ["batch=a"], "names no task"),
        ("sandboxes?task=of-b&fault=platform&offset=x", "of-b", ["task: of-b"], "no such filter"),
        ("records?task=of-b&task=of-a&label=batch", "of-a", ["task: of-a"], "name=value"),
        ("failures?since=abc&task=of-b", "of-b", ["task: of-b"], "since=abc: a period is a number"),
    ]
    page = visit("nodes")
    expect(page.get_by_role("heading", name="Nodes")).to_be_visible()
    for address, task, chips, note in links:
        page.goto(f"/console#/{address}")
        expect_only(page, task, chips)
        expect(page.locator(".note")).to_contain_text(note)
    expect(page.get_by_label("Ended in")).to_have_value("86400")
