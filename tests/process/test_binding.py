"""Binding real processes on this machine."""

import os

import pytest
from harness import cli

from disthelpers import InputError, dist_run
from disthelpers.job.binding import share_out
from disthelpers.system.ranges import compress_ranges

SHOW = "echo $LOCAL_RANK $OMP_NUM_THREADS $(awk '/Cpus_allowed_list/ {print $2}' /proc/self/status)"


def expected_lines(ranks):
    shares = share_out(os.sched_getaffinity(0), ranks)
    return [f"{rank} {it.threads} {compress_ranges(it.cpus)}" for rank, it in enumerate(shares)]


def test_dist_run_binds_and_a_dry_run_shows_it():
    launch = ["run", "--no-label", "--nproc-per-node=2", "--bind=cores"]
    assert sorted(cli(*launch, "sh", "-c", SHOW).stdout.splitlines()) == expected_lines(2)
    plan = cli(*launch, "--dry-run", "true").stdout
    for line in expected_lines(2):
        assert "rank {0}: CPUs {2}, {1} thread(s)\n".format(*line.split()) in plan
    own = cli(*launch, "printenv", "OMP_NUM_THREADS", env={"OMP_NUM_THREADS": 7})
    assert own.stdout == "7\n7\n"


def test_exec_shares_out_what_the_tasks_have_between_them():
    launch = ["run", "--no-label", "--nproc-per-node=2", "--bind=cores"]
    done = cli(*launch, "disthelpers", "exec", "--bind=cores", "sh", "-c", SHOW)
    assert sorted(done.stdout.splitlines()) == expected_lines(2)


def test_a_task_whose_neighbour_does_not_bind_goes_on_unbound():
    script = "[ $RANK = 0 ] || exit 0; disthelpers exec --bind cores -- echo went on"
    env = {"DISTHELPERS_TIMEOUT": 0.2}
    done = cli("run", "--no-label", "--nproc-per-node=2", "sh", "-c", script, env=env)
    assert (done.stdout, "rank 0 is not bound" in done.stderr) == ("went on\n", True)


def test_what_cannot_be_bound_is_refused():
    with pytest.raises(InputError, match="choose from gpu, cores, none"):
        dist_run(["true"], bind="numa")
    assert (
        "starts the ranks itself" in cli("run", "--bind=gpu", "torchrun", "a.py", status=2).stderr
    )
