"""The addresses of the job's nodes, and the choice among this host's own.

Nothing is sent, and the scheduler's programs are not called.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from ..errors import DistHelpersError, quoted
from ..system import network
from ..system.network import Address
from ..system.settings import INTERFACE
from .model import Job, another_node
from .schedulers import find_scheduler, scheduler_named


def node_addresses(name: str, env: Mapping[str, str]) -> list[str]:
    """Return a node's addresses: from the resolver, or else from the scheduler's configuration."""
    if addresses := network.routable_addresses(name):
        return addresses
    return network.routable_addresses(find_scheduler(env).configured_address(name))


def address_in_job(
    job: Job, env: Mapping[str, str], candidates: Sequence[Address]
) -> Address | None:
    """Return the one of this host's addresses that leads to the head and the other nodes."""
    head = network.routable_addresses(env.get("MASTER_ADDR"))
    return _address_toward(another_node(job), env, candidates, head)


def address_to_publish(job: Job, env: Mapping[str, str], other_node: str | None = None) -> Address:
    """Return the address at which other nodes should call this host.

    ``other_node`` names one of them, for a job whose ``nodes`` do not.
    """
    loopback = Address(network.LOOPBACK, "", "lo")
    other_node = other_node or another_node(job)
    kind = scheduler_named(job.scheduler)
    if kind.is_one_machine and job.num_nodes == 1 and not env.get(INTERFACE):
        return loopback
    head: list[str] = []
    if kind.is_on_every_node:  # All nodes have reached the head at this address.
        given, _ = find_scheduler(env).given_head()
        if given == "localhost" or network.is_loopback(given):
            return loopback
        head = network.routable_addresses(given)
    address = _address_toward(other_node, env, network.local_addresses(), head)
    if other_node and (address is None or network.is_loopback(address.ip)):
        setting = f" on {INTERFACE}={env[INTERFACE]!r}" if address else ""
        raise DistHelpersError(
            f"{os.uname().nodename} has no address{setting} that {other_node} could reach, only "
            "loopback or link-local ones; in a container, use the host's network"
        )
    return address or loopback


def _address_toward(
    other_node: str | None,
    env: Mapping[str, str],
    candidates: Sequence[Address],
    head: Sequence[str] = (),
) -> Address | None:
    return choose_address(
        candidates,
        named=[*head, *network.resolve(os.uname().nodename)],
        other_addresses=head or (node_addresses(other_node, env) if other_node else []),
        wanted=env.get(INTERFACE, ""),
    )


def choose_address(
    addresses: Sequence[Address],
    *,
    named: Sequence[str],
    other_addresses: Sequence[str],
    wanted: str = "",
) -> Address | None:
    """Return the address that other nodes are likeliest to reach, if there is any.

    ``named`` is what this host's own name resolves to, ``other_addresses`` are other nodes', and
        ``wanted`` is the value of ``DISTHELPERS_INTERFACE``.
    """
    usable = [address for address in addresses if address.is_up and network.is_routable(address.ip)]
    if wanted:
        usable = _on_wanted_interface(addresses, usable, wanted)
    # Another node's name may also resolve to an address that every node has, such as docker0's.
    others = set(other_addresses) - {address.ip for address in addresses}
    others_lack_ipv4 = bool(others) and all(":" in ip for ip in others)

    def preference(address: Address) -> tuple[int, ...]:
        return (
            any(network.is_on_subnet(address, ip) for ip in others),
            not network.is_host_only(address),
            ":" not in address.ip or others_lack_ipv4,
            len(named) - named.index(address.ip) if address.ip in named else 0,
            address.has_default_route,
        )

    return max(usable, key=preference, default=None)


def _on_wanted_interface(
    addresses: Sequence[Address], usable: Sequence[Address], wanted: str
) -> list[Address]:
    """Return the addresses of the first wanted interface that has any. Loopback may be named."""
    loopback = [address for address in addresses if network.is_loopback(address.ip)]
    for name in wanted.replace(",", " ").split():
        for candidates in (usable, loopback):
            if found := [address for address in candidates if address.interface == name]:
                return found
    choices = ", ".join(dict.fromkeys(address.interface for address in usable)) or "none"
    raise DistHelpersError(
        f"{INTERFACE}={quoted(wanted)} names no interface that is up and has an address "
        f"on {os.uname().nodename}; it has: {choices}"
    )
