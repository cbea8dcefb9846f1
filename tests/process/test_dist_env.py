import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from environments import BATCH, STEP, TORCHRUN, changed, parse
from harness import BIN, ROOT, cli, run

from disthelpers import init_dist_env

ONE_NODE = (
    "SLURM_JOB_NODELIST=localhost SLURM_JOB_NUM_NODES=1 SLURM_NNODES=1 SLURMD_NODENAME=localhost"
)
LOCAL_BATCH = changed(BATCH, f"{ONE_NODE} SLURM_TASKS_PER_NODE=1 SLURM_GPUS_ON_NODE=4")
LOCAL_STEP = changed(
    STEP,
    f"""{ONE_NODE} SLURM_STEP_NODELIST=localhost SLURM_STEP_NUM_NODES=1 SLURM_STEP_NUM_TASKS=3
    SLURM_STEP_TASKS_PER_NODE=3 SLURM_TASKS_PER_NODE=3 SLURM_GTIDS=0,1,2 SLURM_NODEID=0
    SLURM_PROCID=1 DISTHELPERS_INTERFACE=lo""",
)
USERS = parse("MASTER_ADDR=127.0.0.1 MASTER_PORT=23456")


def variables(env):
    return json.loads(cli("env", "--format", "json", env=env).stdout)


def test_a_process_on_its_own_is_rank_0_of_1(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    first = init_dist_env()
    assert first == parse(f"""
        MASTER_ADDR=127.0.0.1 MASTER_PORT={os.environ["MASTER_PORT"]} WORLD_SIZE=1 NNODES=1
        NPROC_PER_NODE=1 RANK=0 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1 NODE_RANK=0""")
    assert first.items() <= os.environ.items()
    assert init_dist_env() == first


def test_a_script_gets_the_plan_and_loses_stale_ranks():
    done = cli("env", env=LOCAL_BATCH | {"RANK": "3"})
    assert "export WORLD_SIZE=4\n" in done.stdout
    assert "unset RANK\n" in done.stdout
    assert "LOCAL_RANK" not in done.stdout


@pytest.mark.parametrize(
    ("changes", "is_kept"),
    [("", True), ("SLURM_JOB_ID=13", False), ("DISTHELPERS_ATTEMPT=2", False)],
)
def test_our_port_lasts_for_one_job_and_attempt(changes, is_kept):
    first = variables(LOCAL_BATCH)
    second = variables(changed(LOCAL_BATCH | first, changes))
    assert (second["MASTER_PORT"] == first["MASTER_PORT"]) == is_kept


def test_a_value_that_the_user_changed_is_the_users():
    env = changed(LOCAL_BATCH | variables(LOCAL_BATCH), "MASTER_PORT=23456 SLURM_JOB_ID=13")
    assert variables(env)["MASTER_PORT"] == "23456"


def test_ranks_come_from_the_launcher_and_the_users_endpoint_needs_no_meeting():
    found = variables(LOCAL_STEP | USERS | parse("RANK=7 WORLD_SIZE=9"))
    assert {k: v for k, v in found.items() if "PET_" not in k} == USERS | parse(
        "WORLD_SIZE=3 NNODES=1 NPROC_PER_NODE=3 RANK=1 LOCAL_RANK=1 LOCAL_WORLD_SIZE=3 NODE_RANK=0"
    )


def test_torchruns_endpoint_is_kept():
    env = changed(TORCHRUN | USERS, "WORLD_SIZE=4 RANK=2 GROUP_WORLD_SIZE=1 GROUP_RANK=0")
    assert variables(LOCAL_BATCH | env).items() >= (USERS | parse("RANK=2 NNODES=1")).items()


def test_the_ranks_of_one_node_agree():
    def task(rank):
        env = changed(LOCAL_STEP, f"SLURM_PROCID={rank} SLURM_LOCALID={rank}")
        env["SLURM_JOB_ID"] = os.getpid()
        return cli("exec", "--", sys.executable, ROOT / "examples/sum_ranks.py", env=env).stdout

    with ThreadPoolExecutor(3) as pool:
        assert [output.split()[-1] for output in pool.map(task, range(3))] == ["6"] * 3


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MASTER_PORT", "0"),
        ("MASTER_PORT", "http"),
        ("MASTER_ADDR", "sh: scontrol: not found"),
        ("MASTER_ADDR", "10.0.0.1 10.1.0.1"),
        ("MASTER_ADDR", "127.0.1.1"),
        ("MASTER_ADDR", "localhost"),
        ("MASTER_ADDR", "0.0.0.0"),
        ("DISTHELPERS_TIMEOUT", "soon"),
    ],
)
def test_bad_settings_are_quoted(name, value):
    assert f"{name}={value!r}" in cli("env", env=STEP | {name: value}, status=2).stderr


@pytest.mark.parametrize("env", [{}, LOCAL_BATCH, LOCAL_STEP | USERS])
def test_replacing_an_unknown_launchers_ranks_is_not_silent(env):
    assert "WORLD_SIZE='8'" in cli("env", env=env | parse("RANK=3 WORLD_SIZE=8")).stderr


def test_exec_becomes_the_command_and_passes_its_arguments_on():
    arguments = ["", "--", "-h", "a b", "$(x)", "\udcff", "--for"]
    script = 'echo $$; exec "$0" exec -- sh -c \'echo $$; printf "[%s]" "$@"\' sh "$@"'
    before, after, printed = run("sh", "-c", script, BIN / "disthelpers", *arguments).stdout.split(
        "\n"
    )
    assert before == after
    assert printed == "".join(f"[{argument}]" for argument in arguments)


@pytest.mark.parametrize("subcommand", ["exec", "retry"])
@pytest.mark.parametrize("ctype", [None, "C", "C.UTF-8"])
def test_the_command_inherits_nothing_from_python(subcommand, ctype):
    env = {"LANG": None, "LC_ALL": None, "LC_CTYPE": ctype}
    ignored = "grep SigIgn /proc/self/status | tail -c 8"  # The higher signals are glibc's own.
    probe = ["sh", "-c", f"echo ${{LC_CTYPE-unset}}; {ignored}; ls /proc/self/fd"]
    assert cli(subcommand, "--", *probe, env=env).stdout == run(*probe, env=env).stdout


@pytest.mark.parametrize("subcommand", ["exec", "retry"])
def test_statuses_of_commands_that_cannot_start(subcommand):
    Path("data").touch()
    assert "not found" in cli(subcommand, "--", "./missing", status=127).stderr
    assert "Permission denied" in cli(subcommand, "--", "./data", status=126).stderr
    Path("crlf").write_text("#!/bin/sh\r\n")
    Path("crlf").chmod(0o755)
    assert "CRLF" in cli(subcommand, "--", "./crlf", status=127).stderr
    assert "must follow" in cli(subcommand, "--", status=2).stderr


WORKERS = """
import multiprocessing, os, sys, disthelpers
SHOW = "import disthelpers as d; print(*map(d.init_dist_env().get, ['RANK', 'WORLD_SIZE']))"

def work(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="5")
    try:
        exec(SHOW)
    except disthelpers.InputError as error:
        print(error)

if __name__ == "__main__":
    if sys.argv[1] == "prepared":
        disthelpers.init_dist_env()
    for rank, method in enumerate(["spawn", "fork"]):
        worker = multiprocessing.get_context(method).Process(target=work, args=[rank])
        worker.start()
        worker.join()
"""


@pytest.mark.parametrize("env", [{}, LOCAL_STEP | USERS])
def test_a_spawned_worker_keeps_its_rank(env):
    Path("workers.py").write_text(WORKERS)
    done = run(sys.executable, "workers.py", "prepared", env=env)
    assert (done.stdout, done.stderr) == ("0 5\n1 5\n", "")


def test_spawned_workers_without_a_head_do_not_each_run_alone():
    Path("workers.py").write_text(WORKERS)
    done = run(sys.executable, "workers.py", "unprepared")
    assert done.stdout.count("call init_dist_env before you start workers") == 2
