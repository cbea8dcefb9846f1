"""The description of a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import DistHelpersError


@dataclass(frozen=True)
class Node:
    """A host, with its number of ranks (``slots``) and of GPUs. An unknown count is None."""

    name: str
    slots: int | None = None
    gpus: int | None = None


@dataclass(frozen=True)
class Job:
    """Where this process runs. Whatever is unknown or does not apply is None.

    In a task, the nodes, sizes and ranks are those of the innermost launcher.
    """

    scheduler: str
    """``"slurm"``, or ``"local"`` outside a job."""
    context: str
    """``"local"``, ``"batch"``, ``"salloc"``, ``"ssh"``, or ``"task"`` under a launcher."""
    launcher: str | None = None
    """``"dist_run"``, ``"srun"``, ``"torchrun"``, ``"openmpi"``, ``"mpich"`` or ``"external"``."""
    job_id: str | None = None
    array_job_id: str | None = None
    array_task_id: str | None = None
    launch_id: str | None = None
    """The step's id, or the launcher's own name for this launch."""
    nodes: tuple[Node, ...] = ()
    """Empty if the launcher does not tell which hosts it uses."""
    num_nodes: int | None = None
    primary: str | None = None
    """The host that runs rank 0."""
    node_name: str | None = None
    """This host's name in the job; None on a login host."""
    world_size: int | None = None
    rank: int | None = None
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)
    """For each field, and for ``slots`` and ``gpus``, where the value came from."""


def learn(job: Job, **facts: tuple[Any, str]) -> Job:
    """Return the job with more facts, each given as ``(value, source)``."""
    sources = {name: source for name, source in job.sources.items() if name not in facts}
    sources.update({name: source for name, (value, source) in facts.items() if value is not None})
    values = {name: value for name, (value, _) in facts.items()}
    return replace(job, **values, sources=sources)


def learn_nodes(job: Job, nodes: Sequence[Node], *, names: str, slots: str, gpus: str) -> Job:
    """Return the job with these nodes, given the sources of their names and counts."""
    job = learn(job, nodes=(tuple(nodes), names), num_nodes=(len(nodes), names))
    return replace(job, sources={**job.sources, "slots": slots, "gpus": gpus})


def another_node(job: Job) -> str | None:
    """Return the name of a node other than this one, if the job is known to have any."""
    return next((node.name for node in job.nodes if node.name != job.node_name), None)


def known_nodes(job: Job) -> tuple[Node, ...]:
    """Return the nodes for a caller that cannot do without them."""
    if job.nodes:
        return job.nodes
    if job.launcher:
        raise DistHelpersError(
            f"{job.launcher} does not tell its ranks which hosts it uses; ask before launching"
        )
    raise DistHelpersError(
        f"SLURM_JOB_ID={job.job_id!r} is set without SLURM_JOB_NODELIST, and scontrol does not "
        "know the job's nodes; put scontrol on PATH, or unset SLURM_JOB_ID if the job has ended"
    )


def known_slots(job: Job) -> list[int]:
    """Return each node's slots for a caller that cannot do without them."""
    for node in known_nodes(job):
        if node.slots is None:
            raise DistHelpersError(
                f"cannot tell how many ranks {node.name} takes ({job.sources['slots']}); put "
                "scontrol on PATH, or submit the job with --ntasks-per-node or --gpus-per-node"
            )
    return [node.slots or 0 for node in job.nodes]
