"""What `dist_run` and `dist_doctor` share in joining their calls on every node."""

from __future__ import annotations

import os

from ...errors import InputError
from ...job.model import with_all_nodes, with_nodes
from ..coordinator.context import LaunchContext
from ..coordinator.layout import Placement, plan_layout
from ..protocol import PeerFacts


def own_facts(context: LaunchContext, placement: Placement, work: str) -> PeerFacts:
    """Describe this node to the head. All nodes must name the same kind of ``work``."""
    if placement.nodes is not None or placement.spare:
        raise InputError("`nodes` and `spare` cannot be used where each node runs the command")
    job = with_all_nodes(context.job)
    gpus, source = context.scheduler.own_gpus()
    own = job.nodes[job.node_rank or 0].replace(gpus=gpus)
    alone = with_nodes(job, [own], names=source, slots=source, gpus=source)
    (node,) = plan_layout(alone, placement).nodes
    return PeerFacts(os.urandom(8).hex(), own.name, len(job.nodes), node.slots or 1, own.gpus, work)
