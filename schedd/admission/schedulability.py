"""Adds up a set of placed workloads against the four budgets."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from schedd.admission.demand import Demand
from schedd.admission.overhead import BY, Way
from schedd.admission.profile import MIB
from schedd.admission.response_time import Response, Task, Terms, response_time
from schedd.admission.supply import Supply
from schedd.config import Config
from schedd.devices.partitions.layout import is_confined

SWITCH_MS = 0.1  # a context switch, from another process to this one
MESSAGE_MS = 0.2  # the daemon reads one message at a time, and each source may have one ahead
# Each budget's unit in the metrics, and how many of those make one of its own.
METRIC_UNITS = {
    "time": ("ratio", 0.01),
    "residency": ("threads", 1),
    "bandwidth": ("bytes_per_second", 1e9),
    "memory": ("bytes", MIB),
}


class BudgetUsage(NamedTuple):
    budget: str
    used: float
    limit: float
    unit: str
    origin: str  # of the limit
    terms: Terms

    @property
    def arithmetic(self) -> str:
        parts = " + ".join(f"{_number(amount)} {name}" for name, amount in self.terms)
        total = f"{_number(self.used)} of {_number(self.limit)} {self.unit}"
        return f"{parts} = {total}" if parts else total


class Schedulability:
    def __init__(
        self,
        config: Config,
        supply: Supply,
        demands: Sequence[Demand],
        headroom: float,
        unmanaged: Mapping[str, int] = {},
    ) -> None:
        """`unmanaged` counts the busy processes on each partition that are no workload's."""
        self._config = config
        self._supply = supply
        self._loaded = demands
        self.demands = [demand for demand in demands if demand.role != "loaded"]
        self._headroom = headroom
        self._unmanaged = unmanaged
        self._waits_ms: dict[str, float] = {}

    def problems(self) -> Iterator[str]:
        """Each with its arithmetic. None means that the set fits."""
        for partition in self._supply.capacities:
            for use in self.uses(partition):
                if use.used > use.limit:
                    yield f"{use.budget} on {partition}: {use.arithmetic}"
        for demand in self.demands:
            if late := lateness(demand, self.response(demand)):
                yield late

    def uses(self, partition: str) -> list[BudgetUsage]:
        capacity = self._supply.capacities[partition]
        domain, keep = capacity.domain, 1 - self._headroom
        here = self.interferers(partition)
        sharing = [demand for demand in self._loaded if demand.capacity.domain == domain]
        uses = []

        def add(budget: str, terms: Terms, limit: float, unit: str, origin: str) -> None:
            terms = [(name, amount) for name, amount in terms if amount]
            uses.append(BudgetUsage(budget, sum(n for _, n in terms), limit, unit, origin, terms))

        add("time", [(d.name, 100 * self._task(d).load) for d in here], 100, "%", "attribute")
        if capacity.threads:
            held = [(d.name, d.residency[1] * d.jobs_per_s * self._run_ms(d) / 1e3) for d in here]
            add("residency", held, capacity.threads * keep, "threads", "attribute")
        if gbps := domain.bandwidth_gbps:
            reserved = [(d.name, d.reserved_gbps) for d in sharing]
            add("bandwidth", reserved, gbps.value * keep, "GB/s", gbps.origin)
        contexts = sum({d.process: d.profile.context_bytes for d in sharing}.values())
        mib = [(d.name, d.profile.memory_bytes / MIB) for d in sharing]
        size, origin = domain.memory_bytes
        add("memory", [*mib, ("contexts", contexts / MIB)], size * keep / MIB, "MiB", origin)
        return uses

    def response(self, demand: Demand) -> Response | None:
        """The worst latency of a critical workload, if its policy lets one be promised.

        It is that over MQTT if that is in time, and else that of the way which its config asks for.
        """
        if not demand.config.critical or not self._config.policy_of(demand.partition).keeps_ranks:
            return None
        response = self._response(demand, self._wait_at_home_ms)
        if math.isinf(response.total_ms):
            return response
        over_mqtt = self._with_overhead(response, demand, "mqtt")
        if lateness(demand, over_mqtt):
            return self._with_overhead(response, demand, demand.config.via)
        return over_mqtt

    def why_socket_only(self, demand: Demand, response: Response | None) -> str | None:
        if not response or response.way == "mqtt" or lateness(demand, response):
            return None
        mqtt_ms = response.total_ms - response.overhead_ms + self._overhead_ms(demand, "mqtt")
        return (
            f"its deadline of {demand.config.deadline_ms:g} ms is promised only on the socket, "
            f"since a job over MQTT may take {_number(mqtt_ms)} ms"
        )

    def _with_overhead(self, response: Response, demand: Demand, way: Way) -> Response:
        ms = self._overhead_ms(demand, way)
        how = f" {BY[way]}" * (demand.config.via == "mqtt")
        how += " as its jobs come now" * bool(demand.observed_overhead_ms)
        terms = [*response.terms, (f"{ms:.3g} overhead{how}", ms)]
        return Response(response.total_ms + ms, terms, ms, way)

    def _overhead_ms(self, demand: Demand, way: Way) -> float:
        """For ingress from a client to the queue, and egress back to it."""
        sources = sum(each.config.sources for each in self.demands if each.config.critical)
        own_ms = max(self._supply.overheads[way].value, demand.observed_overhead_ms)
        return own_ms + MESSAGE_MS * (sources - 1)

    def spare_gbps(self, partition: str) -> float | None:
        """What is left of the domain for background work. None if there is nothing to protect."""
        domain = self._supply.capacities[partition].domain
        protected = any(d.config.critical and d.capacity.domain == domain for d in self.demands)
        use = next((use for use in self.uses(partition) if use.budget == "bandwidth"), None)
        return use.limit - use.used if use and protected else None

    def interferers(self, partition: str) -> list[Demand]:
        """All that competes for its time."""
        return [
            demand
            for demand in self.demands
            if demand.partition == partition
            or not is_confined(demand.config, demand.capacity.partition)
        ]

    def is_outranked(self, demand: Demand) -> bool:
        """Whether a policy may ever preempt it for another workload."""
        traits = demand.config.traits(demand.name)
        return any(
            self._config.policy_of(partition).interrupts(other.config.traits(other.name), traits)
            for partition in self._supply.capacities
            if partition == demand.partition
            or (demand.config.is_program and demand in self.interferers(partition))
            for other in self.interferers(partition)
            if other.name != demand.name
        )

    def _response(self, demand: Demand, wait_ms: Callable[[Demand], float]) -> Response:
        task, others = self._task(demand), []
        for each in self.interferers(demand.partition):
            other = self._task(each, demand.partition)
            from_elsewhere = each.partition != demand.partition
            if from_elsewhere and each.config.critical:  # holds that wait there come here bunched
                other = other._replace(lead_ms=other.lead_ms + wait_ms(each))
            if each.name != demand.name:
                others.append(_as_seen_by(task, other, from_elsewhere))
        return response_time(task, others, self._unmanaged.get(demand.partition, 0))

    def _wait_at_home_ms(self, hold: Demand) -> float:
        """Holds may delay each other in turn, so those that delay this one wait all they may."""
        if hold.name not in self._waits_ms:
            ranked = self._config.policy_of(hold.partition).keeps_ranks
            total_ms = self._response(hold, _slack_ms).total_ms if ranked else math.inf
            self._waits_ms[hold.name] = min(total_ms - self._run_ms(hold), _slack_ms(hold))
        return self._waits_ms[hold.name]

    def _run_ms(self, demand: Demand, *, idle: bool = False) -> float:
        neighbours = self._supply.neighbours(demand.partition)
        contended = any(other.partition in neighbours for other in self.demands)
        return demand.times(contended=contended, idle=idle).high_ms

    def _task(self, demand: Demand, partition: str | None = None) -> Task:
        config = demand.config
        cost_ms = math.inf if config.is_program else self._run_ms(demand)
        if config.kind == "model":  # a hold is cut off on time, and needs no margin
            shared = any(d.process != demand.process for d in self.interferers(demand.partition))
            cost_ms = cost_ms * (1 + self._headroom) + SWITCH_MS * shared
        rank = self._config.policy_of(partition or demand.partition).rank(
            config.traits(demand.name)
        )
        process = demand.process if self._supply.gpu else None
        task = Task(demand.name, rank, cost_ms, demand.profile.blocking_ms, process)
        if not config.critical:
            return task
        return task._replace(
            cold_ms=self._run_ms(demand, idle=True) - self._run_ms(demand),
            period_ms=config.period_ms,
            lead_ms=config.lead_ms,
            sources=config.sources,
        )


def _slack_ms(hold: Demand) -> float:
    """The longest that it can wait before it expires."""
    return max(0, (hold.config.deadline_ms or 0) - (hold.config.run_ms or 0))


def _as_seen_by(task: Task, other: Task, from_elsewhere: bool) -> Task:
    if from_elsewhere and other.rank == task.rank:
        return other._replace(rank=())  # its own partition starts it, whatever waits here
    # Each job that preempts the task costs a context switch back to the task's process.
    switches_back = other.rank < task.rank and other.gpu_process != task.gpu_process
    return other._replace(cost_ms=other.cost_ms + SWITCH_MS) if switches_back else other


def lateness(demand: Demand, response: Response | None) -> str | None:
    deadline_ms = demand.config.deadline_ms
    if response and deadline_ms and response.total_ms > deadline_ms:
        return f"time: {demand.name} is due in {deadline_ms:g} ms, but {explain(response)}"
    return None


def explain(response: Response) -> str:
    if math.isinf(response.total_ms):
        cause = next((text for text, _ in response.terms), None)
        return cause or "work that is at least as urgent fills the partition"
    terms = " ".join(f"{'+' if ms >= 0 else '-'} {text}" for text, ms in response.terms)
    return f"{terms.removeprefix('+ ')} = {_number(response.total_ms)} ms"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
