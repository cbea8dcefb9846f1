"""Finds the process of each rank on this node, whatever wrappers and launchers stand above it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress

from ...errors import DistHelpersError
from ...job.schedulers import find_scheduler
from ...rendezvous.frameworks import find_launcher
from ...system import procfs, settings
from ...system.procfs import age_seconds, resident_bytes
from ...system.record import Record

Environment = Mapping[str, str]

_MPI_RANKS = ("OMPI_COMM_WORLD_RANK", "PMI_RANK")
_WORKERS_MARKS = ("TORCHELASTIC_RUN_ID", "CROSS_RANK")  # With either, RANK is the innermost one.
_AGENT = "disthelpers.launch.agent.main"


class RankProcess(Record):
    rank: int
    pid: int
    step: str | None
    is_python: bool


def find_ranks(belongs: Callable[[Environment], bool]) -> list[RankProcess]:
    """Return the ranks among the processes whose environment ``belongs`` to a launch or a job."""
    table = procfs.ProcessTable()
    # A launcher changes these variables. A wrapper, or a rank that starts a helper, does not.
    identities: dict[int, tuple[int, str | None, tuple[str | None, ...]]] = {}
    for pid in table.ids:
        env = procfs.initial_environment(pid)
        with suppress(DistHelpersError):  # Any process of the user's may have broken variables.
            if env and settings.IN_SERVICE not in env and belongs(env) and (place := _place(env)):
                marks = tuple(map(env.get, (settings.RUN_ID, *_WORKERS_MARKS, *_MPI_RANKS)))
                identities[pid] = *place, marks
    launchers = set()
    for pid, identity in identities.items():
        above, words = identities.get(table.ids[pid].parent), procfs.command_line(pid)[:-1]
        if above not in (None, identity):
            launchers.add(above)
        if _AGENT in words or (_is_python(pid) and _is_launcher(words)):
            launchers.add(identity)
    members: dict[tuple[int, str | None], list[int]] = {}
    for pid, identity in identities.items():
        if identity not in launchers:
            members.setdefault(identity[:2], []).append(pid)
    return [_main_process(*place, pids, table) for place, pids in members.items()]


def _place(env: Environment) -> tuple[int, str | None] | None:
    """Return a process's rank under its innermost launcher, and its step."""
    rank, step = find_scheduler(env).own_task()
    names = ("RANK",) if any(map(env.get, _WORKERS_MARKS)) else _MPI_RANKS
    text = next(filter(None, [*map(env.get, names), rank]), None)
    if text is None and settings.RUN_ID in env:
        text = env.get("RANK")
    # mpirun starts some ranks in a step of its own, and others in none.
    is_mpis = "OMPI_COMM_WORLD_RANK" in env or "MPI_LOCALRANKID" in env
    return (int(text), None if is_mpis else step) if text and text.isdecimal() else None


def _main_process(
    rank: int, step: str | None, pids: list[int], table: procfs.ProcessTable
) -> RankProcess:
    """Choose the largest Python process that is no data loader, or else the innermost one."""

    def is_helper(pid: int) -> bool:
        words = procfs.command_line(pid)
        is_fork = words == procfs.command_line(table.ids[pid].parent)
        return is_fork or any("multiprocessing" in word or "_inductor" in word for word in words)

    if pythons := [pid for pid in pids if _is_python(pid) and not is_helper(pid)]:
        return RankProcess(rank, max(pythons, key=resident_bytes), step, is_python=True)
    # A script's short commands would be gone before we had looked at them.
    ages = {pid: age_seconds(pid) for pid in pids}
    lasting = [pid for pid in pids if ages[pid] > 1] or [max(pids, key=ages.__getitem__)]
    leaves = [pid for pid in lasting if not set(table.children(pid)).intersection(lasting)]
    return RankProcess(rank, max(leaves, key=resident_bytes), step, is_python=False)


def _is_python(pid: int) -> bool:
    return procfs.program(pid).startswith("python")


def _is_launcher(words: list[str]) -> bool:
    found = find_launcher(words, directory=None)
    return found is not None or "deepspeed.launcher.launch" in words
