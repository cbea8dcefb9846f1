"""Shares cores out among ranks. Nothing is read from the system here."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence, Set

from ..system.cpus import Core
from ..system.record import Record


class Share(Record):
    """What one rank gets."""

    cpus: Sequence[int]
    threads: int  # How many it can keep busy without taking another rank's time.


def split_evenly(cores: Sequence[Core], ranks: int) -> list[Sequence[Core]]:
    """Give each rank a run of the cores. If they are too few, neighbouring ranks share one."""
    starts = [rank * len(cores) // ranks for rank in range(ranks + 1)]
    return [cores[start : max(end, start + 1)] for start, end in zip(starts, starts[1:])]


def split_near(
    cores: Sequence[Core], near: Sequence[Set[int]]
) -> tuple[list[Sequence[Core]], list[int]]:
    """Give each rank a run of the cores among the CPUs that are ``near`` it.

    If some ranks have too few of those, all cores are split evenly, with as many near their ranks
    as their order allows. Also return the ranks that then have a core that is not near them.
    """
    groups: dict[frozenset[int], list[int]] = {}
    for rank, cpus in enumerate(near):
        groups.setdefault(frozenset(cpus), []).append(rank)
    pools = {cpus: [core for core in cores if core[0] in cpus] for cpus in groups}
    # Where ranks must share cores anyway, they may as well share near ones.
    most_on_a_core = -(-len(near) // len(cores))
    runs: dict[int, Sequence[Core]] = {}
    if all(len(ranks) <= most_on_a_core * len(pools[cpus]) for cpus, ranks in groups.items()):
        for cpus, ranks in groups.items():
            runs.update(zip(ranks, split_evenly(pools[cpus], len(ranks))))
    else:
        # The ranks with the fewest cores near them come last, and so get what is left over.
        order = sorted(groups, key=lambda cpus: -len(pools[cpus]) / len(groups[cpus]))
        in_order = dict.fromkeys([*(core for cpus in order for core in pools[cpus]), *cores])
        ranks = [rank for cpus in order for rank in groups[cpus]]
        runs.update(zip(ranks, split_evenly(list(in_order), len(ranks))))
    far = [rank for rank in sorted(runs) if any(core[0] not in near[rank] for core in runs[rank])]
    return [runs[rank] for rank in range(len(near))], far


def as_shares(runs: Sequence[Sequence[Core]], busy_cpus: int | None = None) -> list[Share]:
    """Count each rank's threads. A job that has declined hyper-threads has fewer ``busy_cpus``."""
    users = Counter(core for run in runs for core in run)
    total = sum(map(len, users))
    shares = []
    for run in runs:
        cpus = sorted(cpu for core in run for cpu in core)
        threads = len(cpus) * min(busy_cpus or total, total) // (total * users[run[0]])
        shares.append(Share(cpus, max(threads, 1)))
    return shares
