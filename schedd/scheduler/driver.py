"""Feeds the scheduler its events, one at a time, and performs its actions."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from schedd.protocol.messages import Success
from schedd.scheduler import events as e
from schedd.scheduler.clock import Clock, Timer
from schedd.scheduler.core import Scheduler

_LONGEST_QUIET_NS = 4_000_000  # however closely critical jobs follow each other
_MESSAGE_NS = 400_000  # that a background message can take, on a slow host


class Driver:
    def __init__(
        self,
        clock: Clock,
        on_preemption: Callable[[str, float], None] = lambda *_: None,
        journal_entries: int = 30_000,
    ) -> None:
        self.clock = clock
        self.warm_caches: Callable[[], object] = lambda: None
        self.warm_broker: Callable[[], None] = lambda: None
        self._scheduler = Scheduler(journal_entries)
        self.journal, self.serves_critical = (
            self._scheduler.journal,
            self._scheduler.serves_critical,
        )
        self._events: deque[e.Event] = deque()
        self._busy = False
        self._timers: dict[object, Timer] = {}
        self._polling = e.BusyPoll(0, 0, 0)
        self._preempt_ns = -float("inf")
        self._quiet_since_ns: int | None = None
        self._performers: dict[type[e.Action], Callable[[Any], object]] = {
            e.Start: lambda a: a.executor.start(a.launch),
            e.Arm: lambda a: a.executor.arm(a.permits),
            e.SetPaused: lambda a: a.executor.set_paused(a.paused),
            e.StopStream: lambda a: a.executor.stop_stream(),
            e.Chain: lambda a: a.executor.chain(a.job, a.until_ns),
            e.Prefetch: lambda a: a.executor.prefetch(a.job),
            e.Prewake: lambda a: a.executor.prewake(a.spin_at_ns, a.until_ns),
            e.CancelPrewake: lambda a: a.executor.cancel_prewake(),
            e.WarmCaches: lambda _: self.warm_caches(),
            e.WarmBroker: lambda _: self.warm_broker(),
            e.Reply: self._reply,
            e.SendPart: lambda a: a.job.send_part and a.job.send_part(a.payload),
            e.RecordPreemption: lambda a: on_preemption(a.workload.name, a.lost_s),
            e.EndSwitch: lambda a: a.switch.in_force(),
            e.SetTimer: self._set_timer,
            e.CancelTimer: lambda a: self._cancel_timer(a.key),
            e.BusyPoll: self._busy_poll,
            e.Post: lambda a: self._events.append(a.event),
        }

    def post(self, event: e.Event) -> None:
        """It is handled before this returns, unless an action posts it: then after that step."""
        events = self._events
        events.append(event)
        if self._busy:
            return
        self._busy = True
        try:
            while events:
                for action in self._scheduler.step(events.popleft(), self.clock.now_ns()):
                    self._performers[type(action)](action)
        finally:
            self._busy = False

    def is_quiet(self) -> bool:
        """Whether background messages must stay unread, to be offered at the loop's next turn."""
        now, polling = self.clock.now_ns(), self._polling
        near_preemption = abs(now - self._preempt_ns) < _MESSAGE_NS
        if near_preemption or polling.quiet_from_ns <= now < polling.quiet_until_ns:
            self._quiet_since_ns = self._quiet_since_ns or now
            return now - self._quiet_since_ns < _LONGEST_QUIET_NS
        self._quiet_since_ns = None
        return False

    def _reply(self, reply: e.Reply) -> None:
        job, outcome = reply.job, reply.outcome
        if job.state and isinstance(outcome, Success):
            outcome = outcome._replace(
                settle=lambda sent: self.post(e.StepSettled(reply.workload, job, sent))
            )
        job.respond(outcome)

    def _set_timer(self, timer: e.SetTimer) -> None:
        self._cancel_timer(timer.key)
        if timer.mode == "poll":
            self._preempt_ns = timer.at_ns
        fire = functools.partial(self.post, timer.event)
        self._timers[timer.key] = self.clock.call_at(timer.at_ns, fire, timer.mode)

    def _cancel_timer(self, key: object) -> None:
        if timer := self._timers.pop(key, None):
            timer.cancel()

    def _busy_poll(self, polling: e.BusyPoll) -> None:
        self._polling = polling
        self._cancel_timer(e.BusyPoll)
        if polling.until_ns:  # waking takes longer
            self._timers[e.BusyPoll] = self.clock.call_at(polling.until_ns, lambda: None, "poll")
