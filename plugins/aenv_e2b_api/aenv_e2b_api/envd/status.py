"""envd's `/metrics` and `/envs`."""

from typing_extensions import TypedDict

from aenv_core.interfaces.platform import Sandboxes
from aenv_core.model.sandbox import Sandbox
from aenv_e2b_api.exchange import StatusError


class EnvdMetrics(TypedDict):
    ts: int
    cpu_count: int
    cpu_used_pct: float
    mem_total: int
    mem_used: int
    mem_cache: int
    mem_total_mib: int
    mem_used_mib: int
    disk_used: int
    disk_total: int


async def metrics(sandboxes: Sandboxes, sandbox: Sandbox) -> EnvdMetrics:
    if not (samples := await sandboxes.samples(sandbox.owner, sandbox.id)):
        raise StatusError(503, "the sandbox has not been measured yet")
    last = samples[-1]
    return {
        "ts": int(last.at.timestamp()),
        "cpu_count": last.cpus,
        "cpu_used_pct": round(100 * last.cpu_share, 2),
        "mem_total": last.memory_total_bytes,
        "mem_used": last.memory_bytes,
        "mem_cache": last.cache_bytes,
        "mem_total_mib": last.memory_total_bytes >> 20,
        "mem_used_mib": last.memory_bytes >> 20,
        "disk_used": last.disk_bytes,
        "disk_total": last.disk_total_bytes,
    }


def e2b_variables(sandbox: Sandbox) -> dict[str, str]:
    variables = {
        "E2B_SANDBOX": "true",
        "E2B_SANDBOX_ID": sandbox.id,
        "E2B_TEMPLATE_ID": sandbox.template_id,
    }
    return {name: value for name, value in variables.items() if name not in sandbox.env}
