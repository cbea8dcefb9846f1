"""The variables from which each framework learns its rank and the size of the job."""

from __future__ import annotations

from collections.abc import Callable

from ..errors import InputError, warn
from ..job import Job, known_slots
from ..ownership import Changes


def _torch(job: Job) -> Changes:
    ranks = {
        "RANK": job.rank,
        "LOCAL_RANK": job.local_rank,
        "LOCAL_WORLD_SIZE": job.local_world_size,
        "NODE_RANK": job.node_rank,
    }
    per_node = job.local_world_size
    if not job.launcher:
        slots = known_slots(job)
        per_node = slots[0]
        if len(set(slots)) > 1:
            warn(f"the nodes have {min(slots)} to {max(slots)} slots; NPROC_PER_NODE is the head's")
    sizes = {"WORLD_SIZE": job.world_size, "NNODES": job.num_nodes, "NPROC_PER_NODE": per_node}
    changes: Changes = {k: str(v) for k, v in (sizes | ranks).items() if v is not None}
    # Outside a task, a rank can only be left over from another launch.
    return changes if job.launcher else changes | dict.fromkeys(ranks)


FRAMEWORKS: dict[str, Callable[[Job], Changes]] = {"torch": _torch}


def framework_named(name: str) -> Callable[[Job], Changes]:
    if name not in FRAMEWORKS:
        raise InputError(f"unknown framework {name!r}; choose from {', '.join(FRAMEWORKS)}")
    return FRAMEWORKS[name]
