"""What `dist_run` and `dist_doctor` share in joining their calls on every node."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Sequence

from ...errors import InputError
from ...job.model import with_all_nodes, with_nodes
from ...rendezvous.head import Endpoint
from ...system.record import Record
from ..coordinator.context import LaunchContext
from ..lifecycle.layout import Placement, plan_layout
from ..protocol.messages import PeerFacts

_PORT_OFFSET = 1000


class Joining(Record):
    head: Endpoint  # Where the head waits for the others.
    own: PeerFacts


def plan_joining(
    context: LaunchContext, placement: Placement, work: str, command: Sequence[str] = ()
) -> Joining:
    """Return how this node joins the others. All must name the same kind of ``work``."""
    if placement.nodes is not None or placement.spare:
        raise InputError("`nodes` and `spare` cannot be used where each node runs the command")
    job = with_all_nodes(context.job)
    gpus, source = context.scheduler.own_gpus()
    own = job.nodes[job.node_rank or 0].replace(gpus=gpus)
    alone = with_nodes(job, [own], names=source, slots=source, gpus=source)
    (node,) = plan_layout(alone, placement).nodes
    line, (address, port) = "\0".join(command), context.scheduler.given_head()
    if re.search(rf"(?<![\d.]){port}(?![\d.])", line):  # As in `torchrun --master-port PORT`.
        port += _PORT_OFFSET if port + _PORT_OFFSET < 2**16 else -_PORT_OFFSET
    identity, checksum = os.urandom(8).hex(), zlib.crc32(os.fsencode(line))
    facts = PeerFacts(identity, own.name, len(job.nodes), node.slots or 1, gpus, work, checksum)
    return Joining(Endpoint(address, port), facts)
