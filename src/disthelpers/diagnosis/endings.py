"""Tells how the ranks ended after a signal, and whether they can have saved their work."""

from __future__ import annotations

from collections.abc import Sequence

from ..system.ranges import compress_ranges
from ..system.signals import signal_name
from .causes import how_it_ended
from .evidence import ProcessExit


def are_all_done(exits: Sequence[ProcessExit]) -> bool:
    """Say whether all ranks have exited with 0 by themselves, and before any service has ended."""
    ranks = [exit for exit in exits if not exit.process.is_service]
    last = max(exit.time for exit in ranks)
    has_outlasted = all(exit.time > last for exit in exits if exit.process.is_service)
    return has_outlasted and all(not exit.status and not exit.was_stopped for exit in ranks)


def describe_endings(exits: Sequence[ProcessExit], expected: int) -> str:
    """Return a phrase such as "ranks 0-2 exited with status 0, rank 3 was killed by SIGUSR1"."""
    by_ending: dict[str, list[ProcessExit]] = {}
    for exit in sorted(_of_commands(exits), key=lambda exit: exit.process.rank or 0):
        by_ending.setdefault(how_it_ended(exit), []).append(exit)
    phrases = [_with_subject(ending, alike) for ending, alike in by_ending.items()]
    if missing := expected - len(_of_commands(exits)):
        phrases.append(f"{missing} of {expected} process(es) had not exited")
    return ", ".join(phrases)


def doubt_about_saving(exits: Sequence[ProcessExit], expected: int, number: int) -> str | None:
    """Return a warning, unless all that many processes have exited with 0 after the signal."""
    ended = _of_commands(exits)
    if len(ended) >= expected and not any(exit.status for exit in ended):
        return None
    if any(exit.status == 128 + number and exit.signal for exit in ended):
        return f"nothing may have been saved: a rank has no handler for {signal_name(number)}"
    return "nothing may have been saved, as not every rank exited with 0"


def _of_commands(exits: Sequence[ProcessExit]) -> list[ProcessExit]:
    """Leave out the processes for which mpirun speaks, and a service's."""
    own = (exit for exit in exits if exit.process.mpirun_seconds is None)
    return [exit for exit in own if not exit.process.is_service]


def _with_subject(ending: str, alike: Sequence[ProcessExit]) -> str:
    if len(alike) == 1:
        return f"{alike[0].process.name} {ending}"
    ranks = compress_ranges(exit.process.rank or 0 for exit in alike)
    return f"ranks {ranks} {ending.replace('was ', 'were ')}"
