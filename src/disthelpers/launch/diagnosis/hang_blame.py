"""Explains a time-out, ours or a collective's, by what the ranks were doing."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ...system.ranges import compress_ranges
from .causes import NODES_CAUSES, clue_of, is_done, last_state
from .evidence import CAUSE, Clue, Evidence, Failure, ProcessExit, RankState
from .folding import sorted_hostlist
from .hangs import EXITED, Suspects, find_suspects
from .stacks import fold_stacks


def explain_hang(plain: Failure, ranks: Sequence[ProcessExit], evidence: Evidence) -> Failure:
    """Add the stacks to a time-out, ours or a collective's, and the culprit if there is one."""
    states, gave_up = _all_states(ranks, evidence)
    suspects = find_suspects(list(states.values()), gave_up, evidence.world_size)
    may_be_healthy = evidence.is_out_of_time and not gave_up
    if may_be_healthy and not evidence.is_quiet:
        return plain.replace(stacks=fold_stacks(states.values()))
    if crash := _crash_without_exit(states, suspects, evidence):
        return _name_crash(plain, states, *crash)
    problems = (state.stack_problem for state in states.values() if state.stack_problem)
    failure = plain.replace(
        cause="hang",
        stacks=fold_stacks(states.values(), suspects.ranks if suspects else ()),
        advice=next(problems, plain.advice),
    )
    if suspects is None:
        unclear = "a collective timed out, and it is not clear for whom it waited"
        return failure.replace(reason=plain.reason or unclear)
    culprits = [states[rank] for rank in suspects.ranks]
    failure = _name(failure, culprits, suspects.what).replace(last_lines=())
    is_stuck = not may_be_healthy or culprits[0].state in ("stopped", "disk-wait")
    is_suspect = failure.host is not None and suspects.may_be_the_node and is_stuck
    return failure.replace(is_host_suspect=is_suspect)


def _name(failure: Failure, culprits: Sequence[RankState], what: str) -> Failure:
    """Add who has done what. The fields name a rank or a host only if there is just one."""
    ranks, hosts = [state.rank for state in culprits], {state.host for state in culprits}
    if len(ranks) == 1:
        finding = f"rank {ranks[0]} on {culprits[0].host} {what}"
    else:
        who = f"ranks {compress_ranges(ranks)} on {sorted_hostlist(hosts)}"
        finding = f"{who} {what.replace('is ', 'are ')}"
    return failure.replace(
        reason=f"{failure.reason}; {finding}" if failure.reason else finding,
        rank=ranks[0] if len(ranks) == 1 else None,
        host=culprits[0].host if len(hosts) == 1 else None,
    )


def _name_crash(plain: Failure, states: Mapping[int, RankState], rank: int, clue: Clue) -> Failure:
    crashed = states[rank].replace(state="failed", stack=clue.stack)
    return _name(plain, [crashed], "has failed, but did not exit").replace(
        last_lines=tuple(clue.lines),
        cause=clue.cause,
        message=clue.line,
        advice=clue.advice or None,
        is_host_suspect=clue.cause in NODES_CAUSES,
        stacks=fold_stacks({**states, rank: crashed}.values(), [rank]),
    )


def _crash_without_exit(
    states: Mapping[int, RankState],
    suspects: Suspects | None,
    evidence: Evidence,
) -> tuple[int, Clue] | None:
    """Find the one rank that has raised an exception and now waits in MPI's or JAX's shutdown."""
    # Under a launcher, a traceback need not name its rank.
    tracebacks: dict[int | None, list[Clue]] = {}
    for exit in evidence.exits:
        for clue in sorted(exit.clues, key=lambda clue: clue.time):
            speaker = clue.rank if exit.process.is_launcher else exit.process.rank
            if clue.role == CAUSE and clue.stack:
                tracebacks.setdefault(speaker, []).append(clue)
    crashes = []
    for rank, state in states.items():
        is_suspect = suspects is not None and list(suspects.ranks) == [rank]
        is_in_program = any(frame.startswith("<module> ") for frame in state.stack)
        if state.pid and not is_in_program and (state.stack or is_suspect):
            its = tracebacks.get(rank) or (tracebacks.get(None, []) if is_suspect else [])
            if earlier := [clue for clue in its if clue.time < state.time]:
                crashes.append((rank, earlier[-1]))
    return crashes[0] if len(crashes) == 1 else None


def _all_states(
    ranks: Iterable[ProcessExit], evidence: Evidence
) -> tuple[dict[int, RankState], set[int]]:
    """Return what each rank was doing, and the ranks that have said that they gave up waiting."""
    states, gave_up = {state.rank: state for state in evidence.states}, set()
    for exit in ranks:
        rank, clue = exit.process.rank, clue_of(exit)
        if rank is None:
            continue
        seen = states.get(rank)
        if clue and clue.role != CAUSE:
            # A rank that comes too late finds its peers gone. Where it was before, counts.
            if not (seen and seen.stack and seen.time < clue.time):
                gave_up.add(rank)
                states[rank] = last_state(exit, clue, seen)
        elif seen is None and is_done(exit):
            states[rank] = RankState(rank, exit.host, 0, EXITED)
    return states, gave_up
