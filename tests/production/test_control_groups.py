"""Jobs of a plain user, whose cores, memory and devices Slurm confines."""

import json
import re
from pathlib import Path

import pytest
from cluster.outputs import column, ranks
from harness import await_ranks, text_of

SOURCE = "source dist_helpers.sh\n"
# Device LOCAL_RANK is that one of the files which the rank can open.
OPEN_GPU = """opened=$(for it in /dev/nvidia?; do (true <>$it) 2>/dev/null && echo $it; done)
own=$(echo "$opened" | sed -n $((LOCAL_RANK + 1))p)
printf '{"rank": %s, "gpu": "%s"}\\n' $RANK $(hostname)$own
"""


@pytest.mark.parametrize(
    ("header", "count"),
    [
        ("--gpus-per-node=2 -c2", 4),
        ("--gres=gpu:3 --cpus-per-gpu=2", 6),
        ("--gpus=5 --cpus-per-gpu=2", 5),
        ("-n4 --ntasks-per-node=2 --gpus-per-task=1", 4),
        ("--exclusive", 8),
        ("--exclusive --gres=gpu:2", 8),
    ],
)
def test_each_rank_opens_a_gpu_of_its_own(guests, header, count):
    script = f"{SOURCE}cat >open <<'END'\n{OPEN_GPU}END\ndist_run --no-label -- sh open"
    output = guests.sbatch(f"-N2 {header}", script).output
    gpus = column(ranks(output), "gpu")
    assert all("/dev/nvidia" in gpu for gpu in gpus), output
    assert len(set(gpus)) == len(gpus) == count
    assert "warning" not in output


def test_a_job_cannot_open_the_other_gpus(guests):
    output = guests.sbatch("--gpus=1", "for it in /dev/nvidia?; do true <>$it || :; done").output
    assert output.count("Operation not permitted") == 3


def test_a_rank_that_outgrows_the_jobs_memory(guests):
    program = 'import os, time; b"1" * 2**29 if os.environ["RANK"] == "1" else time.sleep(600)'
    script = f"{SOURCE}dist_run --report report -- python3 -c '{program}'"
    output = guests.sbatch("-N2 --mem=200M", script, status=137).output
    report = json.loads(text_of("report"))
    assert (report["failure"]["cause"], report["failure"]["rank"]) == ("memory", 1)
    assert re.search(r"200 MiB.*--mem", output, re.DOTALL), output
    assert report["exclude"] == []


def ptrace_scope(guests, scope):
    setting = "/proc/sys/kernel/yama/ptrace_scope"
    return guests.changed(f"echo {scope} >{setting}", f"echo 0 >{setting}")


@pytest.mark.parametrize("scope", [0, 1, 2])
def test_stacks_of_a_hang(guests, scope):
    script = f"{SOURCE}dist_run --nproc-per-node 2 --stall-timeout 20 -- python3 hang.py"
    with ptrace_scope(guests, scope):
        output = guests.sbatch("-N2 -c2", script, status=124).output
    assert re.search(r"rank 1 \(gpu1\) +load_batch \(hang.py:\d+\)", output), output
    assert re.search(r"ranks 0,2-3 .*wait_for_the_others", output), output
    # Only where py-spy cannot attach at all are the ranks aborted for their stacks.
    assert ("Fatal Python error: Aborted" in output) == (scope == 2)


WARNED = f"#!/bin/bash\n#SBATCH --signal=B:USR1@60\nset -eo pipefail\n{SOURCE}"


@pytest.mark.parametrize(
    ("scope", "form"), [(0, "{} | tee log"), (1, "exec > >(tee log); {}")], ids=["pipe", "exec"]
)
def test_ranks_save_behind_tee(guests, scope, form):
    rank = """sh -c 'trap "echo saved; exit 0" USR1; echo >up$RANK; sleep 600 & wait'"""
    with ptrace_scope(guests, scope):
        job = guests.submit("-N2", WARNED + form.format(f"dist_run -- {rank}"))
        await_ranks(2, "up{}")
        guests.run("scancel", "--batch", "--signal=USR1", job)
        guests.wait(job, status=138)
    assert text_of("log").count("saved") == 2


def test_a_pipeline_that_cannot_get_its_warning_is_refused(guests):
    script = f"{WARNED}dist_run --requeue-on USR1 -- touch ran | tee log"
    with ptrace_scope(guests, 1):
        output = guests.sbatch("-N2 --requeue", script, status=2).output
    assert "exec > >(tee FILE)" in output
    assert not Path("ran").exists()
