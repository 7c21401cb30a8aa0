"""The image, run by runc as `docker run --privileged` would run it."""

import pytest
from e2b import Sandbox, SandboxState

from tests.deploy.containers import bind, wait_until
from tests.deploy.episode import Episode, sdk_options

pytestmark = pytest.mark.timeout(1800)


def test_sandboxes_survive_a_stop_and_a_new_container(site, image, make_container, folder):
    home = folder / "volume"
    home.mkdir()

    def start(container):
        container.start()
        container.wait_for(*image.health_check)
        return sdk_options(container.url, (home / "secrets/api-key").read_text().strip())

    first = make_container(mounts=[bind(home, "/var/lib/aenv")], internet=True)
    options = start(first)
    episode = Episode(site, options)
    paused = Episode(site, options)
    paused.check(options).pause()
    assert first.stop() == 0

    options = start(first)
    wait_until(lambda: Sandbox.get_info(episode.id, **options).state == SandboxState.RUNNING)
    assert Sandbox.get_info(paused.id, **options).state == SandboxState.PAUSED
    episode.check(options)
    assert first.stop() == 0

    # As at an upgrade. It needs no mirror, since the volume has the base image.
    second = make_container(mounts=[bind(home, "/var/lib/aenv")])
    options = start(second)
    episode.check(options)

    # A kill loses what ran, and nothing that was saved.
    second.kill()
    options = start(second)
    assert paused.check(options).kill()
    Episode(site, options).check(options)
    assert second.stop() == 0
    assert "Traceback" not in first.log() + second.log()


@pytest.mark.parametrize(
    ("privileged", "cure"), [(False, "with --privileged"), (True, "mount a volume there")]
)
def test_a_server_names_what_its_container_lacks(make_container, privileged, cure):
    container = make_container(privileged=privileged)
    container.start()
    assert container.wait() == 1
    assert cure in container.log()
