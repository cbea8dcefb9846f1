from pathlib import Path

import pytest
from cluster.outputs import SOURCE
from harness import text_of, wait_for_line, wait_until

WORKER = """
trap 'echo USR1 >>signals' USR1
echo $DISTHELPERS_ATTEMPT >>attempts
until [ -e done ]; do sleep 0.05; done
"""


@pytest.mark.parametrize(
    "line",
    [
        "run_with_retry --wait 0 -- srun sh worker",
        "srun disthelpers retry --wait 0 -- sh worker",
        "run_with_retry 'srun sh worker' 3 1",
    ],
)
def test_nothing_runs_after_scancel(cluster, line):
    Path("worker").write_text(WORKER)
    job_id = cluster.submit("-N1", f"#!/bin/bash\n{SOURCE}{line}\ntouch went-on\n")
    wait_for_line("attempts")
    cluster.run("scancel", job_id)
    cluster.wait(job_id, status=None)
    assert text_of("attempts") == "1\n"
    assert not Path("went-on").exists()


def test_a_warning_to_the_batch_shell_reaches_the_command(cluster):
    Path("worker").write_text(WORKER)
    job_id = cluster.submit("-N1", f"{SOURCE}run_with_retry -- sh worker; echo went on")
    wait_for_line("attempts")
    cluster.run("scancel", "--batch", "--signal=USR1", job_id)
    wait_until(lambda: text_of("signals"), "the signal")
    Path("done").touch()
    assert cluster.wait(job_id).output == "went on\n"
    assert text_of("signals") == "USR1\n"


def test_a_time_out_ends_the_step_on_every_node(cluster):
    task = "sh -c '[ $DISTHELPERS_ATTEMPT = 2 ] || exec sleep 600; hostname'"
    done = cluster.salloc("-N2", f"{SOURCE}run_with_retry --timeout 6 --wait 0 -- srun {task}")
    assert sorted(done.stdout.split()) == ["gpu1", "gpu2"]
    assert "status 124" in done.stderr


def test_a_script_that_traps_term_gets_no_further_try(cluster):
    Path("worker").write_text(WORKER)
    script = f"#!/bin/bash\n{SOURCE}trap 'echo bye' TERM; run_with_retry 'sh worker' 3 0"
    job_id = cluster.submit("-N1", script)
    wait_for_line("attempts")
    cluster.run("scancel", job_id)
    assert "bye" in cluster.wait(job_id, status=None).output
    assert text_of("attempts") == "1\n"


@pytest.mark.parametrize("line", ["--wait 0 -- srun sh worker", "'srun sh worker' 3 0"])
def test_a_cancelled_step_is_not_retried(cluster, line):
    Path("worker").write_text(WORKER)
    job_id = cluster.submit("-N1", f"{SOURCE}run_with_retry {line}")
    wait_for_line("attempts")
    cluster.run("scancel", f"{job_id}.0")
    assert "its step was cancelled" in cluster.wait(job_id, status=137).output
    assert text_of("attempts") == "1\n"


def test_a_step_whose_task_is_killed_is_retried(cluster):
    task = "sh -c '[ $DISTHELPERS_ATTEMPT$SLURM_PROCID != 11 ] || kill -9 $$'"
    done = cluster.sbatch("-N2", f"{SOURCE}run_with_retry --wait 0 -- srun -K {task}")
    assert "(try 1 of 3); retrying" in done.output
