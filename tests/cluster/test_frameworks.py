"""Each framework's real package, on CPUs, over two nodes."""

import json
import re
from pathlib import Path

import pytest
from cluster.outputs import (
    PROGRAMS,
    SHOW,
    SOURCE,
    column,
    expected_sums,
    objects,
    ranks,
    sums,
    the_same,
)
from harness import await_ranks, text_of

pytestmark = pytest.mark.framework

LAUNCHERS = {"run": "dist_run --no-label", "exec": "srun disthelpers exec"}


def hosts_by_rank(cluster, job, launch):
    """Launch a program that is quick to start. Its launchers have to meet to number the ranks."""
    Path("show.py").write_text(f"import os; os.system({SHOW!r})")
    found = ranks(cluster.sbatch(job, f"{SOURCE}{launch} show.py").output)
    assert column(found, "RANK") == list(map(str, range(int(the_same(found, "WORLD_SIZE")))))
    return column(found, "host")


@pytest.mark.parametrize(
    "launch",
    [
        "dist_run --no-label -- timeout 1h torchrun",
        "dist_run --no-label -- env A=1 bash -c 'cd . && torchrun $0'",
        "srun disthelpers exec -- python -u -m torch.distributed.run",
    ],
)
@pytest.mark.long(but_first=True)
def test_torchrun_needs_no_options(cluster, launch):
    assert hosts_by_rank(cluster, "-N2 --gpus=5 -n2", launch) == [*["gpu1"] * 4, "gpu2"]


@pytest.mark.long
def test_torchruns_workers_get_one_sigterm_and_all_their_time(cluster):
    Path("rank").write_text(f"SLURM_PROCID=$RANK exec python {PROGRAMS}/saver.py TERM 32")
    job = cluster.submit("-N1 --gpus=2", SOURCE + "dist_run torchrun --no-python sh rank")
    await_ranks(2, "up{}")
    cluster.run("scancel", "--batch", "--signal=TERM", job)
    cluster.wait(job, status=143)
    assert [text_of(f"got{rank}") + text_of(f"saved{rank}") for rank in range(2)] == [
        "TERM\n\n"
    ] * 2


@pytest.mark.long
def test_plain_srun_torchrun_joins_all_nodes(cluster):
    script = SOURCE + "init_dist_env; srun torchrun examples/allreduce.py"
    output = cluster.sbatch("-N2", script).output
    assert [(rank, total) for rank, _, total in sums(output)] == [(0, 3), (1, 3)]


def test_a_warning_signal_reaches_torchruns_workers(cluster):
    Path("rank").write_text("trap 'kill $!; exit 0' USR1; sleep 600 & echo >up$RANK; wait; exit 1")
    job = cluster.submit("-N1 --gpus=2", SOURCE + "dist_run torchrun --no-python sh rank")
    await_ranks(2, "up{}")
    cluster.run("scancel", "--batch", "--signal=USR1", job)
    assert "may have only saved" in cluster.wait(job, status=138).output


@pytest.mark.parametrize("launch", LAUNCHERS.values(), ids=LAUNCHERS)
def test_tf_config_has_a_port_that_is_free_on_each_workers_node(cluster, launch):
    Path("worker.py").write_text(
        """if 1:
        import disthelpers, json, os, socket
        config = json.loads(text := os.environ["TF_CONFIG"])
        address, _, port = config["cluster"]["worker"][config["task"]["index"]].partition(":")
        server = socket.create_server((address, int(port)))
        assert disthelpers.init_dist_env("tensorflow")["TF_CONFIG"] == text
        print(text)"""
    )
    script = f"{SOURCE}{launch} --for tensorflow python worker.py"
    found = objects(cluster.sbatch("-N3 --gpus-per-node=2", script).output)
    assert sorted(config["task"]["index"] for config in found) == [0, 1, 2]
    (workers,) = {json.dumps(config["cluster"]["worker"]) for config in found}
    addresses = [worker.partition(":")[0] for worker in json.loads(workers)]
    assert addresses == [cluster.address(node) for node in ("gpu1", "gpu2", "gpu10")]


def test_jax(cluster):
    Path("train.py").write_text(
        """if 1:
        import jax, socket
        from jax.experimental.multihost_utils import process_allgather
        jax.distributed.initialize()
        rank, size = jax.process_index(), jax.process_count()
        total = process_allgather(jax.numpy.array(rank + 1)).sum()
        print(f"rank {rank} of {size} on {socket.gethostname()}: sum {total}")"""
    )
    proxy = {"https_proxy": "http://127.0.0.1:9", "no_proxy": "gpu1,gpu2"}  # It leads nowhere.
    script = SOURCE + "dist_run --for jax python train.py"
    output = cluster.sbatch("-N2 --gpus=3", script, env=proxy).output
    assert sums(output) == expected_sums("gpu1", "gpu1", "gpu2")


def test_accelerate(cluster):
    Path("train.py").write_text(
        """if 1:
        import accelerate, socket, torch
        it = accelerate.Accelerator(cpu=True)
        total = it.reduce(torch.tensor(it.process_index + 1), "sum")
        rank, size = it.process_index, it.num_processes
        print(f"rank {rank} of {size} on {socket.gethostname()}: sum {total}")
        it.end_training()
        from leave import leave; leave()"""
    )
    script = SOURCE + "dist_run sh -c 'accelerate launch --cpu train.py'"
    output = cluster.sbatch("-N2", script, env={"PYTHONPATH": PROGRAMS}).output
    assert sums(output) == expected_sums("gpu1", "gpu2")


@pytest.mark.long
def test_accelerates_launcher_for_several_gpus(cluster):
    launch = "dist_run --no-label accelerate launch --multi_gpu"
    assert hosts_by_rank(cluster, "-N2 --gpus-per-node=2", launch) == [
        "gpu1",
        "gpu1",
        "gpu2",
        "gpu2",
    ]


def test_deepspeed(cluster):
    Path("train.py").write_text(
        """if 1:
        import disthelpers, runpy
        disthelpers.init_dist_env()  # It must leave DeepSpeed's ranks alone.
        runpy.run_path("examples/sum_ranks.py")"""
    )
    script = SOURCE + "srun disthelpers exec deepspeed train.py"
    output = cluster.sbatch("-N2 -n2 --gpus=5", script, env={"DS_ACCELERATOR": "cpu"}).output
    assert sums(output) == expected_sums(*["gpu1"] * 4, "gpu2")


@pytest.mark.long
def test_lightning_and_transformers_under_the_default(cluster):
    Path("train.py").write_text(
        """if 1:
        import lightning.fabric, torch, transformers
        fabric = lightning.fabric.Fabric(accelerator="cpu", strategy="ddp", devices=1, num_nodes=2)
        fabric.launch()
        total = fabric.all_reduce(torch.tensor(fabric.global_rank + 1), reduce_op="sum")
        trainer = transformers.TrainingArguments("out", use_cpu=True, report_to=[])
        print(f"seen {total:.0f} {trainer.process_index}/{trainer.world_size}")
        from leave import leave; leave()"""
    )
    script = SOURCE + "dist_run python train.py"
    output = cluster.sbatch("-N2", script, env={"PYTHONPATH": PROGRAMS}).output
    assert sorted(re.findall(r"seen (.*)", output)) == ["3 0/2", "3 1/2"]
