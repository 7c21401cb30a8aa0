"""`POST /files`: one raw file, or several in a multipart form."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from aenv_core.interfaces.guest import Files
from aenv_core.model.errors import InvalidRequestError
from aenv_e2b_api.envd.entries import XATTR_PREFIX, file_name, metadata, xattrs_from
from aenv_e2b_api.envd.multipart import FormReader
from aenv_e2b_api.exchange import Exchange, StatusError

_MAX_FILES = 100_000
_INFLATE_STEP = 256 << 10
_GZIP = 16 + zlib.MAX_WBITS


async def upload(exchange: Exchange, files: Files, path: str | None, user: str | None) -> None:
    xattrs = xattrs_from(exchange.headers.items())
    body = _decoded(exchange)
    written: list[dict[str, object]] = []

    async def write(target: str, content: AsyncIterator[bytes]) -> None:
        # A body that is broken from its start must not empty the file that it would replace.
        content = _prepend(await anext(content, b""), content)
        info = await files.write(target, content, user, xattrs, XATTR_PREFIX)
        result: dict[str, object] = {"name": file_name(info), "path": info.path, "type": "file"}
        if found := metadata(info):
            result["metadata"] = found
        written.append(result)

    match exchange.media_type:
        case "application/octet-stream":
            if not path:
                raise InvalidRequestError("the query parameter 'path' is missing")
            await write(path, body)
        case "multipart/form-data":
            form = FormReader(
                exchange.header(b"content-type"), body, exchange.header(b"user-agent")
            )
            while (name := await form.next_file()) is not None:
                if len(written) >= _MAX_FILES:
                    raise InvalidRequestError(f"a form holds at most {_MAX_FILES} files")
                if path and written:
                    raise InvalidRequestError("with the query parameter 'path', send only one file")
                if not (target := path or name):
                    raise InvalidRequestError("a file has neither a filename nor a 'path'")
                await write(target, form.content())
        case other:
            raise StatusError(
                415,
                f"content type {other!r} is not supported: "
                "use multipart/form-data or application/octet-stream",
            )
    await exchange.reply(200, written)


def _decoded(exchange: Exchange) -> AsyncIterator[bytes]:
    match exchange.header(b"content-encoding").lower():
        case "" | "identity":
            return exchange.chunks()
        case "gzip":
            return gunzip(exchange.chunks())
        case other:
            raise StatusError(415, f"content encoding {other!r} is not supported: use gzip")


async def gunzip(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Inflates in small steps, so that memory and latency do not depend on the ratio."""
    inflater = zlib.decompressobj(_GZIP)
    async for pending in chunks:
        while pending:
            if inflater.eof:
                inflater = zlib.decompressobj(_GZIP)
            try:
                data = inflater.decompress(pending, _INFLATE_STEP)
            except zlib.error as error:
                raise InvalidRequestError(f"the body is not valid gzip: {error}") from None
            pending = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if data:
                yield data
            await asyncio.sleep(0)
    if not inflater.eof:
        raise InvalidRequestError("the gzip body is cut short")


async def _prepend(first: bytes, rest: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    if first:
        yield first
    async for chunk in rest:
        yield chunk
