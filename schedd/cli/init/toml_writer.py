"""TOML with comments, which TOML writers leave out. Pure."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tomli_w

from schedd.cli.inspection.draft import Key
from schedd.errors import ScheddError
from schedd.system.terminal import printable


@dataclass
class Table:
    name: str  # empty at the top level
    values: dict[Key, Any] = field(default_factory=dict)
    comments: dict[Key, str] = field(default_factory=dict)  # () is the table's own
    guesses: dict[Key, str] = field(default_factory=dict)
    offers: dict[Key, Any] = field(default_factory=dict)  # written, but commented out


def as_toml(tables: Sequence[Table]) -> str:
    return "\n\n".join("\n".join(_lines(table)) for table in tables) + "\n"


def line(key: Key, value: Any) -> str:
    return f"{'.'.join(map(_key, key))} = {_value(value)}"


def _lines(table: Table) -> Iterator[str]:
    yield from _comment(table.comments.get((), ""))
    if table.name:
        yield f"[{table.name}]"
    for key, value in (*table.values.items(), *table.offers.items()):
        yield from _comment(table.comments.get(key, ""))
        if key in table.guesses:
            yield from _comment(f"GUESS: {table.guesses[key]}.")
        yield line(key, value) if key in table.values else f"# {line(key, value)}"


def _comment(text: str) -> list[str]:
    return [f"# {part}" for part in textwrap.wrap(printable(text), 98)]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _value(name)


def _value(value: Any) -> str:
    """On one line."""
    if isinstance(value, Mapping):
        return f"{{ {', '.join(line((key,), each) for key, each in value.items())} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_value, value))}]"
    if value is None:
        raise ScheddError("a config cannot hold null: leave the key out")
    return tomli_w.dumps({"k": value}).removeprefix("k = ").rstrip("\n")
