"""Divides SMs or CPU cores among partitions. Pure."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from schedd.errors import ScheddError


class SmRequest(NamedTuple):
    sms: int | None  # at least this many; None shares what is left
    weight: int = 1


class Share(NamedTuple):
    groups: range
    with_remainder: bool


def profile_weight(profile: str | None) -> int:
    """Without MIG a profile gives a proportion: `2g.0gb+gfx` gets twice what `1g.0gb+me` does."""
    if profile is None:
        return 1
    if not (slices := re.match(r"([1-9][0-9]*)g\.", profile)):
        raise ScheddError(f'{profile!r} is not a MIG profile: write one such as "2g.20gb", or sms')
    return int(slices[1])


def apportion(total: int, weights: Mapping[str, int]) -> dict[str, int]:
    """Whole shares of `total`, each at least 1, as near the weights as they can be."""
    shares = dict.fromkeys(weights, 1)
    for _ in range(total - len(shares) if shares else 0):
        shares[max(shares, key=lambda name: weights[name] / (2 * shares[name] + 1))] += 1
    return shares


def share_sms(
    requests: Mapping[str, SmRequest], groups: int, group_sms: int, remainder_sms: int
) -> dict[str, Share]:
    """CUDA splits a device into equal groups and a remainder, which one partition may have too."""
    weights = {name: request.weight for name, request in requests.items() if request.sms is None}
    heaviest = sorted(weights, key=lambda name: -weights[name])[:1]
    for taker in (*heaviest, None, *requests):
        counts = {
            name: max(1, math.ceil((request.sms - remainder_sms * (name == taker)) / group_sms))
            for name, request in requests.items()
            if request.sms is not None
        }
        spare = groups - sum(counts.values())
        if spare >= len(weights):
            shares, first = {}, 0
            for name, count in (counts | apportion(spare, weights)).items():
                shares[name] = Share(range(first, first + count), name == taker)
                first += count
            return shares
    asked = ", ".join(f"{name} = {request.sms or 'the rest'}" for name, request in requests.items())
    raise ScheddError(
        f"the partitions ({asked}) do not fit: this GPU splits into {groups} groups of "
        f"{group_sms} SMs and {remainder_sms} more; lower sms, or drop a partition"
    )


def share_cores(
    listed: Mapping[str, Sequence[int]], weights: Mapping[str, int], usable: Sequence[int]
) -> dict[str, tuple[int, ...]]:
    """Partitions that list their cores get those. The others divide the rest by weight."""
    free = list(usable)
    for name, cores in listed.items():
        for core in dict.fromkeys(cores):
            if core not in free:
                why = "is in another partition" if core in usable else "is not available"
                raise ScheddError(f"partitions.{name}.cores: core {core} {why}; choose from {free}")
            free.remove(core)
    if len(free) < len(weights):
        raise ScheddError(
            f"partitions {', '.join(weights)} each need a core, and {len(free)} are left: "
            "drop a partition"
        )
    shares = {name: tuple(dict.fromkeys(cores)) for name, cores in listed.items()}
    for name, count in apportion(len(free), weights).items():
        shares[name], free = tuple(free[:count]), free[count:]
    return shares
