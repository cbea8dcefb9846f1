"""CPUs 0-3 are NUMA node 0, and a core's threads are neighbours. GPUs 0 and 1 are on node 1."""

import pytest
from cluster.outputs import column, ranks

SOURCE = "source dist_helpers.sh\n"
NEAR_GPUS = ["4-5", "6-7", "0-1", "2-3"]


def bound(output):
    return [(rank["cpus"], rank["threads"]) for rank in ranks(output)]


@pytest.mark.parametrize(
    "launch",
    [
        "dist_run --no-label --bind gpu",
        "dist_mpirun --bind gpu",
        "srun --ntasks-per-node=4 -c2 --gpus-per-node=4 disthelpers exec --bind gpu",
    ],
)
def test_each_rank_runs_beside_its_gpu(guests, launch):
    with guests.nvidia_driver():
        output = guests.sbatch("-N2 --exclusive", f"{SOURCE}{launch} -- sh cpus.sh").output
    assert bound(output) == [(cpus, "2") for cpus in NEAR_GPUS] * 2
    assert "warning" not in output


def test_tasks_that_slurm_has_given_one_gpu_each(guests):
    script = "srun disthelpers exec --bind gpu -- sh cpus.sh"
    with guests.nvidia_driver():
        output = guests.sbatch("-N1 -n4 -c2 --gpus-per-task=1", script).output
    # Slurm hands out /dev/nvidia0 first, which is on NUMA node 0.
    assert column(ranks(output), "cpus") == ["0-1", "2-3", "4-5", "6-7"]


def test_a_mask_and_a_dry_run(guests):
    launch = "dist_run --no-label --bind gpu --nproc-per-node 2 --env CUDA_VISIBLE_DEVICES=3,0"
    with guests.nvidia_driver():
        script = f"{SOURCE}{launch} -- sh cpus.sh; {launch} --dry-run true"
        output = guests.sbatch("--exclusive", script).output
    assert bound(output) == [("0-3", "4"), ("4-7", "4")]
    assert "rank 0: CPUs 0-3, 4 thread(s)\n" in output
    assert "rank 1: CPUs 4-7, 4 thread(s)\n" in output


def test_a_job_with_no_core_near_its_gpus(guests):
    # Another job takes the first NUMA node's GPUs, and this one gets that node's other core.
    other = guests.submit("-w gpu1 --gpus=2 -c2", "sleep 3600")
    script = f"{SOURCE}grep Cpus_allowed_list /proc/self/status; dist_run --no-label --bind gpu"
    with guests.nvidia_driver():
        output = guests.sbatch("-w gpu1 --gpus=1 -c2", f"{script} -- sh cpus.sh").output
    guests.run("scancel", other)
    assert "Cpus_allowed_list:\t2-3\n" in output
    assert bound(output) == [("2-3", "2")]
    assert "too few cores near the GPU of local rank 0" in output


def test_cores_stay_within_a_job_without_hyper_threads(guests):
    script = f"""{SOURCE}dist_run --no-label --nproc-per-node 2 --bind cores -- sh cpus.sh
        dist_run --no-label --nproc-per-node 2 -- sh cpus.sh >unbound"""
    output = guests.sbatch("--hint=nomultithread -c2", script).output
    assert bound(output) == [("0-1", "1"), ("2-3", "1")]
    with open("unbound") as file:
        assert bound(file.read()) == [("0-3", "1")] * 2


@pytest.mark.parametrize("launch", ["dist_run --no-label", "dist_mpirun"])
def test_binding_holds_in_containers(guests, runtime, launch):
    options = f"--runtime {runtime} --container mini --mount /usr:ro --nproc-per-node 2"
    output = guests.sbatch("-c4", f"{SOURCE}{launch} {options} --bind cores -- sh cpus.sh").output
    assert bound(output) == [("0-1", "2"), ("2-3", "2")]
