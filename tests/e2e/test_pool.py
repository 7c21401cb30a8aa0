"""The warm pool, seen from outside."""

from concurrent.futures import ThreadPoolExecutor

from e2b import Sandbox, Template

from tests.support import leaks
from tests.support.envd import wait_until


def test_the_pool_follows_demand_and_hands_out_unused_sandboxes(make_server):
    server = make_server({"AENV_POOL__IDLE_SECONDS": "8", "AENV_POOL__MAX_PER_TEMPLATE": "3"})
    start = "cat /proc/sys/kernel/random/uuid > /tmp/boot; sleep 0.5; touch /tmp/up"
    template = Template().from_template("base").set_start_cmd(start, "test -e /tmp/up")
    Template.build(template, "pooled", **server.sdk)
    wait_until(lambda: not leaks.init_pids(server.home))

    def episode(number):
        with Sandbox.create("pooled", envs={"NUMBER": str(number)}, **server.sdk) as sandbox:
            script = (
                "test ! -e used && touch used && test -e /tmp/up && echo $NUMBER && cat /tmp/boot"
            )
            seen, boot = sandbox.commands.run(script).stdout.split()
        assert seen == str(number)
        return boot

    with ThreadPoolExecutor(6) as threads:
        assert len(set(threads.map(episode, range(12)))) == 1  # it ran once, in the build
    wait_until(lambda: len(leaks.init_pids(server.home)) == 3)
    wait_until(lambda: not leaks.init_pids(server.home))
