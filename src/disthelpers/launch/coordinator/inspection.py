"""Has the agents look at their ranks, before the evidence of a hang is gone."""

from __future__ import annotations

import math

from ..diagnosis.evidence import RankState
from ..protocol.messages import INSPECTION_SECONDS, Inspect, TimedOut
from .agent_group import AgentGroup

_ONE_HANG_SECONDS = 900  # From a rank's time-out to its exit, at most.
_FRESH_SECONDS = 60
_PAUSE_SECONDS = 30


class Inspection:
    def __init__(self, agents: AgentGroup) -> None:
        self._agents = agents
        self._asked_at = -math.inf

    def follow_time_outs(self) -> None:
        """Look as soon as a rank says that it has timed out, before a launcher kills the rest."""
        agents = self._agents
        if not (reports := agents.reports(TimedOut)):
            return
        reports.clear()
        if not agents.is_stopping and agents.clock.now > self._asked_at + _PAUSE_SECONDS:
            if agents.clock.now > self._asked_at + _ONE_HANG_SECONDS:
                agents.inspected.clear()
            self._asked_at = agents.clock.now
            agents.broadcast(Inspect(is_final=False))

    @property
    def has_seen_time_out(self) -> bool:
        return self._agents.clock.now < self._asked_at + _ONE_HANG_SECONDS

    def look_once_more(self) -> None:
        """Look at the ranks that still run, just before they are stopped."""
        agents = self._agents
        if not self.has_seen_time_out or not any(exit.has_failed for exit in agents.exits):
            agents.inspected.clear()
        agents.broadcast(Inspect(is_final=True))

        def have_all_answered() -> bool:
            answered = {host for host, answer in agents.inspected if answer.is_final}
            return answered >= agents.running

        agents.wait_until(have_all_answered, INSPECTION_SECONDS)

    def states(self, now: float) -> list[RankState]:
        """Return a state for each rank: with a stack if possible, and the first that is fresh.

        A rank that comes too late soon moves on, but an old look may be of another time-out.
        """

        def worth(state: RankState) -> tuple[bool, bool, float]:
            is_fresh = now - state.time < _FRESH_SECONDS
            return bool(state.stack), is_fresh, -state.time if is_fresh else state.time

        seen = (state for _, answer in self._agents.inspected for state in answer.states)
        return list({state.rank: state for state in sorted(seen, key=worth)}.values())
