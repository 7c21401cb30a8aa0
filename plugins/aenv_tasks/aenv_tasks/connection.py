"""The SDK, pointed at the user's server. Left to itself, it would pick E2B's cloud."""

from e2b import E2B, AuthenticationException

from aenv_core.interfaces.provider import ServerAccess
from aenv_core.model.errors import SetupError
from aenv_tasks.errors import describe


def connect(server: ServerAccess) -> E2B:
    """A client whose server has answered and accepted its key."""
    client = E2B(api_url=server.url, sandbox_url=server.url, api_key=server.key, debug=False)
    try:
        client.Template.exists("base", request_timeout=15)
    except AuthenticationException as error:
        raise SetupError(
            f"{server.url} refused the key in {server.source}: set E2B_API_KEY to its key"
        ) from error
    except Exception as error:
        raise SetupError(
            f"no aenv server answers at {server.url} ({describe(error):.200}): "
            "start `aenv serve`, or set E2B_API_URL"
        ) from error
    return client
