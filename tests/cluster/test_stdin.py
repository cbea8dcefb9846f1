"""Standard input on several nodes."""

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
