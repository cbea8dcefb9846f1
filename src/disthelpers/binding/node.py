"""Binds one node's ranks, by that node's own sysfs."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence, Set

from ..job.schedulers import Scheduler
from ..system.cpus import cores_of, numa_node_of, numa_nodes
from ..system.gpu_devices import visible_gpus
from ..system.log import warn
from .shares import Share, as_shares, split_evenly, split_near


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
