"""Builds a machine's /sys, /proc, /dev and /etc with the kernel's layout."""

import os
from pathlib import Path

NO_GID = ":".join(["0000"] * 8)
LINK_LOCAL_GID = "fe80:0000:0000:0000:0200:00ff:fe00:0001"
IPV4_GID = "0000:0000:0000:0000:0000:ffff:0a00:0001"
IPV6_GID = "fd93:0000:0000:0000:0000:0000:0000:0001"
GPU_IDS = {
    "nvidia": ("0x10de", "0x030200"),
    "amd": ("0x1002", "0x120000"),
    "hygon": ("0x1d94", "0x0b4000"),
}


def gid_table(first=0, routable=IPV4_GID):
    """Each address takes two slots, for RoCE v1 and v2."""
    addresses = [LINK_LOCAL_GID, LINK_LOCAL_GID, routable, routable]
    return dict(enumerate(addresses, start=first))


class Tree:
    def __init__(self, root, product="Server"):
        self.root = Path(root).resolve()
        self._adapters = 0
        self.write("sys/devices/virtual/dmi/id/product_name", product)
        self.write("proc/net/route", "Iface\tDestination\tGateway \tFlags")
        for directory in ("dev", "etc"):
            (self.root / directory).mkdir()
        self.interface("lo")
        self.interface("docker0", network="000011AC")

    def __fspath__(self):
        return str(self.root)

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(f"{text}\n")

    def link(self, path, target):
        path = self.root / path
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_symlink():
            path.symlink_to(os.path.relpath(self.root / target, path.parent))

    def pci(self, address, vendor, kind, *, switch=None, device="0x0000", driver=None):
        """Devices with one ``switch`` share bridges. Without any, a device is on a root bus."""
        bus = address[:2]
        bridges = (
            [f"0000:{switch}:01.0", f"0000:{switch}:02.0", f"0000:{bus}:1f.0"] if switch else []
        )
        path = Path("sys/devices", f"pci0000:{switch or '00'}", *bridges, f"0000:{address}")
        for name, value in {"vendor": vendor, "device": device, "class": kind}.items():
            self.write(path / name, value)
        self.link(f"sys/bus/pci/devices/0000:{address}", path)
        if driver:
            self.link(path / "driver", f"sys/bus/pci/drivers/{driver}")
        return path

    def gpu(self, address, vendor="nvidia", switch=None):
        self.pci(address, *GPU_IDS[vendor], switch=switch)
        if vendor != "nvidia":
            self.write("dev/kfd")

    def adapter(self, name, address, link, *, switch=None, gids=None, port=1, ids=None):
        """``link`` is as in "InfiniBand 400", "Ethernet 100 DOWN" or "Unknown 100"."""
        layer, rate, state = [*link.split(), "ACTIVE"][:3]
        vendor, device, driver = ids or ("0x15b3", "0x1021", "mlx5_core")
        function = self.pci(
            address, vendor, "0x020700", switch=switch, device=device, driver=driver
        )
        path = function / "infiniband" / name
        files = path / "ports" / str(port)
        number = ["NOP", "DOWN", "INIT", "ARMED", "ACTIVE"].index(state)
        self.write(files / "state", f"{number}: {state}")
        self.write(files / "phys_state", "3: Disabled" if state == "DOWN" else "5: LinkUp")
        self.write(files / "link_layer", layer)
        self.write(files / "rate", f"{rate} Gb/sec (4X NDR)")
        for slot in range(12 if layer == "Ethernet" else 1):
            gid = (gid_table() if gids is None else gids).get(slot)
            self.write(files / "gids" / str(slot), gid or NO_GID)
            kind = files / "gid_attrs/types" / str(slot)
            if gid:
                self.write(kind, "RoCE v2" if slot % 2 else "IB/RoCE v1")
            else:
                (self.root / kind).mkdir(parents=True)  # Reading an unused slot fails.
        self.link(path / "device", function)
        self.link(f"sys/class/infiniband/{name}", path)
        self.write(f"sys/class/infiniband_verbs/uverbs{self._adapters}/ibdev", name)
        self.write(f"dev/infiniband/uverbs{self._adapters}")
        self._adapters += 1

    def efa(self, bus, slot=0, rate=100, device="0xefa1"):
        address, ids = f"{bus:02x}:{slot:02x}.0", ("0x1d0f", device, "efa")
        self.adapter(f"rdmap{bus}s{slot}", address, f"Unknown {rate}", ids=ids)

    def cassini(self, index, address, up=True):
        function = self.pci(address, "0x17db", "0x020000", device="0x0501")
        self.write(function / "properties/link", int(up))
        (self.root / function / f"cxi/cxi{index}").mkdir(parents=True)
        self.link(function / f"cxi/cxi{index}/device", function)
        self.link(f"sys/class/cxi/cxi{index}", function / f"cxi/cxi{index}")
        self.interface(f"hsn{index}", network="0000FD0A", function=function)

    def interface(self, name, network=None, is_default=False, function=None):
        path = Path(function or "sys/devices/virtual") / "net" / name
        self.write(path / "operstate", "up")
        self.link(f"sys/class/net/{name}", path)
        if function:
            self.link(path / "device", function)
        with open(self.root / "proc/net/route", "a") as routes:
            for destination in [*[network] * bool(network), *["00000000"] * is_default]:
                routes.write(f"{name}\t{destination}\t00000000\t0001\n")
