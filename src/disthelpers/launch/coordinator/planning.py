"""Settles the layout of a launch, with what only the nodes themselves may know."""

from __future__ import annotations

from ..options import Command
from .context import LaunchContext
from .layout import Layout, Placement, plan_layout


def find_layout(
    context: LaunchContext,
    placement: Placement,
    command: Command,
    seconds: float,
    *,
    may_assume: bool = False,
) -> Layout:
    """Return the nodes and their ranks. Asking the nodes may take that many seconds.

    If we ``may_assume`` that they are like this one, as in a dry run, they are not asked.
    """
    job, scheduler = context.job, context.scheduler
    if scheduler.is_on_every_node:  # Each node has said how many ranks it takes.
        return Layout(job.nodes)
    if placement.nodes is None and (requested := scheduler.requested_nodes(job)):
        job = job.replace(nodes=tuple(requested))
    if not scheduler.launcher and scheduler.name != "local":
        from .counting import with_counts  # Slow to import.

        if not may_assume and placement.nproc_per_node in (None, "gpu"):
            job = scheduler.without_assumptions(job)
        job, silent = with_counts(context, job, placement, command, seconds)
        return plan_layout(job, placement).replace(uncounted_hosts=tuple(silent))
    return plan_layout(job, placement)
