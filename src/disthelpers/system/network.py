"""This host's network interfaces and its resolver."""

from __future__ import annotations

from collections.abc import Sequence

import netifaces

from .record import Record

LOOPBACK = "127.0.0.1"

# The networks of containers, virtual machines and management controllers. They are chosen last,
# but not banned: some sites run on a bridge.
_HOST_ONLY_PREFIXES = (
    "docker",
    "br-",
    "podman",
    "cni",
    "virbr",
    "lxcbr",
    "lxdbr",
    "veth",
    "flannel",
    "cali",
    "kube-",
    "nodelocaldns",
    "vboxnet",
    "vmnet",
    "usb",
    "idrac",
)


class Address(Record):
    ip: str
    netmask: str
    interface: str
    is_up: bool = True
    has_default_route: bool = False


def local_addresses() -> list[Address]:
    """Return every IPv4 and IPv6 address of this host."""
    routes = netifaces.gateways().get("default")
    defaults = {route[1] for route in routes.values()} if isinstance(routes, dict) else set()
    found = []
    for interface in netifaces.interfaces():
        try:
            by_family = netifaces.ifaddresses(interface)
        except ValueError:  # A container's interface vanished meanwhile.
            continue
        is_up = _is_up(interface)
        for entry in (
            *by_family.get(netifaces.AF_INET, ()),
            *by_family.get(netifaces.AF_INET6, ()),
        ):
            ip = entry["addr"].partition("%")[0]
            netmask = entry.get("netmask", "").partition("/")[0]
            found.append(Address(ip, netmask, interface, is_up, interface in defaults))
    return found


def resolve(name: str) -> list[str]:
    """Return the addresses of a name in the resolver's order, or none."""
    import socket  # Slow to import.

    try:  # As bytes, the name skips the slow import of the IDNA codec.
        answers = socket.getaddrinfo(name.encode("ascii"), None, type=socket.SOCK_STREAM)
    except (OSError, ValueError):
        return []
    return list(dict.fromkeys(str(answer[4][0]).partition("%")[0] for answer in answers))


def routable_addresses(name: str | None) -> list[str]:
    """Return those addresses of a name that another host could use."""
    return [ip for ip in resolve(name) if is_routable(ip)] if name else []


def family_of(ip: str) -> int:
    return netifaces.AF_INET6 if ":" in ip else netifaces.AF_INET


def is_loopback(ip: str) -> bool:
    return ip.removeprefix("::ffff:").startswith("127.") or ip in ("::1", "0.0.0.0", "::")


def is_routable(ip: str) -> bool:
    """Say whether the address is neither loopback nor link-local."""
    return not is_loopback(ip) and not ip.startswith(("169.254.", "fe80:"))


def is_host_only(address: Address) -> bool:
    """Say whether the interface's name suggests that it leads to no other node."""
    return address.interface.startswith(_HOST_ONLY_PREFIXES) and not address.has_default_route


def is_on_subnet(address: Address, peer: str) -> bool:
    """Say whether the peer's address lies in this address's subnet."""
    import socket  # Slow to import.

    try:
        own, mask, other = (
            int.from_bytes(socket.inet_pton(family_of(address.ip), text), "big")
            for text in (address.ip, address.netmask, peer)
        )
    except OSError:  # The peer is of the other family.
        return False
    return own & mask == other & mask


def down_interfaces(addresses: Sequence[Address]) -> list[str]:
    """Return the interfaces that are down, and that might have led to other nodes."""
    down = (address for address in addresses if not address.is_up and not is_host_only(address))
    return list(dict.fromkeys(address.interface for address in down))


def _is_up(interface: str) -> bool:
    try:
        with open(f"/sys/class/net/{interface.partition(':')[0]}/operstate", "rb") as file:
            return not file.read().endswith(b"down\n")
    except OSError:
        return True
