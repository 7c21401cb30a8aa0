"""What templates and tags may be called."""

import hashlib
import re
from collections.abc import Sequence

from aenv_core.images.reference import parse_reference
from aenv_core.model.errors import InvalidRequestError
from aenv_core.model.template import DEFAULT_TAG

_MAX_TAGS = 100
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_./-]{0,254}")
_TAG = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def check_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InvalidRequestError(
            f"{name[:80]!r} cannot name a template: use up to 255 letters, digits and _ . / -"
        )
    return name


def check_tag(tag: str) -> str:
    if not _TAG.fullmatch(tag):
        raise InvalidRequestError(
            f"{tag[:80]!r} cannot be a tag: use up to 128 letters, digits and _ . -"
        )
    return tag


def check_tags(tags: Sequence[str]) -> list[str]:
    """Returns the tags without repeats."""
    if len(tags) > _MAX_TAGS:
        raise InvalidRequestError(f"a request names at most {_MAX_TAGS} tags")
    return list(dict.fromkeys(map(check_tag, tags)))


def split_reference(reference: str) -> tuple[str, str]:
    """Splits `NAME:TAG` into the template, and the tag or build id."""
    template, _, tag = reference.partition(":")
    return template, tag or DEFAULT_TAG


def split_snapshot_name(name: str | None) -> tuple[str, str]:
    """The snapshot's template and tag. The template is empty for a snapshot with no name."""
    if not name:
        return "", DEFAULT_TAG
    template, tag = split_reference(name)
    return check_name(template), check_tag(tag)


def is_reference(text: str) -> bool:
    template, colon, tag = text.partition(":")
    return bool(_NAME.fullmatch(template) and (not colon or _TAG.fullmatch(tag)))


def image_template_name(image: str) -> str:
    """As in `image/docker.io/library/ubuntu/24.04`. No two images have the same name."""
    parsed = parse_reference(image)
    # No registry has an underscore, and no tag begins with a hyphen.
    version = f"-{parsed.digest.replace(':', '-')}" if parsed.digest else parsed.tag
    name = f"image/{parsed.registry.replace(':', '_')}/{parsed.repository}/{version}"
    if _NAME.fullmatch(name):
        return name
    shortened = re.sub(r"[\[\]]", "", name)[:200]
    return f"{shortened}/-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
