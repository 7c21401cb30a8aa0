"""The Compose file's services, started by hand from what `docker-compose config` gives.

Debian's PostgreSQL and conda-forge's SeaweedFS stand in for their images.
"""

import os
import subprocess
from contextlib import ExitStack

import psycopg
import pytest
from psycopg import sql

from tests.deploy.containers import bind, mount
from tests.deploy.episode import Episode, sdk_options
from tests.deploy.images import lend_base_image
from tests.deploy.manifests import compose_services, copy_deployment, tool

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture
def services(site, folder):
    """With the two that are not aenv running."""
    services = compose_services(copy_deployment("compose", folder))
    postgres, s3 = services["postgres"]["environment"], services["s3"]
    user = sql.Identifier(postgres["POSTGRES_USER"])
    with ExitStack() as cleanup:
        admin = cleanup.enter_context(psycopg.connect(site.postgres.url(), autocommit=True))
        set_password = sql.SQL("ALTER ROLE {} PASSWORD {}")
        cleanup.callback(admin.execute, set_password.format(user, admin.info.password))
        admin.execute(set_password.format(user, postgres["POSTGRES_PASSWORD"]))
        admin.execute(sql.SQL("CREATE DATABASE {}").format(user))

        (data := folder / "s3").mkdir()
        arguments = [word.replace("=/data", f"={data}") for word in s3["command"]]
        command = [tool("weed", ".venv-seaweedfs"), *arguments]
        # Its sockets have fixed names in /tmp.
        private_tmp = "unshare", "--mount", "sh", "-ec", 'mount -t tmpfs tmp /tmp; exec "$@"', "sh"
        env = {"PATH": os.defpath, "HOME": str(data), **s3["environment"]}
        weed = cleanup.enter_context(subprocess.Popen([*private_tmp, *command], env=env, cwd=data))
        cleanup.callback(weed.kill)
        yield services


@pytest.fixture
def containers(site, services, make_container, folder):
    def container_of(service):
        mounts = [mount("tmpfs", path, "mode=1777") for path in service.get("tmpfs", [])]
        for volume in service.get("volumes", []):
            if volume["type"] == "volume":
                lend_base_image(folder / volume["source"] / "cache")
            mounts.append(bind(folder / volume["source"], volume["target"]))
        return make_container(
            service.get("command"),
            service["environment"] | {"PGPORT": site.postgres.port},
            service.get("entrypoint"),
            mounts=mounts,
            privileged=service.get("privileged", False),
            read_only=service.get("read_only", False),
            user=int(service.get("user", "0").partition(":")[0]),
        )

    ours = {name: each for name, each in services.items() if each["image"] == "localhost/aenv"}
    return {name: container_of(service) for name, service in ours.items()}


def test_episodes_outlive_a_node_and_then_the_whole_cluster(site, image, services, containers):
    def up(*names):
        containers["bucket"].start()
        assert containers["bucket"].wait() == 0
        for name in names:
            containers[name].start()
        for name in names:
            containers[name].wait_for(*image.health_check)
        api_key = services["gateway"]["environment"]["AENV_API_KEY"]
        return sdk_options(containers["gateway"].url, api_key)

    options = up("gateway", "node-1")
    episode = Episode(site, options)
    up("node-2")
    assert containers["node-1"].stop() == 0
    episode.check(options)

    for name in ("gateway", "node-2"):
        assert containers[name].stop() == 0
    options = up("gateway", "node-1")
    assert episode.check(options).kill()
    assert not any("Traceback" in container.log() for container in containers.values())
