"""The daemon's end of one workload's socket and slot."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import Callable, Mapping

from schedd.protocol.messages import Failure, Reason
from schedd.scheduling.job import Job
from schedd.tensors import Array
from schedd.worker import messages
from schedd.worker.messages import Answer, Failed, Load, Ready, Run, Warm
from schedd.worker.slot import Slot


class Channel:
    can_pause = False

    def __init__(
        self,
        on_result: Callable[[Mapping[str, Array] | Failure], None],
        on_lost: Callable[[str | None], None],
        send_signal: Callable[[signal.Signals], None],
        is_brief: Callable[[], bool],
    ) -> None:
        self._socket, self.far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.slot_descriptor = os.memfd_create("schedd-slot")
        self._on_result = on_result
        self._on_lost = on_lost
        self._send_signal = send_signal
        self._is_brief = is_brief
        self._slot: Slot | None = None
        self._by_signal = False
        self._awaited: asyncio.Future[Answer] | None = None
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._socket.fileno(), self._receive)

    async def ask(self, command: Load | Warm) -> Answer:
        self._awaited = self._loop.create_future()
        self._send(command)
        return await self._awaited

    def attach(self, ready: Ready) -> None:
        self._slot = Slot(self.slot_descriptor, ready.inputs, ready.outputs)
        self.can_pause = ready.execution.pausing in ("gates", "host", "signal")
        self._by_signal = ready.execution.pausing == "signal"

    def start(self, job: Job) -> None:
        assert self._slot is not None
        for name, array in job.request.inputs.items():
            self._slot.inputs[name][...] = array
        self._send(Run(dict(job.request.shared_inputs), job.pausable, self._is_brief()))

    def set_paused(self, paused: bool) -> None:
        if self._by_signal:
            self._send_signal(signal.SIGSTOP if paused else signal.SIGCONT)
        elif self._slot:
            self._slot.set_gate(is_open=not paused)

    def stop_listening(self) -> None:
        self._loop.remove_reader(self._socket.fileno())

    def close(self) -> None:
        self._socket.close()
        self.far_end.close()
        os.close(self.slot_descriptor)

    def _send(self, command: messages.Command) -> None:
        with contextlib.suppress(ConnectionError):  # `_receive` reports the loss
            self._socket.send(messages.encode(command))

    def _receive(self) -> None:
        try:
            packet = self._socket.recv(messages.MAX_BYTES)
        except ConnectionError:
            packet = b""
        if not packet:
            self.stop_listening()
            self._on_lost(None)
            return
        answer = messages.decode_answer(packet)
        if self._slot is None:
            if self._awaited and not self._awaited.done():
                self._awaited.set_result(answer)
        elif not isinstance(answer, Failed):
            self._on_result(self._slot.outputs)
        elif answer.fatal:
            self._on_lost(f"lost its CUDA context ({answer.detail.splitlines()[0]})")
        else:
            self._on_result(Failure("failed", Reason.MODEL_ERROR, answer.detail))
