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
    "intel": ("0x8086", "0x038000"),
}


def gid_table(first=0, routable=IPV4_GID):
    """Each address takes two slots, for RoCE v1 and v2."""
    addresses = [LINK_LOCAL_GID, LINK_LOCAL_GID, routable, routable]
    return dict(enumerate(addresses, start=first))


class Tree:
    def __init__(self, root, product="Server"):
        self.root = Path(root).resolve()
        self._adapters = self._gpus = 0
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

    def processors(self, numa_nodes, cores, threads=2):
        """Number the CPUs as Linux mostly does: every core's first thread, then every second."""
        total = numa_nodes * cores
        for node in range(numa_nodes):
            starts = (thread * total + node * cores for thread in range(threads))
            spans = ",".join(f"{start}-{start + cores - 1}" for start in starts)
            self.write(f"sys/devices/system/node/node{node}/cpulist", spans)
        for cpu in range(total * threads):
            siblings = ",".join(map(str, range(cpu % total, total * threads, total)))
            self.write(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list", siblings)

    def gpu(self, address, vendor="nvidia", switch=None, *, numa=-1, minor=None, tiles=1, **kfd):
        """``minor`` numbers its device file, and ``kfd`` are more properties of an AMD GPU."""
        function = self.pci(address, *GPU_IDS[vendor], switch=switch)
        minor = self._gpus if minor is None else minor
        self._gpus += 1
        self.write(function / "numa_node", numa)
        if vendor == "nvidia":
            facts = f"Model: \t\t A100\nGPU UUID: \t GPU-{address[:2]}-0\nDevice Minor: \t {minor}"
            self.write(f"proc/driver/nvidia/gpus/0000:{address}/information", facts)
            self.write(f"dev/nvidia{minor}")
            return
        self.write(f"dev/dri/renderD{128 + minor}")
        self.write(function / f"drm/renderD{128 + minor}/dev")
        if vendor == "intel":
            for tile in range(tiles):
                self.write(function / f"drm/card{minor}/gt/gt{tile}/id", tile)
            return
        place = int(address[:2], 16) << 8 | int(address[3:5], 16) << 3
        kfd |= {"simd_count": 440, "domain": 0, "location_id": place}
        kfd |= {"drm_render_minor": 128 + minor}
        properties = "\n".join(f"{name} {value}" for name, value in kfd.items())
        self.write("sys/class/kfd/kfd/topology/nodes/0/properties", "simd_count 0")
        self.write(f"sys/class/kfd/kfd/topology/nodes/{self._gpus}/properties", properties)
        self.write("dev/kfd")

    def adapter(self, name, address, link, *, switch=None, gids=None, port=1, ids=None, model=None):
        """``link`` is as in "InfiniBand 400", "Ethernet 100 DOWN" or "Unknown 100"."""
        layer, rate, state = [*link.split(), "ACTIVE"][:3]
        vendor, device, driver = ids or ("0x15b3", "0x1021", "mlx5_core")
        function = self.pci(
            address, vendor, "0x020700", switch=switch, device=device, driver=driver
        )
        path = function / "infiniband" / name
        files = path / "ports" / str(port)
        if model:
            self.write(path / "hca_type", model)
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
        return function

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

    def interface(self, name, network=None, is_default=False, function=None, speed=None):
        path = Path(function or "sys/devices/virtual") / "net" / name
        self.write(path / "operstate", "up")
        if speed:
            self.write(path / "speed", speed)
        self.link(f"sys/class/net/{name}", path)
        if function:
            self.link(path / "device", function)
        with open(self.root / "proc/net/route", "a") as routes:
            for destination in [*[network] * bool(network), *["00000000"] * is_default]:
                routes.write(f"{name}\t{destination}\t00000000\t0001\n")
