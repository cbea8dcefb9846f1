"""Shares out one node's cores among its ranks, by that node's own sysfs."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence, Set

from ..system.cpus import Core, cores_of, numa_node_of, numa_nodes
from ..system.gpus import visible_gpus
from ..system.log import warn
from ..system.record import Record
from .schedulers import Scheduler


def gpus_of_ranks(ranks: int, env: Mapping[str, str], root: str = "") -> list[str | None]:
    """Return the PCI address of each local rank's GPU, which is device LOCAL_RANK, if known."""
    gpus = visible_gpus(env, root) or []
    # By default CUDA puts the fastest first, and we cannot tell which that is.
    is_mixed = len({gpu.model for gpu in gpus}) > 1 and env.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    if not gpus or is_mixed:
        return [None] * ranks
    return [gpus[rank % len(gpus)].address for rank in range(ranks)]


def are_the_jobs(cpus: Set[int], scheduler: Scheduler, allocated: int | None) -> bool:
    """Say whether these CPUs are the job's own, and warn if they may be other jobs' too."""
    allocated = max(scheduler.own_cpus() or 0, allocated or 0)
    if 0 < allocated < len(cpus) == os.cpu_count():
        warn(
            f"the ranks are not bound: the job has {allocated} of the node's {len(cpus)} CPUs, but "
            "is not confined to any, so other jobs may use the same; ask for whole nodes"
        )
        return False
    return True


def share_out(
    cpus: Set[int],
    ranks: int,
    gpus: Sequence[str | None] | None = None,
    busy_cpus: int | None = None,
    root: str = "",
) -> list[Share]:
    """Return each local rank's share of the CPUs: near its GPU if ``gpus`` are given, else any."""
    cores, nodes = cores_of(cpus, root), numa_nodes(root)
    if gpus is None or len(nodes) < 2:
        return as_shares(split_evenly(cores, ranks), busy_cpus)
    numbers = [numa_node_of(gpu, root) if gpu else None for gpu in gpus]
    near = [nodes[number] for number in numbers if number is not None and number in nodes]
    if len(near) < ranks:
        unknown = "which NUMA node each GPU is on" if all(gpus) else "which GPU each rank has"
        warn(f"cannot tell {unknown}, so the cores are split evenly")
        return as_shares(split_evenly(cores, ranks), busy_cpus)
    runs, far = split_near(cores, near)
    if far:
        warn(
            f"the job has too few cores near the GPU of local rank {','.join(map(str, far))}, so "
            "its cores are split evenly; ask for whole nodes, or for cores beside the GPUs"
        )
    return as_shares(runs, busy_cpus)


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
