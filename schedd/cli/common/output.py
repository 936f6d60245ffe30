"""How commands print. Results go to stdout, and everything else to stderr."""

import json

from schedd.system.terminal import console, note, printable, progress

__all__ = ["console", "note", "progress", "report", "say", "say_json"]


def say(text: str, end: str = "\n") -> None:
    # Flushed, so that a closed pipe shows while the command runs and not at Python's exit.
    print(printable(text), end=end, flush=True)


def say_json(document: object, *, one_line: bool = False) -> None:
    say(json.dumps(document, indent=None if one_line else 2))


def report(as_json: bool, document: object, text: str) -> None:
    if as_json:
        say_json(document)
    else:
        say(text)
