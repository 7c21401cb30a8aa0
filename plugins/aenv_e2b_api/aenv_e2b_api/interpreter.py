"""Tells the code interpreter's server, in a sandbox, which sandbox that is and who is calling.

The server is saved with its template, so it cannot have a sandbox's id, token or variables. It runs
code only for a request that has this module's header, which no caller can send.
"""

import json

from starlette.types import Scope

from aenv_core.model.sandbox import Sandbox
from aenv_e2b_api.envd.status import e2b_variables
from aenv_e2b_api.tokens import opens

INTERPRETER_PORT = 49999

_HEADER = b"aenv-sandbox"


def with_sandbox_header(request: Scope, sandbox: Sandbox) -> Scope:
    headers = [field for field in request["headers"] if field[0] != _HEADER]
    token = dict(headers).get(b"x-access-token", b"")
    if request["path"] == "/execute" and opens(token, sandbox):
        facts = {"id": sandbox.id, "variables": {**e2b_variables(sandbox), **sandbox.env}}
        # JSON leaves DEL as it is, and a header may not hold it.
        headers.append((_HEADER, json.dumps(facts).replace("\x7f", r"\u007f").encode()))
    return {**request, "headers": headers}
