"""The coordinator's part in a launch with a service."""

from __future__ import annotations

from collections.abc import Callable

from ...errors import InputError
from ...hostlists import expand_hostlist
from ...ports import likely_ports
from ...system import settings
from ..diagnosis.evidence import Failure, Verdict
from ..lifecycle.layout import Layout
from ..protocol.messages import Service, ServiceOffer, ServiceReady, StartService
from ..protocol.services import SERVICES, is_open
from .agent_group import AgentGroup
from .context import LaunchContext
from .options import Command
from .spec import describe_nodes

_PROPOSED_PORTS = 12


def place_service(service: Service, layout: Layout, count: int | None) -> Layout:
    """Return the layout with the service on its last ``count`` nodes, or beside rank 0."""
    nodes = layout.nodes
    if service.name:  # It takes all nodes, and the command runs once.
        return layout.replace(nodes=(nodes[0].replace(slots=1),), service_nodes=nodes)
    if count is None:
        return layout.replace(service_nodes=nodes[:1])
    if count >= len(nodes):
        raise InputError(
            f"`service_nodes` is {count}, which leaves none of {len(nodes)} node(s) for ranks"
        )
    return layout.replace(nodes=nodes[:-count], service_nodes=nodes[-count:])


def check_secret(context: LaunchContext, service: Service, command: Command) -> None:
    """Refuse a cluster whose token or key would go to whoever calls the head's port."""
    is_exposed = context.scheduler.is_on_every_node and not context.secret
    env = {**context.env, **command.variables}
    if is_exposed and service.name and not is_open(service.name, env, command.container):
        raise InputError(
            f"whoever reaches the head could join {service.name} and run code as you; "
            f"export {settings.SECRET} with the same random value on every node"
        )


def for_attempt(context: LaunchContext, service: Service, layout: Layout) -> Service:
    """Return the service with its nodes, and with new ports and a new secret."""
    return service.replace(
        **describe_nodes(context, layout.service_nodes),
        peers=layout.all_hosts[:2],
        ports=likely_ports(_PROPOSED_PORTS),
        secret=SERVICES[service.name].make_secret() if service.name and layout.nodes else "",
    )


def start_service(
    agents: AgentGroup, service: Service, seconds: float, is_over: Callable[[], object]
) -> Verdict | None:
    """Start the service on a port that all its nodes have free, and wait until it is ready.

    The nodes get that many seconds to offer their ports. The agent sets the limit for the rest.
    """
    hosts = expand_hostlist(service.hosts)
    offers = agents.gather(ServiceOffer, seconds, hosts=hosts)
    if is_over():
        return None
    free = [port for port in service.ports if all(port in offers[host].ports for host in hosts)]
    if not free:
        reason = f"{service.hosts} had none of {len(service.ports)} ports free for {service.title}"
        return Verdict("not-started", Failure(reason, 1))
    names = [offers[host].name for host in hosts]
    agents.broadcast(StartService(offers[hosts[0]].address, free[0], names))
    agents.wait_until(lambda: agents.reports(ServiceReady) or is_over())
    if not is_over():
        agents.broadcast(ServiceReady())
    return None
