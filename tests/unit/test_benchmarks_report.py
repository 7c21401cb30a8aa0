"""A run of the benchmarks gives one report, whatever fails, and the report names nobody."""

import os
import socket
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from benchmarks import description, needs, page
from benchmarks.privacy import scrubbed
from benchmarks.report import Row
from benchmarks.report_file import Outcome, ReportFile
from benchmarks.run import MEASURES
from benchmarks.runner import Runner

ROW = Row("One short command, HTTP", [1], "`runc exec`", [4], "ms")


def works(bench):
    yield ROW


def fails(bench):
    yield Row.alone("Before the failure", [1], "ms")
    raise OSError("no way to https://alice:hunter2@mirror.corp.example/simple")


def is_interrupted(bench):
    raise KeyboardInterrupt


class Run:
    def __init__(self, folder, **measures):
        self.servers = []
        self.report = ReportFile(folder / "report.md", {}, {name: Outcome() for name in measures})
        self.runner = Runner(measures, self.report)

    @contextmanager
    def bench(self):
        self.servers.append("started")
        server = SimpleNamespace(log=lambda: "the server's log")
        yield SimpleNamespace(vmm="container", server=server, restart=lambda: None)
        self.servers.append("torn down")

    @property
    def text(self):
        return self.report.path.read_text()


def test_a_run_goes_on_with_a_new_server_after_a_failure(tmp_path):
    run = Run(tmp_path, first=fails, second=works, third=works)
    assert not run.runner.run(run.bench)
    assert run.servers == ["started", "torn down"] * 2
    assert "| first | failed | 1 | OSError: no way to (URL) (at runner.py:" in run.text
    assert "| third | done | 1 |  |" in run.text
    assert "| Before the failure | 1 |" in run.text
    assert "| VMM | container " in run.text
    assert "server's log" not in run.text


def test_a_measure_that_cannot_run_here_is_left_out_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(needs, "find_program", lambda name: None)
    run = Run(tmp_path, microvm=fails, create=fails, inside=works)
    assert run.runner.run(run.bench)
    assert "| microvm | left out | 0 | it applies only to the VMM firecracker |" in run.text
    assert "| create | left out | 0 | it needs runc: run `apt install runc` |" in run.text


def test_a_server_that_does_not_start_is_reported(tmp_path):
    def refuse():
        raise RuntimeError("aenv serve did not start:\n" + "chatter\n" * 999 + "no loop devices")

    run = Run(tmp_path, first=works)
    assert not run.runner.run(refuse)
    assert "| first | not run |" in run.text
    assert "| the server's start | failed | 0 | RuntimeError: aenv serve did not" in run.text
    assert "no loop devices" in run.text


def test_an_interrupted_run_keeps_its_rows(tmp_path):
    run = Run(tmp_path, first=works, second=is_interrupted, third=works)
    with pytest.raises(KeyboardInterrupt):
        run.runner.run(run.bench)
    for line in str(ROW), "| second | interrupted |", "| third | not run |":
        assert line in run.text


def test_needs_name_only_real_measures():
    assert {*needs.PROGRAMS, *needs.VMMS} <= set(MEASURES)


@pytest.mark.parametrize(
    "private",
    [
        "alice",
        "Buildbox",
        "/home/bob/aenv/cache",
        "bob@corp.example",
        "proxy.corp.example",
        "10.1.2.3",
        "2001:db8::7",
        "postgresql://bob:pw@db/aenv",
        "e2b_0123456789abcdef0123456789abcdef",
        "open sesame",
    ],
)
def test_an_errors_text_loses_what_is_private(monkeypatch, private):
    monkeypatch.setattr(socket, "gethostname", lambda: "buildbox.corp.example")
    monkeypatch.setenv("SUDO_USER", "alice")
    monkeypatch.setenv("AENV_CLUSTER__SECRET", "open sesame")
    before, kind, after = scrubbed(f"POST /v2/sandboxes: 503 '{private}' is full").split("'")
    assert (before, after) == ("POST /v2/sandboxes: 503 ", " is full")
    assert kind in {"(name)", "(path)", "(address)", "(host)", "(URL)", "(token)", "(secret)"}


def test_the_host_is_described():
    facts = description.describe_host()
    for name in ("aenv", "CPU", "Cores", "Memory", "Kernel", "File system"):
        assert facts[name].partition(" ")[0] not in ("", "unknown"), name


@pytest.mark.slow
def test_only_changed_settings_are_listed_and_no_free_text(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AENV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AENV_SANDBOXES__CPUS", "2")
    monkeypatch.setenv("AENV_POOL__MAX_TOTAL", "3")
    monkeypatch.setenv("AENV_BACKENDS__VMM", "firecracker")
    monkeypatch.setenv("AENV_API_KEY", "e2b_" + "5" * 40)
    monkeypatch.setenv("AENV_PLUGINS__FIRECRACKER__KERNEL", "/home/alice/vmlinux")
    assert description.changed_settings() == {
        "api_key": "(not shown)",
        "backends.vmm": '"firecracker"',
        "pool.max_total": "3",
        "plugins.firecracker.kernel": "(not shown)",
    }


@pytest.mark.parametrize(("vmm", "unplaced"), [("container", []), ("firecracker", [str(ROW)])])
def test_the_page_takes_a_reports_rows_but_keeps_the_vmms_apart(tmp_path, vmm, unplaced):
    create = Row.alone("MicroVM: create to first output", [7], "ms", 40)
    outcomes = {"some": Outcome("done", [], [ROW, create])}
    report = ReportFile(tmp_path / "report.md", {"VMM": f"{vmm} 1.0"}, outcomes, {"cpus": "1"})
    report.write()
    new, left = page.with_results(page.PAGE.read_text(), report.path.read_text())
    assert (left, str(create) in new, str(ROW) in new) == (unplaced, True, not unplaced)
