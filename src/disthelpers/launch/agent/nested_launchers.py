"""Notices a framework's launcher that the ranks start where their command did not show one."""

from __future__ import annotations

from ...errors import InputError
from ...rendezvous.framework_choice import misplaced_launcher
from ...rendezvous.frameworks import FRAMEWORKS, find_launcher
from ...system import procfs
from ...system.gpus import VISIBILITY_MASKS
from ...system.log import warn
from ...system.processes import own_descendants
from ..protocol.messages import StartFailed
from .agent import Agent
from .node import NodeContext


def warn_of_nested_launcher(agent: Agent, node: NodeContext) -> bool:
    """Look at this node's processes once, and say whether there is no need to look again.

    The attempt fails if the launchers are seen to waste GPUs, or to train separate copies.
    """
    masks_by_rank, name = {}, None
    for pid in own_descendants():
        found = find_launcher(procfs.command_line(pid)[:-1], directory=None)
        if found and found[1].is_sure:
            env, name = procfs.initial_environment(pid), found[0]
            masks_by_rank[env.get("RANK")] = tuple(map(env.get, VISIBILITY_MASKS))
    ranks = node.job.local_world_size or 1
    if name is None or len(masks_by_rank) < min(ranks, 2):  # One rank may have a job of its own.
        return False
    if not (text := misplaced_launcher(name, ranks, node.job.world_size or 1)):
        return True
    share_a_gpu = (node.own.gpus or 0) > 1 and len(set(masks_by_rank.values())) < len(masks_by_rank)
    if share_a_gpu or FRAMEWORKS[name].launcher_options:
        agent.status = InputError.exit_status
        agent.send(StartFailed(f"the command has started {text}", agent.status, False))
    else:
        warn(f"{node.job.node_name}: the command has started {text}")
    return True
