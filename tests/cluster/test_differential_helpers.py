"""Runs real script lines without and with each helper, on two nodes whose interfaces differ.

It fails wherever a helper changes what a line prints or returns.
"""

from contextlib import ExitStack
from pathlib import Path

import pytest
from cluster.outputs import SOURCE

JOB = "-N2 -wgpu1,gpu2 --ntasks-per-node=1"
BARRIER = "from mpi4py import MPI; MPI.COMM_WORLD.barrier(); print('through')"
GLOO = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo", rank=int(os.environ["SLURM_PROCID"]), world_size=2)
dist.all_reduce(total := torch.ones(1))
print(total.item(), flush=True)
dist.barrier()
os._exit(0)
"""
HEAD = "MASTER_ADDR=gpu1 MASTER_PORT=29500"
HOSTS = 'scontrol show hostnames "$SLURM_JOB_NODELIST"'
HELPERS = ["load_fabric_env", "init_dist_env", "load_fabric_env; init_node_info; init_dist_env"]


@pytest.fixture
def uneven(cluster):
    """Only gpu1 and the login host have an eth0 and an ib0."""
    with ExitStack() as stack:
        stack.enter_context(cluster.renamed("gpu2", "eth0", "ens5"))
        stack.enter_context(cluster.renamed("gpu2", "ib0", "ibp7"))
        yield cluster


def outcome(cluster, how, script):
    if how == "salloc":
        done = cluster.salloc(JOB, SOURCE + script, status=None)
        return done.returncode, sorted(done.stdout.split())
    job = cluster.sbatch(f"{JOB} --error=errors", SOURCE + script, status=None)
    return job.status, sorted(job.output.split())


@pytest.mark.framework
@pytest.mark.parametrize("how", ["sbatch", "salloc"])
@pytest.mark.long
def test_gloo_under_plain_srun(uneven, how):
    Path("gloo.py").write_text(GLOO)
    for helper in ("true", HELPERS[-1]):
        line = f"{helper}; {HEAD} srun python gloo.py"
        assert outcome(uneven, how, line) == (0, ["2.0", "2.0"]), helper


@pytest.mark.parametrize("mpirun", ["openmpi4"], indirect=True)
@pytest.mark.parametrize("choice", ["exclude lo,docker0", "include 10.88.1.0/24"])
@pytest.mark.long
def test_mpirun_with_its_own_choice_of_interfaces(uneven, mpirun, choice):
    line = f'{mpirun} --mca btl_tcp_if_{choice} /usr/bin/python3 -c "{BARRIER}"'
    options = " ".join(f"--mpirun-arg={word}" for word in f"--mca btl_tcp_if_{choice}".split())
    ours = f"dist_mpirun --mpirun mpirun.openmpi {options}"
    ours += f' -- /usr/bin/python3 -c "{BARRIER}"'
    for script in (line, f"{HELPERS[-1]}; {line}", f"load_fabric_env; {ours}"):
        assert outcome(uneven, "sbatch", script) == (0, ["through"] * 2), script


@pytest.mark.parametrize("how", ["sbatch", "salloc"])
@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.long(but_first=True)
def test_no_task_is_told_of_an_interface_that_it_lacks(uneven, helper, how):
    uneven.set_hosts("gpu1", "172.17.0.1 gpu1")  # So Gloo does need to be told there.
    line = "srun sh -c 'env | grep -E \"=(.*[=,])?(eth0|ib0|ens5|ibp7)\"; echo done'"
    assert outcome(uneven, how, f"{helper}; {line}") == (0, ["done"] * 2)


@pytest.mark.parametrize("how", ["sbatch", "salloc"])
@pytest.mark.parametrize("launch", ["dist_run --no-label", "srun disthelpers exec"])
def test_each_node_still_gets_its_own(uneven, launch, how):
    script = f"load_fabric_env; {launch} -- printenv GLOO_SOCKET_IFNAME NCCL_SOCKET_IFNAME"
    assert outcome(uneven, how, script) == (0, ["=ib0", "=ibp7", "ens5", "eth0"])


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("RETRY srun hostname", 0),
        ("RETRY srun sh -c 'exit $((SLURM_PROCID * 7))'", 7),
        ("seq 50000 | RETRY srun wc -l", 0),
        ("RETRY srun bash -s <<<'echo ran'", 0),
        ("echo 'exit 3' | RETRY srun bash -s", 3),
        ("seq 3 | while read -r x; do RETRY echo $x; done", 0),
        ("RETRY bash -c 'seq 99999 > >(sleep 1; wc -l)' | cat", 0),
        ("RETRY srun printf '%s\\n' 'a;b' '$HOME' '*' \"it's\"", 0),
        ("RETRY ./missing", 127),
    ],
)
@pytest.mark.long(but_first=True)
def test_run_with_retry(uneven, line, status):
    bare = outcome(uneven, "sbatch", line.replace("RETRY", ""))
    assert bare[0] == status
    assert outcome(uneven, "sbatch", line.replace("RETRY", "run_with_retry --wait 0 --")) == bare


@pytest.mark.parametrize("how", ["sbatch", "salloc"])
@pytest.mark.parametrize(
    ("by_hand", "helper"),
    [
        (HOSTS, 'expand_hostlist "$SLURM_JOB_NODELIST"'),
        ("scontrol show hostlist gpu1,gpu2,gpu10", "compress_hostlist gpu1,gpu2,gpu10"),
        (f"{HOSTS} | sed 's/$/ slots=1/'", 'cat "$(write_hostfile)"'),
        (f"{HOSTS} | head -n1", "init_node_info; echo $PRIMARY"),
        ("P=29500; srun BIND", "P=$(get_unused_port); srun BIND"),
    ],
)
def test_helpers_that_replace_a_line(uneven, by_hand, helper, how):
    bind = "python -c \"import socket; socket.create_server(('', $P)); print(1)\""
    bare = outcome(uneven, how, by_hand.replace("BIND", bind))
    assert (bare[0], bool(bare[1])) == (0, True)
    assert outcome(uneven, how, helper.replace("BIND", bind)) == bare
