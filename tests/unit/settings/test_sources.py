import os
from ipaddress import IPv4Network
from pathlib import Path

import pytest

from aenv_core.model.errors import SetupError
from aenv_core.settings import file
from aenv_core.settings.schema import Settings
from aenv_core.settings.sources import Sources


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AENV_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(file, "DEFAULT_PATH", tmp_path / "default.toml")

    def load(content=None, listen=None, **variables):
        path = None
        if content is not None:
            path = tmp_path / "config.toml"
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return Sources.read(path, listen=listen).settings()

    return load


def test_nothing_set_gives_the_defaults(load):
    assert load() == Settings()


def test_options_win_over_variables_and_variables_over_the_file(load):
    settings = load(
        'listen = "a:1"\n[pool]\nmax_total = 1\nmax_per_template = 2',
        listen="c:3",
        AENV_LISTEN="b:2",
        AENV_POOL__MAX_TOTAL="3",
    )
    assert settings.listen == "c:3"
    assert (settings.pool.max_total, settings.pool.max_per_template) == (3, 2)


def test_the_file_is_the_option_else_the_variable_else_the_default(load, tmp_path):
    (tmp_path / "default.toml").write_text('listen = "default:1"')
    (tmp_path / "other.toml").write_text('listen = "variable:1"')
    assert load().listen == "default:1"
    assert load(AENV_CONFIG_PATH=str(tmp_path / "other.toml")).listen == "variable:1"
    assert load('listen = "option:1"').listen == "option:1"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_files_as_people_save_them(load, encoding, newline):
    lines = ["", 'home_path = "/srv/é"', "", "[pool]", "max_total = 5"]
    settings = load(newline.join(lines).encode(encoding))
    assert (settings.home_path, settings.pool.max_total) == (Path("/srv/é"), 5)


@pytest.mark.parametrize(
    ("text", "domains"),
    [
        ("a.test", ["a.test"]),
        ("a.test, B.test:8000,", ["a.test", "b.test:8000"]),
        ('["a.test", "b.test"]', ["a.test", "b.test"]),
        (
            "aenv:port@10.0.0.1:8000, aenv:port@[::1]",
            ["aenv:port@10.0.0.1:8000", "aenv:port@[::1]"],
        ),
        ("", []),
    ],
)
def test_lists_in_variables(load, text, domains):
    settings = load(
        'sandbox_proxy_domains = ["file.test"]',
        AENV_SANDBOX_PROXY_DOMAINS=text,
        AENV_BACKENDS__FRONTENDS=text.lower(),
    )
    assert settings.sandbox_proxy_domains == settings.backends.frontends == domains


def test_items_of_a_list_are_parsed(load):
    network = load(AENV_NETWORK__ALLOWED_PRIVATE_RANGES="10.1.0.0/16,10.2.0.1").network
    assert network.allowed_private_ranges == [IPv4Network("10.1.0.0/16"), IPv4Network("10.2.0.1")]


def test_text_that_looks_like_json_stays_text(load):
    assert load(AENV_API_KEY="[123]").api_key.get_secret_value() == "[123]"


def test_folders_become_absolute(load, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    settings = load(AENV_HOME_PATH="home", AENV_CACHE_PATH="~/cache", HOME="/users/me")
    assert (settings.home_path, settings.cache_path) == (tmp_path / "home", Path("/users/me/cache"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('listn = "a:1"', ["listn", "unknown", "did you mean listen?"]),
        ("max_total = 1", ["did you mean pool.max_total?"]),
        ("[pool]\nmax-total = 1", ["pool.max-total", "did you mean pool.max_total?"]),
        ("[pool]\nsize = 1", ["pool.size", "one of", "max_total"]),
        ("[sandbox]\ncpus = 1", ["did you mean sandboxes?"]),
        ('"a\\nb" = 1', ["unknown"]),
        ('[sandboxes]\nmemory_mb = "2GB"', ["sandboxes.memory_mb", "whole number"]),
        ("[sandboxes]\ncpus = true", ["sandboxes.cpus", "number"]),
        ("[sandboxes]\ncpus = 0", ["sandboxes.cpus", "greater than 0"]),
        ("[pool]\nidle_seconds = inf", ["pool.idle_seconds", "finite"]),
        ("pool = 3", ["pool", "table"]),
        ("plugins = { x = 3 }", ["plugins.x", "table"]),
        ('[backends]\nfrontends = "e2b"', ["backends.frontends", "list"]),
        ('sandbox_proxy_domains = ["a.test", "https://b.test"]', ["item 2", "domain"]),
        ('sandbox_proxy_domains = ["aenv:port@"]', ["item 1", "domain"]),
        ('listen = "8000"', ["listen", "HOST:PORT"]),
        ('listen = "a:65536"', ["listen", "HOST:PORT"]),
        ("[pool]\nmax_total = ", ["not valid TOML"]),
        ("\nlisten = a:1\n", ["not valid TOML", "line 2"]),
        ('listen =\u00a0"a:1"', ["no-break space"]),
        ("\r\nlisten = \u201ca:1\u201d", ["line 2", "left double quotation mark"]),
        ('```toml\nlisten = "a:1"\n```', ["line 1", "backticks"]),
        (b"\n# caf\xe9", ["UTF-8", "line 2"]),
    ],
)
def test_a_mistake_in_the_file_is_one_line(load, tmp_path, content, words):
    with pytest.raises(SetupError) as caught:
        load(content)
    (line,) = str(caught.value).splitlines()
    assert [word for word in [str(tmp_path / "config.toml"), *words] if word not in line] == []


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("AENV_NONSENSE", "1", "unknown; remove it"),
        ("AENV_", "1", "unknown"),
        ("AENV_HOME", "/srv", "did you mean AENV_HOME_PATH?"),
        ("AENV_POOL_MAX_TOTAL", "1", "did you mean AENV_POOL__MAX_TOTAL?"),
        ("AENV_POOL__MAX_TOTL", "1", "did you mean AENV_POOL__MAX_TOTAL?"),
        ("AENV_LISTEN__PORT", "1", "unknown"),
        ("AENV_POOL__MAX_TOTAL__X", "1", "pool.max_total"),
        ("AENV_POOL__MAX_TOTAL", "many", "whole number"),
        ("AENV_POOL__MAX_TOTAL", "", "whole number"),
        ("AENV_POOL", "3", "table"),
        ("AENV_PLUGINS__S3", "{}", "AENV_PLUGINS__NAME__KEY"),
        ("AENV_BACKENDS__FRONTENDS", '["e2b"', "list"),
        ("AENV_HOME_PATH", "", "path"),
        ("AENV_API_KEY", "", "at least one"),
    ],
)
def test_a_mistake_in_a_variable_is_one_line(load, name, value, words):
    with pytest.raises(SetupError) as caught:
        load("[pool]\nmax_total = 1", **{name: value})
    (line,) = str(caught.value).splitlines()
    assert name in line
    assert words in line


def test_variables_that_overlap_are_refused(load):
    with pytest.raises(SetupError, match="AENV_POOL and AENV_POOL__MAX_TOTAL overlap"):
        load(AENV_POOL="3", AENV_POOL__MAX_TOTAL="1")


def test_a_mistake_in_an_option_names_it(load):
    with pytest.raises(SetupError, match="in --listen"):
        load(listen="nowhere", AENV_LISTEN="a:1")


def test_a_named_file_must_exist(load):
    with pytest.raises(SetupError, match=r"cannot read the settings file /absent\.toml"):
        load(AENV_CONFIG_PATH="/absent.toml")


def test_a_refused_secret_is_not_shown(load):
    with pytest.raises(SetupError) as caught:
        load(AENV_API_KEY="top secret")
    assert "top secret" not in str(caught.value)
    assert caught.value.__cause__ is None
