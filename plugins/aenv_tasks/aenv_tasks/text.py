"""Text as editors on any system save it, and as a terminal can safely show it."""

import codecs

from aenv_core.host.terminal import one_line


def decode(data: bytes) -> str:
    """UTF-8, or UTF-16 with a BOM, with Unix line ends. Raises UnicodeDecodeError."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    return text.replace("\r\n" if "\n" in text else "\r", "\n")


def last_line(text: str) -> str:
    return one_line(text.rstrip().rpartition("\n")[2])[-300:]
