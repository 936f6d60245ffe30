"""systemd's notification protocol, sd_notify(3). Outside systemd every call does nothing."""

import asyncio
import contextlib
import os
import socket
import time

_HEARTBEAT_S = 1.0
_EXTENSION_S = 10


class Notifier:
    def __init__(self) -> None:
        """Takes systemd's variables out of the environment, so that no child speaks for us."""
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address
        watchdog_s = int(os.environ.pop("WATCHDOG_USEC", "0")) / 1e6
        watched = int(os.environ.pop("WATCHDOG_PID", os.getpid())) == os.getpid()
        self._watchdog_s = watchdog_s if watched else 0
        self._loading = True
        self._unsent: list[str] = []
        self._status = ""

    def ready(self) -> None:
        self._loading = False
        self._tell("READY=1")

    def reloading(self) -> None:
        self._loading = True
        self._tell(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._loading = False
        self._tell("STOPPING=1")

    def status(self, text: str) -> None:
        line = " ".join(text.split())[:1000]  # a line break would start another assignment
        if line != self._status:
            self._status = line
            self._tell(f"STATUS={line}")

    def extend_timeout(self, seconds: int) -> None:
        self._send(f"EXTEND_TIMEOUT_USEC={seconds * 10**6}")

    async def keep_beating(self) -> None:
        """On the event loop, so that the watchdog fires when the loop is stuck."""
        while True:
            self._flush()
            if self._watchdog_s:
                self._send("WATCHDOG=1")
            if self._loading:
                self.extend_timeout(_EXTENSION_S)
            await asyncio.sleep(min(_HEARTBEAT_S, self._watchdog_s / 4 or _HEARTBEAT_S))

    def _tell(self, message: str) -> None:
        """What finds systemd's queue full, as it may be at boot, goes with the next heartbeat."""
        if message.startswith("STATUS="):
            self._unsent = [older for older in self._unsent if not older.startswith("STATUS=")]
        self._unsent.append(message)
        self._flush()

    def _flush(self) -> None:
        while self._unsent and self._send(self._unsent[0]):
            del self._unsent[0]

    def _send(self, message: str) -> bool:
        """False if it is worth trying again."""
        if self._address:
            with (
                contextlib.suppress(OSError),
                socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as s,
            ):
                try:
                    s.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
                except BlockingIOError:
                    return False
        return True
