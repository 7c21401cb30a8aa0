import sys

import pytest

from aenv_core.model.errors import SetupError
from aenv_core.plugins.backends import open_backends

BASE = '[backends]\nvmm = "idle"\nfrontends = []\n'
WITH_MINE = BASE + 'scheduler = "mine"\n'
SCHEDULER = "@hookimpl\ndef aenv_scheduler(): return provider()"
CONFIGURABLE = """
class Mine(BaseModel):
    password: str
    weight: int = 1
    zones: list[str] = []

@hookimpl
def aenv_scheduler(): return provider(settings=Mine)
"""


@pytest.fixture(autouse=True)
def idle_vmm(install):
    install("idle", "@hookimpl\ndef aenv_vmm(): return provider()")


def refusal(select, text):
    with pytest.raises(SetupError) as caught:
        select(text)
    (line,) = str(caught.value).splitlines()
    return line


def test_built_ins_are_the_defaults(select):
    assert [offer.name for offer in select(BASE).besides_vmms] == ["filesystem", "local", "spread"]


def test_only_chosen_plugins_are_imported(install, select):
    install("mine", SCHEDULER)
    install("unused", "raise RuntimeError")
    assert select(WITH_MINE).scheduler.name == "mine"
    assert "acme_unused" not in sys.modules


def test_the_chosen_plugin_alone_answers_for_its_role(install, select):
    install("mine", SCHEDULER + "\n@hookimpl(tryfirst=True)\ndef aenv_vmm(): return provider()")
    install("other", "@hookimpl\ndef aenv_vmm(): return provider(priority=7)")
    selection = select(
        '[backends]\nvmm = "other"\nfrontends = []\nscheduler = "mine"\n[plugins.mine]'
    )
    assert selection.vmms[0].provider.priority == 7


def test_a_frontend_with_a_question_mark_need_not_be_installed(install, select):
    install("mine", "@hookimpl\ndef aenv_frontend(): return provider()")
    chosen = '[backends]\nvmm = "idle"\nfrontends = ["absent{}", "mine?", "mine"]'
    assert [offer.name for offer in select(chosen.format("?")).frontends] == ["mine"]
    assert "'absent', which is not installed" in refusal(select, chosen.format(""))


def test_missing(select):
    line = refusal(select, WITH_MINE)
    assert "backends.scheduler (in " in line
    assert "'mine', which is not installed; install its package, or name one of" in line
    assert "spread" in line


@pytest.mark.parametrize("names", [("acme-one", "acme-two"), ("acme-two", "acme-one")])
def test_duplicated(install, select, names):
    for package in names:
        install("mine", SCHEDULER, package)
    assert "offered by acme-one and acme-two; uninstall all but one" in refusal(select, WITH_MINE)


def test_wrong_role(select):
    line = refusal(select, BASE + 'scheduler = "local"')
    assert "which offers a block_storage; name one that offers a scheduler" in line


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import absent_library", "No module named 'absent_library'"),
        ("def (", "SyntaxError"),
        ("raise RuntimeError('two\\nlines')", "two lines"),
        ("assert False, 'too old'", "too old"),
        ("raise SystemExit(3)", "SystemExit"),
        ("", "no function marked @hookimpl"),
        ("def aenv_scheduler(): return provider()", "aenv_scheduler without @hookimpl"),
        ("@hookimpl\ndef aenv_sheduler(): ...", "aenv_sheduler (is aenv_scheduler meant?)"),
        ("@hookimpl\nasync def aenv_scheduler(): ...", "async def"),
        ("@hookimpl\ndef aenv_scheduler(settings): ...", "settings"),
        ("@hookimpl\ndef aenv_scheduler(): ...", "NoneType from aenv_scheduler, not a Provider"),
        ("@hookimpl\ndef aenv_scheduler(): 1 / 0", "ZeroDivisionError"),
        ("@hookimpl\ndef aenv_scheduler(): return provider(api_version=2)", "API version 2"),
        ("@hookimpl\ndef aenv_scheduler(): return provider(settings=dict)", "no pydantic class"),
    ],
)
def test_faulty(install, select, source, cause):
    install("mine", source)
    fault, _, cure = refusal(select, WITH_MINE).rpartition("; ")
    assert "the plugin 'mine'" in fault
    assert cause in fault
    assert "acme-mine" in cure


def test_a_plugin_gets_its_table_and_its_variables(install, select, monkeypatch):
    install("my-own", CONFIGURABLE)
    monkeypatch.setenv("AENV_PLUGINS__MY_OWN__PASSWORD", "123")
    monkeypatch.setenv("AENV_PLUGINS__MY_OWN__ZONES", "a,b")
    text = BASE + 'scheduler = "my-own"\n[plugins.my-own]\nweight = 3\npassword = "old"'
    settings = select(text).scheduler.settings
    assert settings.model_dump() == {"password": "123", "weight": 3, "zones": ["a", "b"]}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (WITH_MINE, "plugins.mine.password is missing"),
        (WITH_MINE + '[plugins.mine]\npasword = "x"', "did you mean plugins.mine.password?"),
        (BASE + '[plugins.mine]\npassword = "x"\nweight = "heavy"', "plugins.mine.weight (in /"),
        (BASE + "[plugins.spread]\nweight = 1", "is unknown; remove it"),
        (BASE + "[plugins.absent]", "'absent', which is not installed"),
        (BASE + "[plugins.watcher]", "takes no settings"),
        (BASE + 'observers = ["mine"]', "no aenv_lifecycle_event hook"),
    ],
)
def test_mistakes_in_a_plugins_settings(install, select, text, words):
    install("mine", CONFIGURABLE)
    install("watcher", "@hookimpl\ndef aenv_lifecycle_event(event): ...")
    assert words in refusal(select, text)


@pytest.mark.parametrize("name", ["AENV_PLUGINS__SPREAD__WEIGHT", "AENV_PLUGINS__ABSENT__WEIGHT"])
def test_unknown_variables_for_plugins(select, monkeypatch, name):
    monkeypatch.setenv(name, "1")
    assert f"(in {name})" in refusal(select, BASE)


def test_a_failing_observer_harms_neither_the_caller_nor_other_observers(install, select, caplog):
    hook = "heard = []\n@hookimpl\ndef aenv_lifecycle_event(event): heard.append(event)"
    install("before", hook)
    install("failing", "@hookimpl\ndef aenv_lifecycle_event(event): raise RuntimeError('oops')")
    install("mine", f"{hook}\n{SCHEDULER}")
    selection = select(WITH_MINE + 'observers = ["before", "failing", "mine"]')
    selection.notifier(selection.vmms[0])("event")
    assert sys.modules["acme_before"].heard == sys.modules["acme_mine"].heard == ["event"]
    assert "'failing' failed" in caplog.text


async def test_a_backend_that_fails_to_open_closes_those_before_it(install, select, host):
    install(
        "mine",
        """
        from contextlib import asynccontextmanager
        steps = []

        @asynccontextmanager
        async def open_store(settings, host):
            try:
                yield steps.append("opened")
            finally:
                steps.append("closed")

        @hookimpl
        def aenv_snapshot_store(): return provider(open=open_store)

        @hookimpl
        def aenv_scheduler(): return provider(open=lambda settings, host: {}["zone"])
        """,
    )
    selection = select(WITH_MINE + 'snapshot_store = "mine"')
    with pytest.raises(SetupError, match=r"'mine' failed to start \(KeyError: 'zone'\)"):
        async with open_backends(selection, selection.vmms[0], host):
            pass
    assert sys.modules["acme_mine"].steps == ["opened", "closed"]
