"""New sandboxes: from a template, from an image, and by a fork."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import ClassVar

from pydantic import AliasChoices, Field, StrictBool
from typing_extensions import TypedDict

from aenv_core.model.errors import (
    AenvError,
    InvalidRequestError,
    SandboxNotFoundError,
    UnsupportedError,
)
from aenv_core.model.receipt import Receipt
from aenv_core.model.recipe import FromImage
from aenv_core.model.sandbox import MAX_FORKS, Lifecycle, RequestKey, Sandbox, SandboxRequest
from aenv_core.model.template import BASE_TEMPLATE, IMAGE_LABEL
from aenv_e2b_api.errors import Error, api_failure
from aenv_e2b_api.exchange import ClientGoneError
from aenv_e2b_api.rest import views
from aenv_e2b_api.rest.idempotency import KeyedWork, Recall
from aenv_e2b_api.rest.network import Network
from aenv_e2b_api.rest.pauses import own_timeout
from aenv_e2b_api.rest.routing import ApiCall, route
from aenv_e2b_api.rest.sandboxes import RetentionSeconds
from aenv_e2b_api.rest.volumes import SandboxVolume
from aenv_e2b_api.schema import Count, Cpus, Message, Seconds, Unsupported

StartResults = Sequence[Sandbox | AenvError]


class AutoResume(Message):
    enabled: StrictBool = False


class SandboxOptions(Message):
    timeout: Seconds = 15
    metadata: dict[str, str] = Field(default_factory=dict)
    env_vars: dict[str, str] = Field(default_factory=dict)
    allow_internet_access: StrictBool | None = None
    cpu_count: Cpus | None = None
    memory_mb: Count | None = Field(None, alias="memoryMB")
    network: Network = Network()
    auto_pause: StrictBool = False
    auto_pause_memory: StrictBool = True
    auto_resume: AutoResume = AutoResume()
    paused_retention_seconds: RetentionSeconds | None = None
    volume_mounts: list[SandboxVolume] = Field(default_factory=list)
    secure: StrictBool = True
    """Either way the reply has a token, and the SDK then sends it."""

    def _lifecycle(self) -> Lifecycle:
        wakes, retention = self.auto_resume.enabled, self.paused_retention_seconds
        if self.auto_pause_memory:
            return Lifecycle("pause" if self.auto_pause else "kill", wakes, retention)
        if wakes or not self.auto_pause:
            raise InvalidRequestError("autoPauseMemory: false needs autoPause, and no autoResume")
        return Lifecycle("pause without memory", retention_seconds=retention)

    def request(self, origin: str | FromImage, disk_mb: int | None = None) -> SandboxRequest:
        return SandboxRequest(
            template=origin,
            timeout_seconds=self.timeout,
            labels=self.metadata,
            env=self.env_vars,
            egress=self.network.chosen_egress(self.allow_internet_access),
            ingress=self.network.chosen_ingress(),
            inherited=self.network.inherited(self.allow_internet_access),
            cpus=self.cpu_count,
            memory_mb=self.memory_mb,
            disk_mb=disk_mb,
            lifecycle=self._lifecycle(),
            volumes=tuple(each.mount() for each in self.volume_mounts),
        )


class NewSandbox(SandboxOptions):
    template: str = Field(alias="templateID", min_length=1)
    allow_internet_access: StrictBool | None = Field(
        None, validation_alias=AliasChoices("allow_internet_access", "allowInternetAccess")
    )
    """Without this field or `denyOut`, what a snapshot's sandbox was denied stays denied."""
    mcp: dict[str, object] = Field(default_factory=dict)
    """Not supported."""

    unsupported: ClassVar[Unsupported] = {
        "iam": [{}, {"tokens": {}}],
        "customExtensionParams": [{}],
    }


class NewSandboxV2(NewSandbox):
    timeout: Seconds = 300


class NewColdSandbox(SandboxOptions):
    image: str = Field(min_length=1)
    disk_size_mb: Count | None = Field(None, alias="diskSizeMB")
    auto_pause: StrictBool = True

    unsupported: ClassVar[Unsupported] = {
        "customExtensionParams": [{}],
        "attachedDrives": [[]],
        "extraBootArgs": [""],
    }


class Fork(Message):
    count: Count = 1
    timeout: Seconds | None = None
    """By default, the parent's."""
    metadata: dict[str, str] | None = None
    """Takes the place of the parent's."""


class ForkResult(TypedDict, total=False):
    sandbox: views.Connection
    error: Error


@route("POST /v2/sandboxes", 201)
async def create_sandbox(call: ApiCall, body: NewSandboxV2) -> views.Connection:
    """Create a sandbox from a template or a snapshot."""
    return await _from_template(call, body)


@route("POST /sandboxes", 201)
async def create_sandbox_v1(call: ApiCall, body: NewSandbox) -> views.Connection:
    """Create a sandbox, as older SDKs do."""
    # Older SDKs send these two options as true unasked, which must not open a snapshot's rules.
    if body.allow_internet_access:
        body = body.model_copy(update={"allow_internet_access": None})
    if body.network.allow_public_traffic:
        others = body.network.model_dump(exclude_unset=True, exclude={"allow_public_traffic"})
        body = body.model_copy(update={"network": Network.model_validate(others)})
    return await _from_template(call, body)


@route("POST /sandboxes-cold", 201)
async def create_cold_sandbox(call: ApiCall, body: NewColdSandbox) -> views.Connection:
    """Create a sandbox straight from an image. The reply waits for the pull."""
    sandbox = await create(call, body.request(FromImage(body.image), body.disk_size_mb))
    return views.connection(sandbox, call.domain)


@route("POST /sandboxes/{sandboxID}/fork", 201)
async def fork_sandbox(call: ApiCall, sandbox_id: str, body: Fork) -> list[ForkResult]:
    """Clone a sandbox with its memory. Each child has a result of its own."""
    if body.count > MAX_FORKS:
        raise InvalidRequestError(f"a fork has from 1 to {MAX_FORKS} children, not {body.count}")

    async def fork(key: RequestKey | None) -> StartResults:
        if (seconds := body.timeout) is None:
            seconds = own_timeout(await call.sandboxes.get(call.owner, sandbox_id))
        return await call.sandboxes.fork(
            call.owner, sandbox_id, body.count, seconds, key=key, labels=body.metadata
        )

    # 201 even if every child failed: the SDK would repeat the whole fork after a 429.
    return [
        {"sandbox": views.connection(child, call.domain)}
        if isinstance(child, Sandbox)
        else {"error": api_failure(child).body}
        for child in await _start(call, "fork", fork, partial(_recall, call))
    ]


async def _from_template(call: ApiCall, body: NewSandbox) -> views.Connection:
    if body.mcp:
        # Callers know this failure by the SDK's words for it.
        raise UnsupportedError("Failed to start MCP gateway: the field 'mcp' is not supported")
    # For a create that names no template, the SDK sends the default's name.
    labelled = _labelled_name(call, body.metadata) if body.template == BASE_TEMPLATE else None
    return views.connection(await create(call, body.request(body.template), labelled), call.domain)


def _labelled_name(call: ApiCall, labels: Mapping[str, str]) -> str | None:
    """The template or image that the labels ask for."""
    given = {key: labels[key] for key in (IMAGE_LABEL, *call.state.image_labels) if key in labels}
    if len({*given.values()}) > 1:
        raise InvalidRequestError(f"the labels {' and '.join(given)} name different images")
    if "" in given.values():  # as from an unset variable, which must not give the default
        raise InvalidRequestError(f"the label {min(given)} is empty: name a template or an image")
    return next(iter(given.values()), None)


async def create(call: ApiCall, request: SandboxRequest, labelled: str | None = None) -> Sandbox:
    """`labelled` names a template or an image, which takes the place of the request's."""

    async def start(key: RequestKey | None) -> StartResults:
        template = request.template
        if labelled:
            template = await call.templates.find_or_pull(call.owner, labelled)
        wanted = replace(request, template=template, key=key)
        return [await call.sandboxes.create(call.owner, wanted)]

    async def recall(receipt: Receipt) -> StartResults | None:
        made = await _recall(call, receipt)
        return made if isinstance(made[0], Sandbox) else None

    (sandbox,) = await _start(call, "create", start, recall)
    assert isinstance(sandbox, Sandbox)
    call.headers.append((b"x-agentenv-sandbox-id", sandbox.id.encode()))
    return sandbox


async def _start(
    call: ApiCall, kind: str, start: KeyedWork[StartResults], recall: Recall[StartResults]
) -> StartResults:
    """Start sandboxes once per Idempotency-Key. With no key, kill them if the client leaves."""
    exchange = call.exchange
    if exchange.header(b"idempotency-key"):
        return await call.once(kind, start, recall)
    async with exchange.while_connected():
        results = await start(None)
    if exchange.client_left:
        # Nobody will learn the new sandboxes' ids, so they would take room until they expire.
        for result in results:
            if isinstance(result, Sandbox):
                with suppress(SandboxNotFoundError):
                    await call.sandboxes.kill(call.owner, result.id)
        raise ClientGoneError
    return results


async def _recall(call: ApiCall, receipt: Receipt) -> StartResults:
    """What an earlier request made. An ended sandbox is an error, since its token is gone."""

    async def find(each: str | AenvError) -> Sandbox | AenvError:
        try:
            return await call.sandboxes.get(call.owner, each) if isinstance(each, str) else each
        except SandboxNotFoundError as error:
            return error

    return [await find(each) for each in receipt.sandboxes]
