"""Whose state lies where in a recurrent workload's worker, and whose has been lost."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from schedd.protocol.messages import Failure, Options, Reason

_LOSSES_REMEMBERED = 4096  # beyond that, only a client that says `continues` is told
_TAKEN_OVER = "another client of the same name took it over, so give each a name of its own"


@dataclass(slots=True, eq=False)
class State:
    """A step writes to the spare place, and is committed only once its result has been sent."""

    place: int
    loss: Failure | None = None  # of the one before it, untold until a reset is committed
    steps: int = 0
    pending: int | None = None  # the number of the step whose result is being sent
    connection: object = None  # its client's, while that is known to be open

    @property
    def spare(self) -> int:
        return self.place ^ 1

    def prepare(self, *, reset: bool) -> Failure | None:
        """A step has run. Unless this refuses it, `settle` must follow."""
        if self.loss and not reset:
            loss, self.loss = self.loss, None
            return loss
        self.pending = 1 if reset else self.steps + 1
        return None

    def settle(self, sent: bool) -> None:
        assert self.pending is not None
        if sent:
            self.place, self.steps, self.loss = self.spare, self.pending, None
        self.pending = None


class _Owner(NamedTuple):
    client: str
    session: str | None
    inherit: bool


class StateSlots:
    def __init__(self) -> None:
        self._held: OrderedDict[_Owner, State] = OrderedDict()  # the longest unused first
        self._lost: OrderedDict[_Owner, str | None] = OrderedDict()  # the cause, until it is told

    def __len__(self) -> int:
        return len(self._held)

    def claim(
        self, client: str, options: Options, limit: int, in_use: Iterable[State | None]
    ) -> State | Failure:
        """A client is told of a loss once. Its next job starts afresh."""
        owner = _Owner(client, options.session, options.inherit)
        is_new = not (owner in self._held or owner in self._lost or options.continues)
        if is_new and owner.inherit:
            self._take_over(owner)
        if owner not in self._held:
            loss = self._loss(owner, options)
            if loss and not options.reset:
                self._lose(owner, None)
                return loss
            place = self._find_place(client, limit, in_use)
            if place is None:
                detail = f"all of its max_states = {limit} belong to clients with open jobs"
                return Failure("refused", Reason.TOO_MANY_SOURCES, detail)
            self._lost.pop(owner, None)
            self._held[owner] = State(place, loss)
        self._held.move_to_end(owner)
        return self._held[owner]

    def ready(self, client: str, options: Options) -> State | None:
        """The state that the client's next step would simply go on from."""
        state = self._held.get(_Owner(client, options.session, options.inherit))
        return state if state and state.steps and not (state.loss or state.pending) else None

    def disconnect(self, connection: object) -> None:
        for state in self._held.values():
            if state.connection is connection:
                state.connection = None

    def lose_all(self, cause: str) -> None:
        for owner in self._held:
            self._lose(owner, cause)
        self._held.clear()

    def inherit(self, old: "StateSlots") -> None:
        """The old ones stay whole for the jobs that they still have to finish."""
        self._lost.update(old._lost)
        for owner in old._held:
            self._lose(owner, "a reload replaced its worker")

    def _take_over(self, heir: _Owner) -> None:
        """A program that restarts gets the state of its last run, or else the news of its loss."""
        for owner, state in reversed(self._held.items()):
            if owner.client == heir.client and owner.inherit and state.connection is None:
                self._held[heir] = self._held.pop(owner)
                self._lose(owner, _TAKEN_OVER)
                return
        for owner, cause in reversed(self._lost.items()):
            if owner.client == heir.client and owner.inherit:
                if cause not in (None, _TAKEN_OVER):
                    self._lose(heir, cause)
                return

    def _loss(self, owner: _Owner, options: Options) -> Failure | None:
        cause = self._lost.get(owner) or (options.continues and "this daemon holds none for it")
        detail = f"the client's state is lost: {cause}. Its next job starts afresh"
        return Failure("refused", Reason.STATE_LOST, detail) if cause else None

    def _find_place(self, client: str, limit: int, in_use: Iterable[State | None]) -> int | None:
        if len(self._held) < limit:
            return 2 * len(self._held)
        # The sessions of one name must not push out all other clients, nor a fork its parent.
        own = sorted((o for o in self._held if o.client == client), key=lambda o: o.inherit)
        busy = set(in_use)
        for owner in own if 2 * len(own) > limit else self._held:
            if self._held[owner] not in busy:
                self._lose(owner, f"another client took its place among max_states = {limit}")
                return self._held.pop(owner).place
        return None

    def _lose(self, owner: _Owner, cause: str | None) -> None:
        self._lost[owner] = cause
        self._lost.move_to_end(owner)
        if len(self._lost) > _LOSSES_REMEMBERED:
            self._lost.popitem(last=False)
