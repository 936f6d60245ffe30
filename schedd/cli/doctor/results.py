"""What a check found, and how it is shown."""

import textwrap
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    check: str
    verdict: Literal["ok", "warn", "fail", "skip"]
    detail: str
    mend: str | None = None

    def __str__(self) -> str:
        head = f"{self.verdict.upper() if self.mend else self.verdict:6}{self.check:14}"
        paragraphs = [*self.detail.splitlines(), *([f"Mend: {self.mend}"] if self.mend else [])]
        lines = [
            line
            for paragraph in paragraphs
            for line in textwrap.wrap(paragraph, 60, break_long_words=False, break_on_hyphens=False)
        ]
        return head + f"\n{' ' * len(head)}".join(lines)
