"""Tells compute adapters from storage and management adapters.

Sysfs does not say what an adapter is cabled to. So each rule leaves ports out only where those that
remain are no worse a fabric, and where nothing tells them apart, all stay for NCCL to choose from.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

from ..system.machine import Gid, Machine, Port
from ..system.record import Record

_IPV4_PREFIX = "0000:0000:0000:0000:0000:ffff:"
_BLUEFIELDS = ("MT41682", "MT41686", "MT41692", "MT41695")
_NVSWITCH_FUNCTIONS = 4  # An adapter for cables has at most two.
_LEAST_RAILS = 4  # Nobody buys this many Ethernet adapters for storage alone.

Ports = Sequence[Port]


class Selection(Record):
    link_layer: str | None
    chosen: tuple[Port, ...]
    left_out: dict[Port, str]  # With the reason.
    faults: tuple[str, ...]
    is_certain: bool  # The chosen ports are those on the GPUs' PCIe switches.

    @property
    def needs_a_list(self) -> bool:
        """Whether NCCL must be given a list. It takes every active port by itself."""
        usable = (port for port in self.left_out if port.link_layer != "Unknown")
        return bool(self.chosen) and any(port.is_active for port in usable)


def select_ports(machine: Machine, link_layer: str | None = None) -> Selection:
    """Choose the compute ports of that link layer, or of the one that is likelier to be meant."""
    left_out: dict[Port, str] = {}
    ports: Ports = machine.ports

    def leave_out(unwanted: Ports, reason: str) -> None:
        nonlocal ports
        left_out.update(dict.fromkeys(unwanted, reason))
        ports = [port for port in ports if port not in left_out]

    unknown = [port for port in ports if port.link_layer == "Unknown"]
    leave_out(unknown, "NCCL cannot use its link layer")
    leave_out(_nvswitch_managers(ports), "it manages the NVSwitches")
    if link_layer:
        others = [port for port in ports if port.link_layer != link_layer]
        leave_out(others, f"{link_layer} was asked for")
    installed = ports
    leave_out([port for port in ports if not port.is_active], "not active")

    for find, reason in _OTHER_ROLES.items():
        unwanted = find(ports, machine)
        rest = [port for port in ports if port not in unwanted]
        if rest and _bandwidth(rest) >= _bandwidth(unwanted):
            leave_out(unwanted, reason)

    if link_layer is None and installed:
        link_layer = _compute_layer(ports or installed)
        others = [port for port in ports if port.link_layer != link_layer]
        leave_out(others, f"NCCL cannot mix it with {link_layer}, the likelier compute fabric")
    rate = _usual_rate(ports)
    slow = [port for port in ports if port.rate and port.rate <= rate / 2]
    leave_out(slow, f"much slower than the others' {rate:g} Gb/s")

    of_layer = [port for port in installed if port.link_layer == link_layer]
    is_certain = bool(ports) and all(_is_near(port, machine) for port in ports)
    faults = _faults(of_layer, ports, slow, machine, is_certain=is_certain)
    return Selection(link_layer, tuple(ports), left_out, tuple(faults), is_certain)


def _nvswitch_managers(ports: Ports) -> Ports:
    """Return the functions of the ConnectX chip on HGX B200 and B300 boards. No cable leaves it."""
    functions = [
        port
        for port in ports
        if port.pci and port.link_layer == "InfiniBand" and not port.is_virtual and port.number == 1
    ]
    per_chip = Counter(_chip(port) for port in functions)
    return [
        port
        for port in functions
        if per_chip[_chip(port)] == _NVSWITCH_FUNCTIONS and (port.rate or 0) <= 100
    ]


def _chip(port: Port) -> str:
    return port.pci[-1].partition(".")[0]


def _front_end(ports: Ports, machine: Machine) -> Ports:
    """Return the ports with the default route, unless they are needed to make up a set of rails."""
    routed = {address.interface for address in machine.addresses if address.has_default_route}

    def is_a_rail(port: Port) -> bool:
        kind = port.link_layer, port.rate, port.model, _is_near(port, machine)
        alike = sum(
            kind == (it.link_layer, it.rate, it.model, _is_near(it, machine)) for it in ports
        )
        return alike > 1 and _is_full_set(alike, machine)

    return [port for port in ports if routed.intersection(port.interfaces) and not is_a_rail(port)]


def _dpus(ports: Ports, machine: Machine) -> Ports:
    """Return the BlueField ports, except those that serve a GPU as its adapter."""
    return [port for port in ports if port.model in _BLUEFIELDS and not _is_near(port, machine)]


def _far_from_gpus(ports: Ports, machine: Machine) -> Ports:
    """Return the ports on no GPU's PCIe switch, if every GPU has an adapter on its own."""
    bridges = {bridge for port in machine.ports for bridge in port.pci[:-1]}
    if not all(bridges.intersection(gpu[:-1]) for gpu in machine.gpus):
        return []
    near = [port for port in ports if _is_near(port, machine)]
    far = [port for port in ports if port not in near]
    # A few Ethernet ports may just happen to share a slot's switch with the GPUs.
    if len(near) < _LEAST_RAILS and not any(port.link_layer == "InfiniBand" for port in near):
        return [port for port in far if port.link_layer != "InfiniBand"]
    return far


# The ports that serve other ends than computing, in the order in which they are left out.
_OTHER_ROLES: dict[Callable[[Ports, Machine], Ports], str] = {
    _front_end: "it carries the default route",
    _dpus: "a BlueField DPU on no GPU's PCIe switch",
    _far_from_gpus: "on no GPU's PCIe switch",
}


def _compute_layer(ports: Ports) -> str:
    """Return InfiniBand, unless RoCE clearly wins.

    An active InfiniBand port proves that there is an RDMA fabric. An Ethernet port does not.
    """
    infiniband = [port for port in ports if port.link_layer == "InfiniBand"]
    if not infiniband:
        return "Ethernet"
    roce = [
        port for port in ports if port not in infiniband and (roce_v2_gid(port) or not port.gids)
    ]
    roce_rate, infiniband_rate = _usual_rate(roce), _usual_rate(infiniband)
    has_rails = roce_rate >= infiniband_rate and len(roce) >= max(_LEAST_RAILS, 2 * len(infiniband))
    is_faster = roce_rate > 2 * infiniband_rate and _bandwidth(roce) >= _bandwidth(infiniband)
    return "Ethernet" if has_rails or is_faster else "InfiniBand"


def _faults(
    installed: Ports, chosen: Ports, slow: Ports, machine: Machine, *, is_certain: bool
) -> list[str]:
    """Describe the compute ports that are down or slow.

    Healthy nodes have uncabled and slower ports too. So one counts only if it is like the chosen
    ones, and those are fewer than a full set.
    """
    candidates = [port for port in installed if not port.is_virtual]
    if not chosen:
        wanted = (it for it in candidates if it.link_layer == "InfiniBand" or _is_near(it, machine))
        return [f"{port} is {port.state}" for port in wanted]
    rate, models = _usual_rate(chosen), {port.model for port in chosen}
    healthy = [port for port in chosen if (port.rate or rate) >= rate]
    if _is_full_set(len(healthy), machine):
        return []
    alike = [
        port
        for port in candidates
        if port.model in models
        and port not in healthy
        and (not is_certain or _is_near(port, machine))
    ]
    down = [port for port in alike if not port.is_active]
    faults = [f"{port} is {port.state}" for port in down]
    for port in [] if _is_full_set(len(healthy) + len(down), machine) else alike:
        if port in chosen or port in slow:
            consequence = ": left out" if port in slow else ""
            faults.append(f"{port} runs at {port.rate:g} Gb/s, not {rate:g}{consequence}")
    return faults


def _is_full_set(count: int, machine: Machine) -> bool:
    """Say whether a node would be built with this many compute ports: they share out evenly."""
    gpus = len(machine.gpus)
    if not gpus:
        return count & (count - 1) == 0  # A power of two.
    return gpus % count == 0 or count % gpus == 0


def _is_near(port: Port, machine: Machine) -> bool:
    """Say whether the port shares a PCIe switch with a GPU. Virtual machines hide the switches."""
    return any(bridge in gpu[:-1] for gpu in machine.gpus for bridge in port.pci[:-1])


def _bandwidth(ports: Ports) -> float:
    return sum(port.rate or 1 for port in ports)


def _usual_rate(ports: Ports) -> float:
    """Return the rate at which these ports have the most bandwidth between them."""
    counts = Counter(port.rate or 0 for port in ports)
    return max(counts, key=lambda rate: (rate * counts[rate], rate), default=0)


def roce_v2_gid(port: Port) -> Gid | None:
    """Return the port's first routable RoCE v2 address, IPv4 if it has one."""
    usable = [gid for gid in port.gids if gid.is_v2 and not gid.address.startswith("fe80:")]
    return min(usable, key=lambda gid: (not is_ipv4(gid), gid.slot), default=None)


def is_ipv4(gid: Gid) -> bool:
    return gid.address.startswith(_IPV4_PREFIX)
