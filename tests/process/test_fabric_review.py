import os
from pathlib import Path

import machines
import pytest
from harness import cli

from disthelpers import fabric_env
from disthelpers.fabric.explain import explain
from disthelpers.fabric.load import plan_fabric
from disthelpers.fabric.matching import parse_list
from disthelpers.fabric.review import review

pytestmark = pytest.mark.usefixtures("own_home")

A100_EXCLUSION = "NCCL_IB_HCA=^mlx5_4,mlx5_5,mlx5_10,mlx5_11"


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    built = {build.__name__: build(tmp_path_factory.mktemp("tree")) for build in machines.ALL}
    return built | {"p3dn": machines.aws(tmp_path_factory.mktemp("tree"), "p3dn.24xlarge", [16])}


@pytest.mark.parametrize(
    ("value", "selected"),
    [
        ("mlx5_1", "mlx5_1 mlx5_10"),
        ("=mlx5_1,mlx5_2", "mlx5_1 mlx5_2"),
        ("^mlx5_1", "mlx5_2"),
        ("^=mlx5_1", "mlx5_2 mlx5_10"),
        ("mlx5_1:1", "mlx5_1 mlx5_10"),
        ("mlx5_1:0", ""),
        ("=^mlx5_1", ""),
        ("mlx5_2,^mlx5_1,=mlx5_1, mlx5_1", "mlx5_2"),
        ("", "mlx5_1 mlx5_2 mlx5_10"),
        ("^", ""),
        ("=mlx5_1:1:0:1", "mlx5_1"),
        ("x," * 32 + "mlx5", ""),
    ],
)
def test_nccls_matching_rules(value, selected):
    names = parse_list(value, limit=32)
    assert [n for n in ("mlx5_1", "mlx5_2", "mlx5_10") if names.selects(n, 1)] == selected.split()


@pytest.mark.parametrize(
    ("machine", "setting", "kind", "words"),
    [
        ("dgx_a100", A100_EXCLUSION, "ok", "mlx5_3, mlx5_6"),
        ("dgx_h100", A100_EXCLUSION, "wrong match", "adapters mlx5_4, mlx5_5, mlx5_10, mlx5_11"),
        ("dgx_h100", A100_EXCLUSION, "wrong match", "uses irdma0, mlx5_1, mlx5_7"),
        ("dgx_h100", "NCCL_IB_HCA=^mlx5_1,mlx5_7,irdma", "wrong match", "also matches mlx5_10"),
        ("dgx_h100", "NCCL_IB_HCA=^=mlx5_1,mlx5_7,irdma0", "ok", ""),
        ("dgx_h100", "NCCL_IB_HCA=mlx4", "no match", "TCP"),
        ("azure_vm", "NCCL_IB_HCA=mlx5_ib", "ok", ""),
        ("azure_vm", "NCCL_IB_HCA==mlx5_ib0,mlx5_ib1", "ok", ""),
        ("azure_vm", "NCCL_IB_HCA=mlx5_an", "wrong match", "not of the compute fabric"),
        ("dgx_a100", "NCCL_NET_GDR_READ=0", "fragile", "host memory"),
        ("laptop", A100_EXCLUSION, "no effect", ""),
        ("p5", A100_EXCLUSION, "no effect", ""),
        ("dgx_a100", "NCCL_SOCKET_IFNAME=bridge-1145", "fatal", "matches none"),
        ("dgx_a100", "NCCL_SOCKET_IFNAME=^docker0,bond0,lo", "fatal", "matches none"),
        ("dgx_h100", "NCCL_SOCKET_IFNAME=^docker0,bond0,lo", "fragile", "own exclusions"),
        ("dgx_h100", "NCCL_SOCKET_IFNAME=^docker0", "wrong match", "admits lo"),
        ("slingshot_node", "NCCL_SOCKET_IFNAME=^lo,docker,hsn", "wrong match", "excludes hsn0"),
        ("p4d", "NCCL_SOCKET_IFNAME=ens", "fragile", "'en'"),
        ("dgx_h100", "GLOO_SOCKET_IFNAME==eth0", "fatal", "exact names"),
        ("dgx_h100", "GLOO_SOCKET_IFNAME=eth0,", "ok", ""),
        ("dgx_h100", "UCX_NET_DEVICES=mlx5_0:1,mlx5_2:1", "no match", "mlx5_2:1"),
        ("dgx_h100", "NCCL_IB_DISABLE=1", "harmful", ""),
        ("dgx_h100", "NCCL_IB_TIMEOUT=18", "obsolete", "lowers"),
        ("dgx_h100", "NCCL_IB_GID_INDEX=3", "no effect", ""),
        ("roce_node", "NCCL_IB_GID_INDEX=3", "fatal", "7 is"),
        ("roce_node", "NCCL_IB_GID_INDEX=6", "wrong match", "7 is"),
        ("roce_node", "NCCL_IB_GID_INDEX=7", "ok", ""),
        ("p4d", "FI_EFA_USE_DEVICE_RDMA=1", "redundant", "harmless"),
        ("p3dn", "FI_EFA_USE_DEVICE_RDMA=1", "fatal", "aborts"),
        ("dgx_h100", "FI_EFA_USE_DEVICE_RDMA=1", "no effect", "no EFA"),
        ("p4d", "FI_EFA_FORK_SAFE=1", "redundant", ""),
        ("p4d", "FI_EFA_USE_HUGE_PAGE=0", "ok", ""),
        ("p4d", "FI_EFA_USE_HUGE_PAGE=1", "fatal", ""),
        ("p4d", "FI_EFA_ENABLE_SHM_TRANSFER=1", "redundant", ""),
        ("p4d", "FI_EFA_MTU_SIZE=1", "fatal", ""),
        ("p4d", "RDMAV_FORK_SAFE=1", "harmful", ""),
        ("p4d", "FI_PROVIDER=efa", "ok", ""),
        ("p4d", "FI_PROVIDER=eth", "no match", "NCCL_NET=Socket"),
        ("slingshot_node", "FI_PROVIDER=efa", "no match", ""),
        ("slingshot_node", "FI_MR_CACHE_MONITOR=memhooks", "harmful", ""),
        ("p4d", "FI_LOG_LEVEL=1", "invalid", "acts as warn"),
        ("p4d", "NCCL_ASYNC_ERROR_HANDLING=1", "renamed", "TORCH_NCCL_ASYNC_ERROR_HANDLING"),
        ("p4d", "NCCL_DEBUG=INFO", "ok", ""),
        ("p4d", "NCCL_ALGO=Ring", "fragile", "debugging"),
        ("dgx_a100", "NCCL_LL_THRESHOLD=0", "obsolete", ""),
        ("dgx_a100", "NCCL_NET_GDR_READ=1", "redundant", ""),
        ("dgx_a100", "OMPI_MCA_mca_base_param_files=/none", "no effect", "Open MPI"),
        ("dgx_a100", "NCCL_SOMETHING_NEW=1", "not checked", ""),
    ],
)
def test_verdicts(trees, machine, setting, kind, words):
    name, value = setting.split("=", 1)
    env = {**os.environ, name: value, "LOGLEVEL": "INFO"}
    findings = review(plan_fabric([], env, sysroot=trees[machine]))
    (verdict,) = [finding.verdict for finding in findings if finding.decision.origin == "user"]
    assert verdict.kind == kind
    assert words in verdict.text


def test_explain_shows_hardware_origins_and_verdicts(trees):
    Path("site.env").write_text("NCCL_LL_THRESHOLD=0\n")
    Path(".nccl.conf").write_text("export NCCL_DEBUG=INFO\n")
    arguments = ["fabric", "--explain", "site.env", "--sysroot", trees["dgx_h100"]]
    text = " ".join(cli(*arguments, env={"NCCL_IB_HCA": "mlx4"}).stdout.split())
    for expected in [
        "GPUs 8 nvidia",
        "mlx5_0:1 InfiniBand, ACTIVE, 400 Gb/s; compute",
        "mlx5_1:1 InfiniBand, ACTIVE, 200 Gb/s; left out: on no GPU's PCIe switch",
        "NCCL_IB_HCA=mlx4 user: kept; the preset infiniband has =mlx5_0,",
        "GLOO_SOCKET_IFNAME=eth0 preset infiniband: reaches the other nodes (Gloo",
        f"NCCL_LL_THRESHOLD=0 (site file {Path.cwd()}/site.env:1): obsolete",
        f"export NCCL_DEBUG=INFO ({Path.cwd()}/.nccl.conf): no effect",
    ]:
        assert expected in text


def test_ucx_over_tcp_needs_an_interface(trees):
    env = {**os.environ, "UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "mlx5_0:1"}
    verdicts = {
        it.name: it.verdict for it in review(plan_fabric([], env, sysroot=trees["dgx_h100"]))
    }
    assert verdicts["UCX_NET_DEVICES"].kind == "no match"


@pytest.mark.parametrize("machine", [build.__name__ for build in machines.ALL])
def test_explain_gives_the_warnings_of_a_launch(trees, machine, capsys):
    os.environ.update(NCCL_IB_HCA="mlx4", GLOO_SOCKET_IFNAME="eth7")
    fabric_env(sysroot=trees[machine])
    warnings = capsys.readouterr().err.replace("disthelpers: warning: ", "  ")
    text = explain(plan_fabric([], os.environ, sysroot=trees[machine]))
    assert f"\nWarnings\n{warnings}\nNotes\n" in text


def test_a_plain_load_warns_only_of_what_breaks_the_job(trees):
    env = {"NCCL_IB_HCA": "mlx4", "NCCL_LL_THRESHOLD": "0"}
    (warning,) = cli("fabric", "--sysroot", trees["dgx_h100"], env=env).stderr.splitlines()
    assert "NCCL_IB_HCA=mlx4 (user)" in warning
