"""Workers that are loading. That is mostly off the device, so takes no turn, but it can pause."""

from collections.abc import Callable, Collection

SetPaused = Callable[[bool], None]


class Loading:
    def __init__(self) -> None:
        self._homes: dict[SetPaused, str] = {}
        self._paused: set[SetPaused] = set()

    def __bool__(self) -> bool:
        return bool(self._homes)

    def add(self, partition: str, set_paused: SetPaused) -> None:
        self._homes[set_paused] = partition

    def remove(self, set_paused: SetPaused) -> None:
        del self._homes[set_paused]
        self._set(set_paused, False)

    def pause_on(self, partitions: Collection[str]) -> None:
        """And resumes on the others."""
        for set_paused, partition in self._homes.items():
            self._set(set_paused, partition in partitions)

    def _set(self, set_paused: SetPaused, paused: bool) -> None:
        if paused != (set_paused in self._paused):
            self._paused ^= {set_paused}
            set_paused(paused)
