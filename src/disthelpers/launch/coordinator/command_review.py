"""Warns of a command that would run, and even succeed, but not as one job on all its GPUs."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from ...diagnosis.folding import fold
from ...errors import InputError, quoted
from ...rendezvous.command_line import Call, read_start
from ...rendezvous.framework_choice import misplaced_launcher
from ...rendezvous.frameworks import FRAMEWORKS, find_launcher
from ...system import ownership, settings
from ...system.log import warn
from .attempts import RunPlan
from .context import LaunchContext
from .layout import Layout

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...system.literals import FrameworkName


def review_command(
    context: LaunchContext, plan: RunPlan, layout: Layout, *, will_requeue: bool
) -> RunPlan:
    """Warn or raise. Return the plan, which says whether the agents should keep a look-out."""
    for text in (*_size_warnings(context, plan), *_gpu_warnings(context, plan, layout)):
        warn(text)
    if plan.mpirun:
        return plan
    found = find_launcher(plan.command.words, plan.command.directory)
    for text in (
        *_launcher_warnings(plan, layout, found),
        *_import_warnings(context, plan, layout, will_requeue),
    ):
        warn(text)
    is_unknown = found is None and not FRAMEWORKS[plan.framework].launchers
    return plan.replace(
        watches_for_launchers=is_unknown and sum(layout.slots) > 1 and not plan.service
    )


def _size_warnings(context: LaunchContext, plan: RunPlan) -> Iterator[str]:
    """Warn of variables that speak of several nodes, but are too few to join them."""
    is_undetected = context.job.scheduler == "local" and settings.SCHEDULER not in context.env
    if not is_undetected or FRAMEWORKS[plan.framework].launchers:  # That may join them itself.
        return
    for name in ("NNODES", "PET_NNODES"):
        if (value := ownership.users_value(context.env, name)) and value != "1":
            yield (
                f"{name} is {quoted(value)}, but this launch uses one machine; to join several, "
                "give --nnodes, --node-rank and --master-addr"
            )


def _gpu_warnings(context: LaunchContext, plan: RunPlan, layout: Layout) -> Iterator[str]:
    crowded = (
        (node.name, (ranks, node.gpus))
        for node, ranks in zip(layout.nodes, plan.counts(layout))
        if node.gpus and ranks > node.gpus
    )
    for (ranks, gpus), hosts in fold(crowded).items():
        yield (
            f"{hosts}: {ranks} ranks share {gpus} GPU(s), so LOCAL_RANK is no valid device index; "
            f"{context.scheduler.advice.fewer_ranks}"
        )


def _launcher_warnings(
    plan: RunPlan, layout: Layout, found: tuple[FrameworkName, Call] | None
) -> Iterator[str]:
    framework, has_several_nodes = FRAMEWORKS[plan.framework], len(layout.nodes) > 1
    if found is None:
        if framework.launcher_options and has_several_nodes:
            yield f"found no call of {plan.framework} to add options to; {_by_hand(plan.framework)}"
        return
    name, call = found
    if name != plan.framework:
        if text := misplaced_launcher(name, max(layout.slots), sum(layout.slots)):
            yield f"the command {'starts' if call.is_sure else 'may start'} {text}"
        return
    if not has_several_nodes:
        return
    has_config = call.has_option("config_file")
    if framework.lacks_its_rank(call):
        problem = f"{call.script or 'the command'} does not tell {name} which node it is on"
        may_get_it_anyway = has_config or any(word.startswith("$") for word in call.arguments)
        if call.is_sure and not may_get_it_anyway:
            raise InputError(f"{problem}, so each would train alone; {_by_hand(name)}")
        yield f"it seems that {problem}; {_by_hand(name)}"
    if call.has_option("standalone"):
        yield "with --standalone, torchrun trains a separate copy on each node"
    has_device = has_config or call.has_option("cpu") or any(node.gpus for node in layout.nodes)
    if name == "accelerate" and not has_device:
        yield "without GPUs, accelerate trains a separate copy on each node; give it --cpu"


def _by_hand(name: FrameworkName) -> str:
    return f"put the launcher on the command line, or give it {FRAMEWORKS[name].options_by_hand}"


def _import_warnings(
    context: LaunchContext, plan: RunPlan, layout: Layout, will_requeue: bool
) -> Iterator[str]:
    script = next((word for word in plan.command.words if word.endswith(".py")), "")
    path = os.path.join(plan.command.directory, script)
    text = read_start(path) if os.path.isfile(path) else ""
    imported = set(re.findall(r"^(?:import|from) +(\w+)", text, re.MULTILINE))
    if "mpi4py" in imported and sum(layout.slots) > 1:
        yield f"{script} imports mpi4py, but only dist_mpirun gives MPI its ranks"
    misses_lightning = (
        imported & {"lightning", "pytorch_lightning"} and plan.framework != "lightning"
    )
    if misses_lightning and (will_requeue or context.scheduler.announces_its_end()):
        yield f"{script} imports Lightning, which saves on a signal only under --for lightning"
