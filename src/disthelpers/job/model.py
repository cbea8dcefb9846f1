"""The description of a job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import disthelpers  # Through it, the Literal types are loaded only if someone asks for them.

from ..system.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Node(Record):
    """A host of a job. A count that is unknown is None.

    Attributes:
        name: The host's name in the job.
        slots: How many ranks it takes.
        gpus: How many of its GPUs the job has.
    """

    name: str
    slots: int | None = None
    gpus: int | None = None


class Job(Record):
    """Where this process runs. Whatever is unknown or does not apply is None.

    In a task, the nodes, sizes and ranks are those of the innermost launcher.

    Attributes:
        scheduler: Which scheduler's job this is; ``"ssh"`` for listed hosts, ``"peers"`` where
            the command runs on every node, and ``"local"`` for this machine alone.
        context: What this process is in the job: its ``"batch"`` script, an ``"interactive"``
            shell (``"salloc"`` under Slurm), an ``"ssh"`` login, or a ``"task"``. Outside any job
            it is ``"local"``.
        launcher: In a task, the innermost launcher.
        job_id: The scheduler's id for the job.
        array_job_id: In a job array, the id of the array.
        array_task_id: In a job array, this job's index.
        launch_id: The step's id, or the launcher's own name for this launch.
        nodes: The hosts. It is empty if the launcher does not tell which it uses.
        num_nodes: How many hosts there are.
        primary: The head, which is the host that runs rank 0.
        node_name: This host's name in the job; None on a login host.
        world_size: The number of ranks. Outside a task, it is the sum of the nodes' slots.
        rank: This task's number among all ranks.
        local_rank: This task's number on its node.
        local_world_size: The number of ranks on this node.
        node_rank: This node's number. The head is 0.
        sources: For each field, and for ``slots`` and ``gpus``, where the value came from.
    """

    scheduler: disthelpers.SchedulerName
    context: disthelpers.ContextName
    launcher: disthelpers.LauncherName | None = None
    job_id: str | None = None
    array_job_id: str | None = None
    array_task_id: str | None = None
    launch_id: str | None = None
    nodes: tuple[Node, ...] = ()
    num_nodes: int | None = None
    primary: str | None = None
    node_name: str | None = None
    world_size: int | None = None
    rank: int | None = None
    local_rank: int | None = None
    local_world_size: int | None = None
    node_rank: int | None = None
    sources: Mapping[str, str] = {}

    def _compared(self) -> tuple[object, ...]:
        return tuple(value for name, value in vars(self).items() if name != "sources")


def with_facts(job: Job, **facts: tuple[Any, str]) -> Job:
    """Return the job with more fields set, each given as ``(value, source)``."""
    sources = {name: source for name, source in job.sources.items() if name not in facts}
    sources.update({name: source for name, (value, source) in facts.items() if value is not None})
    values = {name: value for name, (value, _) in facts.items()}
    return job.replace(**values, sources=sources)


def with_nodes(job: Job, nodes: Sequence[Node], *, names: str, slots: str, gpus: str) -> Job:
    """Return the job with these nodes. The keywords say where their names and counts came from."""
    job = with_facts(job, nodes=(tuple(nodes), names), num_nodes=(len(nodes), names))
    return job.replace(sources={**job.sources, "slots": slots, "gpus": gpus})


def with_all_nodes(job: Job) -> Job:
    """Return the job with all its nodes listed. Where their names are unknown, make some up."""
    if job.nodes or job.node_rank is None or not job.num_nodes or not job.world_size:
        return job
    names = [f"node-rank-{rank}" for rank in range(job.num_nodes)]
    names[job.node_rank] = str(job.node_name)
    nodes = [Node(name, job.world_size // job.num_nodes) for name in names]
    source = job.sources["world_size"]
    return with_nodes(job, nodes, names=job.sources["num_nodes"], slots=source, gpus=source)


def id_for_files(job_id: str | None) -> str:
    """Return a job's id as a part of a file's name. Some have brackets, or are not ASCII."""
    text = (job_id or "local").replace("\u0192", "f")  # Flux takes either letter.
    return "".join(it if it.isascii() and (it.isalnum() or it in "._+-") else "_" for it in text)


def name_among(hosts: Sequence[str], hostname: str) -> str | None:
    """Return the job's name for the host with this name. Either may have a domain."""
    short = hostname.partition(".")[0]
    alike = (host for host in hosts if short == host or hostname == host.partition(".")[0])
    return hostname if hostname in hosts else next(alike, None)


def own_node(job: Job) -> Node | None:
    """Return the node that this process runs on, if it is one of the job's."""
    return next((node for node in job.nodes if node.name == job.node_name), None)


def another_node(job: Job) -> str | None:
    """Return the name of a node other than this one, if the job is known to have any."""
    return next((node.name for node in job.nodes if node.name != job.node_name), None)
