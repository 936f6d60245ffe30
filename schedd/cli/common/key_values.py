"""`KEY=VALUE` on a command line."""

from typing import Any

import msgspec

from schedd.errors import ScheddError


def assignment(text: str) -> tuple[str, Any]:
    """The value is read as JSON where it is JSON, and as text otherwise."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise ScheddError(f"{text!r} sets nothing: write KEY=VALUE")
    try:
        return key, msgspec.json.decode(value)  # to the standard library, NaN is JSON too
    except ValueError:
        return key, value
