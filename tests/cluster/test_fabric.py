from pathlib import Path

import pytest
from cluster.outputs import SOURCE, expected_sums, sums
from harness import wait_for_line
from machines import H100_COMPUTE, dgx_a100, dgx_h100

MPI_SUM = """
from mpi4py import MPI
world = MPI.COMM_WORLD
total = world.allreduce(world.rank + 1)
print(f"rank {world.rank} of {world.size} on {MPI.Get_processor_name()}: sum {total}")
"""


@pytest.mark.framework
def test_gloo_needs_only_the_fabric_variables(cluster):
    for node in ("gpu1", "gpu2"):
        cluster.set_hosts(node, f"172.17.0.1 {node}")
    master = f"MASTER_ADDR={cluster.address('gpu1')} MASTER_PORT=29500 WORLD_SIZE=2"
    task = f"sh -c 'RANK=$SLURM_PROCID {master} python examples/allreduce.py'"
    output = cluster.sbatch("-N2", f"{SOURCE}load_fabric_env; srun {task}").output
    assert sums(output) == expected_sums("gpu1", "gpu2")


@pytest.mark.parametrize("mpirun", ["openmpi4"], indirect=True)
def test_an_mpi_rank_needs_only_the_fabric_variables(cluster, mpirun):
    Path("sum.py").write_text(MPI_SUM)
    script = f"{SOURCE}load_fabric_env; {mpirun} disthelpers exec -- /usr/bin/python3 sum.py"
    output = cluster.sbatch("-N3 --ntasks-per-node=1", script).output
    assert sums(output) == expected_sums("gpu1", "gpu2", "gpu10")


@pytest.mark.parametrize(
    "order", ["load_fabric_env site.env; init_dist_env", "load_fabric_env site.env"]
)
def test_exec_sets_on_each_node_what_the_script_could_not_export(cluster, order):
    Path("site.env").write_text("NCCL_DEBUG_FILE=/tmp/$SLURMD_NODENAME.log\n")
    show = "sh -c 'echo $(hostname) ${NCCL_IB_HCA-none} ${NCCL_DEBUG_FILE-none} $UCX_NET_DEVICES'"
    script = f"""{SOURCE}{order}; export UCX_NET_DEVICES=mine
        srun {show} | sort; srun disthelpers exec -- {show} | sort"""
    with cluster.hardware("gpu1", dgx_a100("a100")), cluster.hardware("gpu2", dgx_h100("h100")):
        lines = cluster.sbatch("-N3", script).output.splitlines()
    a100 = "=" + ",".join(f"mlx5_{n}" for n in (0, 1, 2, 3, 6, 7, 8, 9))
    h100 = "=" + ",".join(f"mlx5_{n}" for n in (0, 3, 4, 5, 6, 9, 10, 11))
    assert sorted(lines[:3]) == [f"{n} none none mine" for n in ("gpu1", "gpu10", "gpu2")]
    assert sorted(lines[3:]) == [
        f"gpu1 {a100} /tmp/gpu1.log mine",
        "gpu10 none /tmp/gpu10.log mine",
        f"gpu2 {h100} /tmp/gpu2.log mine",
    ]


def test_site_values_reach_nodes_that_lack_the_file(cluster):
    script = f"""{SOURCE}echo NCCL_IB_TC=41 >/dev/shm/site.env; load_fabric_env /dev/shm/site.env
        srun disthelpers exec -- printenv NCCL_IB_TC; rm /dev/shm/site.env"""
    assert cluster.sbatch("-N2", script).output == "41\n41\n"


def test_the_interface_setting_is_spelled_for_each_library(cluster):
    names = "NCCL_SOCKET_IFNAME GLOO_SOCKET_IFNAME"
    script = f"{SOURCE}load_fabric_env; init_dist_env; printenv {names}"
    assert cluster.sbatch("-N2", script).output == "=ib0\neth0\n"
    for name in ("eth0", "ib0"):
        env = {"DISTHELPERS_INTERFACE": name}
        assert cluster.sbatch("-N2", script, env=env).output == f"={name}\n{name}\n"


def test_under_salloc_the_nodes_decide_and_not_the_login_host(cluster):
    script = f"{SOURCE}load_fabric_env; srun printenv NCCL_IB_HCA GLOO_SOCKET_IFNAME"
    one, two = (cluster.hardware(node, dgx_h100(node)) for node in ("gpu1", "gpu2"))
    with cluster.renamed("login", "eth0", "eno1"), one, two:
        lines = cluster.salloc("-N2", script).stdout.split()
    assert sorted(lines) == ["=" + ",".join(f"mlx5_{n}" for n in H100_COMPUTE)] * 2 + ["eth0"] * 2


@pytest.mark.long
def test_a_node_that_does_not_answer_leaves_the_interface_unnamed(cluster):
    script = f"""{SOURCE}echo >up; until [ -e go ]; do sleep 0.02; done
        DISTHELPERS_TIMEOUT=2 load_fabric_env; echo ${{GLOO_SOCKET_IFNAME-unset}} >seen"""
    job = cluster.submit("-N2", script)
    wait_for_line("up")
    with cluster.slurmd_paused("gpu2"):
        Path("go").touch()
        assert wait_for_line("seen") == "unset"
    assert "of 2 nodes told srun" in cluster.wait(job).output
