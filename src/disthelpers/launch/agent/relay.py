"""Passes each signal on to the children once, though it can reach the node in several ways.

It may come from the coordinator, or from the scheduler to the agent, or from the scheduler to the
children themselves.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from ...system import procfs
from ...system.processes import ask_to_stop, signal_trees
from ...system.signals import STOP_SIGNALS
from .child import Child

# The scheduler's and the coordinator's copies of one signal reach a slow node this far apart.
COPY_SECONDS = 10


class SignalRelay:
    def __init__(self, children: Sequence[Child]) -> None:
        # If our children start the ranks, those get the signals instead. This takes a signal and
        # whether our descendants have had it, and says whether it has dealt with it.
        self.signal_ranks: Callable[[int, bool], bool] | None = None
        self.has_asked_to_stop = False  # The children have had a stop signal, from anybody.
        self._children = children
        self._stopping: list[int] = []  # The processes that handle that signal.
        # When each signal came of which no copy has followed, by its number and whether it came
        # from the scheduler.
        self._unmatched: dict[tuple[int, bool], float] = {}

    @property
    def is_anyone_saving(self) -> bool:
        """Whether a command still runs, or a process that handles the stop signal."""
        if not all(child.has_exited for child in self._children):
            return True
        self._stopping = [pid for pid in self._stopping if procfs.process_ids(pid)]
        return bool(self._stopping)

    def forget_stop_signals(self) -> None:
        """Note that the stop signal which we took for everybody's has gone to the agent alone."""
        self.has_asked_to_stop = False
        self._unmatched.clear()

    def expects_copy(self, number: int, *, from_scheduler: bool) -> bool:
        """Say whether the children have just had this signal by the other way."""
        came_at = self._unmatched.get((number, not from_scheduler))
        return came_at is not None and time.monotonic() - came_at < COPY_SECONDS

    def pass_on(self, number: int, *, from_scheduler: bool, is_sent: bool = False) -> None:
        """Give the children a signal, unless it is a copy. It ``is_sent`` if they have had it."""
        if self.expects_copy(number, from_scheduler=from_scheduler):
            del self._unmatched[number, not from_scheduler]
            return
        self._unmatched[number, from_scheduler] = time.monotonic()
        is_stop = number in STOP_SIGNALS
        self.has_asked_to_stop |= is_stop and not all(child.has_exited for child in self._children)
        if self.signal_ranks and self.signal_ranks(number, is_sent):
            return
        if is_stop:
            trees = [child.tree for child in self._children]
            self._stopping += ask_to_stop(trees, number, is_sent=is_sent)
        elif not is_sent:
            warned = (child for child in self._children if child.options.gets_warning_signals)
            signal_trees([child.tree for child in warned], number)
