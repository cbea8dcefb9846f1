"""Machines reconstructed from published device listings. None is a capture of a real sysfs."""

from sysfs_tree import Tree, gid_table

H100_COMPUTE = {0: "18", 3: "40", 4: "4f", 5: "5e", 6: "9a", 9: "c0", 10: "ce", 11: "dc"}


def new_tree(root, product, interface="eth0"):
    tree = Tree(root, product)
    tree.interface(interface, network="0000000A", is_default=True)
    return tree


def dgx_a100(root):
    tree = new_tree(root, "DGXA100 920-23687-2530-000", "bond0")
    pairs = [(0, "0c", "12"), (2, "4b", "54"), (6, "8d", "94"), (8, "ba", "cc")]
    for first, *buses in pairs:
        for offset, bus in enumerate(buses):
            tree.gpu(f"{bus}:01.0", switch=buses[0])
            tree.adapter(f"mlx5_{first + offset}", f"{bus}:00.0", "InfiniBand 200", switch=buses[0])
    for first, bus in [(4, "61"), (10, "e1")]:
        for offset in (0, 1):
            tree.adapter(
                f"mlx5_{first + offset}", f"{bus}:00.{offset}", "InfiniBand 200", switch=bus
            )
    return tree


def dgx_h100(root, compute="InfiniBand 400", storage="InfiniBand 200", odd=None, gids=None):
    tree = new_tree(root, "DGXH100")
    for index, bus in H100_COMPUTE.items():
        tree.gpu(f"{bus}:01.0", switch=bus)
        link = (odd or {}).get(index, compute)
        tree.adapter(f"mlx5_{index}", f"{bus}:00.0", link, switch=bus, gids=gids)
    for first, bus in [(1, "29"), (7, "aa")]:
        tree.adapter(f"mlx5_{first}", f"{bus}:00.0", storage, switch=bus)
        tree.adapter(f"mlx5_{first + 1}", f"{bus}:00.1", "Ethernet 40 DOWN", switch=bus)
    tree.adapter("irdma0", "82:00.0", "Ethernet 100", ids=("0x8086", "0x1592", "ice"))
    return tree


def roce_node(root):
    return dgx_h100(root, "Ethernet 400", "Ethernet 100", gids=gid_table(first=4))


def dead_ports(root):
    odd = {5: "InfiniBand 40 DOWN", 11: "InfiniBand 400 INIT", 6: "InfiniBand 100"}
    return dgx_h100(root, odd=odd)


def aws(root, product, buses, **efa):
    tree = new_tree(root, product, "ens32")
    for index in range(8):
        tree.gpu(f"f{index}:00.0")
    for bus in buses:
        tree.efa(bus, **efa)
    tree.pci("00:05.0", "0x1d0f", "0x020000", device="0xec20", driver="ena")
    return tree


def p4d(root):
    return aws(root, "p4d.24xlarge", [16, 32, 144, 160], slot=27, device="0xefa0")


def p5(root):
    return aws(root, "p5.48xlarge", [79 + 17 * card + n for card in range(8) for n in range(4)])


def p6_b200(root):
    tree = aws(root, "p6-b200.48xlarge", range(79, 87), rate=400, device="0xefa3")
    for bus in (115, 116):  # These manage NVLink.
        tree.adapter(f"ibp{bus}s0f0", f"{bus:02x}:00.0", "InfiniBand 100")
    return tree


def azure_vm(root):
    tree = new_tree(root, "Virtual Machine")
    for index in range(8):
        tree.gpu(f"1{index}:00.0")
        tree.adapter(f"mlx5_ib{index}", f"2{index}:00.0", "InfiniBand 400")
    tree.adapter("mlx5_an0", "30:00.0", "Ethernet 100")
    tree.write("etc/nccl.conf", "NCCL_IB_PCI_RELAXED_ORDERING=1\nNCCL_IGNORE_CPU_AFFINITY=1")
    return tree


def gb200_roce(root):
    """No adapter is on a GPU's switch, and the two BlueFields are as fast as the others."""
    tree = Tree(root, "GB200 NVL")
    for index in range(4):
        tree.gpu(f"1{index}:00.0", switch=f"1{index}")
        tree.adapter(f"roce{index}", f"2{index}:00.0", "Ethernet 400", model="MT4129")
    for index in (6, 7):
        function = tree.adapter(f"roce{index}", f"2{index}:00.0", "Ethernet 400", model="MT41692")
        tree.interface(f"roce{index}", f"000{index}000A", index == 6, function)
    return tree


def b200_vm(root):
    tree = new_tree(root, "KVM")
    for index in range(8):
        tree.gpu(f"1{index}:00.0")
        tree.adapter(f"mlx5_{index}", f"2{index}:00.0", "InfiniBand 400")
    for index in range(4):  # These manage NVLink.
        tree.adapter(f"mlx5_{8 + index}", f"3{index}:00.0", "InfiniBand 100")
    return tree


def mi300x(root):
    tree = new_tree(root, "AS -8125GS-TNMR2")
    for index, bus in enumerate(["07", "10", "19", "64", "9a", "aa", "ba", "da"]):
        tree.gpu(f"{bus}:01.0", "amd", switch=bus)
        broadcom = ("0x14e4", "0x1760", "bnxt_en")
        tree.adapter(f"bnxt_re{index}", f"{bus}:00.0", "Ethernet 400", switch=bus, ids=broadcom)
    tree.adapter("mlx5_0", "31:00.0", "Ethernet 400", switch="31")
    return tree


def slingshot_node(root):
    tree = new_tree(root, "HPE_CRAY_EX235A", "nmn0")
    for index, bus in enumerate(["c5", "cd", "d5", "dd"]):
        tree.cassini(index, f"{bus}:00.0")
        tree.gpu(f"{bus}:01.0", "amd")
    return tree


def lumi_like(root, cores=2):
    """The GPUs' order is not that of their NUMA nodes."""
    tree = new_tree(root, "HPE_CRAY_EX235A")
    tree.processors(numa_nodes=4, cores=cores)
    for bus, numa in zip(
        ["c1", "c6", "c9", "ce", "d1", "d6", "d9", "de"], [3, 3, 1, 1, 0, 0, 2, 2]
    ):
        tree.gpu(f"{bus}:00.0", "amd", numa=numa)
    return tree


def aurora_like(root):
    tree = new_tree(root, "HPE_CRAY_EX", "nmn0")
    for index in range(6):
        tree.gpu(f"1{index}:00.0", "intel", numa=index // 3, tiles=2)
    tree.cassini(0, "c5:00.0")
    tree.pci("6b:00.0", "0x8086", "0x0b4000")  # The processor's QuickAssist is no GPU.
    return tree


def hygon_node(root):
    tree = new_tree(root, "X785-H30")
    for bus in ("04", "26", "43", "63"):
        tree.gpu(f"{bus}:00.0", "hygon", switch=bus)
    tree.adapter("mlx5_0", "21:00.0", "InfiniBand 200")
    tree.write("dev/mkfd")
    tree.write("sys/module/hydcu/version", "6.3")
    return tree


def laptop(root):
    tree = new_tree(root, "Laptop", "wlp2s0")
    tree.pci("00:02.0", "0x8086", "0x030000")
    tree.pci("00:18.0", "0x1d94", "0x060000")  # A Hygon processor's bridge is no DCU.
    return tree


ALL = [dgx_a100, dgx_h100, roce_node, dead_ports, p4d, p5, p6_b200, azure_vm, mi300x]
ALL += [gb200_roce, b200_vm, aurora_like, slingshot_node, hygon_node, laptop]
