import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from cluster.outputs import SHOW, SOURCE, column, expected_sums, objects, ranks, sums, the_same
from cluster.slurm_cluster import NODES
from harness import ROOT, wait_for_line

from disthelpers.rendezvous.meeting import meeting_ports

EXEC = "disthelpers exec --"
SUM = "python examples/sum_ranks.py"
ALLREDUCE = "python examples/allreduce.py"

STRANGER = """
import socket, sys
servers = [socket.create_server(("", int(port))) for port in sys.argv[1:]]
print("listening", flush=True)
sys.stdin.read()
"""


@contextmanager
def stranger(cluster, host, ports):
    command = cluster.command(sys.executable, "-c", STRANGER, *ports, on=host)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"listening\n"
        yield


@pytest.mark.framework
@pytest.mark.long
def test_the_example_all_reduces_over_four_nodes(cluster):
    job_id = cluster.run("sbatch", "--parsable", "examples/allreduce.sbatch").stdout.strip()
    output = cluster.wait(job_id).output
    assert sums(output) == expected_sums(*NODES)
    assert "disthelpers:" not in output


def test_the_batch_script_plans_and_each_task_recomputes(cluster):
    script = f"{SOURCE}init_dist_env; {SHOW}; srun {EXEC} {SHOW}"
    plan, *tasks = objects(cluster.sbatch("-N2 --ntasks-per-node=1 --gres=gpu:4", script).output)
    assert (plan["WORLD_SIZE"], plan["NNODES"], plan["NPROC_PER_NODE"]) == ("8", "2", "4")
    assert (plan["MASTER_ADDR"], plan["RANK"]) == (cluster.address("gpu1"), "")
    assert sorted(column(tasks, "RANK")) == sorted(column(tasks, "NODE_RANK")) == ["0", "1"]
    assert (the_same(tasks, "WORLD_SIZE"), the_same(tasks, "NPROC_PER_NODE")) == ("2", "1")
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        assert the_same(tasks, name) == plan[name]
    assert the_same([plan, *tasks], "GLOO_SOCKET_IFNAME") == ""


def test_a_batch_script_that_does_not_run_on_the_head(cluster):
    options = "-N2 -w gpu[1-2] --constraint=any|is-gpu2 --batch=is-gpu2"
    script = f"{SOURCE}init_dist_env; {SHOW}; srun {EXEC} {SUM}"
    output = cluster.sbatch(options, script).output
    (plan,) = objects(output)
    assert (plan["host"], plan["MASTER_ADDR"]) == ("gpu2", cluster.address("gpu1"))
    assert sums(output) == expected_sums("gpu1", "gpu2")


def test_uneven_tasks(cluster):
    tasks = ranks(cluster.run("sh", "-c", f"srun -N3 -n7 {EXEC} {SHOW}").stdout)
    assert column(tasks, "LOCAL_WORLD_SIZE") == list("5555511")
    assert column(tasks, "LOCAL_RANK") == list("0123400")
    assert column(tasks, "NODE_RANK") == list("0000012")
    assert (the_same(tasks, "WORLD_SIZE"), the_same(tasks, "NNODES")) == ("7", "3")


def test_a_python_program_needs_no_help_and_may_call_twice(cluster):
    Path("train.py").write_text(
        "import disthelpers, os, runpy\n"
        "first = disthelpers.init_dist_env()\n"
        "assert os.environ['RANK'] != '1' or disthelpers.init_dist_env() == first\n"
        "runpy.run_path('examples/sum_ranks.py')\n"
    )
    done = cluster.salloc("-N4", f"srun python train.py; srun {EXEC} python train.py")
    assert sums(done.stdout) == sorted(2 * expected_sums(*NODES))


@pytest.mark.parametrize(
    ("step", "hosts"),
    [
        ("-N2 -n2 -w gpu[10-11]", "gpu10 gpu11"),
        ("-n4 -m arbitrary -w gpu11,gpu1,gpu11,gpu2", "gpu11 gpu1 gpu11 gpu2"),
        ("-N1 -n1 -w gpu10 CMD : -N2 -n2 -w gpu[1-2]", "gpu10 gpu1 gpu2"),
    ],
)
@pytest.mark.long(but_first=True)
def test_the_head_is_where_rank_0_really_runs(cluster, step, hosts):
    Path("task").write_text(f"{SHOW}; {SUM}")
    command = f"{EXEC} sh task"
    script = f"{SOURCE}init_dist_env; srun {step.replace('CMD', command)} {command}"
    output = cluster.sbatch("-N4 --ntasks-per-node=2", script).output
    hosts = hosts.split()
    assert sums(output) == expected_sums(*hosts)
    tasks = ranks(output)
    assert the_same(tasks, "MASTER_ADDR") == cluster.address(hosts[0])
    order = list(dict.fromkeys(hosts))
    assert column(tasks, "NODE_RANK") == [str(order.index(host)) for host in hosts]


def test_heterogeneous_job(cluster):
    command = f"{EXEC} {SUM}"
    done = cluster.run("sh", "-c", f"srun -N1 -w gpu11 {command} : -N2 -w gpu[1-2] {command}")
    assert sums(done.stdout) == expected_sums("gpu11", "gpu1", "gpu2")


@pytest.mark.parametrize(
    "own_name",
    [["127.0.1.1"], ["172.17.0.1", "169.254.3.4", "fe80::1", "10.88.9.9", "ETH0"]],
    ids=["loopback", "several"],
)
@pytest.mark.framework
@pytest.mark.long
def test_gloo_works_when_a_nodes_own_name_misleads(cluster, own_name):
    for node in NODES:
        addresses = [address.replace("ETH0", cluster.address(node)) for address in own_name]
        cluster.set_hosts(node, *(f"{address} {node}" for address in addresses))
    script = f"srun {EXEC} {ALLREDUCE}; {SOURCE}init_dist_env; {SHOW}"
    output = cluster.sbatch("-N2", script).output
    assert sums(output) == expected_sums("gpu1", "gpu2")
    (plan,) = objects(output)
    assert (plan["MASTER_ADDR"], plan["GLOO_SOCKET_IFNAME"]) == (cluster.address("gpu1"), "eth0")


@pytest.mark.parametrize("address", ["fe80::1", "127.0.1.1", "172.17.0.1", "10.88.0.200"])
@pytest.mark.long(but_first=True)
def test_the_heads_name_misleads_on_every_node(cluster, address):
    for host in ["login", *NODES]:
        cluster.set_hosts(host, f"{address} gpu1")
    done = cluster.salloc("-N2", f"srun {EXEC} {SUM}; {SOURCE}init_dist_env; {SHOW}")
    assert sums(done.stdout) == expected_sums("gpu1", "gpu2")
    assert objects(done.stdout)[0]["MASTER_ADDR"] == cluster.address("gpu1")


@pytest.mark.framework
def test_slurms_names_are_not_host_names_and_do_not_resolve(cluster):
    done = cluster.run("srun", "-p", "cloud", "-N2", *EXEC.split(), *ALLREDUCE.split())
    assert sums(done.stdout) == expected_sums("ip-a", "ip-b")

    in_container = "env SLURM_CONF=/nowhere"
    script = f"srun {in_container} {EXEC} {SUM}; {SOURCE}init_node_info; echo primary $PRIMARY"
    output = cluster.sbatch("-p cloud -N2", script).output
    assert sums(output) == expected_sums("ip-a", "ip-b")
    assert f"primary {cluster.address('cloud1')}\n" in output


@pytest.mark.framework
def test_the_interface_setting_picks_the_network(cluster):
    script = f"srun {EXEC} {ALLREDUCE}; srun {EXEC} {SHOW}; {SOURCE}init_dist_env; {SHOW}"
    done = cluster.salloc("-N2", script, env={"DISTHELPERS_INTERFACE": "ib0"})
    assert sums(done.stdout) == expected_sums("gpu1", "gpu2")
    assert the_same(objects(done.stdout), "MASTER_ADDR") == cluster.address("gpu1", "ib0")
    assert the_same(objects(done.stdout), "GLOO_SOCKET_IFNAME") == "ib0"


@pytest.mark.parametrize(("interface", "message"), [("hsn0", "eth0, ib0"), ("lo", "loopback")])
def test_a_bad_interface_fails_every_rank_at_once(cluster, interface, message):
    done = cluster.salloc(
        "-N3", f"srun {EXEC} true", env={"DISTHELPERS_INTERFACE": interface}, status=1
    )
    assert done.stderr.count(f"DISTHELPERS_INTERFACE='{interface}'") == 3
    assert message in done.stderr


def test_the_port_is_checked_on_the_head(cluster):
    # Leave the head three ports to choose from, and occupy two of them.
    setting = "net.ipv4.ip_local_reserved_ports"
    cluster.run("sysctl", f"{setting}=1024-19999,20003-32767,61000-65535", on="gpu2")
    try:
        with stranger(cluster, "gpu2", [20000, 20002]):
            done = cluster.salloc("-N2 -w gpu[2,10] --gpus=6", f"{SOURCE}init_dist_env; {SHOW}")
    finally:
        cluster.run("sh", "-c", f"echo >/proc/sys/{setting.replace('.', '/')}", on="gpu2")
    (plan,) = objects(done.stdout)
    assert (plan["MASTER_ADDR"], plan["MASTER_PORT"]) == (cluster.address("gpu2"), "20001")


def test_planning_from_the_login_host_works_beside_a_step_that_holds_everything(cluster):
    script = (
        "mkfifo ready; srun sh -c '[ $SLURM_PROCID != 0 ] || echo >ready; exec sleep 600' &\n"
        f"read <ready; {SOURCE}init_dist_env; {SHOW}; kill $!"
    )
    done = cluster.salloc("-N2 --gres=gpu:4 --mem=1G", script)
    assert objects(done.stdout)[0]["MASTER_ADDR"] == cluster.address("gpu1")


def test_strangers_hold_the_first_choices_and_the_planned_port(cluster):
    script = f"mkfifo go; {SOURCE}init_dist_env; echo $MASTER_PORT >planned; read <go\n"
    job_id = cluster.submit("-N3", f"{script}srun {EXEC} {SUM}")
    ports = [wait_for_line("planned"), *meeting_ports(f"rendezvous {job_id} srun 0 3")[:7]]
    with stranger(cluster, "gpu1", ports):
        Path("go").write_text("\n")
        assert sums(cluster.wait(job_id).output) == expected_sums("gpu1", "gpu2", "gpu10")


def test_concurrent_steps_and_array_tasks_on_the_same_nodes_never_meet(cluster):
    Path("task").write_text(f"{SHOW}; {SUM}")
    script = f"{SOURCE}init_dist_env; for _ in 1 2 3; do srun --overlap {EXEC} sh task & done; wait"
    output = cluster.sbatch("--array=1-3 -N2 -w gpu[1-2]", script).output
    assert sums(output) == sorted(9 * expected_sums("gpu1", "gpu2"))
    assert len(set(column(objects(output), "MASTER_PORT"))) == 9


def test_ranks_may_run_several_commands_in_turn(cluster):
    Path("task").write_text(f"for round in 1 2 3; do {EXEC} {SHOW}; done")
    tasks = objects(cluster.run("srun", "-N3", "sh", "task").stdout)
    ports = [[t["MASTER_PORT"] for t in tasks if t["RANK"] == rank] for rank in "012"]
    assert ports[0] == ports[1] == ports[2]
    assert len(set(ports[0])) == 3


def test_our_port_is_renewed_in_each_attempt_and_the_users_is_kept(cluster):
    Path("task").write_text(f"{SHOW}; exit 1")
    retry = f"run_with_retry --tries 2 --wait 0 -- srun -n1 -N1 -w gpu1 {EXEC} sh task || true"
    script = f"{SOURCE}init_dist_env; {retry}; export MASTER_PORT=23456; {retry}"
    ports = column(objects(cluster.salloc("-N2", script).stdout), "MASTER_PORT")
    assert len(set(ports[:3])) == 3
    assert ports[2:] == ["23456", "23456"]


def test_the_users_address_is_kept(cluster):
    address = cluster.address("gpu1", "ib0")
    done = cluster.salloc("-N2", f"srun {EXEC} {SHOW}", env={"MASTER_ADDR": address})
    tasks = objects(done.stdout)
    assert the_same(tasks, "MASTER_ADDR") == address
    assert the_same(tasks, "GLOO_SOCKET_IFNAME") == "ib0"
    assert int(the_same(tasks, "MASTER_PORT")) > 1023
    assert not done.stderr


@pytest.mark.parametrize(
    "parent",
    [
        f"srun {EXEC}",
        "MASTER_ADDR=gpu10 MASTER_PORT=29500 srun",
        "init_dist_env;",
        "export MASTER_ADDR=$(hostname -i) MASTER_PORT=29500;",
    ],
)
@pytest.mark.long(but_first=True)
def test_a_job_does_not_meet_at_its_parents_address(cluster, parent):
    unhelped = "" if "srun" in parent else f"srun {EXEC} {SHOW}"
    Path("child.sh").write_text(f"#!/bin/bash\n{unhelped}\n{SOURCE}init_dist_env; {SHOW}\n")
    script = f"{SOURCE}{parent} sbatch --parsable -N2 -w gpu[1-2] child.sh >child.id"
    cluster.sbatch("-w gpu11", script)
    seen = objects(cluster.wait(wait_for_line("child.id")).output)
    assert the_same(seen, "MASTER_ADDR") == cluster.address("gpu1")
    assert "29500" not in column(seen, "MASTER_PORT")
    assert seen[-1]["RANK"] == ""


@pytest.mark.parametrize(("absent", "message"), [(2, "rank(s) 2 to reach"), (0, "rank 0 (tried")])
def test_a_missing_rank_is_named_at_the_deadline(cluster, absent, message):
    task = f"[ $SLURM_PROCID = {absent} ] || exec {EXEC} true"
    env = {"DISTHELPERS_TIMEOUT": 2}
    done = cluster.run("srun", "-N3", "sh", "-c", task, env=env, status=124)
    assert message in done.stderr


@pytest.mark.parametrize(("remedy", "warnings"), [("", 2), ("--gpu-bind=none", 0)])
def test_exec_warns_about_gpus_per_task(cluster, remedy, warnings):
    options = "-N2 --ntasks-per-node=2 --gpus-per-task=1"
    for done in (
        cluster.salloc(options, f"srun {remedy} {EXEC} true"),
        cluster.run("sh", "-c", f"srun {options} {remedy} {EXEC} true"),
    ):
        assert done.stderr.count("LOCAL_RANK=1 but sees only 1 GPU") == warnings
        assert done.stderr.count("--gpu-bind=none") == warnings


@pytest.mark.parametrize("mpirun", ["openmpi4", "openmpi5", "mpich"], indirect=True)
def test_mpi_on_some_of_the_jobs_nodes(cluster, mpirun):
    Path("task").write_text(f"{SHOW}; {SUM}")
    hosts = "-hosts gpu10:2,gpu11:1" if "openmpi" not in mpirun else "-H gpu10:2,gpu11:1"
    script = f"{mpirun} {hosts} -n 3 {EXEC} sh task"
    output = cluster.sbatch("-N4 --ntasks-per-node=2", script).output
    assert sums(output) == expected_sums("gpu10", "gpu10", "gpu11")
    assert column(ranks(output), "NODE_RANK") == ["0", "0", "1"]
    assert the_same(ranks(output), "NNODES") == "2"


@pytest.mark.long(but_first=True)
def test_mpi_on_one_machine_without_slurm(cluster, mpirun):
    crowd = "" if "openmpi" not in mpirun else "--oversubscribe"
    done = cluster.run("sh", "-c", f"{mpirun} {crowd} -n 3 {EXEC} {SUM}")
    assert sums(done.stdout) == expected_sums("login", "login", "login")


@pytest.mark.framework
def test_mpi_on_several_machines_without_slurm_asks_for_the_address(cluster):
    without_slurm = "env -u SLURM_JOB_ID -u SLURM_JOBID -u SLURM_JOB_NODELIST -u SLURM_NODELIST"
    script = f"mpirun.mpich -n 2 {without_slurm} {EXEC} {SUM}"
    assert "MASTER_ADDR is not set" in cluster.salloc("-N2", script, status=1).stderr
    done = cluster.salloc("-N2", script, env={"MASTER_ADDR": "gpu1"})
    assert sums(done.stdout) == expected_sums("gpu1", "gpu2")


def test_one_process_works_in_an_ssh_login(cluster):
    job_id = cluster.submit("-N2", "echo >running; sleep 600")
    wait_for_line("running")
    done = cluster.run(*EXEC.split(), *SUM.split(), on="gpu2", env={"SLURM_JOB_ID": job_id})
    assert sums(done.stdout) == expected_sums("gpu2")
    assert "runs as one process" in done.stderr


@pytest.mark.parametrize("shell", ["bash", "dash"])
def test_scripts_for_the_older_helper_file(cluster, shell):
    Path("pt_multinode_helper_funcs.sh").symlink_to(ROOT / "shell/dist_helpers.sh")
    Path("per_node.sh").write_text(
        "set -eu; . ./pt_multinode_helper_funcs.sh\n"
        'LAUNCH_CMD="env MASTER_ADDR=$PRIMARY MASTER_PORT=$PRIMARY_PORT\n'
        f'    RANK=$SLURM_NODEID WORLD_SIZE=4 {SUM}"\n'
        'run_with_retry "$LAUNCH_CMD"\n'
    )
    script = (
        f"#!{shutil.which(shell)}\nset -eu; . ./pt_multinode_helper_funcs.sh; init_node_info\n"
        f'printf "[%s]" "$PRIMARY" "$SECONDARIES" "$ALL_NODES"; srun {shell} per_node.sh\n'
    )
    output = cluster.sbatch("-N4", script).output
    assert output.startswith("[gpu1][gpu2\ngpu10\ngpu11][gpu1 gpu2\ngpu10\ngpu11]")
    assert sums(output) == expected_sums(*NODES)


def test_primary_lasts_for_the_job_and_tasks_agree_on_it_without_help(cluster):
    Path("show").write_text(f"{SOURCE}init_node_info; echo $PRIMARY $PRIMARY_PORT $SECONDARIES")
    script = "srun bash show; source show; source show; srun -N1 -n1 -w gpu2 bash show"
    lines = cluster.salloc("-N2", script).stdout.splitlines()
    assert lines[0] == lines[1] != lines[2] == lines[3] == lines[4]
    assert {tuple(line.split()[::2]) for line in lines} == {("gpu1", "gpu2")}
