"""The coordinator's part in a launch with a service."""

from __future__ import annotations

from ...errors import InputError
from ...ports import likely_ports
from ...system import settings
from ..lifecycle.layout import Layout
from ..lifecycle.plan import Command
from ..protocol.messages import Service
from ..protocol.services import SERVICES, is_open
from .context import LaunchContext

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


def for_attempt(service: Service, layout: Layout) -> Service:
    """Return the service with new ports and a new secret."""
    return service.replace(
        other_nodes=layout.all_hosts[:2],
        ports=likely_ports(_PROPOSED_PORTS),
        secret=SERVICES[service.name].make_secret() if service.name and layout.nodes else "",
    )
