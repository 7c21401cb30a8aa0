"""What a command finds after a restore. The container plugin's own tests have many more states."""

from tests.support.client import fork, output

MPTCP = "cat /proc/sys/net/mptcp/enabled 2> /dev/null || echo 0"


def test_a_command_opens_its_output_after_a_fork(client):
    parent = client.create()
    script = "until [ -e go ]; do sleep 0.02; done; echo a > /dev/stdout; echo $? > draft"
    script += "; mv draft result"
    parent.commands.run(script, background=True, timeout=0)
    (child,) = fork(parent)
    assert output(child, "touch go; until cat result 2> /dev/null; do sleep 0.02; done") == "0"


def test_mptcp_is_off_however_a_sandbox_started(client):
    client.create().kill()  # its network slot is used again
    sandbox = client.create()
    assert [output(each, MPTCP) for each in (sandbox, *fork(sandbox))] == ["0", "0"]
    client.cycle(sandbox)
    assert output(sandbox, MPTCP) == "0"
