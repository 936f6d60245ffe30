"""A connection from `schedd exec`. Nothing that it sends or shares is trusted."""

import time

import msgspec

from schedd.daemon.programs.program import Program
from schedd.daemon.programs.registry import Programs
from schedd.hook.page import SIZE, Page
from schedd.protocol import programs as protocol
from schedd.protocol.messages import BadInput, parse_json
from schedd.protocol.programs import Answer, Report
from schedd.system.memfd import is_sealed_at
from schedd.transport.addresses import NAME, NAME_RULE
from schedd.transport.frames import Connection, Payload
from schedd.transport.spool import Spool

_REPORT = msgspec.json.Decoder(Report)


class Attachment:
    def __init__(self, topic: str, connection: Connection, pid: int, programs: Programs) -> None:
        self._topic, self._connection, self._pid, self._programs = topic, connection, pid, programs
        self._program: Program | None = None
        self._by_signal = False

    def head(self, topic: str, size: int) -> bool:
        if topic != self._topic or size > protocol.MAX_REPORT_BYTES:
            self._refuse(f"expected only reports, of at most {protocol.MAX_REPORT_BYTES} bytes")
        return not self._connection.closed

    def body(self, payload: Payload) -> None:
        assert not isinstance(payload, Spool)
        try:
            report = parse_json(payload, _REPORT, "a report")
            if report.pid != self._pid:  # its numbers are those of another PID namespace
                report = msgspec.structs.replace(report, pid=self._pid, pids=())
            if self._program:
                self._programs.update(self._program, report)
            else:
                self._by_signal = not report.device
                name, page = self._name(), _page_of(self._connection.descriptors)
                self._program = self._programs.attach(name, page, report, self._on_gate)
        except BadInput as error:
            self._refuse(str(error))
        else:
            self._send(self._topic, msgspec.json.encode(self._program.terms.answer))

    def close(self) -> None:
        if self._program:
            self._programs.detach(self._program)

    def _name(self) -> str:
        if not NAME.fullmatch(name := self._topic.rpartition("/")[2]):
            raise BadInput(f"expected a workload's name, of {NAME_RULE}")
        return name

    def _on_gate(self) -> None:
        """Only `schedd exec` has the right to signal its program."""
        if self._by_signal:
            self._send(protocol.GATE_TOPIC, b"%d" % time.monotonic_ns())

    def _send(self, topic: str, payload: bytes) -> None:
        if not self._connection.backlog:  # it looks at the gate for each frame that it reads
            self._connection.send(topic, payload)

    def _refuse(self, problem: str) -> None:
        self._send(self._topic, msgspec.json.encode(Answer(problem)))
        self._connection.close()


def _page_of(descriptors: list[int]) -> Page:
    """Memory that could shrink, or a file that had to be read, would crash or stall the daemon."""
    expected = f"expected the first report to bring a memfd of {SIZE} bytes that cannot shrink"
    try:
        if descriptors and is_sealed_at(descriptors[0], SIZE):
            return Page(descriptors[0])
    except OSError as error:
        raise BadInput(f"{expected}: {error.strerror}") from None
    raise BadInput(expected)
