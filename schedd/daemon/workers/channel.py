"""The daemon's end of one workload's socket to its worker."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Sequence

from schedd.worker import messages
from schedd.worker.messages import Answer, Next, OpenDoorbell, Prewake, Stage

_MOST_HINTS = 16  # so that a worker which has stopped reading leaves room for a job


class WorkerChannel:
    def __init__(self, on_readable: Callable[[], None], on_broken: Callable[[str], None]) -> None:
        self._socket, self.far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._packet = memoryview(bytearray(messages.MAX_BYTES))
        self._on_broken = on_broken
        self._hints = 0  # sent since the worker last answered
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), on_readable)

    @property
    def takes_hints(self) -> bool:
        return self._hints < _MOST_HINTS

    def send(self, command: messages.Command) -> None:
        try:
            self._socket.send(messages.encode(command))
        except ConnectionError:  # `receive` reports the loss
            pass
        except OSError as error:
            self._loop.call_soon(self._on_broken, f"could not be sent its job ({error.strerror})")

    def hint(self, command: Prewake | Stage | Next) -> None:
        if self.takes_hints:
            self._hints += 1
            self.send(command)

    def hand_over(self, command: OpenDoorbell, descriptors: Sequence[int]) -> None:
        self._hints += 1
        with contextlib.suppress(OSError):  # then the worker takes none of its jobs
            socket.send_fds(self._socket, [messages.encode(command)], descriptors)

    def receive(self) -> Answer | None:
        """None once the worker has gone."""
        try:
            size = self._socket.recv_into(self._packet)
        except ConnectionError:
            return None
        self._hints = 0
        return messages.decode_answer(self._packet[:size]) if size else None

    def stop_listening(self) -> None:
        self._loop.remove_reader(self._socket.fileno())

    def close(self) -> None:
        self._socket.close()
        self.far_end.close()
