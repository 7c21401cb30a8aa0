"""Runs a command to its end, also across restarts of the server."""

from collections.abc import Mapping

from connectrpc.errors import ConnectError
from e2b import AsyncSandbox, CommandExitException, CommandResult


async def run_to_end(
    sandbox: AsyncSandbox,
    command: str,
    user: str | None,
    cwd: str | None,
    env: Mapping[str, str],
    limit: float,
) -> CommandResult[str]:
    handle = await sandbox.commands.run(
        command, background=True, user=user, cwd=cwd, envs=dict(env), timeout=limit
    )
    stdout = stderr = ""
    while True:
        try:
            result = await handle.wait()
        except CommandExitException as failure:
            result = failure
        except ConnectError:  # the SDK lets this through only for a broken connection
            stdout, stderr = stdout + handle.stdout, stderr + handle.stderr
            handle = await sandbox.commands.connect(handle.pid, timeout=limit)
            continue
        return CommandResult(
            stdout=stdout + result.stdout,
            stderr=stderr + result.stderr,
            exit_code=result.exit_code,
            error=result.error,
        )
