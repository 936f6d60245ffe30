"""What `schedd init` says of the config that it wrote. Pure."""

import shlex
import textwrap

from schedd.cli.init.generate import Written


def as_text(written: Written, record: str | None) -> str:
    lines = [part for note in written.notes for part in textwrap.wrap(note, 80)]
    workloads = ", ".join(f"{name} ({class_})" for name, class_ in written.workloads.items())
    wrote = f"Wrote {written.path}: {workloads}, on {written.device}."
    lines += textwrap.wrap(wrote, 80, break_long_words=False, break_on_hyphens=False)
    if written.guesses:
        lines.append("\nCheck these guesses:")
    for guess in written.guesses:
        lines.append(f"  [{guess['table']}] {guess['line']}")
        lines += (f"      {part}" for part in textwrap.wrap(guess["why"], 74))
    where = ", on that device" if record else ""
    return "\n".join([*lines, f"\nNext{where}: schedd plan {shlex.quote(written.path)}"])
