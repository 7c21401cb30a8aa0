"""Identifiers that fit a host name, a file name and a URL."""

import base64
import secrets


def new_id() -> str:
    """Twenty lower-case letters and digits: 100 random bits."""
    return base64.b32encode(secrets.token_bytes(15)).decode().lower()[:20]


def new_api_key() -> str:
    # Some client libraries refuse a key of any other form.
    return f"e2b_{secrets.token_hex(20)}"
