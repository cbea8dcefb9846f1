import os
import sys
from pathlib import Path

import pytest
from harness import ROOT, SHELL_FILE, cli, run
from machines import dgx_h100

from disthelpers import DistHelpersError, fabric_env

pytestmark = pytest.mark.usefixtures("own_home")


def read(content):
    Path("site.env").write_bytes(content.encode() if isinstance(content, str) else content)
    return {k: v for k, v in fabric_env("none", "site.env").items() if "DISTHELPERS" not in k}


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("A=1", "1"),
        ("\ufeff  export\tA = 1  \r\n\r\n", "1"),
        ("# A=0\nA=2\nA=1 # the last one wins, it's said", "1"),
        ("A='x # y'", "x # y"),
        ('A="AWS Libfabric"', "AWS Libfabric"),
        ("A=AWS Libfabric", "AWS Libfabric"),
        ("A==mlx5_0:1,mlx5_1", "=mlx5_0:1,mlx5_1"),
        ("A=a#b", "a#b"),
        ("A=", ""),
        ("A= # nothing", ""),
        ('LIST=a,b\nA=^${LIST},"$GIVEN"', "^a,b,$(x)"),
        ("A=${ABSENT:-fall back}", "fall back"),
        ("A=~/topo.xml", "HOME/topo.xml"),
        ("A=1".encode("utf-16"), "1"),
    ],
)
def test_files_as_people_type_them(line, value):
    os.environ["GIVEN"] = "$(x)"
    assert read(line)["A"] == value.replace("HOME", os.environ["HOME"])


@pytest.mark.parametrize(
    "line",
    [
        "A=$ABSENT",
        "A=$(touch ran)",
        'A="`touch ran`"',
        "A=1; touch ran",
        "A='$HOME'",
        "A=\\$HOME",
        "A=${HOME%/*}",
        "A=$1",
        'A="open',
        "A=\u201cx\u201d",
        "export A=1 B=2",
        "module load nccl",
        "1A=x",
        "A=\0",
    ],
)
def test_anything_else_is_refused_by_its_line(line):
    with pytest.raises(DistHelpersError, match=r"site\.env, line 2"):
        read(f"OK=1\n{line}\n")
    assert not Path("ran").exists()


def test_a_value_cannot_outgrow_the_environment():
    with pytest.raises(DistHelpersError, match="grows beyond"):
        read("A=xxxxxxxx\n" + "A=$A$A$A$A\n" * 50)


def test_user_beats_site_beats_preset():
    tree = dgx_h100("tree")
    Path("a site").write_text("NCCL_IB_HCA=mlx5_0\nNCCL_IB_TC=41\nNCCL_IB_SL=1\n")
    Path("later").write_text("NCCL_IB_TC=52\n")
    os.environ.update(NCCL_IB_SL="0", DISTHELPERS_FABRIC="infiniband:a site, later")
    found = fabric_env(sysroot=tree)
    assert (found["NCCL_IB_HCA"], found["NCCL_IB_TC"]) == ("mlx5_0", "52")
    assert "UCX_NET_DEVICES" in found
    assert "NCCL_IB_SL" not in found
    forced = fabric_env(sysroot=tree, force=True)
    assert (forced["NCCL_IB_HCA"], forced["NCCL_IB_SL"]) == ("mlx5_0", "1")
    assert "NCCL_IB_TC" not in fabric_env("auto", sysroot=tree)


def test_a_site_may_pick_the_interface():
    tree = dgx_h100("tree")
    tree.interface("ib0", network="0000010A")
    Path("site.env").write_text("DISTHELPERS_INTERFACE=ib0\n")
    assert fabric_env("site.env", sysroot=tree)["GLOO_SOCKET_IFNAME"] == "ib0"


def test_extending_a_variable_needs_force_and_happens_once(capsys):
    os.environ["LD_LIBRARY_PATH"] = "/mine"
    assert not read("LD_LIBRARY_PATH=/site:$LD_LIBRARY_PATH")
    assert "only with --force" in capsys.readouterr().err
    for _ in range(2):
        os.environ.update(fabric_env("none", "site.env", force=True))
        assert os.environ["LD_LIBRARY_PATH"] == "/site:/mine"


def test_the_example_has_the_older_helper_files_values():
    script = f"""set -eu; . '{SHELL_FILE}'; load_fabric_env '{ROOT}/examples/hipergator.env'
        /bin/sh -c 'echo $NCCL_DEBUG $NCCL_IB_HCA $NCCL_SOCKET_IFNAME'"""
    done = run("/bin/bash", "-c", script, env={"DISTHELPERS_PYTHON": sys.executable})
    assert done.stdout == "WARN ^mlx5_4,mlx5_5,mlx5_10,mlx5_11 bridge-1145\n"


def test_a_value_keeps_its_bytes_in_an_ascii_locale():
    Path("site.env").write_bytes("NOTE=Zoë\n".encode())
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "NOTE='Zoë'" in cli("fabric", "site.env", env=env, encoding="utf-8").stdout
