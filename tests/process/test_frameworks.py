"""What each framework is told. The cluster tests run the frameworks themselves."""

import json
from pathlib import Path

import pytest
from environments import BATCH, STEP, changed
from harness import cli

from disthelpers import Job, Node
from disthelpers.rendezvous.framework_choice import choose_framework
from disthelpers.rendezvous.frameworks import FRAMEWORKS, RankContext, WorkerNode

MASTER = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "20000"}
ONE_TASK_EACH = changed(
    STEP,
    """SLURM_STEP_NUM_TASKS=2 SLURM_STEP_TASKS_PER_NODE=1(x2) SLURM_PROCID=1 SLURM_LOCALID=0
    SLURM_GTIDS=1 SLURM_GPUS_ON_NODE=4""",
)


def variables(env, *options):
    return json.loads(cli("env", "--format=json", *options, env=env | MASTER).stdout)


def torchruns(env, *options):
    return {k[4:]: v for k, v in variables(env, *options).items() if k.startswith("PET_")}


@pytest.mark.parametrize(
    ("given", "command", "chosen"),
    [
        (None, "/opt/bin/torchrun train.py", "torchrun"),
        (None, "python3.12 -u -m torch.distributed.run train.py", "torchrun"),
        (None, "accelerate launch train.py", "accelerate"),
        (None, "deepspeed train.py", "deepspeed"),
        (None, "accelerate env", "torch"),
        (None, "python train.py --strategy deepspeed -m torch.distributed.run", "torch"),
        (None, "python deepspeed", "torch"),
        (None, "python", "torch"),
        ("torch", "torchrun train.py", "torch"),
        ("torchrun", "bash wrapper.sh", "torchrun"),
        ("deepspeed", "python train.py", "torch"),
    ],
)
def test_launchers_are_recognised(given, command, chosen):
    assert choose_framework(given, command.split()) == chosen


def test_a_script_tells_torchrun_to_join_all_nodes():
    env = changed(BATCH, "SLURM_GPUS_PER_NODE=2 SLURM_GPUS_ON_NODE=2")
    assert torchruns(env) == {
        "NNODES": "3",
        "NPROC_PER_NODE": "2",
        "RDZV_BACKEND": "c10d",
        "RDZV_ID": "12",
        "RDZV_ENDPOINT": "10.0.0.1:20000",
        "RDZV_CONF": "is_host=1",
    }


def test_a_task_replaces_the_scripts_plan_but_not_the_users_value():
    planned = variables(changed(BATCH, "SLURM_GPUS_PER_NODE=2 SLURM_GPUS_ON_NODE=2"))
    show = ["exec", "--for=torchrun", "env"]
    env = planned | ONE_TASK_EACH
    lines = cli(*show, env=env).stdout.splitlines()
    assert {line for line in lines if line.startswith("PET_")} == {
        *("PET_NNODES=2", "PET_NODE_RANK=1", "PET_NPROC_PER_NODE=4"),
        *("PET_MASTER_ADDR=10.0.0.1", "PET_MASTER_PORT=20000"),
    }
    assert "\nPET_NPROC_PER_NODE=1\n" in cli(*show, env=env | {"PET_NPROC_PER_NODE": 1}).stdout


def test_alone_torchrun_keeps_its_own_defaults():
    assert torchruns({}) == {}


@pytest.mark.parametrize("name", ["torchrun", "tensorflow"])
def test_several_tasks_on_a_node_are_refused(name):
    done = cli("exec", "--for", name, "true", env=STEP | MASTER, status=2)
    assert "--ntasks-per-node=1" in done.stderr


def test_a_script_cannot_set_tf_config_for_several_nodes():
    done = cli("env", "--for=tensorflow", env=changed(BATCH, "SLURM_NTASKS=3") | MASTER, status=2)
    assert "dist_run --for tensorflow" in done.stderr


def test_ipv6_addresses_are_bracketed():
    job = Job("slurm", "task", "srun", nodes=(Node("a", 1),), node_rank=1, rank=1, world_size=2)
    peers = [WorkerNode("a", 1, "fd00::1", 1), WorkerNode("b", 1, "10.0.0.2", 2)]
    context = RankContext(job, {"MASTER_ADDR": "fd00::1", "MASTER_PORT": "5"}, 1, peers)
    assert json.loads(FRAMEWORKS["tensorflow"].variables(context)["TF_CONFIG"]) == {
        "cluster": {"worker": ["[fd00::1]:1", "10.0.0.2:2"]},
        "task": {"type": "worker", "index": 1},
    }
    assert FRAMEWORKS["jax"].variables(context)["JAX_COORDINATOR_ADDRESS"] == "[fd00::1]:5"


@pytest.mark.parametrize("launch", ["run --no-label", "exec"])
def test_deepspeeds_options_come_before_the_users_and_its_hostfile_is_readable(launch):
    Path("deepspeed").write_text('#!/bin/sh\necho "$1 $3 $6"; cat "${2#*=}"')
    Path("deepspeed").chmod(0o755)
    env = {"CUDA_VISIBLE_DEVICES": "0,1"}
    options, hosts = cli(*launch.split(), "./deepspeed", "mine", env=env).stdout.splitlines()
    assert options == "--no_ssh --node_rank=0 mine"
    assert hosts.endswith(" slots=2")
