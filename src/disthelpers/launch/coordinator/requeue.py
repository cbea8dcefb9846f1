"""Puts a batch job back in the queue after a warning signal."""

from __future__ import annotations

import itertools
import time
from collections.abc import Collection, Iterable

from ...errors import DistHelpersError, InputError, quoted
from ...job.schedulers import Standing
from ...system.arguments import check_count, check_list
from ...system.clock import countdown
from ...system.log import report, warn
from ...system.signals import (
    OTHER_WARNING_SIGNALS,
    STOP_SIGNALS,
    WARNING_SIGNALS,
    signal_name,
    signal_number,
)
from ..diagnosis.evidence import Failure, Verdict
from .context import LaunchContext

_OUTAGE_SECONDS = 600
_POLL_SECONDS = 1


def parse_requeue_signals(names: str | int | Iterable[str | int]) -> list[int]:
    """Return the numbers of signals given as ``"USR1,USR2"``, or singly or in a list."""
    if isinstance(names, (str, int)):
        names = names.split(",") if isinstance(names, str) else [names]
    numbers = []
    for name in check_list("requeue_on", names):
        number = signal_number(name)
        if number is None or number not in (
            *WARNING_SIGNALS,
            *STOP_SIGNALS,
            *OTHER_WARNING_SIGNALS,
        ):
            raise InputError(
                f"`requeue_on` must name a signal such as USR1, USR2 or TERM, not {quoted(name)}"
            )
        numbers.append(number)
    return numbers


class Requeue:
    """Whether one `dist_run` is to requeue its job, and whether it has."""

    def __init__(self, context: LaunchContext, signals: Collection[int], limit: int) -> None:
        """Warn now of whatever will keep these signals from requeueing the job."""
        check_count("max_requeues", limit)
        self.signal: int | None = None  # The one that has come.
        self.is_done = False  # By us, or by the ranks themselves.
        self.latest = 0.0  # Until when other launches may save, on the monotonic clock.
        self._context, self._signals = context, signals
        self._obstacle: Verdict | None = None
        context.inbox.urgent = signals
        if not signals:
            return
        scheduler = context.scheduler
        if scheduler.advice.no_requeue:
            raise InputError(f"`requeue_on` cannot be used here: {scheduler.advice.no_requeue}")
        if scheduler.name != "local" and not scheduler.launcher and {*signals} & {*STOP_SIGNALS}:
            raise InputError(
                f"`requeue_on` takes only warning signals such as USR2 here, since "
                f"{scheduler.name} does not tell us whether a job has been cancelled"
            )
        if context.job.context != "batch":
            self._obstacle = Verdict("failed", Failure("only a batch job can be requeued", 1))
            warn(f"{self._obstacle.failure.reason}; the ranks just get the signal")
        elif context.scheduler.restart_count() >= limit:
            reason = f"job {context.job.job_id} has reached its limit of {limit} requeue(s)"
            self._obstacle = Verdict("requeue-limit", Failure(reason, 1))
            report(reason)
        elif problem := context.scheduler.requeue_problem(signals):
            warn(problem)
        elif (missed := context.scheduler.missed_warning()) in signals:
            self.signal = missed  # It came during an earlier line of the script.

    @property
    def is_wanted(self) -> bool:
        return bool(self._signals)

    @property
    def is_due(self) -> bool:
        return self.signal is not None and self._obstacle is None

    def notice(self, seen: Collection[int]) -> None:
        """Look for one of our signals among those that the agents or we have got."""
        inbox = self._context.inbox
        if self.signal is None and not inbox.is_from_caller:
            came = (
                number for number in self._signals if number in seen or number in inbox.received
            )
            self.signal = next(came, None)

    def verdict(self, endings: str, cancelled_by: int | None, *, is_final: bool) -> Verdict | None:
        """Return how an attempt has ended, if the signal decides that. A real cancel does not.

        For a verdict that ``is_final``, it waits for a scheduler that is away.
        """
        if self.signal is None or (cancelled_by and not self._survives(cancelled_by, is_final)):
            return None
        name, status = signal_name(self.signal), 128 + self.signal
        if self._obstacle and not self.is_done:
            reason = f"not requeued after {name}, as {self._obstacle.failure.reason}; {endings}"
            return Verdict(self._obstacle.outcome, Failure(reason, status))
        return Verdict("requeued", Failure(f"requeued after {name}; {endings}", status))

    def await_other_launches(self) -> None:
        """Give the job's other steps their time to save, too."""
        scheduler, job = self._context.scheduler, self._context.job
        for polls in itertools.count():
            is_late = self.is_done or time.monotonic() >= self.latest
            if is_late or not scheduler.has_running_launches(job):
                return
            if polls == 2:  # Our own step may be listed for a moment longer.
                report("waiting for the job's other steps before the requeue")
            time.sleep(_POLL_SECONDS)

    def carry_out(self) -> None:
        """Requeue the job unless that is done, or raise."""
        standing = self._standing(waits=True)
        if standing and standing.is_ending and not self.is_done:
            # The scheduler would oblige, and bring back a job that the user has cancelled.
            raise DistHelpersError(f"job {self._context.job.job_id} ended before its requeue")
        if not self.is_done:
            self._context.scheduler.requeue(self._context.job)
        self.is_done = True

    def _survives(self, stop_signal: int, waits: bool) -> bool:
        """Say whether a stop signal was only the warning itself, or the effect of a requeue."""
        standing = self._standing(waits=waits and self.is_due)
        is_warning = stop_signal in self._signals and standing and not standing.is_ending
        return self.is_done or bool(is_warning)

    def _standing(self, *, waits: bool) -> Standing | None:
        """Ask the scheduler, unless the job is requeued already, and note if it is."""
        if self.is_done:
            return None
        standing, seconds_left = self._context.standing(), countdown(_OUTAGE_SECONDS)
        if standing is None and waits:
            report(f"waiting up to {_OUTAGE_SECONDS} s for the scheduler, to requeue the job")
        while standing is None and waits and seconds_left() > 0:
            time.sleep(_POLL_SECONDS)
            standing = self._context.standing()
        self.is_done = standing is not None and standing.is_requeued
        return standing
