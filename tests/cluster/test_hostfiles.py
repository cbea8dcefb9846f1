from collections import Counter
from pathlib import Path

import pytest
from cluster.outputs import SOURCE
from harness import wait_for_line


@pytest.mark.long(but=["openmpi4", "mpich"])
def test_mpi_places_ranks_as_the_file_says(cluster, mpirun):
    dialect, option = ("openmpi", "--hostfile") if "openmpi" in mpirun else ("mpich", "-f")
    if "intelmpi" in mpirun:
        dialect, option = "intel", "-machinefile"
    # Neither the hosts nor the counts are what MPI would take from the allocation.
    Path("wanted").write_text("gpu2:3\ngpu10\n")
    # Open MPI 5.0 sometimes hangs when its ranks end at once, as plain `hostname` does.
    script = f"""{SOURCE}where="disthelpers exec -- hostname"
        {mpirun} {option} "$(write_hostfile --format {dialect} --from wanted)" -n 4 $where
        {mpirun} {option} "$(write_hostfile --format pbs --from wanted)" -n 4 $where
        {mpirun} {option} "$(write_hostfile --format {dialect})" -n 12 $where
    """
    hosts = cluster.sbatch("-N3 --ntasks-per-node=4", script).output.splitlines()
    hosts = [line for line in hosts if line.startswith("gpu")]
    assert Counter(hosts[:4]) == Counter(hosts[4:8]) == {"gpu2": 3, "gpu10": 1}
    assert Counter(hosts[8:]) == {"gpu1": 4, "gpu2": 4, "gpu10": 4}


@pytest.mark.long
def test_a_requeue_duplicates_nothing_and_jobs_do_not_share_a_file(cluster):
    script = f"{SOURCE}write_hostfile >>paths; [ ${{SLURM_RESTART_COUNT-}} ] || sleep 600"
    job_id = cluster.submit("-N2 --gpus=6", script)
    path = wait_for_line("paths")
    cluster.run("scontrol", "requeue", job_id)
    cluster.wait(job_id)
    assert Path("paths").read_text().split() == [path, path]
    assert Path(path).read_text() == "gpu1 slots=4\ngpu2 slots=2\n"
    assert cluster.salloc("-N1", "disthelpers hostfile").stdout.strip() != path
