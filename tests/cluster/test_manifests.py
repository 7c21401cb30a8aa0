"""What deploy/ holds is valid, to the programs that read it and to aenv. tests/deploy runs it."""

import base64
import copy
import os
import re
import secrets
import shutil
import subprocess

import pytest
import yaml

from aenv_core.model.errors import SetupError
from aenv_core.plugins.selection import select_for_gateway, select_plugins
from aenv_core.settings.sources import Sources
from tests.deploy.kubernetes import api_server, create
from tests.deploy.manifests import compose_config, compose_services, copy_deployment, tool
from tests.install.tools import CHECKOUT, run
from tests.support.server import AENV

DEPLOY = CHECKOUT / "deploy"
API_KEY, SECRET = f"e2b_{secrets.token_hex(20)}", secrets.token_hex(32)
IMAGE_ENV = dict(re.findall(r"(AENV_\w+)=(\S+)", (DEPLOY / "docker/Dockerfile").read_text()))


@pytest.fixture
def settings_of(tmp_path):
    """Checks them as that command does at its start."""

    def settings_of(command, env, config=""):
        (tmp_path / "config.toml").write_text(config)
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("AENV_")]:
                patch.delenv(name)
            for name, value in {**env, "AENV_HOME_PATH": str(tmp_path / "home")}.items():
                patch.setenv(name, value)
            sources = Sources.read(tmp_path / "config.toml")
            settings = sources.settings()
            {"serve": select_plugins, "gateway": select_for_gateway}[command](sources, settings)
        return settings

    return settings_of


def assert_in_cluster(settings):
    assert settings.cluster.catalog_url
    assert settings.api_key


def test_the_image_saves_its_sandboxes(settings_of):
    assert settings_of("serve", IMAGE_ENV).sandboxes.on_stop == "save"


@pytest.mark.parametrize(("command", "name"), [("serve", "node"), ("gateway", "gateway")])
def test_a_static_hosts_example_is_valid_only_once_filled_in(settings_of, command, name):
    example = (DEPLOY / f"static/{name}.toml").read_text()
    with_key = example.replace('api_key = ""', f'api_key = "{API_KEY}"')
    with_secret = example.replace('secret = ""', f'secret = "{SECRET}"')
    for config, lacking in ((with_key, "cluster.secret"), (with_secret, "api_key")):
        with pytest.raises(SetupError, match=lacking):
            settings_of(command, {}, config)
    filled = with_key.replace('secret = ""', f'secret = "{SECRET}"')
    assert_in_cluster(settings_of(command, {}, filled))


def test_systemd_accepts_the_units(tmp_path):
    units = [shutil.copy(unit, tmp_path) for unit in DEPLOY.glob("systemd/*.service")]
    assert len(units) == 2
    run("sed", "--in-place", f"s|/opt/aenv/current/bin/aenv|{AENV}|", *units)
    command = ["systemd-analyze", "verify", *units]
    result = subprocess.run(command, capture_output=True, text=True)
    # A misspelt key is only a warning, and the host's own units may have some.
    ours = [line for line in result.stderr.splitlines() if "aenv" in line]
    assert (result.returncode, ours) == (0, []), result.stderr


def test_compose_has_no_default_secrets(tmp_path):
    folder = copy_deployment("compose", tmp_path)
    run(folder / "make-env")
    made = (folder / ".env").read_text()
    assert (folder / ".env").stat().st_mode & 0o077 == 0
    run(folder / "make-env")
    assert (folder / ".env").read_text() == made
    for name in re.findall(r"^\w+", made, re.MULTILINE):
        (folder / ".env").write_text(f"{made}SANDBOX_DNS_SERVERS=11.1.0.1\n{name}=\n")
        refused = compose_config(folder)
        assert refused.returncode
        assert name in refused.stderr


def test_compose_has_a_gateway_and_two_nodes_that_drain(tmp_path, settings_of):
    services = compose_services(copy_deployment("compose", tmp_path))
    assert_in_cluster(settings_of("gateway", IMAGE_ENV | services["gateway"]["environment"]))
    for name in ("node-1", "node-2"):
        settings = settings_of("serve", IMAGE_ENV | services[name]["environment"])
        assert_in_cluster(settings)
        assert (settings.cluster.node_name, settings.sandboxes.on_stop) == (name, "drain")
    build = services["gateway"]["build"]
    assert (DEPLOY / "compose/../.." / build["dockerfile"]).is_file()


@pytest.fixture(scope="module")
def resources(tmp_path_factory):
    folder = copy_deployment("kubernetes", tmp_path_factory.mktemp("manifests"))
    values = {
        "AENV_API_KEY": API_KEY,
        "AENV_CLUSTER__CATALOG_URL": "postgresql://aenv:password@postgres.test/aenv",
        "AENV_CLUSTER__SECRET": SECRET,
        "AWS_ACCESS_KEY_ID": "name",
        "AWS_SECRET_ACCESS_KEY": "password",
    }
    for example in folder.glob("*.env.example"):
        text = example.read_text()
        filled = re.sub(r"(?m)^(\w+)=$", lambda blank: blank[0] + values[blank[1]], text)
        example.with_suffix("").write_text(filled)
    return list(yaml.safe_load_all(run(tool("kustomize"), "build", folder)))


def only(resources, kind, name=None):
    [found] = [r for r in resources if r["kind"] == kind and name in (None, r["metadata"]["name"])]
    return found


def test_kubernetes_accepts_the_manifests_and_their_pods(resources, tmp_path):
    pods = [
        {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(template)}
        for template in (
            only(resources, kind)["spec"]["template"] for kind in ("DaemonSet", "Deployment")
        )
    ]
    for pod in pods:
        pod["metadata"] |= {"namespace": "aenv", "generateName": "pod-"}
    # A controller would make it.
    account = {"name": "default", "namespace": "aenv"}
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": account}
    with api_server(tmp_path) as client:
        for resource in (*resources, account, *pods):
            reply = create(client, resource)
            assert (reply.status_code, reply.headers.get("warning")) == (201, None), reply.text
        pods[0]["spec"]["enableServiceLink"] = False
        assert "unknown field" in create(client, pods[0]).json()["message"]


@pytest.mark.parametrize("kind", ["DaemonSet", "Deployment"])
def test_a_pods_settings_are_valid_and_fit_its_ports(resources, settings_of, kind):
    pod = only(resources, kind)["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert pod["enableServiceLinks"] is False
    env, fields = dict(IMAGE_ENV), {"status.podIP": "10.1.2.3", "spec.nodeName": "host-1.test"}
    for source in container["envFrom"]:
        data = only(resources, "Secret", source["secretRef"]["name"])["data"]
        env |= {name: base64.b64decode(value).decode() for name, value in data.items()}
    for variable in container.get("env", []):
        text = variable.get("value") or fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        env[variable["name"]] = re.sub(r"\$\((\w+)\)", lambda name: env[name[1]], text)
    [name] = [each["configMap"]["name"] for each in pod["volumes"] if "configMap" in each]
    config = only(resources, "ConfigMap", name)["data"]["config.toml"]

    settings = settings_of(*container["args"], env, config)
    assert_in_cluster(settings)
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert settings.listen == f"0.0.0.0:{ports[container[probe]['httpGet']['port']]}"
    assert pod["terminationGracePeriodSeconds"] > settings.cluster.grace_seconds
    if kind == "DaemonSet":
        assert settings.sandboxes.on_stop == "drain"
        assert settings.cluster.address == f"10.1.2.3:{ports['cluster']}"


def test_selectors_find_their_pods(resources):
    nodes, gateways = (
        only(resources, kind)["spec"]["template"]["metadata"]["labels"]
        for kind in ("DaemonSet", "Deployment")
    )
    policy = only(resources, "NetworkPolicy")["spec"]
    assert only(resources, "Service")["spec"]["selector"] == gateways
    assert only(resources, "PodDisruptionBudget")["spec"]["selector"]["matchLabels"] == gateways
    assert policy["podSelector"]["matchLabels"] == nodes
    assert policy["ingress"][0]["from"] == [{"podSelector": {"matchLabels": gateways}}]
