"""Scheduling policies, by the name that the config gives them."""

import functools
from importlib.metadata import entry_points

from schedd.errors import suggest
from schedd.policies.base import Policy
from schedd.policies.fair import FairPolicy
from schedd.policies.fifo import FifoPolicy
from schedd.policies.ranked import DeadlinePolicy, PriorityPolicy

ENTRY_POINTS = "schedd.policies"
_BUILT_IN: dict[str, Policy] = {
    "deadline": DeadlinePolicy(),
    "priority": PriorityPolicy(),
    "fair": FairPolicy(),
    "fifo": FifoPolicy(),
}
_MEMBERS = ("keeps_ranks", "rank", "interrupts", "wait_ns", "plan")


@functools.cache
def policy_named(name: str) -> Policy:
    """A built-in policy, or one that an installed package offers. Raises ValueError."""
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    offered = entry_points(group=ENTRY_POINTS)
    if name not in offered.names:
        raise ValueError(f"unknown policy {name!r}; {suggest(name, [*_BUILT_IN, *offered.names])}")
    try:
        policy: Policy = offered[name].load()()
    except Exception as error:
        raise ValueError(f"policy {name!r} ({offered[name].value}) failed: {error!r}") from None
    if missing := [member for member in _MEMBERS if not hasattr(policy, member)]:
        raise ValueError(f"policy {name!r} lacks {', '.join(missing)}: see schedd.policies.base")
    return policy
