"""The code interpreter's template, and its Python SDK."""

import pytest
from e2b import TimeoutException
from e2b_code_interpreter import Sandbox

from tests.support.server import Server

TEMPLATE = "code-interpreter-v1"


def add_template(server: Server, name: str = TEMPLATE, **build_arguments: str) -> None:
    options = [f"--build-arg={key}={value}" for key, value in build_arguments.items()]
    added = server.aenv("template", "add", TEMPLATE, "--name", name, *options, env=server.env)
    assert added.returncode == 0, added.stderr


def run(sandbox, code, **options):
    execution = sandbox.run_code(code, **options)
    assert execution.error is None, execution.error
    return execution


def text(sandbox, code, **options):
    return run(sandbox, code, **options).text


def printed(sandbox, code, **options):
    return "".join(run(sandbox, code, **options).logs.stdout)


def leave_at_first_output(sandbox, code, **options):
    def leave(_):
        raise TimeoutException("the client has left")

    with pytest.raises(TimeoutException, match="has left"):
        sandbox.run_code(code, on_stdout=leave, **options)


def create(client, template=None, **options):
    return Sandbox.create(template, **client.sdk, **options)
