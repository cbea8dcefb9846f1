"""Whatever a job's header asks for, its ranks can use all of it, or the launch says why not."""

import json
import re
from pathlib import Path

import pytest
from cluster.outputs import SHOW, SOURCE, column, objects, ranks
from hypothesis import Phase, assume, example, given, settings
from hypothesis import strategies as st

from disthelpers import expand_hostlist

WITH_THREADS = "Sockets=2 CoresPerSocket=4 ThreadsPerCore=2"
RANK = """printf '{"host": "%s", "local": %s, "gpus": "%s", "cpus": %s, "step": "%s"}\\n' \\
    $SLURMD_NODENAME $LOCAL_RANK "$CUDA_VISIBLE_DEVICES" $SLURM_CPUS_ON_NODE \\
    "$([ $LOCAL_RANK != 0 ] || scontrol -o show step $SLURM_JOB_ID.$SLURM_STEP_ID)"
"""


def one_of(*choices):
    return st.sampled_from(["", *choices])


headers = st.tuples(
    st.sampled_from(["-N1", "-N2", "-N3"]),
    one_of("--ntasks=3", "--ntasks=8", *(f"--ntasks-per-node={count}" for count in (1, 2, 4))),
    one_of("--cpus-per-task=2", "--cpus-per-task=3", "--cpus-per-gpu=2", "--mincpus=4"),
    one_of(
        *("--gres=gpu:2", "--gres=gpu:a100:4", "--gres=gpu:1,dcu:1", "--gpus-per-node=3"),
        *("--gpus=4", "--gpus=a100:5", "--gpus-per-task=1", "--gpus=4 --ntasks-per-gpu=2"),
        "--gpus-per-socket=1 --sockets-per-node=2",
    ),
    one_of("--mem=0", "--mem=1G", "--mem-per-cpu=200", "--mem-per-gpu=500"),
    one_of("--exclusive"),
    one_of("--hint=nomultithread", "--gpu-bind=closest", "--distribution=cyclic"),
).map(lambda options: " ".join(filter(None, options)))


def holdings(record):
    """Return each node's CPUs, megabytes and GPU numbers, as the controller has them."""
    found = {}
    for hosts, cpus, memory, gres in re.findall(
        r" Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+) GRES=(.*)", record
    ):
        gpus = re.search(r"gpu[^(]*\(IDX:([\d,-]+)", gres)
        numbers = expand_hostlist(f"[{gpus[1]}]") if gpus else []
        for host in expand_hostlist(hosts):
            found[host] = len(expand_hostlist(f"[{cpus}]")), int(memory), numbers
    return found


def megabytes(step):
    number, unit = re.search(r"mem=([\d.]+)([MG])", step).groups()
    return float(number) * {"M": 1, "G": 1024}[unit]


@pytest.mark.long
def test_generated_headers(cluster_of, request):
    cluster = cluster_of(3, shape=WITH_THREADS, counts_memory=True)
    Path("rank").write_text(RANK)
    script = f"{SOURCE}scontrol -d show job $SLURM_JOB_ID; dist_run --no-label -- sh rank"

    @settings(
        max_examples=request.config.getoption("--headers"), phases=[Phase.explicit, Phase.generate]
    )
    @given(headers)
    @example("-N2 --exclusive")
    @example("-N1 --exclusive --gres=gpu:2")
    @example("-N2 --exclusive --gpus-per-node=2")
    @example("-N2 --ntasks=8 --gres=gpu:4")
    def check(header):
        assume(
            cluster.run(
                "sbatch", "--test-only", *header.split(), "--wrap=true", status=None
            ).returncode
            == 0
        )
        output = cluster.sbatch(header, script).output
        held, found = holdings(output), objects(output)
        assert set(column(found, "host")) == set(held), output
        for rank in found:
            cpus, _, gpus = held[rank["host"]]
            assert (rank["cpus"], rank["gpus"]) == (cpus, ",".join(gpus)), output
            assert not gpus or rank["local"] < len(gpus) or "--nproc-per-node gpu" in output, output
        steps = {re.search(r"StepId=\S+", step)[0]: step for step in column(found, "step") if step}
        memory = sum(memory for _, memory, _ in held.values())
        assert sum(map(megabytes, steps.values())) == pytest.approx(memory, rel=0.01), output
        if "--ntasks" not in header and "--gpus-per-task" not in header:
            assert len(found) == sum(len(gpus) or 1 for _, _, gpus in held.values()), output

    check()

    script = f"{SOURCE}dist_run --nproc-per-node 3 true"
    assert "3 ranks share 2 CPU(s)" in cluster.sbatch("--hint=nomultithread -c2", script).output


def test_more_ranks_than_gpus_are_a_warning_of_the_launch_and_of_the_check(cluster):
    output = cluster.sbatch("-N2 --ntasks=8 --gres=gpu:4", f"{SOURCE}dist_run --check true").output
    assert re.search(r"warning: gpu1: 7 ranks share 4 GPU\(s\).*--nproc-per-node gpu", output)
    assert "7 ranks would share 4 GPU(s)" in output


def test_an_exclusive_job_from_salloc_and_one_with_dcus(cluster):
    show = "dist_run --no-label printenv CUDA_VISIBLE_DEVICES"
    assert cluster.salloc("-N2 --exclusive", SOURCE + show).stdout == "0,1,2,3\n" * 8
    plan = cluster.salloc("-N2 --exclusive --gres=dcu:2", f"{SOURCE}dist_run --dry-run true").stdout
    assert "--gres=dcu:4" in plan


def test_only_launches_that_must_share_a_gpu_draw_a_warning(cluster):
    launch = "dist_run --nproc-per-node 1"
    script = f"""{SOURCE}{launch} sh -c 'echo >up; until [ -e done ]; do sleep 0.02; done' &
        until [ -e up ]; do sleep 0.02; done
        {launch} --env CUDA_VISIBLE_DEVICES=0 true 2>same; {launch} true 2>own; touch done; wait
        {launch} true 2>later"""
    cluster.sbatch("-N1 --gpus=2", script)
    warned = [name for name in ("same", "own", "later") if "warning" in Path(name).read_text()]
    assert warned == ["same"]


@pytest.mark.parametrize("when", ["at submission", "in the script"])
def test_an_arbitrary_distribution_gives_the_files_order(cluster, when):
    Path("hosts").write_text("gpu10*2  # the head\ngpu1\n")
    script = f"{SOURCE}dist_run --no-label {SHOW}"
    if when == "at submission":
        env = {"SLURM_HOSTFILE": "hosts"}
        script += "; dist_info --json >info"
        output = cluster.sbatch("-n3 --distribution=arbitrary", script, env=env).output
        assert json.loads(Path("info").read_text())["primary"] == "gpu10"
    else:
        output = cluster.sbatch("-N3", f"export SLURM_HOSTFILE=hosts\n{script}").output
    assert column(ranks(output), "host") == ["gpu10", "gpu10", "gpu1"]


def test_a_script_is_told_when_srun_will_drop_its_variables(cluster):
    helpers = "init_dist_env; init_node_info; load_fabric_env"
    script = f"{SOURCE}{helpers}; unset SLURM_EXPORT_ENV; {helpers}"
    output = cluster.sbatch("-N2 --export=PATH,SLURM_CONF", script).output
    assert output.count("give it --export=ALL, or `unset SLURM_EXPORT_ENV`") == 3


def test_a_job_that_is_confined_to_no_cpus_is_not_bound(cluster):
    show = "awk '/Cpus_allowed_list/ { print $2 }' /proc/self/status"
    script = f"{SOURCE}{show}; dist_run --quiet --no-label --bind cores {show}"
    own, warning, ranks = cluster.sbatch("-c1", script).output.splitlines()
    assert "the ranks are not bound: the job has 1 of the node's" in warning
    assert ranks == own


def test_a_scripts_hostfile_that_cannot_be_followed_is_refused(cluster):
    script = f"{SOURCE}echo gpu11 >hosts; SLURM_HOSTFILE=hosts dist_run touch ran"
    assert "unset SLURM_HOSTFILE" in cluster.sbatch("-N2", script, status=2).output
    assert not Path("ran").exists()
