"""What the manual of release 0.2.0 shows, used as it describes.

Later releases may add to this interface. Change a test here only together with an upgrade step in
the changelog. `0.2.0/interface.json` lists that release's names, and the shell files are the
releases' own, as users have copied them.
"""

import dataclasses
import inspect
import json
import os
import re
import shutil
import sys
import typing
from pathlib import Path

import pytest
from environments import BATCH, STEP, changed
from harness import cli, run, text_of

import disthelpers

HERE = Path(__file__).parent
RELEASED = json.loads(text_of(HERE / "0.2.0/interface.json"))
HOST = os.uname().nodename

PACING_OPTIONS = "--wait 0.5 --backoff 2 --max-wait 1 --jitter 0.1 --retry-on 1,4-7"
CONTAINER_OPTIONS = """--container ubuntu --runtime podman --mount /tmp:/data:ro --workdir /data
    --runtime-arg=--user=1 --pull-timeout 60"""
LAUNCH_OPTIONS = f"""--nodes 1 --srun-arg=--mem-bind=local --env A=1 --timeout 600
    --start-timeout 100 --node-timeout 50 --grace 1.5 --retries 1 {PACING_OPTIONS}"""
RUN_OPTIONS = f"""{LAUNCH_OPTIONS} --nproc-per-node 2 --fabric tcp --check --check-cmd true
    --stall-timeout 600 --spare 0 --requeue-on USR1 --checkpoint-time 9 --max-requeues 2
    --log-dir logs --report report.json"""


def words(text):
    return text.split()


def assert_has_fields(found, names):
    assert set(words(names)) <= set(found)


@pytest.mark.parametrize(("name", "signature"), RELEASED["functions"].items())
def test_parameters_and_their_defaults(name, signature):
    released = inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters
    present = inspect.signature(getattr(disthelpers, name)).parameters
    for key, parameter in released.items():
        if key == "node_timeout":  # The changelog has the upgrade step.
            parameter = parameter.replace(default=None)
        assert (present[key].kind, present[key].default) == (parameter.kind, parameter.default)
    positional = [key for key, it in released.items() if it.kind != it.KEYWORD_ONLY]
    assert list(present)[: len(positional)] == positional
    assert all(
        present[key].default is not inspect.Parameter.empty for key in {*present} - {*released}
    )


@pytest.mark.parametrize(("name", "members"), RELEASED["records"].items())
def test_members_of_frozen_dataclasses(name, members):
    kind = getattr(disthelpers, name)
    fields = [field.name for field in dataclasses.fields(kind)]
    value = kind(*fields)
    assert_has_fields(dir(value), members)
    assert dataclasses.replace(value) == value
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(value, fields[0], None)


@pytest.mark.parametrize(("name", "values"), RELEASED["literals"].items())
def test_closed_sets(name, values):
    assert_has_fields(typing.get_args(getattr(disthelpers, name)), values)


@pytest.mark.parametrize(("name", "bases"), RELEASED["errors"].items())
def test_what_catches_each_error(name, bases):
    assert_has_fields([base.__name__ for base in getattr(disthelpers, name).__mro__], bases)


@pytest.mark.parametrize(("subcommand", "options"), RELEASED["options"].items())
def test_options(subcommand, options):
    assert_has_fields(re.findall(r"--?[\w-]+", cli(subcommand, "--help").stdout), options)


def test_the_small_functions():
    assert disthelpers.expand_hostlist(hosts="n[08-10]") == ["n08", "n09", "n10"]
    assert disthelpers.compress_hostlist(hosts=iter(["n1", "n2"])) == "n[1-2]"
    assert 21000 <= disthelpers.get_unused_port(port_range=(21000, 21999)) <= 21999
    assert len(set(disthelpers.get_unused_ports(count=2, port_range=[21000, 21999]))) == 2
    hosts = [disthelpers.Node("a", 2), "b"]
    path = disthelpers.write_hostfile(path=Path("hosts"), format="mpich", hosts=hosts)
    assert (path, text_of(path)) == (os.path.abspath("hosts"), "a:2\nb:1\n")
    assert disthelpers.run_with_retry(["sh", "-c", "exit 7"], 2, 0, retry_on={7}) == 7
    assert disthelpers.fabric_env("tcp", force=True, sysroot=".")["NCCL_NET"] == "Socket"
    assert "NCCL_NET" not in os.environ
    assert disthelpers.init_dist_env(framework="jax").items() <= os.environ.items()
    assert os.environ["JAX_COORDINATOR_ADDRESS"] == f"127.0.0.1:{os.environ['MASTER_PORT']}"


def test_errors():
    with pytest.raises(ValueError, match="bad hostlist") as caught:
        disthelpers.expand_hostlist("n[")
    assert isinstance(caught.value, disthelpers.DistHelpersError)
    assert caught.value.exit_status == 2
    with pytest.raises(disthelpers.DistHelpersError) as caught:
        disthelpers.run_with_retry(["./missing"])
    assert caught.value.exit_status == 127


def test_launching_from_python(capfd):
    assert (
        disthelpers.dist_run(["pwd"], cwd="/", capture_output=True).check().stdout.endswith("/\n")
    )
    command = ["sh", "-c", "echo $A; exit $((RANK * 7))"]
    result = disthelpers.dist_run(command, nproc_per_node="2", env={"A": 5}, show_ranks=[1])
    assert (result.ok, result.status, result.outcome, result.exclude) == (False, 7, "failed", ())
    assert (result.failure.rank, result.failure.last_lines) == (1, ("5",))
    assert [(attempt.number, attempt.hosts) for attempt in result.attempts] == [(1, (HOST,))]
    assert capfd.readouterr().out == f"[{HOST}:1] 5\n"
    assert disthelpers.dist_run(["true"], dry_run=True).outcome == "dry-run"
    each = disthelpers.dist_each(["false"], wait=0, retries=1, fold=True)
    assert (each.ok, each.status, each.failed, each.nodes[0].tries) == (False, 1, (HOST,), 2)


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        (
            f"run {RUN_OPTIONS} --for torch --exit-timeout 60 --no-label --show-ranks 1 echo a",
            "a\n",
        ),
        (f"run {RUN_OPTIONS} {CONTAINER_OPTIONS} --dry-run true", "container ubuntu\n"),
        (
            f"mpirun {RUN_OPTIONS} {CONTAINER_OPTIONS} --mpirun m --mpirun-arg=-x --dry-run true",
            "mpirun    m -x\n",
        ),
        (f"each {LAUNCH_OPTIONS} printenv A", f"[{HOST}] 1\n"),
        ("each --no-label --fold echo a", f"{'-' * 15}\n{HOST}\n{'-' * 15}\na\n"),
        (f"each {CONTAINER_OPTIONS} --help", "usage:"),
        (
            "doctor --path / --check-cmd true --timeout 60 --nproc-per-node 1 --nodes 1"
            " --srun-arg=-v --fabric none -- sh",
            "ok    answer       from all 1 node(s)\n",
        ),
        (f"retry --tries 2 {PACING_OPTIONS} --timeout 60 --grace 1 -- echo a", "a\n"),
        ("port -n 2 --range 21000-21999", "\n21"),
        ("expand n[1-2] m", "n1\nn2\nm\n"),
        ("compress n1 n2", "n[1-2]\n"),
        ("info", "scheduler   local"),
        ("env --for jax --format dotenv", "\nJAX_COORDINATOR_ADDRESS=127.0.0.1:"),
        ("exec --for tensorflow -- printenv TF_CONFIG", '"task":{"type":"worker","index":0}}\n'),
        ("node-info", "export PRIMARY="),
        ("hostfile --format pbs --slots 2 --hosts a --output -", "a\na\n"),
        ("fabric tcp --force --sysroot . --format json", '"NCCL_NET": "Socket"'),
        ("fabric --explain", "Hardware\n"),
        (
            "container-args --runtime pyxis --mount /a:/b:ro --workdir /b --env A --sysroot .",
            "--container-mounts=/a:/b:ro\n--container-workdir=/b\n",
        ),
        ("completion", "complete -o default"),
        ("--version", "disthelpers 0."),
    ],
)
def test_subcommands_and_options(line, printed):
    assert printed in cli(*words(line)).stdout


def test_the_run_report():
    script = "echo why; kill -KILL $$"
    cli("run", "--report=report.json", "--log-dir=logs", "sh", "-c", script, status=137)
    report = json.loads(text_of("report.json"))
    assert (report["version"], report["command"]) == (1, ["sh", "-c", script])
    assert (report["status"], report["outcome"], report["exclude"]) == (137, "failed", [])
    expected = {"status": 137, "rank": 0, "signal": "SIGKILL", "last_lines": ["why"]}
    assert report["failure"].items() >= expected.items()
    assert text_of("logs/local.attempt1.rank0.log") == "why\n"


def test_the_jobs_json():
    info = json.loads(cli("info", "--json", env=STEP).stdout)
    assert_has_fields(info, RELEASED["records"]["Job"])
    expected = {"scheduler": "slurm", "context": "task", "launcher": "srun", "job_id": "12"}
    assert info.items() >= expected.items()
    assert info["nodes"][1].items() >= {"name": "gpu10", "slots": 2, "gpus": 0}.items()


def test_a_ranks_variables():
    Path("site.env").write_text("NCCL_DEBUG=INFO\n")
    settings = {"FABRIC": "tcp:site.env", "INTERFACE": "lo", "TIMEOUT": "90.5"}
    env = {f"DISTHELPERS_{name}": value for name, value in settings.items()}
    output = cli("run", "--nproc-per-node=2", "--show-ranks=1", "--no-label", "env", env=env).stdout
    expected = """RANK=1 LOCAL_RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 NODE_RANK=0 NNODES=1
        NPROC_PER_NODE=2 MASTER_ADDR=127.0.0.1 GROUP_RANK=0 GROUP_WORLD_SIZE=1 ROLE_NAME=default
        ROLE_RANK=1 ROLE_WORLD_SIZE=2 TORCHELASTIC_RESTART_COUNT=0 TORCHELASTIC_MAX_RESTARTS=0
        TORCHELASTIC_USE_AGENT_STORE=False PYTHONUNBUFFERED=1 DISTHELPERS_ATTEMPT=1 PET_NNODES=2
        PET_NODE_RANK=1 NCCL_DEBUG=INFO NCCL_NET=Socket NCCL_SOCKET_IFNAME==lo
        GLOO_SOCKET_IFNAME=lo"""
    assert_has_fields(output.splitlines(), expected)
    names = [line.partition("=")[0] for line in output.splitlines()]
    assert_has_fields(names, "MASTER_PORT OMP_NUM_THREADS TORCHELASTIC_RUN_ID")


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
@pytest.mark.parametrize("shell", ["bash", "zsh", "dash"])
def test_a_copy_of_the_shell_file(shell, release):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    script = f""". '{HERE}/{release}/dist_helpers.sh'
        export LD_LIBRARY_PATH=/later
        get_unused_port --range 21000-21999 | cut -c1-2
        compress_hostlist $(expand_hostlist 'n[1-2]')
        dist_info | grep -c '^context  *batch'
        cat "$(write_hostfile --format mpich)"
        init_node_info; echo "$PRIMARY,$ALL_NODES,${{PRIMARY_PORT:+port}},$SECONDARIES"
        init_dist_env; echo $WORLD_SIZE $NNODES $NPROC_PER_NODE ${{MASTER_PORT:+port}}
        load_fabric_env tcp; echo $NCCL_NET
        container_args --runtime docker | sed -n 1p
        run_with_retry "false" 2 0 || echo $?
        run_with_retry --tries 2 --wait 0 -- sh -c 'exit 7' || echo $?
        unset SLURM_JOB_ID SLURM_JOB_NODELIST MASTER_ADDR
        dist_run --no-label -- printenv LD_LIBRARY_PATH
        dist_each --no-label -- printenv NNODES
        dist_mpirun --dry-run -- true | sed -n 2p
        dist_doctor | grep -c 'the job can run'"""
    env = changed(
        BATCH,
        """SLURM_JOB_NODELIST=localhost SLURM_JOB_NUM_NODES=1 SLURM_NNODES=1
        SLURMD_NODENAME=localhost SLURM_TASKS_PER_NODE=1 SLURM_GPUS_ON_NODE=4""",
    )
    done = run(shell, "-euc", script, env=env | {"DISTHELPERS_PYTHON": sys.executable})
    assert done.stdout.splitlines() == [
        "21",
        "n[1-2]",
        "1",
        "localhost:4",
        "localhost,localhost ,port,",
        "4 1 4 port",
        "Socket",
        "--network=host",
        "1",
        "7",
        "/later",
        "1",
        "mpirun    mpirun",
        "1",
    ]


def test_the_functions_that_the_shell_file_of_0_2_0_added():
    script = f""". '{HERE}/0.2.0/dist_helpers.sh'
        wait_for_port --timeout 0.1 "$(get_unused_port)" || echo $?
        dist_status --help | grep -c ^usage"""
    done = run("bash", "-euc", script, env={"DISTHELPERS_PYTHON": sys.executable})
    assert done.stdout == "124\n1\n"
