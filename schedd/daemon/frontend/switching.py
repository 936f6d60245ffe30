"""Requests to switch modes, from either front end. They take effect one by one, in their order."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable

import msgspec

from schedd.daemon.frontend.handler import RequestHandler
from schedd.errors import ScheddError, Undeliverable
from schedd.protocol import modes
from schedd.protocol.messages import Failure, Reason
from schedd.transport.frames import Payload

log = logging.getLogger(__name__)
Publish = Callable[[str, Payload], None]
OnMode = Callable[[str, str | Failure, Publish], None]
_MOST_WAITING = 64
_FULL = Failure("refused", Reason.QUEUE_FULL, f"{_MOST_WAITING} switches are waiting")
_QUIET_S = 0.001


class ModeRequests:
    def __init__(self, handler: RequestHandler, on_change: Callable[[], None]) -> None:
        self._handler, self._on_change = handler, on_change
        self._waiting = asyncio.Queue[tuple[str, str, Publish]](_MOST_WAITING)
        self._logged: Failure | None = None
        self.switches = 0
        self.problem: str | None = None  # with the latest request, which may have had no reply

    def take(self, topic: str, name: str | Failure, publish: Publish) -> None:
        """A front end gives the name that it has read, or else its own refusal."""
        if topic.count("/") > 2 and not modes.reply_topic(topic):
            self._handler.ignore("bad_topic")
        elif isinstance(name, Failure):
            self._refuse(topic, name, publish)
        elif refusal := self._handler.closed or (_FULL if self._waiting.full() else None):
            self._refuse(topic, refusal, publish)
        elif name or modes.reply_topic(topic):  # an empty message clears a retained one
            self._waiting.put_nowait((topic, name, publish))

    async def serve(self, switch: Callable[[str], Awaitable[bool]]) -> None:
        """`switch` says whether the mode has changed, and raises ScheddError for a wrong name."""
        while True:
            topic, name, publish = await self._waiting.get()
            before = self.switches, self.problem
            await self._yield_to_critical_jobs()
            try:
                changed = await switch(name)
            except ScheddError as error:
                self.problem = str(error)
                refusal = Failure("refused", Reason.BAD_INPUT, self.problem)
                self._record(topic, refusal)  # whoever sees it in the status finds it in the log
                reply = refusal.encode()
            else:
                self.switches, self.problem = self.switches + changed, None
                reply = msgspec.json.encode(modes.InForce("ok", name, self.switches))
            if (self.switches, self.problem) != before:
                await self._yield_to_critical_jobs()
                self._on_change()
            _reply(topic, reply, publish)

    async def _yield_to_critical_jobs(self) -> None:
        await asyncio.sleep(0)
        while self._handler.is_quiet():
            await asyncio.sleep(_QUIET_S)

    def _refuse(self, topic: str, refusal: Failure, publish: Publish) -> None:
        self._record(topic, refusal)
        _reply(topic, refusal.encode(), publish)

    def _record(self, topic: str, refusal: Failure) -> None:
        """Logs and counts a refusal that no reply will carry."""
        if not modes.reply_topic(topic):
            if refusal != self._logged:  # a sender that repeats itself must not fill the log
                self._logged = refusal
                log.warning("not switching modes: %s", refusal.detail)
            self._handler.ignore("mode")


def _reply(topic: str, payload: bytes, publish: Publish) -> None:
    if reply_topic := modes.reply_topic(topic):
        with contextlib.suppress(Undeliverable):
            publish(reply_topic, payload)
