"""Decides when an attempt must end. All times are seconds on the job's `RunningClock`."""

from __future__ import annotations

import math
import re

from ...errors import DeadlineError, InputError
from ...system.arguments import check_limit, check_text
from ...system.record import Record
from ..diagnosis.blame import is_unexplained, may_be_a_consequence
from ..diagnosis.evidence import Failure, ProcessExit, Verdict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...job.schedulers import Standing
    from ...system.literals import Outcome

# After a failure that may be the consequence of another, we wait this long for the true cause.
CAUSE_SECONDS = 2
_ALIKE_SECONDS = 0.5  # Before a node is suspected, the others get this long to fail the same way.
_SLOW_START_SECONDS = 10
_SAVING_SECONDS = 60  # What the ranks get after a signal that does not announce the job's end.
# We requeue this long before the job's end. A preempted job is mostly requeued anyway.
_BEFORE_TIME_LIMIT, _BEFORE_PREEMPTION = 5, 1


class Limits(Record):
    """How long an attempt may take. `dist_run` describes the fields."""

    timeout: float | None = None
    stall_timeout: float | None = None
    exit_timeout: float | None = None
    checkpoint_time: float | None = None
    progress: str | None = None

    def __post_init__(self) -> None:
        check_limit("timeout", self.timeout, positive=True)
        check_limit("stall_timeout", self.stall_timeout, positive=True)
        check_limit("exit_timeout", self.exit_timeout)
        check_limit("checkpoint_time", self.checkpoint_time)
        if self.progress is not None and self.stall_timeout is None:
            raise InputError("`progress` needs `stall_timeout`")
        try:
            re.compile("" if self.progress is None else check_text("progress", self.progress))
        except (re.error, OverflowError) as error:
            raise InputError(f"`progress` is no regular expression: {error}") from None


class Progress(Record):
    """What has happened in an attempt so far."""

    started_at: float
    has_peers: bool = False  # Another process may yet explain a failure that would make a suspect.
    all_started_at: float = math.inf
    unexplained_at: float = math.inf  # The first failure that would make its node a suspect.
    exited: int = 0  # How many of the processes that we started ourselves.
    stop_at: float = math.inf  # Set by a failure.
    first_done: int | None = None  # The first rank that exited without failing.
    first_done_at: float = math.inf


class SavingTime(Record):
    """The time that a warning signal has given the ranks."""

    saving_until: float = -math.inf
    will_requeue: bool = False
    requeue_at: float = math.inf  # At the latest, so that it happens before the job's end.


class Deadline(Record):
    at: float
    verdict: Verdict | None = None  # None if the cause is to be found in the exits.


def with_all_started(progress: Progress, now: float) -> Progress:
    return progress.replace(all_started_at=min(progress.all_started_at, now))


def with_exit(progress: Progress, exit: ProcessExit, now: float) -> Progress:
    """Return the progress after one more process has exited."""
    if exit.process.is_service:
        return (
            progress if exit.was_stopped else progress.replace(stop_at=min(progress.stop_at, now))
        )
    delay = exit.process.mpirun_seconds
    if delay is None:
        progress = progress.replace(exited=progress.exited + 1)
    if exit.has_failed:
        if delay is None:
            delay = CAUSE_SECONDS if may_be_a_consequence(exit) else 0
            if not delay and progress.has_peers and is_unexplained(exit):
                return progress.replace(unexplained_at=min(progress.unexplained_at, now))
        return progress.replace(stop_at=min(progress.stop_at, now + delay))
    if exit.process.rank is not None and progress.first_done is None:
        return progress.replace(first_done=exit.process.rank, first_done_at=now)
    return progress


def saving_time(limits: Limits, now: float, standing: Standing, will_requeue: bool) -> SavingTime:
    """Return the time that follows from a warning signal."""
    left = standing.seconds_left if not standing.is_ending else math.inf
    seconds = limits.checkpoint_time
    if seconds is None:  # If the end is near, the scheduler decides when the time is up.
        seconds = math.inf if standing.ends_soon else _SAVING_SECONDS
    margin = _BEFORE_PREEMPTION if standing.is_preempted else _BEFORE_TIME_LIMIT
    requeue_at = now + left - min(margin, left / 2) if will_requeue else math.inf
    return SavingTime(now + seconds, will_requeue, requeue_at)


def next_deadline(
    progress: Progress, limits: Limits, last_output_at: float, saving: SavingTime
) -> Deadline:
    """Return when to stop the ranks if nothing else happens, and why."""
    if saving.will_requeue:
        return Deadline(saving.saving_until)
    # A node that is slow to start has had no chance yet to fail in the same way.
    all_started_at = min(progress.all_started_at, progress.started_at + _SLOW_START_SECONDS)
    alike_by = max(progress.unexplained_at, all_started_at) + _ALIKE_SECONDS
    deadlines = [Deadline(min(progress.stop_at, alike_by))]
    if (seconds := limits.stall_timeout) is not None:
        quiet_since = max(progress.started_at, last_output_at)
        reason = (
            f"no rank has printed {'its progress ' if limits.progress else ''}for {seconds:g} s"
        )
        deadlines.append(_deadline(quiet_since + seconds, "stalled", reason))
    if (seconds := limits.exit_timeout) is not None:
        reason = f"rank {progress.first_done} exited, and others still ran {seconds:g} s later"
        deadlines.append(_deadline(progress.first_done_at + seconds, "timeout", reason))
    first = min(deadlines, key=lambda deadline: deadline.at)
    # Ranks that save are quiet, and one's exit must not cut another's save short.
    first = first.replace(at=max(first.at, saving.saving_until))
    if (seconds := limits.timeout) is not None and progress.started_at + seconds < first.at:
        reason = f"the ranks did not finish within {seconds:g} s"
        return _deadline(progress.started_at + seconds, "timeout", reason)
    return first


def _deadline(at: float, outcome: Outcome, reason: str) -> Deadline:
    return Deadline(at, Verdict(outcome, Failure(reason, DeadlineError.exit_status)))
