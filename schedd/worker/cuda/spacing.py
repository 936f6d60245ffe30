"""Chooses a graph's preemption points. Pure."""

from collections.abc import Sequence

HOST_SPACING_MS = 0.08  # close, since two pieces are in flight when the gate shuts
_AWAITED_FROM_MS = 0.5  # a piece so long that the gap for a launch costs little after it
_GATE_SPACING_MS = (0.06, 0.12)
_GATES_SHARE = 0.04  # of the run time, which they may cost


def gate_spacing_ms(cost_ms: float) -> float:
    """As close as gates of that cost can be afforded."""
    closest, widest = _GATE_SPACING_MS
    return min(max(cost_ms / _GATES_SHARE, closest), widest)


def pause_points(sections_ms: Sequence[float], spacing_ms: float) -> dict[int, float]:
    """The fewest sections to pause before, the first among them, and the run that follows each.

    No run exceeds the spacing unless it is a single section, which cannot be cut.
    """
    runs_ms, point = {0: 0.0}, 0
    for index, section in enumerate(sections_ms):
        if index and runs_ms[point] + section > spacing_ms:
            runs_ms[point := index] = 0.0
        runs_ms[point] += section
    return runs_ms


def host_pacing(pieces_ms: Sequence[float]) -> tuple[list[bool], float]:
    """Whether to see each piece end before launching the next, and the most that is in flight."""
    awaited = [ms > _AWAITED_FROM_MS for ms in pieces_ms]
    ahead_ms = [0.0 if wait else ms for ms, wait in zip(pieces_ms, awaited, strict=True)]
    return awaited, max(map(sum, zip([0.0, *ahead_ms], pieces_ms, strict=False)))
