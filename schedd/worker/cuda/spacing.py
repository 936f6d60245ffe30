"""Chooses where a graph may pause. Pure."""

from collections.abc import Sequence


def pause_points(stretches_ms: Sequence[float], spacing_ms: float) -> tuple[list[int], float]:
    """The fewest stretches to pause before, the first among them, and the longest run between.

    No run exceeds the spacing unless it is a single stretch, which cannot be cut.
    """
    points, run, longest = [0], 0.0, 0.0
    for index, stretch in enumerate(stretches_ms):
        if index and run + stretch > spacing_ms:
            points.append(index)
            run = 0.0
        run += stretch
        longest = max(longest, run)
    return points, longest
