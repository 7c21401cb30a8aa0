import shutil

import pytest

from aenv_core.model.errors import SetupError
from aenv_core.plugins.vmm_choice import choose_vmm, recorded_vmm

AUTO = "[backends]\nfrontends = []\n"


@pytest.fixture(autouse=True)
def vmms(install, host):
    """Two that outrank every real one. Each works while the home has a file of its name."""
    for name, priority in (("strong", 2000), ("weak", 1000)):
        (host.home / name).touch()
        install(
            name,
            f"""
            def probe(settings, host):
                if (host.home / "{name}-crashes").exists():
                    raise OSError("crash")
                works = (host.home / "{name}").exists()
                return [] if works else [Finding("failure", "no device", "plug it in")]

            @hookimpl
            def aenv_vmm(): return provider(priority={priority}, probe=probe)
            """,
        )


@pytest.fixture
def choose(select, host):
    return lambda text="": choose_vmm(select(AUTO + text).vmms, host).name


def test_auto_takes_the_highest_priority(choose, host):
    assert choose() == recorded_vmm(host.home) == "strong"


def test_auto_passes_over_one_that_cannot_run_says_so_and_keeps_its_choice(choose, host, caplog):
    (host.home / "strong").unlink()
    assert choose() == "weak"
    assert "'strong' cannot run here: no device; plug it in" in caplog.text
    (host.home / "strong").touch()
    assert choose() == "weak"


@pytest.mark.parametrize("first", ["", 'vmm = "strong"'])
def test_a_choice_never_weakens_by_itself(choose, host, first):
    choose(first)
    (host.home / "strong").unlink()
    with pytest.raises(SetupError, match="'strong' cannot run here: no device; plug it in"):
        choose()
    assert choose('vmm = "weak"') == choose() == "weak"


def test_uninstalling_the_chosen_vmm_stops_the_start(choose, tmp_path):
    choose()
    shutil.rmtree(tmp_path / "site/acme_strong-1.0.dist-info")
    with pytest.raises(SetupError, match=r"earlier choice.*'strong', which is not installed"):
        choose()


def test_a_crashing_probe_is_no_reason_to_take_a_weaker_vmm(choose, host):
    (host.home / "strong-crashes").touch()
    with pytest.raises(SetupError, match="'strong' failed to probe"):
        choose()
    assert recorded_vmm(host.home) is None


def test_a_broken_plugin_is_no_reason_to_take_a_weaker_vmm(choose, install):
    install("strong", "import absent_library")
    with pytest.raises(SetupError, match="'strong' cannot be imported"):
        choose()


@pytest.mark.parametrize("record", ["", "[]", '{"version": 2, "vmm": "weak"}'])
def test_a_damaged_record_stops_the_start(choose, host, record):
    (host.home / "vmm.json").write_text(record)
    with pytest.raises(SetupError, match=r"vmm\.json is damaged"):
        choose()
