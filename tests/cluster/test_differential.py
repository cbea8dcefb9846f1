"""Runs each scenario under bare srun and under dist_run at once, in two jobs of two nodes each.

It fails wherever ours saves less, gives a rank less, or reports success where srun does not. Each
test also says what srun does, so that a scenario cannot pass by doing nothing on either side.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from cluster.outputs import PROGRAMS, SOURCE
from harness import await_ranks, text_of, wait_until

LAUNCHES = {"srun": "srun", "ours": "dist_run"}
SIGNALS = ["INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "ABRT", "URG", "XCPU", "CONT", "40"]
SAVER = f"python {PROGRAMS}/saver.py"


class Pair:
    """The same script as two jobs. LAUNCH stands for the launcher."""

    def __init__(self, cluster, script, header=""):
        self.cluster, self.jobs = cluster, {}
        for (side, launch), nodes in zip(LAUNCHES.items(), (cluster.nodes[:2], cluster.nodes[2:4])):
            shutil.rmtree(side, ignore_errors=True)
            Path(side).mkdir()
            line = script.replace("LAUNCH", launch)
            options = f"-N2 -w{','.join(nodes)} {header}"
            self.jobs[side] = cluster.submit(options, f"{SOURCE}cd {side}\n{line}")

    def await_ranks(self):
        for side in self.jobs:
            await_ranks(2, f"{side}/up{{}}")

    def scancel(self, *options):
        self.await_ranks()
        self.cluster.run("scancel", *options, *self.jobs.values())

    def compare(self, *, srun_saves, srun_succeeds=None):
        """Wait for both jobs, and check ours against srun's."""
        srun, ours = (self.cluster.wait(job, status=None) for job in self.jobs.values())
        assert len(self._files("srun", "saved")) == srun_saves, srun.output
        assert srun_succeeds in (None, srun.status == 0), srun.output
        assert self._files("ours", "saved") >= self._files("srun", "saved"), ours.output
        assert srun.status == 0 or ours.status != 0, ours.output
        for name in self._files("srun", "got"):  # A second signal can cut a save short.
            assert text_of(f"ours/{name}") == text_of(f"srun/{name}")
        return srun, ours

    def _files(self, side, prefix):
        return {path.name for path in Path(side).glob(f"{prefix}*")}


@pytest.fixture(params=["linuxproc", "pgid"])
def either_cluster(request, cluster_of):
    """With pgid, as under control groups, Slurm signals only our agents, and not their ranks."""
    return cluster_of(4, tracking=request.param)


@pytest.mark.long(but_first=True)
def test_a_cancel(either_cluster):
    pair = Pair(either_cluster, f"LAUNCH {SAVER} TERM 1")
    pair.scancel()
    pair.compare(srun_saves=2)


@pytest.mark.long
def test_a_cancel_leaves_no_rank_that_never_exits(either_cluster):
    pair = Pair(either_cluster, f"LAUNCH {SAVER} TERM 0 on")
    pair.scancel()
    pair.compare(srun_saves=2)


@pytest.mark.long
def test_any_warning_signal(either_cluster):
    for name in SIGNALS:
        pair = Pair(either_cluster, f"LAUNCH {SAVER} {name} 0.3")
        pair.scancel(f"--signal={name}")
        pair.compare(srun_saves=2, srun_succeeds=True)


def test_a_full_disk_under_the_log_ends_no_rank(cluster):
    rank = "sh -c 'for _ in 1 2 3 4 5; do echo step; sleep 0.1; done; echo >saved$SLURM_PROCID'"
    _, ours = Pair(cluster, f"LAUNCH {rank} >/dev/full").compare(srun_saves=2)
    assert (ours.status, "No space left" in ours.output) == (1, True)


def test_the_reader_of_the_output_dies_of_the_same_signal(cluster):
    rank = f"""sh -c 'trap : USR1; (trap "" USR1; while sleep 0.1; do echo; done) &
        {SAVER} USR1 1; kill $!'"""
    pair = Pair(cluster, f"LAUNCH {rank} | until [ -e got1 ]; do sleep 0.02; done")
    pair.scancel("--signal=USR1")
    pair.compare(srun_saves=2)


@pytest.mark.long
def test_a_save_that_takes_longer_than_our_grace_after_a_preemption(cluster):
    pair = Pair(cluster, f"LAUNCH {SAVER} TERM 33", "--partition=low --no-requeue")
    pair.await_ranks()
    cluster.preempt()
    _, ours = pair.compare(srun_saves=2)
    assert "killing them is left to the scheduler" in ours.output
    assert "ranks 0-1 exited with status 0" in ours.output


@pytest.mark.long
def test_slurms_own_warning_and_then_its_time_limit(cluster):
    pair = Pair(cluster, f"LAUNCH {SAVER} USR1 1 on", "--time=9 --signal=USR1@120")
    pair.await_ranks()
    for job in pair.jobs.values():
        cluster.set_time_left(job, 100)
    wait_until(lambda: len(list(Path().glob("*/saved*"))) == 4, "Slurm's warning")
    for job in pair.jobs.values():
        cluster.set_time_left(job, 1)
    pair.compare(srun_saves=2, srun_succeeds=False)


@pytest.mark.parametrize("name", ["USR1", "TERM"])
@pytest.mark.long
def test_one_rank_fails_while_the_other_saves(cluster, name):
    pair = Pair(cluster, f"LAUNCH {SAVER} {name} 2,0 0,5")
    pair.scancel(f"--signal={name}")
    pair.compare(srun_saves=2, srun_succeeds=False)


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("LAUNCH sh -c 'exit $((SLURM_PROCID * 7))'", 7),
        ("LAUNCH sh -c 'kill -SEGV $$'", 139),
        ("LAUNCH sh -c 'exit 255'", 255),
        ("trap '' CHLD; LAUNCH sh -c 'exit 7'", 7),
        ("LAUNCH sh -c 'exec >&- 2>&-; sleep 0.3; exit 7'", 7),
        ("LAUNCH sh -s <<<'exit $((SLURM_PROCID * 7))'", 7),
    ],
)
@pytest.mark.long(but_first=True)
def test_a_failure_fails_the_job_and_its_step(cluster, script, status):
    srun, ours = Pair(cluster, script).compare(srun_saves=0, srun_succeeds=False)
    assert ours.status == srun.status == status
    assert (
        f"DerivedExitCode={status}:0"
        in cluster.run("scontrol", "-d", "show", "job", ours.id).stdout
    )
    assert "srun: error" not in ours.output


@pytest.mark.long
def test_a_sites_slow_task_epilog_finishes(cluster_of, tmp_path):
    Path("epilog").write_text(  # Slurm also runs it after the batch script, which has no HERE.
        '#!/bin/sh\n[ "$HERE" ] || exit 0; sleep 8; echo >"$HERE/saved$SLURM_NODEID"'
    )
    Path("epilog").chmod(0o755)
    cluster = cluster_of(4, f"TaskEpilog={tmp_path}/epilog")
    pair = Pair(cluster, "HERE=$PWD LAUNCH true")
    _, ours = pair.compare(srun_saves=2, srun_succeeds=True)
    assert ours.status == 0


def test_the_step_is_named_after_the_command(cluster):
    script = (
        "LAUNCH /bin/sh -c 'squeue -hs -j $SLURM_JOB_ID -o %j >steps; echo $SLURM_JOB_NAME >job'"
    )
    Pair(cluster, script, "--job-name=mine").compare(srun_saves=0, srun_succeeds=True)
    for side in LAUNCHES:
        assert ("sh" in text_of(f"{side}/steps").split(), text_of(f"{side}/job")) == (
            True,
            "mine\n",
        )


@pytest.mark.parametrize(
    "header",
    [
        "--ntasks-per-node=2 --cpus-per-task=2 --gpus-per-task=1 --mem=1G --gpu-freq=high",
        "--ntasks-per-node=4 --exclusive --gres=gpu:4 --mem-per-cpu=10 --array=3",
    ],
)
def test_a_rank_gets_no_less(cluster, header):
    Path("prolog").write_text("#!/bin/sh\necho export FROM_PROLOG=yes")
    Path("prolog").chmod(0o755)
    settings = """umask 027; ulimit -Ss 16000; ulimit -Sn 500; greet() { :; }; export -f greet
        export ODD=$'a b\\n\\xff' EMPTY= SLURM_TASK_PROLOG=$PWD/../prolog"""
    pair = Pair(cluster, f"{settings}\nLAUNCH python {PROGRAMS}/facts.py", header)
    pair.compare(srun_saves=0, srun_succeeds=True)
    paths = sorted(Path("srun").glob("facts*"))
    assert len(paths) >= 4
    for path in paths:
        srun, ours = (json.loads(text_of(Path(side, path.name))) for side in LAUNCHES)
        for name in ("umask", "niceness", "blocked"):
            assert ours[name] == srun[name]
        assert ours["cpus"] >= srun["cpus"]
        assert not {name for name, most in srun["limits"].items() if ours["limits"][name] < most}
        assert {name for name in srun["env"] if not ABOUT_THE_STEP.match(name)} <= set(ours["env"])
        for name in SAME_VALUES.intersection(srun["env"]):
            assert ours["env"][name] == srun["env"][name], name
        gpus = [set(facts["env"]["CUDA_VISIBLE_DEVICES"].split(",")) for facts in (ours, srun)]
        assert gpus[0] >= gpus[1]


# How srun has bound a task, which does not hold for ours, and the shell's name for srun.
ABOUT_THE_STEP = re.compile(r"SLURMD_TRES_BIND|SLURM_CPU_BIND|SLURM_DISTRIBUTION|_$")
SAME_VALUES = set(
    """ODD EMPTY FROM_PROLOG BASH_FUNC_greet%% PATH TMPDIR SLURM_PROCID SLURM_LOCALID
    SLURM_NODEID SLURM_GTIDS SLURM_NTASKS SLURM_NNODES SLURM_TASKS_PER_NODE SLURM_CPUS_PER_TASK
    SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_ARRAY_TASK_ID SLURM_JOB_CPUS_PER_NODE
    SLURMD_TRES_FREQ""".split()  # noqa: SIM905
)
