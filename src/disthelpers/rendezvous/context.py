"""Finds the `RankContext` of a job's script, or of a process that another launcher started."""

from __future__ import annotations

from collections.abc import Mapping

from ..errors import InputError
from ..job import Job, known_slots
from ..job.discovery import advice_for
from ..job.model import own_node
from ..job.slots import Counts, choose_slots
from ..system import ownership
from .frameworks import FRAMEWORKS, RankContext, WorkerNode
from .head import own_endpoint
from .scope import Scope

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..system.literals import FrameworkName


def check_layout(job: Job, name: FrameworkName) -> None:
    """Refuse a layout that the framework cannot use, before any rank waits for another."""
    most_on_a_node = max([job.local_world_size or 1, *(node.slots or 1 for node in job.nodes)])
    if FRAMEWORKS[name].per_node and job.launcher and most_on_a_node > 1:
        raise InputError(
            f"{name} takes one process on each node, but {job.launcher} started several; "
            f"use dist_run, or {advice_for(job).one_task_per_node}"
        )
    if FRAMEWORKS[name].lists_nodes and not job.launcher and job.num_nodes != 1:
        raise InputError(
            f"{name} needs other values on each node, so a script cannot set them for all; "
            f"use dist_run --for {name}, or disthelpers exec --for {name} in each task"
        )


def find_context(job: Job, env: Mapping[str, str], name: FrameworkName) -> RankContext:
    """Return the context. If the framework lists the nodes, all ranks must make this call."""
    framework, context = FRAMEWORKS[name], RankContext(job, env, _workers(job, env))
    if not framework.lists_nodes:
        return context
    variable = framework.ports_variable
    if variable and Scope.recorded(env, variable) == Scope.current(job, env):
        return context  # The ports of an earlier call may be in use by now, so they must stay.
    endpoint = own_endpoint(job, env)
    own = WorkerNode(job.node_name or "localhost", context.workers, endpoint.address, endpoint.port)
    if job.num_nodes == 1:
        return context.replace(worker_nodes=[own])

    from .agreement import exchange  # A batch script does without these imports.

    return context.replace(
        worker_nodes=[WorkerNode(**node) for node in exchange(job, env, "peers", vars(own))]
    )


def _workers(job: Job, env: Mapping[str, str]) -> int:
    """Return how many workers a framework's launcher should start on this node."""
    if not job.launcher:
        return known_slots(job)[0]
    if job.local_world_size != 1:
        return 1
    # The only task on a node stands for the whole node.
    node = own_node(job)
    gpus = (node and node.gpus) or 0
    planned = env["PET_NPROC_PER_NODE"] if ownership.scope_of(env, "PET_NPROC_PER_NODE") else ""
    if planned.isdecimal() and (not gpus or job.launcher == "dist_run"):
        return int(planned)
    return choose_slots(Counts([gpus], "this task's GPUs")).values[0] or 1
