"""What the daemon and its relay say to each other. A frame's topic starts with its kind."""

import msgspec

from schedd.transport.credentials import Credentials

# A job or a result has its QoS for a kind, and then its topic.
SETUP = "u"  # to the relay, first
SKIP = "k"  # to the relay: the workloads whose small jobs the daemon hears for itself
STATUS = "s"  # to the relay
STATE = "t"  # to the daemon, with a `State` as JSON: on each change and as a heartbeat
RETAINED = "r"  # to the daemon, with the topic of a request that the broker replayed
MEMBER_LOST = "d"  # to the daemon: a member of the pool may have lost jobs

DIRECT_BYTES = 1024 * 1024  # the largest payload that the daemon hears for itself
DIRECT_SUFFIX = ".critical"  # ends the id of the connection on which it does
HEARTBEAT_S = 2


class RelaySetup(msgspec.Struct):
    credentials: Credentials
    identifier: str
    node: str
    pool: str | None
    qos: int


class Announcement(msgspec.Struct):
    status: bytes
    ready: list[str]  # the workloads for which it takes the pool's jobs


class State(msgspec.Struct, frozen=True):
    problem: str | None
    packet_limit: int
