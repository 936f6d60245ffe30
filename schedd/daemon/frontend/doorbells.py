"""The connections on which clients hand over their doorbells, and the rings that jobs name."""

import asyncio
import socket
from collections.abc import Callable, Sequence

import msgspec

from schedd.daemon.workers.doorbells import Doorbell, Rung
from schedd.daemon.workers.executor import WorkerExecutor
from schedd.protocol.doorbell import BELL, KEYS, MAX_HELLO_BYTES, Hello, Page, Ring, lay_out
from schedd.protocol.topics import JobId
from schedd.scheduler.driver import Driver
from schedd.scheduler.events import HeaderSeen
from schedd.scheduler.workload import Workload
from schedd.system.memfd import is_sealed_at
from schedd.transport.frames import Connection, Payload
from schedd.transport.spool import Spool

_LINGER_S = 2  # a job's message may be read after its client has hung up
_Name = tuple[int | None, str, str, str]  # the user, the workload, the client and the id


class DoorbellRegistry:
    def __init__(self, driver: Driver, workload_named: Callable[[str], Workload | None]) -> None:
        self._driver, self._workload_named = driver, workload_named
        self._known: dict[_Name, Doorbell] = {}

    def hear(self, uid: int | None, job: JobId, ring: Ring) -> Rung | None:
        """None for one that is not open. Its job is then like any other."""
        doorbell = self._known.get((uid, job.workload, job.client, ring.doorbell))
        return doorbell.hear(ring) if doorbell else None

    def open(self, uid: int, topic: str, hello: Hello, connection: Connection) -> _Name | None:
        levels = topic.split("/")
        name = uid, levels[-2], levels[-1], hello.id
        workload = self._workload_named(levels[-2])
        if not (workload and workload.critical) or workload.model.not_armed or name in self._known:
            return None
        inputs, outputs = workload.model.signature.room, workload.model.outputs
        expected = [*inputs.items()], [*outputs.items()]
        if (
            isinstance(workload.executor, WorkerExecutor)
            and ([*hello.inputs.items()], [*hello.outputs.items()]) == expected
            and _are_safe(descriptors := connection.descriptors, lay_out(inputs, outputs)[-1])
        ):
            page = Page(descriptors[0], {}, {})  # only its words
            if doorbell := workload.executor.open_doorbell(page, descriptors, connection.close):
                self._known[name] = doorbell
                return name
        return None

    def poke(self, name: _Name) -> None:
        """A job that was not foreseen has been rung, and its message takes longer to come."""
        doorbell = self._known[name]
        if not doorbell.closed and doorbell.page.words[BELL] // KEYS > doorbell.heard:
            self._driver.post(HeaderSeen(doorbell.owner.workload))

    def close(self, name: _Name) -> None:
        self._known[name].close()
        asyncio.get_running_loop().call_later(_LINGER_S, self._forget, name)

    def _forget(self, name: _Name) -> None:
        self._known.pop(name).take = None  # a cycle, which would keep its page


class DoorbellConnection:
    """It carries a `Hello` and then pokes, and the doorbell lasts until either end closes it."""

    def __init__(
        self, topic: str, connection: Connection, uid: int, registry: DoorbellRegistry
    ) -> None:
        self._topic, self._connection, self._uid, self._registry = topic, connection, uid, registry
        self._name: _Name | None = None

    def head(self, _topic: str, size: int) -> bool:
        if self._name:
            self._registry.poke(self._name)
            return False
        if size > MAX_HELLO_BYTES:
            self._connection.close()
        return not self._connection.closed

    def body(self, payload: Payload) -> None:
        assert not isinstance(payload, Spool)
        try:
            hello = msgspec.json.decode(payload, type=Hello)
            self._name = self._registry.open(self._uid, self._topic, hello, self._connection)
        except (OSError, ValueError, msgspec.DecodeError):
            self._name = None
        self._connection.close_descriptors()
        if not self._name:  # its jobs go the ordinary way
            self._connection.close()

    def close(self) -> None:
        if self._name:
            self._registry.close(self._name)


def _are_safe(descriptors: Sequence[int], size: int) -> bool:
    """Raises OSError or ValueError unless they are a memfd and a socket."""
    page, wake = descriptors
    sock = socket.socket(fileno=wake)
    family = sock.family
    sock.detach()
    return is_sealed_at(page, size) and family == socket.AF_UNIX
