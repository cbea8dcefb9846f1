import json
import os

import pytest
from environments import BATCH, parse
from harness import cli
from machines import dgx_h100, laptop, roce_node

from disthelpers import fabric_env

pytestmark = pytest.mark.usefixtures("own_home")

EFA = "FI_PROVIDER=efa FI_EFA_FORK_SAFE=1 FI_EFA_USE_HUGE_PAGE=0"


def test_our_own_values_are_replaced_or_unset_on_other_hardware():
    os.environ.update(fabric_env(sysroot=dgx_h100("first")), UCX_NET_DEVICES="all")
    script = cli("fabric", "--sysroot", laptop("second")).stdout
    assert "unset NCCL_IB_HCA\n" in script
    assert "export NCCL_SOCKET_IFNAME='=wlp2s0'\n" in script
    assert "UCX_NET_DEVICES" not in script


def test_the_command_line_gives_what_python_does():
    tree = roce_node("tree")
    done = cli("fabric", "roce", "--format", "json", "rocm", "--sysroot", tree)
    assert json.loads(done.stdout) == fabric_env("roce", "rocm", sysroot=tree)


@pytest.mark.parametrize("scheduler", ["slurm", "lsf"])
def test_a_script_that_cannot_ask_its_nodes_exports_nothing_of_its_own_host(scheduler):
    job = BATCH if scheduler == "slurm" else {"LSB_JOBID": "1", "LSB_MCPU_HOSTS": "a 1 b 1"}
    env = job | {"PATH": "/nowhere"}

    def exported(**more):
        found = json.loads(cli("fabric", "efa", "--format=json", env=env | more).stdout)
        return {name: it for name, it in found.items() if not name.startswith("DISTHELPERS_")}

    assert exported() == parse(EFA)
    named = parse(f"{EFA} NCCL_SOCKET_IFNAME==lo GLOO_SOCKET_IFNAME=lo")
    assert exported(DISTHELPERS_INTERFACE="lo") == named
