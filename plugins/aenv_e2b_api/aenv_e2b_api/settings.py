"""`[plugins.e2b]`."""

from pydantic import BaseModel, ConfigDict, PositiveInt


class E2BSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    max_message_mb: PositiveInt = 16
    """The largest JSON body or RPC message. Files are streamed, and not bound by this."""
    max_watchers_per_sandbox: PositiveInt = 64
    image_labels: list[str] = []
    """Further labels that act as `aenv.image` does."""

    @property
    def max_message_bytes(self) -> int:
        return self.max_message_mb << 20
