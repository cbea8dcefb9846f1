"""Everything about a node's hardware that the fabric depends on."""

from __future__ import annotations

import os
import re

from ..errors import InputError
from .arguments import check_text
from .gpus import installed_gpus
from .network import Address, local_addresses
from .record import Record
from .sysfs import link_name, listing, pci_path, read

_SAFE_NAME = r"\w[\w.-]{0,62}"  # Anything else would break a list of names.


class Machine(Record):
    root: str  # Empty for the machine that we run on.
    product: str
    gpu_vendor: str | None
    gpus: tuple[tuple[str, ...], ...]  # PCI paths.
    ports: tuple[Port, ...]
    efa: tuple[str, ...]
    slingshot: tuple[SlingshotNic, ...]
    without_device_file: tuple[str, ...]
    addresses: tuple[Address, ...]
    slingshot_interfaces: tuple[str, ...]


def read_machine(sysroot: str | os.PathLike[str] | None = None) -> Machine:
    """Read this machine, or a copy of another's ``sys``, ``proc``, ``dev`` and ``etc``."""
    root = check_sysroot(sysroot)
    net = f"{root}/sys/class/net"
    product = read(f"{root}/sys/devices/virtual/dmi/id/product_name")
    gpu_vendor, gpus = installed_gpus(root)
    ports, efa = read_rdma(root)
    return Machine(
        root=root,
        product=product if product.isprintable() else "",
        gpu_vendor=gpu_vendor,
        gpus=gpus,
        ports=ports,
        efa=efa,
        slingshot=read_slingshot(root),
        without_device_file=missing_device_files(root),
        addresses=_copied_addresses(root) if root else tuple(local_addresses()),
        slingshot_interfaces=tuple(
            name for name in listing(net) if os.path.exists(f"{net}/{name}/device/cxi")
        ),
    )


def check_sysroot(sysroot: str | os.PathLike[str] | None) -> str:
    """Return what to put before ``/sys``: the copy's absolute path, or nothing for this machine."""
    if sysroot is None:
        return ""
    if not os.path.isdir(path := check_text("sysroot", sysroot)):
        raise InputError(f"the sysroot {path!r} is not a directory")
    return os.path.abspath(path).rstrip("/")


def _copied_addresses(root: str) -> tuple[Address, ...]:
    """Make up the addresses of a copied tree, whose files do not hold them.

    An interface counts as having one if it has a route, or if the routes were not copied.
    """
    routes = re.findall(r"^(\S+)\s+([0-9A-F]{8})\s", read(f"{root}/proc/net/route"), re.MULTILINE)
    found = []
    for name in listing(f"{root}/sys/class/net"):
        networks = [bytes.fromhex(network)[::-1] for owner, network in routes if owner == name]
        is_up = not read(f"{root}/sys/class/net/{name}/operstate").endswith("down")
        if name == "lo":
            found.append(Address("127.0.0.1", "", name))
        elif (networks or not routes) and re.fullmatch(r"\w[\w.-]{0,14}", name, re.ASCII):
            ip = next((".".join(map(str, network)) for network in networks if any(network)), "")
            found.append(Address(ip, "", name, is_up, bytes(4) in networks))
    return tuple(found)


class Gid(Record):
    """An entry of a RoCE port's address table."""

    slot: int
    address: str
    is_v2: bool


class Port(Record):
    adapter: str
    number: int
    state: str  # "ACTIVE", "DOWN", "INIT", ... or "unknown".
    link_layer: str  # "InfiniBand", "Ethernet" or "Unknown".
    rate: float | None  # In Gb/s. A port that is down reports one too.
    pci: tuple[str, ...] = ()
    model: str = ""  # Such as "MT4129".
    is_virtual: bool = False  # One of the SR-IOV functions of another adapter.
    # Only for an active Ethernet port:
    gids: tuple[Gid, ...] = ()  # The used slots.
    interfaces: tuple[str, ...] = ()  # With the bonds and VLANs on top of it.

    @property
    def is_active(self) -> bool:
        return self.state == "ACTIVE"

    def __str__(self) -> str:
        return f"{self.adapter}:{self.number}"


class SlingshotNic(Record):
    name: str
    is_up: bool


def read_rdma(root: str) -> tuple[tuple[Port, ...], tuple[str, ...]]:
    """Return the InfiniBand and Ethernet ports, and the names of the EFA devices."""
    ports, efa = [], []
    for name in listing(f"{root}/sys/class/infiniband"):
        if not re.fullmatch(_SAFE_NAME, name, re.ASCII):
            continue
        directory = f"{root}/sys/class/infiniband/{name}"
        if _is_efa(f"{directory}/device"):
            efa.append(name)
            continue
        for number in listing(f"{directory}/ports"):
            if re.fullmatch("[0-9]{1,3}", number):
                ports.append(_read_port(directory, name, int(number)))
    return tuple(ports), tuple(efa)


def read_slingshot(root: str) -> tuple[SlingshotNic, ...]:
    directory = f"{root}/sys/class/cxi"
    return tuple(
        SlingshotNic(name, read(f"{directory}/{name}/device/properties/link") != "0")
        for name in listing(directory)
    )


def missing_device_files(root: str) -> tuple[str, ...]:
    """Return the adapters that sysfs shows but that cannot be opened, as in a container."""
    directory = f"{root}/sys/class/infiniband_verbs"
    if not os.path.isdir(f"{root}/dev"):
        return ()
    return tuple(
        adapter
        for name in listing(directory)
        if not os.path.exists(f"{root}/dev/infiniband/{name}")
        and (adapter := read(f"{directory}/{name}/ibdev"))
    )


def _is_efa(device: str) -> bool:
    # udev renames adapters, so the name says nothing.
    ids = read(f"{device}/vendor"), read(f"{device}/device")[:5]
    return ids == ("0x1d0f", "0xefa") or link_name(f"{device}/driver") == "efa"


def _read_port(parent: str, adapter: str, number: int) -> Port:
    directory, device = f"{parent}/ports/{number}", f"{parent}/device"
    state = re.fullmatch(r"[0-9]+: ([A-Z_]+)", read(f"{directory}/state"))
    rate = re.match(r"([0-9]{1,6}(?:\.[0-9]+)?) Gb/sec", read(f"{directory}/rate"))
    layer = read(f"{directory}/link_layer")
    gigabits = float(rate[1]) if rate else 0
    port = Port(
        adapter,
        number,
        state=state[1] if state else "unknown",
        link_layer=layer if layer in ("InfiniBand", "Ethernet") else "Unknown",
        rate=gigabits or None,
        pci=pci_path(device),
        model=read(f"{parent}/hca_type") or read(f"{device}/device"),
        is_virtual=os.path.exists(f"{device}/physfn"),
    )
    if not port.is_active or layer != "Ethernet":
        return port
    gids, own = _read_gids(directory), listing(f"{device}/net")
    names = [read(f"{directory}/gid_attrs/ndevs/{gid.slot}") for gid in gids]
    if len(own) == 1:
        names += [*own, link_name(f"{device}/net/{own[0]}/master")]
    return port.replace(gids=gids, interfaces=tuple(filter(None, dict.fromkeys(names))))


def _read_gids(directory: str) -> tuple[Gid, ...]:
    gids = []
    for slot in listing(f"{directory}/gids"):
        address = read(f"{directory}/gids/{slot}")
        is_used = re.fullmatch("[0-9a-f:]{39}", address) and address.strip("0:")
        if is_used and re.fullmatch("[0-9]{1,5}", slot):
            is_v2 = read(f"{directory}/gid_attrs/types/{slot}") == "RoCE v2"
            gids.append(Gid(int(slot), address, is_v2))
    return tuple(gids)
