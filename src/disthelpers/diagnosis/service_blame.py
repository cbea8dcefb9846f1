"""Decides whether the end of a service is the cause of an attempt's failure."""

from __future__ import annotations

from .blame import diagnose, is_unexplained, may_be_a_consequence
from .evidence import Evidence, Failure, ProcessExit, Verdict


def diagnose_with_service(evidence: Evidence, has_started: bool) -> Verdict | None:
    """Return the verdict on ranks and a service. The ranks may not have started."""
    of_ranks = [exit for exit in evidence.exits if not exit.process.is_service]
    ended = [exit for exit in evidence.exits if exit.process.is_service and not exit.was_stopped]
    failed = [exit for exit in of_ranks if exit.has_failed]
    causes = [exit for exit in ended if all(_explains(exit, rank) for rank in failed)]
    if not causes or evidence.losses:
        return diagnose(evidence.replace(exits=of_ranks))
    when = "" if has_started else " before it was ready"
    verdict = diagnose(evidence.replace(exits=causes, limit_reached=None, states=()))
    if verdict and verdict.failure.rank is None:
        first, _, rest = verdict.failure.reason.partition(";")
        reason = f"{first}{when}{';' if rest else ''}{rest}"
        return verdict.replace(failure=verdict.failure.replace(reason=reason))
    exit = causes[0]
    failure = Failure(
        f"{exit.process.name} on {exit.host} exited with status 0{when or ' while the ranks ran'}",
        status=1,
        host=exit.host,
        last_lines=tuple(exit.last_lines),
        cause="program",
        advice="a service must stay in the foreground, and the ranks must not shut it down",
    )
    return Verdict("failed", failure)


def _explains(service: ProcessExit, rank: ProcessExit) -> bool:
    """Say whether a rank's failure may follow from the service's end.

    A process that crashes closes its sockets before it exits, so its clients may exit first.
    """
    has_no_cause_of_its_own = may_be_a_consequence(rank) or is_unexplained(rank)
    return service.time <= rank.time or (service.status != 0 and has_no_cause_of_its_own)
