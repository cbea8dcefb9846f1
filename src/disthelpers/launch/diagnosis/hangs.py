"""Finds the rank for which the others wait. Where the evidence allows doubt, it names none."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache

from ...system.record import Record
from .evidence import RankState
from .stacks import own_frames, short_form

# The innermost frames of a rank that waits for others, or for a GPU that does.
_WAITING_FRAME = re.compile(
    r"/torch/(distributed/(?!checkpoint/filesystem)|nn/parallel/distributed|autograd/|cuda/|_tensor)"
    r"|/jax/(_src/(array|api|pjit|dispatch|distributed|interpreters/pxla)|experimental/multihost)"
    r"|/tensorflow/python/(eager/|distribute/)|/horovod/|/deepspeed/comm/|/mpi4py/"
)
# A call into C has no frame, so the line itself must show it.
_WAITING_LINE = re.compile(
    r"\.((?i:all_?(reduce|gatherv?|to_?allv?)|barrier|bcast|gatherv?|scatterv?|send|sendrecv|recv|wait(all)?)"
    r"|Reduce|item|cpu|to|tolist|numpy|synchronize|block_until_ready)\("
    r"|\bfloat\("
)
# Of those frames, the ones in which no rank is just waiting for its own GPU or disk.
_COLLECTIVE = re.compile(r"/torch/(distributed/distributed_c10d|nn/parallel/distributed|autograd/)")
# Between two ranks, it is normal that one stands at another line than all others.
_POINT_TO_POINT = re.compile(r"(?i)send|recv|p2p")
_IDLE_CPU = 0.1
EXITED = "exited"  # The state of a rank that has ended with status 0.


class Suspects(Record):
    ranks: Sequence[int]
    what: str  # What they did, to follow "rank 2 on gpu10".
    may_be_the_node: bool = True  # False if that points to the program, or is weak evidence.


def find_suspects(
    states: Sequence[RankState], gave_up: Collection[int], world_size: int
) -> Suspects | None:
    """Return the ranks that hold the others up. Those that ``gave_up`` have said that they wait."""
    if len(states) != world_size or world_size < 2:  # The one that we have not seen may be it.
        return None
    left = [state for state in states if state.state != EXITED]
    if len(left) == 1 and world_size > 2 and not _waits(left[0], gave_up):
        return Suspects([left[0].rank], "did not exit, though all others have")
    stopped = [state.rank for state in states if state.state == "stopped"]
    if stopped and not set(stopped) <= set(gave_up):
        return Suspects(stopped, "is stopped") if 2 * len(stopped) <= world_size else None

    absent = [state for state in states if not _waits(state, gave_up)]
    if absent and 2 * len(absent) <= world_size:
        # Without a stack, a rank may be waiting just the same, unless it is the only one left.
        if len(absent) == 1 and absent[0].state == EXITED:
            return Suspects([absent[0].rank], "exited while the others wait for it", False)
        if len(absent) == 1 or all(state.stack for state in absent):
            ranks = [state.rank for state in absent]
            return Suspects(ranks, "did not reach the collective in which the others wait")
        return None
    odd, usual = _odd_one(states)
    if odd is None or usual is None or usual.is_moving:
        return None
    if not absent:
        lines = f"{short_form(odd.stack)} {odd.source_line} {short_form(usual.stack)}"
        is_unusual = odd.stack and usual.stack and not _POINT_TO_POINT.search(lines)
        return (
            Suspects([odd.rank], "is in another collective than the others", False)
            if is_unusual
            else None
        )
    # MPI and CUDA spin while they wait. Ranks that compute spin too, but not on one Python line.
    are_waiting = usual.state == "running" and (usual.stack or odd.state != "running")
    if are_waiting and not _waits(odd, gave_up):
        return Suspects([odd.rank], "is not where all others spin", bool(usual.stack))
    return None


def is_deadlock(
    rank: int | None, states: Sequence[RankState], world_size: int, *, has_unfinished_work: bool
) -> bool:
    """Say whether this rank is leaving its process group, while all others wait in a collective.

    If it waits for a collective of its own, it is enough that they do nothing.
    """

    def is_waiting(state: RankState) -> bool:
        is_idle = state.state == "asleep" and state.cpu < _IDLE_CPU and not state.is_moving
        in_collective = _waits(state, ()) and bool(_COLLECTIVE.search(state.stack[0]))
        return in_collective or (has_unfinished_work and is_idle)

    leaving = {state.rank for state in states if is_leaving(state)}
    staying = [state for state in states if state.rank not in leaving]
    is_all_seen = len(states) == world_size and rank in leaving
    return is_all_seen and bool(staying) and all(map(is_waiting, staying))


def is_leaving(state: RankState) -> bool:
    """Say whether a rank is in PyTorch's clean-up, which may block after its frame has gone."""
    return any("destroy_process_group" in text for text in (state.source_line, *state.stack))


def _waits(state: RankState, gave_up: Collection[int]) -> bool:
    if state.rank in gave_up:
        return True
    if not state.stack or state.is_moving or state.state == "disk-wait":
        return False
    return _is_waiting_place(state.stack[0], state.source_line)


@lru_cache(maxsize=256)
def _is_waiting_place(frame: str, source_line: str) -> bool:
    is_own = "-packages/" not in frame and "/lib/python" not in frame
    return bool(_WAITING_FRAME.search(frame) or (is_own and _WAITING_LINE.search(source_line)))


def _odd_one(states: Sequence[RankState]) -> tuple[RankState | None, RankState | None]:
    """Return the one rank that differs and one of the rest, if those are all alike and several."""
    own = lru_cache(maxsize=256)(own_frames)
    places = [own(tuple(state.stack)) or state.state for state in states]
    counts = Counter(places).most_common()
    if len(counts) != 2 or counts[1][1] != 1 or counts[0][1] < 2:
        return None, None
    usual = [state for state, place in zip(states, places) if place == counts[0][0]]
    return states[places.index(counts[1][0])], max(usual, key=lambda state: state.is_moving)
