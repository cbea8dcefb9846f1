"""Which adapters `auto` chooses, and when it warns."""

import os

import machines
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sysfs_tree import Tree

from disthelpers import fabric_env
from disthelpers.fabric.explain import explain
from disthelpers.fabric.load import plan_fabric
from disthelpers.fabric.selection import select_ports
from disthelpers.system.machine import Machine, Port, read_machine

pytestmark = pytest.mark.usefixtures("own_home")

LAYERS = {"ib": "InfiniBand", "eth": "Ethernet"}


def node(gpus, adapters):
    """Build a node from text such as "2 ib 200 near, 1 eth 25 default", with GPUs on switches."""
    tree = Tree("tree")
    groups = [group.split() for group in adapters.split(",")]
    switches = sum(int(count) for count, *words in groups if "near" in words) or gpus
    for index in range(gpus):
        tree.gpu(f"1{index}:00.0", switch=f"1{index % switches}")
    number = 0
    for group, (count, layer, rate, *words) in enumerate(groups):
        for index in range(int(count)):
            address = f"4{group}:00.{index}" if "chip" in words else f"{0x50 + number:x}:00.0"
            function = tree.adapter(
                f"{'abcd'[group]}{index}",
                address,
                f"{LAYERS[layer]} {rate} {'DOWN' if 'down' in words else 'ACTIVE'}",
                switch=f"1{number % min(switches, gpus)}" if "near" in words else None,
                model="MT41692" if "dpu" in words else "MT4129",
            )
            if "default" in words:
                tree.interface("front", "0000000A", True, function)
            number += 1
    return tree


@pytest.mark.parametrize(
    ("gpus", "adapters", "chosen"),
    [
        # InfiniBand, unless RoCE clearly wins.
        (4, "1 ib 100, 2 eth 100", "a"),
        (2, "1 ib 100, 2 eth 100 near", "a"),
        (1, "1 ib 200, 1 eth 25 near", "a"),
        (8, "1 ib 100, 1 eth 200 default", "a"),
        (8, "8 ib 200, 1 eth 800", "a"),
        (8, "8 eth 400, 2 ib 400", "a"),
        (8, "8 eth 200 near, 2 ib 400", "a"),
        (8, "1 eth 400, 1 ib 56", "a"),
        # The default route, and DPUs.
        (8, "8 eth 400, 1 eth 400 default", "a"),
        (8, "8 eth 400 near, 1 eth 400 near default", "a"),
        (8, "7 eth 400 near, 1 eth 400 near default", "ab"),
        (8, "1 eth 400 default, 1 eth 25", "a"),
        (4, "4 eth 400, 2 eth 400 dpu", "a"),
        (8, "8 eth 400 near dpu, 2 eth 400 dpu", "a"),
        (8, "8 eth 400 dpu, 1 eth 400", "ab"),
        # NVSwitch's managers.
        (8, "2 eth 200, 4 ib 100 chip", "a"),
        (8, "8 eth 400, 4 ib 100", "a"),
        # Ports that are slower, faster or without a cable.
        (4, "1 ib 200, 1 ib 100", "a"),
        (4, "1 ib 100, 1 ib 56", "ab"),
        (8, "8 ib 200, 1 ib 400", "ab"),
        (4, "1 ib 200, 1 ib 10 down", "a"),
        (8, "4 ib 200 near, 4 ib 10 near down", "a"),
        (0, "1 eth 100, 1 eth 10", "a"),
        (1, "2 eth 10 down", ""),
    ],
)
def test_healthy_nodes(gpus, adapters, chosen, capsys):
    tree = node(gpus, adapters)
    machine = read_machine(tree)
    selection = select_ports(machine)
    assert selection.chosen == tuple(port for port in machine.ports if port.adapter[0] in chosen)
    ours = fabric_env(sysroot=tree).get("NCCL_IB_HCA")
    if ours:  # Our own list is right, whoever sets it.
        os.environ["NCCL_IB_HCA"] = ours
        fabric_env(sysroot=tree)
    assert capsys.readouterr().err == ""
    text = explain(plan_fabric([], os.environ, sysroot=tree))
    assert text.count("; left out: ") == len(machine.ports) - len(selection.chosen)


def test_an_adapter_off_the_switches_stays_if_some_gpus_have_no_other():
    tree = Tree("tree")
    tree.gpu("10:00.0", switch="10")
    tree.gpu("90:00.0", switch="90")
    tree.adapter("near", "11:00.0", "InfiniBand 200", switch="10")
    tree.adapter("far", "a0:00.0", "InfiniBand 200")
    assert "NCCL_IB_HCA" not in fabric_env(sysroot=tree)


@pytest.mark.parametrize(
    ("gpus", "adapters", "faults"),
    [
        (8, "7 ib 400, 1 ib 10 down, 2 ib 100", ["b0:1 is DOWN"]),
        (8, "7 eth 400 near, 1 eth 40 near down, 2 eth 40 down", ["b0:1 is DOWN"]),
        (4, "3 ib 400, 1 ib 200", ["b0:1 runs at 200 Gb/s, not 400: left out"]),
        (4, "3 ib 400, 1 ib 300", ["b0:1 runs at 300 Gb/s, not 400"]),
        (0, "3 ib 400, 1 ib 10 down", ["b0:1 is DOWN"]),
        (4, "1 ib 10 down", ["a0:1 is DOWN"]),
    ],
)
def test_a_gap_in_the_set_of_compute_ports_is_a_fault(gpus, adapters, faults):
    assert list(select_ports(read_machine(node(gpus, adapters))).faults) == faults


@pytest.mark.parametrize("build", [machines.gb200_roce, machines.b200_vm, machines.aurora_like])
def test_no_warning(build, capsys):
    fabric_env(sysroot=build("tree"))
    assert capsys.readouterr().err == ""


links = st.tuples(
    st.sampled_from(["ACTIVE", "ACTIVE", "DOWN"]),
    st.sampled_from(list(LAYERS.values())),
    st.sampled_from([25, 100, 200, 400]),
    st.integers(0, 9),  # Its switch.
    st.sampled_from(["MT4129", "MT41692"]),
)


@given(st.lists(links, max_size=12), st.integers(0, 8))
def test_any_node_keeps_one_link_layer_and_has_a_reason_for_the_rest(links, gpus):
    ports = tuple(
        Port(f"a{index}", 1, state, layer, rate, (f"switch{switch}", f"{index}.0"), model)
        for index, (state, layer, rate, switch, model) in enumerate(links)
    )
    paths = tuple((f"switch{index}", "gpu") for index in range(gpus))
    selection = select_ports(Machine("", "", "nvidia", paths, ports, (), (), (), (), ()))
    assert sorted(map(str, [*selection.chosen, *selection.left_out])) == sorted(map(str, ports))
    assert all(port.is_active for port in selection.chosen)
    assert len({port.link_layer for port in selection.chosen}) == any(p.is_active for p in ports)
