"""Settles the layout of a launch, with what only the nodes themselves may know."""

from __future__ import annotations

from collections import Counter

from ...job import Job
from ...job.model import another_node, with_nodes
from ...job.slots import Counts, choose_slots
from ...system.gpus import narrowest_mask
from ...system.log import warn
from ..lifecycle.coordinator import Lifecycle
from ..lifecycle.layout import Layout, Placement, plan_layout
from ..lifecycle.plan import Command
from ..protocol.messages import Counted, CountGpus, OutputOptions
from .context import LaunchContext
from .driver import Driver
from .spec import make_setting, make_spec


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
    if not scheduler.launcher and not scheduler.is_one_machine:
        if not may_assume and placement.nproc_per_node in (None, "gpu"):
            job = scheduler.without_assumptions(job)
        job, silent = with_counts(context, job, placement, command, seconds)
        return plan_layout(job, placement).replace(uncounted_hosts=tuple(silent))
    return plan_layout(job, placement)


def with_counts(
    context: LaunchContext, job: Job, placement: Placement, command: Command, seconds: float
) -> tuple[Job, list[str]]:
    """Return the job with the slots that the placement needs, and the hosts that have not answered.

    Asking may take that many seconds.
    """
    mask, has_others = narrowest_mask(context.env), another_node(job) is not None
    if (
        not context.scheduler.has_queue
        and has_others
        and mask
        and mask.name not in command.variables
    ):
        warn(f"{mask.name} applies to this host alone; for all, use --env {mask.name}=LIST")
    if placement.nproc_per_node not in (None, "gpu"):
        return job, []
    field = "gpus" if placement.nproc_per_node else "slots"
    layout = plan_layout(job, placement.replace(nproc_per_node=1))
    unknown = {node.name for node in job.nodes if getattr(node, field) is None}
    asked = [node for node in (*layout.nodes, *layout.spares) if node.name in unknown]
    if not asked:
        return job, []

    hosts = [node.name for node in asked]
    command = command.replace(grace=0)
    spec = make_spec(context, CountGpus(), command, asked, OutputOptions())
    setting = make_setting(context, command).replace(start_timeout=seconds)
    lifecycle = Lifecycle(setting, hosts, timeout=seconds, earlier_signal=context.stop_signal)
    with Driver(context, lifecycle, lambda: spec) as driver:
        driver.run()
    driver.raise_if_cancelled()
    gpus = {host: answer.gpus for host, answer in lifecycle.nodes.reports(Counted).items()}
    # The launch will most likely fail on the others too, and then says why. If not, they check it.
    usual = max(Counter(gpus.values()).items(), key=lambda item: item[1], default=(0, 0))[0]
    silent = [host for host in hosts if host not in gpus]
    nodes = []
    for node in job.nodes:
        if node.name in unknown:
            count = gpus.get(node.name, usual)
            slots = node.slots or choose_slots(Counts([count], "")).values[0]
            node = node.replace(slots=slots, gpus=count)
        nodes.append(node)
    source = "the nodes themselves"
    return with_nodes(job, nodes, names=job.sources["nodes"], slots=source, gpus=source), silent
