"""The ranks of a launch agree on the head's address, a free port and the order of the nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat

from ..errors import DistHelpersError
from ..job import Job
from ..job.addresses import address_to_publish
from ..job.schedulers import find_scheduler
from ..ports import adopt_port, get_unused_port
from ..system import network, settings, timing
from ..system.record import Record
from .head import Proposal
from .locate import search_for_head
from .meeting import RankReport, host_meeting, join_meeting
from .wire import Message

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Agreement(Record):
    """Rank 0's answer to one rank."""

    head: str
    address: str
    port: int
    num_nodes: int
    node_rank: int
    local_size: int  # The ranks on its node.


def agree(
    job: Job, env: Mapping[str, str], topic: str, users_address: str | None, earlier: Proposal
) -> Agreement:
    """Wait for all ranks and return rank 0's answer. All must call this with the same topic."""
    here = job.node_name or ""

    def decide(attendees: Sequence[RankReport]) -> list[Message]:
        nodes = Counter(attendee.node for attendee in attendees)
        node_ranks = {node: index for index, node in enumerate(nodes)}
        proposal = earlier if earlier.head == here else Proposal()
        address = users_address or proposal.address or _proven_address(job, env, attendees)
        port = proposal.port if proposal.port and adopt_port(proposal.port) else get_unused_port()
        return [
            vars(Agreement(here, address, port, len(nodes), node_ranks[it.node], nodes[it.node]))
            for it in attendees
        ]

    answer = _meet(job, env, topic, RankReport(here), decide, users_address, earlier)
    return Agreement(*(answer[field] for field in Agreement._fields))


def exchange(job: Job, env: Mapping[str, str], topic: str, note: object) -> list[Any]:
    """Once the ranks have agreed, return the notes of all, in the order of their ranks."""

    def decide(attendees: Sequence[RankReport]) -> list[Message]:
        return [{"notes": [attendee.note for attendee in attendees]}] * len(attendees)

    own = RankReport(job.node_name or "", note=note)
    return list(_meet(job, env, topic, own, decide, env["MASTER_ADDR"], Proposal())["notes"])


def _meet(
    job: Job,
    env: Mapping[str, str],
    topic: str,
    own: RankReport,
    decide: Callable[[Sequence[RankReport]], Sequence[Message]],
    known_address: str | None,
    earlier: Proposal,
) -> Message:
    """Host the meeting as rank 0, or join it, and return this rank's answer."""
    size = job.world_size or 1
    is_one_node = size == job.local_world_size
    hosts = [node.name for node in job.nodes] or find_scheduler(env).hosts()[0]
    if not is_one_node and not hosts and not known_address:
        raise DistHelpersError(
            f"MASTER_ADDR is not set, and {job.launcher} does not tell its ranks where rank 0 "
            "runs; set it to that host's address and pass it on (mpirun -x or -genv)"
        )
    key = f"{topic} {job.job_id} {job.launcher} {job.launch_id} {size}"
    timeout = settings.timeout(env, timing.ARRIVAL)
    if size == 1:
        return decide([own])[0]
    if job.rank == 0:
        return host_meeting(key, own, size, decide, local_only=is_one_node, timeout=timeout)
    likely = job.primary or (earlier.head if earlier.head in hosts else None)
    hint = known_address or (earlier.address if earlier.head == likely else None)
    search = search_for_head(env, hint=hint, likely=likely, hosts=hosts)
    addresses = repeat([network.LOOPBACK]) if is_one_node else search
    return join_meeting(key, own, job.rank or 0, size, addresses, timeout=timeout)


def _proven_address(job: Job, env: Mapping[str, str], attendees: Sequence[RankReport]) -> str:
    """Return our own choice, unless the other nodes have all reached us at another address."""
    remote = [attendee for attendee in attendees if attendee.node != attendees[0].node]
    if not remote:
        return address_to_publish(job.replace(nodes=(), num_nodes=1), env).ip
    own_choice = address_to_publish(job, env, remote[0].node).ip
    addresses = (attendee.reached for attendee in remote)
    reached = Counter(address for address in addresses if address and network.is_routable(address))
    if env.get(settings.INTERFACE) or not reached or own_choice in reached:
        return own_choice
    return reached.most_common(1)[0][0]
