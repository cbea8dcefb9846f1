"""Many nodes, many launches and many jobs. The fixture checks that no process is left."""

import json
import shutil
from pathlib import Path

import pytest
from cluster.outputs import SHOW, SOURCE, column, expected_sums, objects, ranks, sums, the_same
from harness import text_of

MANY = [f"n{index}" for index in range(1, 33)]


@pytest.mark.heavy
@pytest.mark.long
def test_thirty_two_nodes(cluster_of):
    large_cluster = cluster_of(32)
    script = f"""dist_doctor --json >doctor
        dist_each --fold -- echo same >each
        dist_run -- python examples/sum_ranks.py >run
        srun --ntasks-per-node=2 -n64 --overcommit disthelpers exec -- {SHOW} >exec"""
    large_cluster.sbatch("-N32", SOURCE + script)
    assert {check["status"] for check in json.loads(text_of("doctor"))["checks"]} == {"ok"}
    assert text_of("each").split()[1::2] == ["n[1-32]", "same"]
    assert sums(text_of("run")) == expected_sums(*MANY)
    tasks = ranks(text_of("exec"))
    assert column(tasks, "RANK") == list(map(str, range(64)))
    assert the_same(tasks, "MASTER_ADDR") == large_cluster.address("n1")
    assert the_same(tasks, "MASTER_PORT")


@pytest.mark.long
def test_a_hundred_launches_in_a_row(cluster):
    script = "for _ in $(seq 100); do dist_run --no-label -- sh -c 'echo $MASTER_PORT'; done"
    ports = cluster.salloc("-N2", SOURCE + script, timeout=600).stdout.split()
    assert len(ports) == 200
    assert ports[::2] == ports[1::2]


@pytest.mark.heavy
def test_sixteen_jobs_on_the_same_nodes_at_once(cluster):
    Path("rank").write_text(
        f"""{SHOW}; touch up.$SLURM_JOB_ID.$RANK
        until [ $(ls up.* | wc -l) = 32 ]; do sleep 0.2; done
        exec python examples/sum_ranks.py"""
    )
    launches = ["dist_run --no-label", "srun disthelpers exec"] * 8
    options = "-N2 -w gpu[1-2] --mem=1G"
    jobs = [cluster.submit(options, f"{SOURCE}{launch} -- sh rank") for launch in launches]
    outputs = [cluster.wait(job).output for job in jobs]
    assert [sums(output) for output in outputs] == [expected_sums("gpu1", "gpu2")] * 16
    assert len({the_same(objects(output), "MASTER_PORT") for output in outputs}) == 16


def test_no_rank_and_no_agent_asks_slurm(cluster, tmp_path):
    Path("spies").mkdir()
    for name in ("scontrol", "squeue", "sinfo", "sacct"):
        Path("spies", name).write_text(
            f'#!/bin/sh\necho "$(hostname)" >>{tmp_path}/calls\nexec {shutil.which(name)} "$@"'
        )
        Path("spies", name).chmod(0o755)
    Path("task").write_text(
        SOURCE + "dist_info; init_dist_env; init_node_info; load_fabric_env; write_hostfile -o -"
    )
    script = """PATH=$PWD/spies:$PATH
        srun bash -e task; dist_run bash -e task; dist_each true; dist_doctor"""
    cluster.salloc("-N3 --gpus=5", SOURCE + script)
    assert set(text_of("calls").split()) == {"login"}


def test_text_stays_text_through_the_shell_and_srun(cluster):
    words = [
        "-n",
        "a b",
        "$(touch expanded)",
        "`touch expanded`",
        "'\"\\",
        "x\ny",
        "",
        "%j",
        "\udcff",
    ]
    directory = Path("-a b,$(touch expanded)'\"%j\n")
    directory.mkdir()
    Path("words").write_bytes(b"".join(f"{w}\0".encode(errors="surrogateescape") for w in words))
    Path("show.py").write_text(
        "import json, os, sys\n"
        "print(json.dumps({'all': [os.getcwd(), os.environ['V'], *sys.argv[1:]]}))"
    )
    script = """mapfile -d '' words <words; cd ./-a*; export V="${words[*]}"
        for launch in 'dist_run --no-label' 'dist_each --no-label' 'srun disthelpers exec'; do
            $launch -- python ../show.py "${words[@]}"
        done"""
    found = objects(cluster.sbatch("-N2", SOURCE + script).output)
    assert column(found, "all") == [[str(directory.resolve()), " ".join(words), *words]] * 6
    assert not list(Path().rglob("expanded"))
