"""The real driver and policies, on a simulated clock and a stand-in for the GPU."""

import heapq
import itertools
import math
from collections import defaultdict

from schedd.policies.base import Ticket
from schedd.protocol.hold_encoding import Grant
from schedd.protocol.messages import Failure, Options, Request
from schedd.protocol.topics import JobId
from schedd.scheduler import events
from schedd.scheduler.driver import Driver
from schedd.scheduler.executor import Executor
from schedd.scheduler.job import Job
from schedd.scheduler.reservation import reservations_by_mode
from schedd.scheduler.workload import ModelInfo, Workload

MS = 1_000_000


class Event:
    def __init__(self, callback):
        self.callback = callback

    def cancel(self):
        self.callback = None


class Clock:
    def __init__(self):
        self.now, self._events, self._order = 1, [], itertools.count()

    def now_ns(self):
        return self.now

    def call_at(self, at_ns, callback, mode=None):
        event = Event(callback)
        heapq.heappush(self._events, (max(math.ceil(at_ns), self.now), next(self._order), event))
        return event

    def run(self):
        while self._events:
            at_ns, _, event = heapq.heappop(self._events)
            if event.callback:
                self.now = at_ns
                event.callback()


class Model(Executor):
    """Runs on to its next gate when paused. Whoever starts meanwhile has to wait for that."""

    def __init__(self, world, workload, demand, streams):
        profile = demand.profile
        self.world, self.workload, self.clock = world, workload, world.clock
        self.run_ns = round(profile.back_to_back.high_ms * MS)
        self.stretch_ns = round(profile.blocking_ms * MS)
        self.busy_ns, self.ending = 0, None
        self.batches, self.spins = [], []
        self.permits, self.chained, self.chains = {}, None, 0
        batches = sorted({1, *(demand.config.batch or ())})
        model = ModelInfo(
            streams=streams,
            batches=batches,
            byte_shares=[1] * len(batches),
            can_pause=True,
            chains=not (streams or demand.config.batch or demand.config.state),
            blocking_ms=profile.blocking_ms,
        )
        world.driver.post(events.Attached(workload, model, self))
        workload.runs.add(self.run_ns, was_paused=False)  # as profiling does

    def start(self, launch):
        self.left_ns, self.permits = self.run_ns, {}
        self.batches.append(len(launch.batch))
        self.set_paused(False)

    def arm(self, permits):
        self.permits = permits

    def chain(self, job, until_ns):
        self.chained, self.until_ns = job, until_ns

    def prewake(self, spin_at_ns, until_ns):
        self.spins.append(spin_at_ns)

    def set_paused(self, paused):
        now, free_at = self.clock.now, self.world.free_at
        partition = self.workload.partition
        if not self.workload.running:
            return
        if paused:
            done_ns = max(0, now - self.since_ns)
            drain_ns = min(self.stretch_ns, self.left_ns - done_ns) if now >= self.since_ns else 0
            self.left_ns -= done_ns + drain_ns
            free_at[partition] = max(free_at[partition], now + drain_ns)
            if self.left_ns:
                self.ending.cancel()
        else:
            if self.ending:
                self.ending.cancel()
            self.since_ns = max(now, free_at[partition])
            self.ending = self.clock.call_at(self.since_ns + self.left_ns, self._finish)
            self.world.note_running(partition)

    def _finish(self):
        self.busy_ns += self.run_ns * (self.clock.now <= self.world.end_ns)
        if self.workload.model.streams and self.clock.now < self.world.end_ns:
            self.left_ns = self.run_ns
            if not self.workload.running.paused:
                self.set_paused(False)
            self.world.driver.post(events.PartMade(self.workload, b"{}"))
        else:
            if self.chained and (self.clock.now > self.until_ns or self.workload.running.paused):
                self.chained = None
            chained = self.chained and events.Chained(self.chained, self.clock.now)
            finished = events.Finished(self.workload, [{}] * self.batches[-1], {}, chained)
            if self.chained:
                self.left_ns, self.chained, self.chains = self.run_ns, None, self.chains + 1
                self.batches.append(1)
                self.set_paused(False)
            self.world.driver.post(finished)


class World:
    def __init__(self, admission, seconds, streams=()):
        self.modes = admission.by_mode()
        self.admission = admission = self.modes[admission.config.mode]
        self.clock = Clock()
        self.end_ns = round(seconds * 1e9)
        self.driver = Driver(self.clock)
        self.free_at = defaultdict(int)
        self.side_by_side = set()
        self.sent = []
        self.outcomes = defaultdict(list)
        self.workloads, self.models = {}, {}
        for name, demand in admission.admitted.items():
            workload = self.workloads[name] = Workload(name, demand.partition)
            if demand.config.kind == "external":
                self.driver.post(events.Attached(workload, ModelInfo(), Executor()))
            else:
                self.models[name] = Model(self, workload, demand, name in streams)
        self._reserved = {
            mode: {self.workloads[name]: each for name, each in reservations.items()}
            for mode, reservations in reservations_by_mode(self.modes).items()
        }
        reserved = self._reserved[admission.config.mode]
        self.driver.post(events.Configured(admission.config, admission.supply, reserved))
        self.switches_ms = []  # how long each took

    def switch(self, mode, then=lambda: None):
        began_ns, new = self.clock.now, self.modes[mode]

        def in_force():
            self.admission = new
            self.switches_ms.append((self.clock.now - began_ns) / MS)
            self.clock.call_at(self.clock.now, then)

        self.driver.post(events.Switched(new.config, new.supply, self._reserved[mode], in_force))

    def switch_at(self, at_ms, mode, then=lambda: None):
        self.clock.call_at(1 + at_ms * MS, lambda: self.switch(mode, then))

    def note_running(self, partition):
        def note():
            here = (w for w in self.workloads.values() if w.partition == partition)
            self.side_by_side.add(
                frozenset(w.name for w in here if w.running and not w.running.paused)
            )

        self.clock.call_at(self.clock.now, note)

    def send(self, name, client="a", then=None, sent=True, connection=None, **options):
        workload, now = self.workloads[name], self.clock.now
        job_id = JobId(name, client, str(len(self.sent)))
        self.sent.append(job_id)

        def respond(outcome):
            self.outcomes[job_id].append(outcome)
            if settle := getattr(outcome, "settle", None):
                settle(sent)
            if then and self.clock.now < self.end_ns:
                self.clock.call_at(self.clock.now + MS * isinstance(outcome, Failure), then)

        ticket = Ticket(now, now, now + (workload.reservation.traits.deadline_ns or math.inf))
        job = Job(job_id, ticket, Request(Options(**options)), respond, connection=connection)
        if workload.critical and name in self.models and not options:
            job.doorbell, permit = client, self.models[name].permits.get(client)
            job.began_ns = began_ns = now if permit and now >= permit.due_ns else None
            self.driver.post(events.Arrived(workload, job))
            # What an armed worker starts is what the policy would have started.
            assert not began_ns or (workload.running is job and not job.paused)
        else:
            self.driver.post(events.Arrived(workload, job))

    def send_at(self, times_ms, name, client="a", **options):
        for at_ms in times_ms:
            self.clock.call_at(1 + at_ms * MS, lambda: self.send(name, client, **options))

    def send_periodically(self, name, rate_hz, client="a", start_ms=0, late_ms=lambda: 0):
        count = math.ceil(self.end_ns / 1e9 * rate_hz)
        self.send_at((start_ms + n * 1e3 / rate_hz + late_ms() for n in range(count)), name, client)

    def keep_busy(self, name, client="a", window=2):
        def again():
            self.send(name, client, again)

        for _ in range(window):
            self.clock.call_at(1, again)

    def run(self):
        self.clock.run()
        assert [len(self.outcomes[job]) for job in self.sent] == [1] * len(self.sent)
        return self

    def of(self, name, client=None):
        jobs = (j for j in self.sent if j.workload == name and client in (None, j.client))
        return [self.outcomes[job][0] for job in jobs]

    def reasons(self, name, client=None):
        return [o.reason if isinstance(o, Failure) else "ok" for o in self.of(name, client)]

    def worst_ms(self, name):
        return max(
            o.timing.total_ms + (o.hold_ms if isinstance(o, Grant) else 0) for o in self.of(name)
        )

    def share(self, name):
        return self.models[name].busy_ns / self.end_ns
