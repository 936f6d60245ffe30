"""Scheduling policies, by the name that the config gives them."""

from schedd.policies.base import Policy
from schedd.policies.deadline import DeadlinePolicy
from schedd.policies.fifo import FifoPolicy

POLICIES: dict[str, Policy] = {"deadline": DeadlinePolicy(), "fifo": FifoPolicy()}
