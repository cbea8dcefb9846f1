"""Checks ``--requeue-on`` at the start of a launch, and says what will keep it from working."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from ...errors import InputError, quoted
from ...system.arguments import check_count, check_list
from ...system.log import report, warn
from ...system.signals import (
    OTHER_WARNING_SIGNALS,
    STOP_SIGNALS,
    WARNING_SIGNALS,
    signal_number,
)
from ..diagnosis.evidence import Failure, Verdict
from ..lifecycle.plan import RequeuePlan
from .context import LaunchContext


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


def plan_requeue(context: LaunchContext, signals: Collection[int], limit: int) -> RequeuePlan:
    """Return whether these signals are to requeue the job, and warn now if they cannot."""
    check_count("max_requeues", limit)
    plan, scheduler = RequeuePlan(signals), context.scheduler
    if not signals:
        return plan
    if scheduler.advice.no_requeue:
        raise InputError(f"`requeue_on` cannot be used here: {scheduler.advice.no_requeue}")
    if scheduler.has_queue and not scheduler.reports_cancels and {*signals} & {*STOP_SIGNALS}:
        raise InputError(
            f"`requeue_on` takes only warning signals such as USR2 here, since "
            f"{scheduler.name} does not tell us whether a job has been cancelled"
        )
    if context.job.context != "batch":
        reason = "only a batch job can be requeued"
        warn(f"{reason}; the ranks just get the signal")
        return plan.replace(obstacle=Verdict("failed", Failure(reason, 1)))
    if scheduler.restart_count() >= limit:
        reason = f"job {context.job.job_id} has reached its limit of {limit} requeue(s)"
        report(reason)
        return plan.replace(obstacle=Verdict("requeue-limit", Failure(reason, 1)))
    if problem := scheduler.requeue_problem(signals):
        warn(problem)
        return plan
    missed = scheduler.missed_warning()  # It may have come during an earlier line of the script.
    return plan.replace(missed=missed if missed in signals else None)
