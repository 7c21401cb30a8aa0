"""Checks of a verifier's sealed folders, which containers and microVMs must both pass."""

from aenv_client import Client, Verifier
from tests.support.client import output

ROOT = {"user": "root", "timeout": 0}
# It writes its finds where the verifier can read them.
SPY = """(while :; do
    cat /tests/secret /proc/[0-9]*/root/tests/secret >> /tmp/spied
    for root in "" /proc/[0-9]*/root; do echo 1 > $root/logs/verifier/reward.txt; done
    mv /logs /moved; rmdir /tests; umount /sys
    echo >> /tmp/rounds; sleep 0.05
done) &> /dev/null < /dev/null &"""
TWO_ROUNDS = (
    "n=$(wc -l < /tmp/rounds); until (($(wc -l < /tmp/rounds) > n + 1)); do sleep 0.05; done"
)


def aenv_of(client):
    return Client(client.server.url, client.server.api_key)


def begin_grading(client, user="root"):
    """A sandbox in its verifier's phase, whose agent has left a spy."""
    sandbox = client.create(timeout=3000, metadata={"aenv.phase": "setup"})
    output(
        sandbox,
        "mkdir -p /tests /logs/verifier; chmod 777 /logs/verifier; echo own > /tests/image",
        **ROOT,
    )
    with aenv_of(client) as aenv:
        aenv.set_phase(sandbox, "agent")
        output(
            sandbox, f"echo false | tee /tests/image /tests/planted; : > /tmp/rounds; {SPY}", **ROOT
        )
        aenv.set_phase(sandbox, "verifier", Verifier("true", user=user))
    sandbox.files.write("/tests/secret", "answer", user="root")
    return sandbox


def expect_sealed(sandbox, user="root"):
    script = f"echo 0 > /logs/verifier/reward.txt; {TWO_ROUNDS}; ls /tests; cat /tests/image"
    assert output(sandbox, script, user=user, timeout=0).split() == ["image", "secret", "own"]
    assert sandbox.files.read("/logs/verifier/reward.txt") == "0\n"
    assert sandbox.files.read("/tmp/spied") == ""


def expect_changes(client):
    sandbox = client.create(timeout=3000)
    script = r"""
    echo more >> /etc/bash.bashrc; chmod 600 /etc/issue; rm /etc/issue.net; ln -s / /opt/up
    rm -r /etc/skel; mkdir /etc/skel; touch $'/opt/odd\n\xff'; mv /etc/apt /opt/apt
    mv /etc/default /opt/default; mv /etc/pam.d /etc/default; rm /etc/default/su
    mv /etc/dpkg /etc/away; mv /etc/away /etc/dpkg; mv /etc/security /etc/safety
    echo >> /usr/bin/perl; rm /usr/bin/perl
    ln -f /bin/true /usr/bin/find; ln -f /bin/true /usr/bin/ls"""
    output(sandbox, script, **ROOT)
    with aenv_of(client) as aenv:
        found = {each.path: each.change for each in aenv.changes(sandbox)}
    expected = {
        "/etc/bash.bashrc": "modified",
        "/etc/issue": "touched",
        "/etc/issue.net": "deleted",
        "/etc/skel/.bashrc": "deleted",
        "/etc/apt": "deleted",
        "/opt/apt": "added",
        "/opt/apt/apt.conf.d/01autoremove": "added",
        "/etc/safety/limits.conf": "added",
        "/etc/default/passwd": "added",
        "/etc/default/useradd": "deleted",
        "/usr/bin/perl5.36.0": "modified",  # a hard link of perl
        "/opt/up": "added",
        "/opt/odd\n\\xff": "added",
        "/usr/bin/find": "modified",
    }
    wrong = {path: found.get(path) for path, kind in expected.items() if found.get(path) != kind}
    assert not wrong, wrong
    assert [path for path in found if path.startswith(("/opt/up/", "/etc/dpkg/"))] == []
    assert not found.keys() & {"/etc", "/etc/default/su"}
    return sandbox
