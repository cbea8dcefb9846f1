from pathlib import Path

import pytest
from cluster.outputs import SOURCE, column, objects, ranks, the_same
from harness import wait_for_line

INFO = "./info"
HET = """#!/bin/bash
#SBATCH --nodes=1 --nodelist=gpu10 --gpus-per-node=3
#SBATCH hetjob
#SBATCH --nodes=2 --nodelist=gpu[1-2] --ntasks-per-node=2
"""


@pytest.fixture(autouse=True)
def info_command():
    """Leave out the sources, as srun mixes up lines of more than 1,024 bytes."""
    Path(INFO).write_text("""#!/bin/sh\ndisthelpers info --json | sed 's/,"sources".*/}/'\n""")
    Path(INFO).chmod(0o755)


def layout(info):
    return [(node["name"], node["slots"], node["gpus"]) for node in info["nodes"]]


@pytest.mark.parametrize(
    ("options", "slots", "gpus"),
    [
        ("-N2", [1, 1], [0, 0]),
        ("-N3 -n7 --gpus-per-node=a100:2", [5, 1, 1], [2, 2, 2]),
        ("-N2 --gres=gpu:a100:4", [4, 4], [4, 4]),
        ("-N2 --gres=dcu:3", [3, 3], [3, 3]),
        ("-N2 --exclusive", [4, 4], [4, 4]),
        ("-N2 --gpus-per-node=2 --cpus-per-gpu=3", [2, 2], [2, 2]),
        ("-N2 --gpus=6", [4, 2], [4, 2]),
        ("-N2 --ntasks-per-node=1 --gpus-per-node=3", [3, 3], [3, 3]),
        ("-N2 --ntasks-per-node=2 --gpus-per-task=1", [2, 2], [2, 2]),
        ("-N2 --gpus-per-node=2 --ntasks-per-gpu=2", [4, 4], [2, 2]),
    ],
)
def test_batch_script_salloc_and_ssh_see_the_same_slots(cluster, options, slots, gpus):
    # pam_slurm_adopt gives an ssh login SLURM_JOB_ID and nothing else.
    login = "env -i PATH=$PATH SLURM_CONF=$SLURM_CONF SLURM_JOB_ID=$SLURM_JOB_ID"
    job = cluster.sbatch(options, f"{INFO}; {login} {INFO}")
    seen = objects(job.output + cluster.salloc(options, INFO).stdout)
    assert column(seen, "context") == ["batch", "ssh", "salloc"]
    assert column(seen, "node_name") == ["gpu1", "gpu1", None]
    assert seen[0]["job_id"] == job.id
    for info in seen:
        assert layout(info) == list(zip(["gpu1", "gpu2", "gpu10"], slots, gpus))
        assert (info["primary"], info["world_size"]) == ("gpu1", sum(slots))
        assert (info["rank"], info["local_rank"], info["node_rank"]) == (None, None, None)


@pytest.mark.parametrize(
    ("distribution", "hosts"),
    [
        ("-m block", "gpu1 gpu1 gpu2 gpu2 gpu10"),
        ("-m cyclic", "gpu1 gpu2 gpu10 gpu1 gpu2"),
        ("-m plane=2", "gpu1 gpu1 gpu2 gpu2 gpu10"),
        ("-m arbitrary", "gpu10 gpu1 gpu10 gpu2 gpu1"),
    ],
)
def test_tasks_under_every_distribution(cluster, distribution, hosts):
    hosts = hosts.split()
    Path("placement").write_text("\n".join(hosts) + "\n")
    prefix = "SLURM_HOSTFILE=$PWD/placement" if "arbitrary" in distribution else ""
    tasks = ranks(
        cluster.salloc("-N3 --ntasks-per-node=2", f"{prefix} srun -n5 {distribution} {INFO}").stdout
    )
    assert column(tasks, "rank") == [0, 1, 2, 3, 4]
    assert column(tasks, "node_name") == hosts
    assert (the_same(tasks, "primary"), the_same(tasks, "world_size")) == (hosts[0], 5)
    for rank, task in enumerate(tasks):
        assert task["local_rank"] == hosts[:rank].count(hosts[rank])
        assert task["local_world_size"] == hosts.count(hosts[rank])
        assert task["node_rank"] == list(dict.fromkeys(hosts)).index(hosts[rank])


def test_a_step_sees_its_own_nodes_and_needs_no_slurm_binary(cluster):
    script = "srun -N1 -n2 -w gpu10 env PATH=/nowhere $(command -v disthelpers) info --json"
    tasks = ranks(cluster.salloc("-N4 --ntasks-per-node=2 --gpus-per-node=3", script).stdout)
    assert [layout(task) for task in tasks] == [[("gpu10", 2, 3)]] * 2
    assert the_same(tasks, "primary") == "gpu10"


def test_heterogeneous_job_and_step(cluster):
    script = f"{HET}{INFO}\nsrun --het-group=0,1 {INFO}\n"
    plan, *tasks = objects(cluster.sbatch("", script).output)
    assert layout(plan) == [("gpu10", 3, 3), ("gpu1", 2, 0), ("gpu2", 2, 0)]
    tasks.sort(key=lambda task: task["rank"])
    assert column(tasks, "node_name") == ["gpu10", "gpu1", "gpu1", "gpu2", "gpu2"]
    assert column(tasks, "node_rank") == [0, 1, 1, 2, 2]
    assert column(tasks, "local_world_size") == [1, 2, 2, 2, 2]
    assert the_same(tasks, "primary") == "gpu10"


def test_heterogeneous_salloc_and_login_to_its_second_component(cluster):
    login = "env -i PATH=$PATH SLURM_CONF=$SLURM_CONF SLURM_JOB_ID=$SLURM_JOB_ID_HET_GROUP_1"
    done = cluster.salloc("-N1 -w gpu11 --gres=gpu:2 : -N1 -w gpu2", f"{INFO}; {login} {INFO}")
    assert [layout(info) for info in objects(done.stdout)] == [
        [("gpu11", 2, 2), ("gpu2", 1, 0)]
    ] * 2


def test_array_tasks(cluster):
    job = cluster.sbatch("--array=4,7", INFO)
    tasks = objects(job.output)
    assert [(t["array_job_id"], t["array_task_id"]) for t in tasks] == [
        (job.id, "4"),
        (job.id, "7"),
    ]
    assert len(set(column(tasks, "job_id"))) == 2


@pytest.mark.parametrize(
    ("options", "submitter"),
    [
        ("-N1 -n2 --gpus-per-node=2 --array=3", "srun -n1"),
        ("-N3 --ntasks-per-node=1 -w gpu[1-2,10]", "srun"),  # The same shape as the new job.
        pytest.param("-N1", "torchrun --standalone --no-python", marks=pytest.mark.framework),
        pytest.param("-N1", "mpirun.openmpi --allow-run-as-root -n 1", marks=pytest.mark.framework),
    ],
)
@pytest.mark.long(but_first=True)
def test_a_job_ignores_what_it_inherited(cluster, options, submitter):
    Path("child.sh").write_text(
        f"#!/bin/bash\n{SOURCE}{INFO}\ninit_dist_env\necho plan $WORLD_SIZE ${{RANK-none}}\n"
        f"srun {INFO}\n"
    )
    submit = '[ "$SLURM_PROCID" != 0 ] || sbatch --parsable -N3 -w "gpu[1-2,10]" child.sh >child.id'
    cluster.sbatch(options, f"{submitter} sh -c '{submit}'")
    child = cluster.wait(wait_for_line("child.id"))
    plan, *tasks = objects(child.output)
    assert (plan["context"], plan["rank"], plan["array_task_id"]) == ("batch", None, None)
    assert layout(plan) == [("gpu1", 1, 0), ("gpu2", 1, 0), ("gpu10", 1, 0)]
    assert "plan 3 none\n" in child.output
    assert sorted(column(tasks, "rank")) == [0, 1, 2]
    assert the_same(tasks, "launcher") == "srun"


def test_an_inherited_task_count_that_equals_the_cpu_count(cluster):
    Path("child.sh").write_text(f"#!/bin/bash\n{SOURCE}init_dist_env; srun {INFO}; {INFO}\n")
    cluster.sbatch("-N1 -n16", "sbatch --parsable -N1 --exclusive child.sh >child.id")
    task, plan = objects(cluster.wait(wait_for_line("child.id")).output)
    assert (task["world_size"], plan["world_size"]) == (1, 4)


def test_a_job_submitted_from_a_heterogeneous_one_is_not_heterogeneous(cluster):
    cluster.sbatch("", f"{HET}sbatch --parsable -N1 -w gpu11 --wrap '{INFO}' >child.id\n")
    (info,) = objects(cluster.wait(wait_for_line("child.id")).output)
    assert layout(info) == [("gpu11", 1, 0)]


def test_salloc_from_within_a_step(cluster):
    done = cluster.run("srun", "--gres=gpu:1", "salloc", "-N2", "-x", "gpu1", INFO)
    (info,) = objects(done.stdout)
    assert (info["context"], info["rank"], info["node_name"]) == ("salloc", None, None)
    assert layout(info) == [("gpu2", 1, 0), ("gpu10", 1, 0)]


def test_the_shell_that_salloc_opens_on_a_node_is_no_task(cluster):
    # This is what LaunchParameters=use_interactive_step makes salloc run.
    done = cluster.salloc("-N2 --gres=gpu:2", f"srun --interactive --preserve-env {INFO}")
    (info,) = objects(done.stdout)
    assert (info["context"], info["rank"], info["world_size"]) == ("salloc", None, 4)


@pytest.mark.long(but_first=True)
def test_mpi_ranks_in_a_batch_script(cluster, mpirun):
    tasks = ranks(cluster.sbatch("-N3 --ntasks-per-node=2", f"{mpirun} {INFO}").output)
    assert the_same(tasks, "launcher") == ("mpich" if "openmpi" not in mpirun else "openmpi")
    assert column(tasks, "node_name") == ["gpu1", "gpu1", "gpu2", "gpu2", "gpu10", "gpu10"]
    assert column(tasks, "node_rank") == [0, 0, 1, 1, 2, 2]
    assert column(tasks, "local_rank") == [0, 1] * 3
    assert (the_same(tasks, "primary"), the_same(tasks, "world_size")) == ("gpu1", 6)
    for task in tasks:
        assert column(task["nodes"], "slots") == [2, 2, 2]


def test_slurms_own_pmi_is_not_mistaken_for_mpich(cluster):
    tasks = objects(cluster.run("srun", "-N2", "--mpi=pmi2", INFO).stdout)
    assert column(tasks, "launcher") == ["srun", "srun"]


@pytest.mark.framework
@pytest.mark.long
def test_torchrun_outranks_the_step_that_started_it(cluster):
    torchrun = "torchrun --nnodes=2 --nproc-per-node=2 --node-rank=$SLURM_NODEID"
    master = "--master-addr=$MASTER_ADDR --master-port=$MASTER_PORT"
    script = f"{SOURCE}init_dist_env; srun sh -c '{torchrun} {master} --no-python {INFO}'"
    tasks = ranks(cluster.salloc("-N2", script).stdout)
    assert the_same(tasks, "launcher") == "torchrun"
    assert column(tasks, "rank") == [0, 1, 2, 3]
    assert column(tasks, "node_rank") == [0, 0, 1, 1]
    assert the_same(tasks, "primary") == "gpu1"
    assert [node[:2] for node in layout(tasks[3])] == [("gpu1", 2), ("gpu2", 2)]


def test_unknown_counts_are_none_and_needing_them_is_an_error(cluster):
    without_scontrol = "env PATH=/nowhere $(command -v disthelpers)"
    script = f"{without_scontrol} info --json; {without_scontrol} hostfile -o -"
    done = cluster.salloc("-N2 --gres=gpu:2", script, status=1)
    assert layout(objects(done.stdout)[0]) == [("gpu1", None, None), ("gpu2", None, None)]
    assert "--ntasks-per-node or --gpus-per-node" in done.stderr


def test_the_table_names_each_source(cluster):
    table = cluster.sbatch("-N3 -n7 --gpus-per-node=a100:2", f"{SOURCE}dist_info").output
    rows = [line.split() for line in table.splitlines()]
    assert ["nodes", "gpu[1-2,10]", "SLURM_JOB_NODELIST"] in rows
    assert ["slots", "5,1(x2)", "SLURM_TASKS_PER_NODE"] in rows
    assert ["gpus", "2(x3)", "SLURM_GPUS_ON_NODE"] in rows


def test_a_job_that_an_array_task_submits_is_no_part_of_the_array(cluster):
    Path("inner").write_text(
        f"""#!/bin/bash\n{SOURCE}dist_info --json; srun disthelpers info --json
        dist_run --quiet --no-label -- sh -c 'disthelpers info --json; ! env | grep SLURM_ARRAY'"""
    )
    cluster.sbatch("--array=3", "sbatch --wait --output=inner.out inner")
    jobs = objects(Path("inner.out").read_text())
    assert [(job["array_job_id"], job["array_task_id"]) for job in jobs] == [(None, None)] * 3
