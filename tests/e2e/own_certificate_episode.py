"""A client that has only what `aenv env` printed. The SDK loads its trust once in a process."""

from e2b import Sandbox, Template

from tests.e2e.tls_episode import check_commands_and_files, check_ports

COPIED = b"copied"

if __name__ == "__main__":
    Template.build(Template().from_template("base").run_cmd("printf copied > /tmp/copied"), "own")
    with Sandbox.create("own") as sandbox:
        check_commands_and_files(sandbox, COPIED)
        check_ports(sandbox)
