"""Standard input on several nodes."""

import pytest
from cluster.outputs import SOURCE


def test_each_node_reads_a_script_again_in_its_retry(cluster):
    script = """dist_each --stdin all --retries 1 --wait 0 -- bash -s <<'END'
echo try $DISTHELPERS_ATTEMPT; [ $SLURMD_NODENAME = gpu1 ] || exit 4
END"""
    output = cluster.sbatch("-N2", SOURCE + script, status=4).output
    assert sorted(line for line in output.splitlines() if line.startswith("[")) == [
        "[gpu1] try 1",
        "[gpu2] try 1",
        "[gpu2] try 2",
    ]


def test_one_rank_on_another_node_gets_much_input(cluster):
    script = "seq 500000 | dist_run --quiet --stdin 2 -- wc -l"
    output = cluster.sbatch("-N2 --ntasks-per-node=2", SOURCE + script).output
    assert sorted(output.splitlines()) == [
        "[gpu1:0] 0",
        "[gpu1:1] 0",
        "[gpu2:2] 500000",
        "[gpu2:3] 0",
    ]


def test_a_loop_keeps_its_lines_and_a_script_reaches_all_nodes(cluster):
    script = """printf 'a\\nb\\n' | while read -r x; do dist_run --quiet -- echo $x; done
        dist_run --quiet -- sh -s <<<'echo c'"""
    lines = cluster.sbatch("-N2", SOURCE + script).output.splitlines()
    assert sorted(lines) == [f"[{rank}] {x}" for rank in ("gpu1:0", "gpu2:1") for x in "abc"]


@pytest.mark.parametrize("mpirun", ["openmpi4", "mpich"], indirect=True)
@pytest.mark.long(but_first=True)
def test_under_mpirun_rank_0_gets_it(cluster, mpirun):
    run = f"dist_mpirun --quiet --mpirun {mpirun.split()[0]} --"
    script = f"seq 3 | while read -r x; do {run} true; echo $x; done; seq 50000 | {run} wc -l"
    lines = cluster.sbatch("-N2 --ntasks-per-node=1", SOURCE + script).output.split()
    assert sorted(line for line in lines if line.isdecimal()) == ["0", "1", "2", "3", "50000"]


@pytest.mark.parametrize("runtime", ["podman", "apptainer"])
def test_a_container_gets_it_and_takes_no_more(cluster, store, runtime):
    image = store.image("shell", runtime)
    run = f"dist_run --quiet --no-label --runtime {runtime} --container {image} --"
    script = f"seq 3 | {{ {run} sh -c 'read x; echo got $x'; cat; }}"
    assert cluster.sbatch("-N1", SOURCE + script).output == "got 1\n2\n3\n"
