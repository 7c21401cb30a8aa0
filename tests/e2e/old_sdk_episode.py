"""A whole episode, for an older SDK's own interpreter to run. Prints that SDK's version."""

import tempfile
import uuid
from importlib.metadata import version
from pathlib import Path

from e2b import Sandbox, SandboxException, SandboxQuery, Template, TimeoutException


def build(name):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task.txt").write_text("copied\n")
        template = Template(folder).from_template("base").copy("task.txt", "/tmp/")
        Template.build(template.run_cmd("echo built >> /tmp/task.txt", user="root"), f"{name}:v1")
    assert Template.exists(name)
    assert [tag.tag for tag in Template.get_tags(name)] == ["v1"]


def play(sandbox):
    assert sandbox.commands.run("cat /tmp/task.txt").stdout == "copied\nbuilt\n"
    sandbox.files.make_dir("/tmp/out")
    watcher = sandbox.files.watch_dir("/tmp/out")
    sandbox.files.write("/tmp/out/a", "answer")
    assert {event.name for event in watcher.get_new_events()} == {"a"}
    assert sandbox.files.read("/tmp/out/a") == "answer"
    sandbox.commands.run("ln -s a /tmp/out/b")
    assert [entry.name for entry in sandbox.files.list("/tmp/out")] == ["a", "b"]


def branch(sandbox):
    pid = sandbox.commands.run("sleep 300", background=True).pid
    assert (sandbox.pause(), sandbox.pause(), sandbox.is_running()) == (True, False, False)
    snapshot = sandbox.connect().create_snapshot().snapshot_id
    listed = Sandbox.list_snapshots(sandbox_id=sandbox.sandbox_id).next_items()
    assert [info.snapshot_id for info in listed] == [snapshot]
    for copy in (*sandbox.fork(count=2), Sandbox.create(snapshot)):
        assert [process.pid for process in copy.commands.list()] == [pid]
        assert copy.kill()
    assert Sandbox.delete_snapshot(snapshot)


def refusal(call):
    try:
        call()
    except SandboxException as error:
        return error
    raise AssertionError("the call succeeded")


def main():
    name = f"old-{uuid.uuid4().hex}"
    build(name)
    sandbox = Sandbox.create(f"{name}:v1", metadata={"name": name})
    play(Sandbox.connect(sandbox.sandbox_id))
    sandbox.set_timeout(600)
    (info,) = Sandbox.list(SandboxQuery(metadata={"name": name})).next_items()
    assert (info.sandbox_id, info.end_at) == (sandbox.sandbox_id, sandbox.get_info().end_at)
    branch(sandbox)
    running = sandbox.commands.run("sleep 300", background=True)
    assert sandbox.kill()
    assert not sandbox.is_running()
    assert "killed or reached its end of life" in str(refusal(running.wait))
    assert isinstance(refusal(lambda: sandbox.commands.run("true")), TimeoutException)
    assert "404" in str(refusal(lambda: Sandbox.create("missing")))
    print(version("e2b"))


if __name__ == "__main__":
    main()
