"""Notices a rank that has raised an exception and cannot exit, at next to no cost to the rest."""

from __future__ import annotations

import threading

from ...system import procfs, timing
from ...system.clock import countdown
from ...system.processes import own_descendants
from ...system.signals import start_thread
from ..protocol.messages import LaunchSpec
from .agent import Agent


class StuckRanks:
    """Picks out old tracebacks and processes that stand still, for `stuck_evidence` to examine."""

    def __init__(self, agent: Agent, spec: LaunchSpec) -> None:
        self._agent, self._spec = agent, spec
        self._next_look = countdown(timing.SPREAD)
        self._examined: set[object] = set()
        self._switches: dict[int, str] = {}
        self._thread: threading.Thread | None = None

    def look(self) -> None:
        """Call this every few seconds."""
        is_typed_to = self._spec.stdin and self._spec.stdin.is_terminal  # As in a post-mortem.
        if is_typed_to or self._next_look() > 0 or (self._thread and self._thread.is_alive()):
            return
        agent, self._next_look = self._agent, countdown(timing.SPREAD - timing.AGAIN)
        tracebacks = [
            (child, clue)
            for child in agent.children
            if child.scanner.finder and not child.has_exited and not child.is_service
            for clue in child.scanner.finder.clues
            if clue.stack and clue.time + timing.STUCK < agent.link.now()
            if (child, clue.time) not in self._examined
        ]
        self._examined.update((child, clue.time) for child, clue in tracebacks)
        pythons = (pid for pid in own_descendants() if procfs.program(pid).startswith("python"))
        before, self._switches = self._switches, {it: procfs.switches(it) for it in pythons}
        still = [it for it in self._switches.items() if it in before.items() and it[1]]
        blocked = [pid for pid, switches in still if (pid, switches) not in self._examined]
        if tracebacks or blocked:
            from .stuck_evidence import report_leaving, report_raised  # Slow to import.

            def examine() -> None:
                for child, clue in tracebacks:
                    report_raised(agent, self._spec, child, clue)
                leaving = report_leaving(agent, blocked)  # Those are reported again and again.
                self._examined.update(it for it in still if it[0] not in leaving)

            self._thread = start_thread(examine)
