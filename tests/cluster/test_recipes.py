"""Runs each of the manual's recipes as it stands there. Only a long wait is shortened."""

import json
import os
import pstats
import re
import tarfile
from pathlib import Path

import pytest
from cluster.offline_ray import offline_ray
from cluster.outputs import PROGRAMS, expected_sums, sums
from harness import ROOT, await_ranks, text_of
from terminal import Terminal

_SECTIONS = re.split(r"^#+ (.*)\n", text_of(ROOT / "docs/recipes.md"), flags=re.MULTILINE)
RECIPES = {
    heading: code
    for heading, text in zip(_SECTIONS[1::2], _SECTIONS[2::2])
    for code in re.findall(r"^```\w+\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
}
FOUR_RANKS = expected_sums("gpu1", "gpu1", "gpu2", "gpu2")


def link(name, example):
    Path(name).symlink_to(ROOT / "examples" / example)


def test_every_recipe_has_a_test():
    assert RECIPES
    assert [name for name in RECIPES if f'"{name}"' not in text_of(__file__)] == []


@pytest.mark.framework
@pytest.mark.parametrize(
    ("recipe", "program"),
    [("With PyTorch", "pytorch"), ("With Lightning", "lightning"), ("With the Trainer", "trainer")],
)
@pytest.mark.long
def test_training_is_preempted_and_resumes_to_the_end(cluster, recipe, program):
    Path("train.py").symlink_to(PROGRAMS / f"with_{program}.py")
    script = RECIPES[recipe].replace("dist_run", "dist_run --report report") + "echo script end"
    job = cluster.submit("--partition=low", script)
    await_ranks(2, "up{}")
    cluster.preempt()
    output = cluster.finish_requeued(job)
    assert len(re.findall(r"rank \d of 2: steps [56]-60, slope 3.00", output)) == 2, output
    assert output.count("script end") == 1
    assert [run["outcome"] for run in json.loads(text_of("report"))["earlier_runs"]] == ["requeued"]


@pytest.mark.long
def test_a_hang(cluster):
    Path("train.py").write_text(
        """import os, time
def load_batch():
    while True:
        print("still loading"); time.sleep(0.2)
def wait_for_others():
    time.sleep(600)
print("step 1")
if os.environ["DISTHELPERS_ATTEMPT"] == "1":
    load_batch() if os.environ["RANK"] == "2" else wait_for_others()"""
    )
    output = cluster.sbatch("", RECIPES["Finding a hang"].replace("30m", "3s")).output
    assert re.search(r"rank 2 \(gpu10\) +load_batch \(train.py:4\)", output)
    assert output.count("] step 1") == 8


@pytest.mark.parametrize("start", ["salloc -N2", "srun -N2 --pty"])
def test_pdb(cluster, start):
    Path("train.py").write_text(
        """import os, pathlib, time
secret, done = int(os.environ["RANK"]) * 111, pathlib.Path("done")
if secret:
    breakpoint()
    done.touch()
while not done.exists():
    time.sleep(0.02)"""
    )
    *typed, prompt = RECIPES["pdb in one rank"].splitlines()
    line = "; ".join(command.removeprefix("$ ") for command in typed)
    line = line.replace(" -- ", " --stall-timeout 0.1 --timeout 0.1 -- ")  # They must not apply.
    shell = ["env", "PS1=ready> ", "bash", "--norc", "+o", "history"]
    with Terminal(cluster.command(*start.split(), *shell)) as terminal:
        terminal.expect("ready> ")
        terminal.type(f"{line}; echo status $?")
        terminal.expect(prompt)
        terminal.type("p time.sleep(1) or secret")
        terminal.expect("[gpu2:1] 111")
        terminal.expect(prompt)
        terminal.type("continue")
        terminal.expect("status 0")
        terminal.type("exit")


def test_profiling(cluster):
    link("train.py", "sum_ranks.py")
    assert sums(cluster.sbatch("", RECIPES["Profiling one rank"]).output) == FOUR_RANKS
    functions = {name for _, _, name in pstats.Stats("rank0.prof").stats}
    assert functions & {"collect", "contribute"} == {"collect"}


def test_staging(cluster):
    Path("train.py").write_text("import os; print(open(os.environ['DATA'] + '/shard').read())")
    Path("shard").write_text("staged")
    recipe = RECIPES["Staging data to each node"]
    assert "starting" not in cluster.sbatch("", recipe.replace("2 --t", "0 --t"), status=2).output
    with tarfile.open("data.tar", "w") as archive:
        archive.add("shard")
    assert cluster.sbatch("", recipe).output.count("] staged") == 4
    assert "data-" not in cluster.run("ls", "/dev/shm", on="gpu2").stdout


def test_a_server(cluster):
    link("serve.py", "serve.py")
    link("train.py", "ask_server.py")
    output = cluster.sbatch("", RECIPES["A server with trainers"]).output
    assert sorted(re.findall(r"rank (\d) was served by gpu10", output)) == list("0123")


@pytest.mark.framework
@pytest.mark.long
def test_ray(cluster):
    os.environ.update(offline_ray())
    link("driver.py", "ray_driver.py")
    assert "4 CPUs and 4 GPUs on gpu1 gpu2" in cluster.sbatch("", RECIPES["Ray"]).output


def test_packing(cluster):
    Path("train.py").write_text(
        """import os, pathlib, runpy, sys, time
gpus = os.uname().nodename + os.environ["CUDA_VISIBLE_DEVICES"]
pathlib.Path("up" + sys.argv[2]).write_text(gpus)
while len(list(pathlib.Path().glob("up*"))) < 4:  # All must run at the same time.
    time.sleep(0.02)
runpy.run_path("examples/sum_ranks.py")
sys.exit(3 * (sys.argv[2] == "0.01"))"""
    )
    cluster.sbatch("", RECIPES["Packing small runs into one job"], status=3)
    assert {text_of(path) for path in Path().glob("up*")} == {
        f"{host}{gpus}" for host in ("gpu1", "gpu2") for gpus in ("0,1", "2,3")
    }
    for path in Path().glob("lr-*.out"):
        assert [(rank, total) for rank, _, total in sums(text_of(path))] == [(0, 3), (1, 3)]


def test_workstations(ssh_hosts):
    link("train.py", "sum_ranks.py")
    done = ssh_hosts.run("bash", "-c", RECIPES["Workstations over ssh"])
    assert sums(done.stdout) == expected_sums(*ssh_hosts.nodes)
