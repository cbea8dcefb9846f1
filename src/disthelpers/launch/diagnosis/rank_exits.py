"""Turns the exits of processes into those of ranks, each with the one clue that explains it."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Iterator, Sequence

from .evidence import CAUSE, LOST_PEER, WAITED, Clue, Process, ProcessExit, WorkerExit

# A program may log an error and go on. So a clue counts only if it came this shortly before:
_BEFORE_EXIT = 60
_BEFORE_EXIT_OF_WAITER = 900  # NCCL's watchdog takes minutes to end its process.
_BEFORE_STOP = 120
_BEFORE_KILL = 2  # SIGKILL comes from outside.
_BEFORE_LAST_CLUE = 10
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)  # No exception ends so.
_COLLECTIVE_LIBRARY = r"(?i)gloo|nccl|c10d|dist(network|backend|store)|\bmpi|coordination|task"


def main_clue(clues: Iterable[Clue], exit: ProcessExit) -> Clue | None:
    """Return the clue that says best why a process has ended, or what it last complained of."""
    recent = [clue for clue in clues if _may_explain(clue, exit)]
    if not recent:
        return None
    last = max(clue.time for clue in recent)
    recent = [
        clue for clue in recent if clue.role == WAITED or last - clue.time <= _BEFORE_LAST_CLUE
    ]
    best = min(recent, key=lambda clue: clue.precedence)
    raised = max((clue for clue in recent if clue.stack), key=lambda clue: clue.time, default=None)
    if raised and raised.role == CAUSE and best.role == LOST_PEER and not best.stack:
        # A rank that has raised loses its peers as it exits, and other connections do no harm.
        is_afterwards = raised.time < best.time and not exit.signal
        best = raised if is_afterwards or not is_about_peers(best) else best
    return best.replace(stack=best.stack or (raised.stack if raised else ()))


def is_about_peers(clue: Clue) -> bool:
    """Say whether a lost connection was one between ranks, and not one to a database, say."""
    return bool(re.search(_COLLECTIVE_LIBRARY, clue.line))


def _may_explain(clue: Clue, exit: ProcessExit) -> bool:
    age = exit.time - clue.time
    if exit.was_stopped:
        return age <= _BEFORE_STOP and (clue.role != LOST_PEER or is_about_peers(clue))
    if clue.role == WAITED:
        return age <= _BEFORE_EXIT_OF_WAITER
    if exit.status - 128 in _FAULTS and clue.cause == "program":
        return False
    return age <= (_BEFORE_KILL if exit.status == 128 + signal.SIGKILL else _BEFORE_EXIT)


def role_of(exit: ProcessExit) -> str:
    """Say whether a process has failed by itself, after waiting, or after losing a peer."""
    if exit.process.is_launcher:
        roles = {role_of(worker) for worker in _workers(exit, ()) if worker.has_failed}
        return next((role for role in (CAUSE, WAITED, LOST_PEER) if role in roles), CAUSE)
    clue = main_clue(exit.clues, exit)
    return clue.role if clue else CAUSE


def rank_exits(exits: Sequence[ProcessExit]) -> list[ProcessExit]:
    """Return the exits with workers in place of their launchers, and at most one clue each."""
    under_mpirun = [exit for exit in exits if _is_mpi_rank(exit)]
    found: list[ProcessExit] = []
    for exit in exits:
        if exit.process.is_launcher:
            found += _workers(exit, under_mpirun)
        elif not _is_mpi_rank(exit):
            found.append(_with_clue(exit, exit.clues))
    has_mpirun = any(exit.process.is_launcher for exit in exits)
    return found if has_mpirun else found + under_mpirun


def _is_mpi_rank(exit: ProcessExit) -> bool:
    return exit.process.mpirun_seconds is not None and exit.process.rank is not None


def _with_clue(exit: ProcessExit, clues: Iterable[Clue]) -> ProcessExit:
    clue = main_clue(clues, exit)
    return exit.replace(clues=[clue] if clue else [])


def _workers(launcher: ProcessExit, reported: Sequence[ProcessExit]) -> Iterator[ProcessExit]:
    """Yield a launcher's workers, from its words, from theirs, and from what is ``reported``."""
    workers = {exit.process.rank: _as_seen_by_mpirun(exit) for exit in reported}
    clues: dict[int | None, list[Clue]] = {}
    for clue in launcher.clues:
        clues.setdefault(clue.rank, []).append(clue)
    for worker in launcher.workers:
        workers[worker.rank] = _described(launcher, worker, workers.get(worker.rank))
    for rank in clues.keys() - workers.keys() - {None}:
        assert rank is not None
        exit = _described(launcher, WorkerExit(rank, None), None)
        # It may only have logged an error. If the launcher names failures, this is none of them.
        workers[rank] = exit.replace(
            was_stopped=exit.was_stopped or bool(launcher.workers or reported)
        )
    failed = [exit for exit in workers.values() if exit.has_failed]
    first = min(failed, key=lambda exit: exit.time, default=None)
    for rank, exit in workers.items():
        own = clues.get(rank, [])
        if exit is first and not own:  # Lines that name no rank are most likely this one's.
            unnamed = clues.get(None, [])
            own = [clue for clue in unnamed if clue.role == CAUSE] or unnamed
        yield _with_clue(exit, own)
    if first is None and launcher.status:
        process = launcher.process.replace(rank=None, is_launcher=False)
        yield _with_clue(launcher.replace(process=process), clues.get(None, []))


def _as_seen_by_mpirun(exit: ProcessExit) -> ProcessExit:
    """mpirun ends the other ranks with SIGTERM."""
    return exit.replace(was_stopped=exit.was_stopped or exit.status == 128 + signal.SIGTERM)


def _described(launcher: ProcessExit, worker: WorkerExit, known: ProcessExit | None) -> ProcessExit:
    code = launcher.status if worker.returncode is None else worker.returncode
    is_victim = code in (-signal.SIGTERM, -signal.SIGKILL) and not worker.is_first
    # mpirun's node is not its rank's.
    host = known.host if known else launcher.host if launcher.process.implicates_host else ""
    return launcher.replace(
        process=Process(f"rank {worker.rank}", worker.rank, implicates_host=bool(host)),
        host=host,
        status=128 - code if code < 0 else code,
        signal=-code if code < 0 else None,
        time=min(launcher.time, known.time if known else launcher.time) - worker.is_first,
        was_stopped=is_victim or (launcher.was_stopped and not worker.is_first),
        last_lines=(),
    )
