"""The worker's end of one workload's socket to the daemon."""

import select
import socket

from schedd.errors import ScheddError, one_line
from schedd.protocol.messages import BadInput
from schedd.worker import messages
from schedd.worker.files.model_files import FileChanged

_ANCILLARY_BYTES = socket.CMSG_SPACE(8)  # for two descriptors


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(True)
        self._packet = memoryview(bytearray(messages.MAX_BYTES))

    def is_readable(self, within_s: float) -> bool:
        return bool(select.select([self.socket], [], [], within_s)[0])

    def receive(self) -> tuple[messages.Command, list[int]]:
        """With the descriptors that came along. Raises ConnectionError once the daemon has gone."""
        size, ancillary, *_ = self.socket.recvmsg_into(
            [self._packet], _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC
        )
        if not size:
            raise ConnectionResetError
        descriptors = list(memoryview(ancillary[0][-1]).cast("i")) if ancillary else []
        return messages.decode_command(self._packet[:size]), descriptors

    def send(self, answer: messages.Answer) -> None:
        self.socket.send(messages.encode(answer))


def describe(error: BaseException) -> str:
    known = isinstance(error, ScheddError | BadInput | FileChanged)
    text = str(error) if known else one_line(error)
    return text[:2000].encode(errors="replace").decode()
