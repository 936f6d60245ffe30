"""Writes the files that an operator asks for."""

import os
from pathlib import Path

from schedd.errors import ScheddError


def check_writable(path: Path) -> None:
    """Call it before the work whose result would be lost."""
    if path.is_dir():
        raise ScheddError(f"{path}: is a folder: name a file")
    if not path.parent.is_dir():
        raise ScheddError(f"{path}: there is no folder {path.parent}: make it first")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ScheddError(f"{path}: cannot be written by this user")


def write(path: Path, content: bytes, *, overwrite: bool = True) -> None:
    try:
        with path.open("wb" if overwrite else "xb") as file:
            file.write(content)
    except OSError as error:
        raise ScheddError(f"{path}: cannot be written: {error.strerror}") from None
