"""Errors about a file that the operator gave."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from schedd.errors import ScheddError


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Names the file in errors about it."""
    try:
        yield
    except OSError as error:
        raise ScheddError(f"{path}: cannot be read: {error.strerror}") from None
    except ScheddError as error:
        raise ScheddError(f"{path}: {error}") from None
