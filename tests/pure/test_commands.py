"""Finding launchers behind wrappers."""

import os
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from disthelpers import InputError, Job, dist_run
from disthelpers.rendezvous.framework_choice import choose_framework, script_to_run
from disthelpers.rendezvous.frameworks import FRAMEWORKS, RankContext, find_launcher

WRAPPERS = [
    "env A=1",
    "uv run",
    "uv run --frozen --with deepspeed --python python3.11",
    "conda run -n deepspeed --no-capture-output",
    "conda run -p /envs/deepspeed",
    "numactl -l --interleave=all",
    "nsys profile -o out",
    "stdbuf -oL",
    "timeout 1h",
    "apptainer exec --nv image.sif",
    "bash -c 'exec \"$@\"' bash",
]
LAUNCHES = {
    "torchrun train.py": "torchrun",
    "/opt/bin/torchrun --max-restarts 2 -m train": "torchrun",
    "python -X dev -m torch.distributed.run train.py": "torchrun",
    "python3 /venv/bin/torchrun train.py": "torchrun",
    "accelerate launch --cpu train.py": "accelerate",
    "deepspeed train.py --deepspeed": "deepspeed",
    "python train.py --strategy deepspeed other.py": "torch",
    "./train --strategy deepspeed --config c.py": "torch",
    "pip install deepspeed": "torch",
    "which torchrun": "torch",
    "env CACHE=/tmp/deepspeed A=1 python train.py": "torch",
    "swift sft --output_dir out/deepspeed --lr $LR x.py": "torch",
    "./train.py --log_dir torchrun --lr 1": "torch",
    "pixi run -e deepspeed torchrun train.py": "torchrun",
    "conda run -p /envs/deepspeed torchrun /code/run": "torchrun",
}
JOB = Job("slurm", "task", "dist_run", num_nodes=2, world_size=2, rank=1)
CONTEXT = RankContext(JOB, {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "5"})
# With this, a dry run on this machine plans for two nodes of two GPUs.
TWO_NODES = {
    "SLURM_JOB_ID": "1",
    "SLURM_JOB_NODELIST": "n[1-2]",
    "SLURMD_NODENAME": "n1",
    "SLURM_GPUS_PER_NODE": "2",
    "SLURM_GPUS_ON_NODE": "2",
    "SLURM_CONF": "/dev/null",
    "PATH": "/nowhere",
}


def script(text, name="run.sh"):
    Path(name).write_text(f"#!/usr/bin/env bash\n{text}\n")
    Path(name).chmod(0o755)


@pytest.fixture
def plan(capsys):
    def dry_run(line, gpus=2, **options):
        os.environ.update(TWO_NODES, SLURM_GPUS_PER_NODE=str(gpus), SLURM_GPUS_ON_NODE=str(gpus))
        text = dist_run(shlex.split(line), dry_run=True, capture_output=True, **options).stdout
        return text, capsys.readouterr().err

    return dry_run


@given(
    st.lists(st.sampled_from(WRAPPERS), max_size=3),
    st.sampled_from(list(LAUNCHES)),
    st.sampled_from(
        ["{}", "bash -c {quoted}", "sh -euo pipefail -c {quoted}", "bash run.sh", "./run.sh a"]
    ),
)
def test_wrappers_change_nothing(wrappers, launch, form):
    line = " ".join([*wrappers, launch])
    continued = line.replace(" ", " \\\n", 1)
    mentions = '# torchrun x.py\necho "torchrun x.py"; cat <<END\nuse torchrun x.py\nEND'
    others = "mkdir -p logs/deepspeed $T; cp -r deepspeed x.py; command -v torchrun >log || exit"
    code = f"{mentions}\n{others}\n{continued} | tee log"
    script(code)
    command = shlex.split(form.format(line, quoted=shlex.quote(code)))
    assert choose_framework(None, command) == LAUNCHES[launch]


@given(
    st.lists(st.text("bash -c'\"\\\n;#=$torchunyp./", max_size=30), min_size=1, max_size=4),
    st.booleans(),
)
def test_any_command_keeps_its_words(words, as_code):
    command = ["bash", "-c", " ".join(words)] if as_code else words
    assert FRAMEWORKS["accelerate"].command(command, CONTEXT, None) == command
    assert find_launcher(command, ".") is None or "torchrun" in " ".join(command)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("uv run accelerate launch x.py", "uv run accelerate launch OPTIONS x.py"),
        (
            "bash -c 'cd a; accelerate \"launch\" x.py'",
            'bash -c cd a; accelerate "launch" OPTIONS x.py',
        ),
    ],
)
def test_our_options_follow_the_launcher_wherever_it_stands(line, expected):
    entry = FRAMEWORKS["accelerate"]
    options = " ".join(entry.launcher_options(CONTEXT, None))
    words = entry.command(shlex.split(line), CONTEXT, None)
    assert " ".join(words) == expected.replace("OPTIONS", options)


@pytest.mark.parametrize(
    "code",
    [
        'if [ "$A" ]; then torchrun x.py; else python x.py; fi',
        'LAUNCH="torchrun --nnodes 2"\n$LAUNCH x.py',
        "CUDA_VISIBLE_DEVICES=$LOCAL_RANK torchrun x.py",
    ],
)
def test_an_unsure_launcher_is_a_warning(plan, code):
    script(code)
    text, messages = plan("./run.sh")
    assert "for       torch\n" in text
    assert "may start torchrun once for each rank" in messages
    assert plan("./run.sh", framework="torchrun")[1] == ""


@pytest.mark.parametrize("name", ["deepspeed", "accelerate"])
def test_a_script_that_calls_a_launcher_must_give_it_the_node(plan, name):
    launcher, option = FRAMEWORKS[name].launchers[0], FRAMEWORKS[name].rank_options[0]
    script(f"{launcher} train.py")
    with pytest.raises(InputError, match=r"run.sh does not tell .*\$NODE_RANK"):
        plan("bash run.sh", framework=name)
    script(f"{launcher} --{option}=$NODE_RANK train.py")
    text, messages = plan("bash run.sh")
    assert (f"for       {name}\n" in text, messages) == (True, "")
    script("./something")
    text, messages = plan("bash run.sh", framework=name)
    assert f"for       {name}\n" in text
    assert "found no call" in messages
    script("exec python train.py")
    assert "for       torch\n" in plan("bash run.sh", framework=name)[0]


@pytest.mark.parametrize(
    ("line", "options", "warning"),
    [
        ("accelerate launch --cpu x.py", {"gpus": 0}, ""),
        ("torchrun --nnodes 2 --nproc-per-node 2 x.py --standalone", {}, ""),
        ("torchrun --standalone x.py", {"nodes": 1}, ""),
        ("torchrun x.py", {"framework": "torch"}, "starts torchrun once for each rank"),
        ("python mpi.py", {}, "only dist_mpirun"),
        ("true", {"nproc_per_node": 3}, "n[1-2]: 3 ranks share 2 GPU(s)"),
    ],
)
def test_warnings(plan, line, options, warning):
    Path("mpi.py").write_text("from mpi4py import MPI")
    _, messages = plan(line, **options)
    assert warning in messages if warning else not messages


@pytest.mark.parametrize(
    ("line", "options", "remedy"),
    [
        ("accelerate launch x.py", {"gpus": 0}, "give it --cpu"),
        ("torchrun --standalone x.py", {}, "`dist_run -- torchrun train.py`"),
        ("torchrun --rdzv_backend c10d --rdzv_endpoint=localhost:0 x.py", {}, "cannot join the 2"),
        ("torchrun --master-addr 127.0.0.1 x.py", {}, "cannot join the 2"),
        ("torchrun --nnodes=1 x.py", {}, "cannot join the 2"),
        ("srun -l python x.py", {}, "`dist_run -- python train.py`"),
        ("bash -c 'cd /; srun python x.py'", {}, "leave srun and its options out"),
        ("mpirun -np 4 ./x", {}, "`dist_mpirun -- python train.py`"),
    ],
)
def test_a_launch_that_cannot_work_as_meant_is_refused(plan, line, options, remedy):
    with pytest.raises(InputError) as caught:
        plan(line, **options)
    assert remedy in str(caught.value)


@pytest.mark.parametrize(
    ("files", "line"),
    [
        ({"a.py": "import lightning"}, "python a.py"),
        ({"a.py": "import torch, lightning as L"}, "python -u a.py"),
        ({"a.py": "def f():\n    from pytorch_lightning.cli import X"}, "bash -c 'python a.py'"),
        ({"a.py": "from b import c", "b.py": "import lightning.pytorch"}, "python a.py"),
        ({"p/__main__.py": "from . import c", "p/c.py": "import lightning"}, "python -m p"),
    ],
)
def test_lightning_gets_to_see_the_scheduler(plan, files, line):
    Path("p").mkdir()
    for name in files:
        Path(name).write_text("import torch")
    assert "TORCHELASTIC_RUN_ID" in plan(line)[0]
    for name, text in files.items():
        Path(name).write_text(text)
    text, messages = plan(line)
    assert ("TORCHELASTIC_RUN_ID" in text, messages) == (False, "")


@pytest.mark.parametrize(
    ("line", "scripts"),
    [
        ("python -u -X dev train.py out.py", ["train.py"]),
        ("torchrun --nnodes 2 train.py out.py", ["train.py"]),
        ("python -m torch.distributed.run train.py", ["train.py"]),
        ("bash ./run.sh", ["./run.sh"]),
        ("python -um train out.py", []),
        ("torchrun -m train out.py", []),
        ("env -C other torchrun train.py", []),
        ("bash -c ./run.sh", []),
    ],
)
def test_the_script_that_the_check_looks_for(line, scripts):
    assert script_to_run(line.split()) == scripts


def test_a_dry_run_shows_a_ranks_command_line_and_variables(plan):
    text, _ = plan("uv run deepspeed 'a b.py'", env={"MINE": "a b"})
    assert "rank 0    uv run deepspeed --no_ssh --hostfile=" in text
    assert "--node_rank=0 --master_addr=n1 --master_port=0 'a b.py'\n" in text
    assert {"MINE=...", "NPROC_PER_NODE=2", "NNODES=2"} <= set(map(str.strip, text.splitlines()))
    assert "RANK=0" in plan("true")[0].split()
    assert "MASTER_ADDR=n1" in plan("true", mpirun=["mpirun"])[0].split()
    assert "found no container runtime" in plan("true", container="ubuntu")[0]


@pytest.mark.parametrize(
    "words",
    [
        "--cpu-bind=map_cpu:0,1",
        "--cpu-bind v,mask_cpu:1",
        "--gpu-bind=single:1",
        "-Q",
        "-vl",
        "--lab",
        "--unbuf",
        "--jobid=7",
    ],
)
def test_sruns_options_that_cannot_be_honoured_are_refused(plan, words):
    with pytest.raises(InputError, match="cannot be passed on: "):
        plan("true", srun_args=words.split())


def test_sruns_other_options_pass(plan):
    words = "--mem=0 --mem-bind=local --cpu-bind=verbose --exclusive --jobid=1 -Jlong -v"
    assert words in plan("true", srun_args=words.split())[0]


@pytest.mark.parametrize("name", ["jax", "tensorflow"])
def test_grpc_reaches_the_addresses_without_the_proxy(plan, name):
    os.environ.update(https_proxy="http://proxy:3128", no_proxy="localhost")
    listed = "localhost,n1" if name == "jax" else "localhost,n1,n2"
    assert f"no_proxy={listed}" in plan("true", framework=name)[0].split()
