from pathlib import Path

import pytest

from disthelpers import DistHelpersError
from disthelpers.job.addresses import choose_address, node_addresses
from disthelpers.system.network import Address, local_addresses

LO = Address("127.0.0.1", "255.0.0.0", "lo")
DOCKER = Address("172.17.0.1", "255.255.0.0", "docker0")
PUBLIC = Address("203.0.113.5", "255.255.255.0", "eth1", has_default_route=True)
ETH = Address("10.0.0.5", "255.255.255.0", "eth0")
IB = Address("10.1.0.5", "255.255.0.0", "ib0")
BRIDGE = Address("10.2.0.5", "255.255.255.0", "br-site")
LINK_LOCAL = Address("169.254.1.1", "255.255.0.0", "bmc0")
V6 = Address("fd00::5", "ffff:ffff:ffff:ffff::", "eth0")


@pytest.mark.parametrize(
    ("addresses", "named", "other_addresses", "expected"),
    [
        ([LO, DOCKER, ETH], ["127.0.1.1"], [], ETH),
        ([DOCKER, ETH], [DOCKER.ip, ETH.ip], [DOCKER.ip], ETH),
        ([LINK_LOCAL, ETH], [LINK_LOCAL.ip], [], ETH),
        ([PUBLIC, ETH, IB], [PUBLIC.ip], ["10.1.7.7"], IB),
        ([ETH, IB], [IB.ip, ETH.ip], ["10.9.9.9"], IB),
        ([ETH, PUBLIC], [], ["10.9.9.9"], PUBLIC),
        ([ETH, BRIDGE], [], ["10.2.0.6"], BRIDGE),
        ([ETH.replace(is_up=False), IB], [ETH.ip], [], IB),
        ([V6, ETH], [V6.ip, ETH.ip], ["10.0.0.6", "fd00::6"], ETH),
        ([ETH, V6], [], ["fd00::6"], V6),
        ([LO, LINK_LOCAL], [], [], None),
    ],
)
def test_the_choice_of_an_address(addresses, named, other_addresses, expected):
    assert choose_address(addresses, named=named, other_addresses=other_addresses) == expected


def test_the_first_wanted_interface_that_exists_wins():
    assert (
        choose_address([ETH, IB], named=[ETH.ip], other_addresses=[], wanted="hsn0,ib0,eth0") == IB
    )
    with pytest.raises(DistHelpersError, match=r"'ib'.*it has: eth0, ib0"):
        choose_address([LO, ETH, IB], named=[], other_addresses=[], wanted="ib")


def test_this_host_has_a_loopback_address():
    assert LO in local_addresses()


def test_addresses_from_slurms_configuration(monkeypatch):
    # Names would go to the real resolver.
    monkeypatch.setattr(
        "disthelpers.system.network.resolve", lambda name: [name] * (name[0] in "1f")
    )
    Path("slurm.conf").write_text("\ufeff# NodeName=a1 NodeAddr=1.1.1.1\r\nInclude nodes.conf\r\n")
    Path("nodes.conf").write_text(
        'nodename=a[1-2] CPUs=4 \\\n  NodeAddr="10.0.0.[8-9]" # ours\n'
        "NodeName=b NodeAddr=fd00::7\nNodeName=c[ NodeAddr=x\ninclude slurm.conf\n"
    )
    env = {
        "SLURM_JOB_ID": "1",
        "SLURM_CONF": str(Path.cwd() / "slurm.conf"),
        "SLURM_NODE_ALIASES": "d:[10.0.0.4]:ip-d",
    }
    found = [node_addresses(name, env) for name in ("a1", "a2", "b", "c", "d")]
    assert found == [["10.0.0.8"], ["10.0.0.9"], ["fd00::7"], [], ["10.0.0.4"]]
