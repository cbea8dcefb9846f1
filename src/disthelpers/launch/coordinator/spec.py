"""Makes the `LaunchSpec`, with all that the coordinator settles for every node."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

from ...hostlists import compress_hostlist
from ...job import Node
from ...job.schedulers import Scheduler
from ...job.variables import compress_counts
from ...system import settings
from ...system.arguments import check_words
from ...system.ownership import Changes
from ...system.processes import DEFAULT_GRACE
from ..protocol.messages import InputOptions, LaunchSpec, OutputOptions, Task
from .context import LaunchContext
from .options import Command

_CONTAINER_REMOVAL_SECONDS, _KILLING_SECONDS = 5, 1


def make_spec(
    context: LaunchContext,
    task: Task,
    command: Command,
    nodes: Sequence[Node],
    output: OutputOptions,
    stdin: InputOptions | None = None,
) -> LaunchSpec:
    clean_up = _clean_up_seconds(command, context.scheduler)
    grace, grace_after_cancel = _grace(command, context.scheduler.kill_wait(), clean_up)
    is_interactive = stdin is not None and not stdin.is_default
    return LaunchSpec(
        id=os.urandom(8).hex(),
        job_id=context.job.job_id,
        task=task,
        command=command.words,
        directory=command.directory,
        **describe_nodes(context, nodes),
        default_variables={
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            **context.transport.variables_to_fill_in(),
        },
        carried_variables=context.transport.variables_to_override(),
        variables={**command.variables, "PWD": command.directory},
        container=command.container and command.container.replace(has_stdin=is_interactive),
        output=output,
        grace=grace,
        grace_after_cancel=grace_after_cancel,
        is_grace_given=command.grace is not None,
        must_clean_up=clean_up > 0,
        stdin=stdin,
        binding=command.binding,
    )


def describe_nodes(context: LaunchContext, nodes: Sequence[Node]) -> dict[str, Any]:
    """Return the values of `NODE_FIELDS`."""
    cpus = context.scheduler.cpus_by_host()
    return {
        "hosts": compress_hostlist(node.name for node in nodes),
        "slots": compress_counts(node.slots for node in nodes),
        "gpus": compress_counts(node.gpus or 0 for node in nodes),
        "cpus": compress_counts(cpus.get(node.name, 0) for node in nodes),
        "first_hosts": [node.name for node in nodes[:2]],
    }


def fabric_variables(
    context: LaunchContext,
    fabric: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None,
) -> Changes:
    """Name the presets, for each node to apply. Site files are read here: nodes may lack them."""
    if fabric is None and (loaded := context.env.get(settings.LOADED_FABRIC)):
        return {settings.LOADED_FABRIC: loaded}
    if fabric is None and not context.env.get(settings.FABRIC):
        return {settings.LOADED_FABRIC: "auto"}

    from ...fabric.load import site_changes  # Slow to import.

    presets = [fabric] if isinstance(fabric, (str, os.PathLike)) else fabric
    words = [] if presets is None else check_words("fabric", presets)
    return site_changes(words, context.job, context.env)


def _clean_up_seconds(command: Command, scheduler: Scheduler) -> float:
    """Return how long an agent needs to end what the scheduler would leave behind."""
    if command.container:
        return _CONTAINER_REMOVAL_SECONDS
    return 0 if scheduler.kills_descendants() else _KILLING_SECONDS


def _grace(command: Command, kill_wait: float | None, clean_up: float) -> tuple[float, float]:
    """Return the seconds from SIGTERM to SIGKILL: as a rule, and after a cancel.

    A cancelled job keeps all the time that the scheduler allows, except for the ``clean_up``.
    """
    if command.grace is not None:
        return command.grace, command.grace
    if not kill_wait or not clean_up:
        return DEFAULT_GRACE, max(DEFAULT_GRACE, kill_wait or 0)
    before_clean_up = max(kill_wait - clean_up, kill_wait / 3)
    return min(DEFAULT_GRACE, before_clean_up), before_clean_up
