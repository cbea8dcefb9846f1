"""Times each helper against `python -c pass`, in a new virtual environment with the wheel.

    python3 tests/benchmarks/startup.py [ROUNDS]

The commands take turns in random order, so that a busy moment hits all alike. Shell functions are
timed inside one bash that has sourced the file, and so is everything else.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests"))

from environments import BATCH, changed  # noqa: E402
from machines import p5  # noqa: E402

ONE_NODE = changed(
    BATCH,
    """SLURM_JOB_NODELIST=localhost SLURM_JOB_NUM_NODES=1 SLURM_NNODES=1 SLURMD_NODENAME=localhost
    SLURM_TASKS_PER_NODE=1 SLURM_GPUS_ON_NODE=8""",
)
FOUR_NODES = changed(
    ONE_NODE,
    "SLURM_JOB_NODELIST=localhost,n[2-4] SLURM_JOB_NUM_NODES=4 SLURM_TASKS_PER_NODE=1(x4)"
    " GLOO_SOCKET_IFNAME=lo",
)
TASK = changed(
    ONE_NODE, "SLURM_STEP_ID=0 SLURM_STEP_NODELIST=localhost SLURM_STEP_TASKS_PER_NODE=1"
)


def under(env, command):
    return " ".join([*(f"{name}='{value}'" for name, value in env.items()), command])


# Name, command, and the goal as a multiple of the first.
CASES = [
    ("python -c pass", "python -c pass", None),
    ("import disthelpers", "python -c 'import disthelpers'", 1.2),
    ("python -m portpicker", "python -m portpicker $$", None),
    ("get_unused_port", "get_unused_port", 3),
    ("hostlist -e", "hostlist -e 'n[1-1000]'", None),
    ("nodeset -e", "nodeset -e 'n[1-1000]'", None),
    ("expand_hostlist", "expand_hostlist 'n[1-1000]'", None),
    ("init_node_info", under(FOUR_NODES, "init_node_info") + "; unset PRIMARY", 5),
    ("disthelpers exec", under(TASK, "disthelpers exec -- true"), 5),
    ("disthelpers fabric, p5", "disthelpers fabric --sysroot p5 2>&1", 6),
]


def measure(venv, rounds):
    shuffler = random.Random(0)
    order = [case for _ in range(rounds + 1) for case in shuffler.sample(CASES, len(CASES))]
    script = "set -e; source dist_helpers.sh\n" + "".join(
        f"start=$EPOCHREALTIME; {{ {command}; }} >/dev/null; echo $start $EPOCHREALTIME\n"
        for _, command, _ in order
    )
    Path(venv, "script").write_text(script)
    env = {"PATH": f"{venv}/bin:{os.defpath}", "LANG": "C.UTF-8"}
    output = subprocess.check_output(["bash", "script"], env=env, cwd=venv, text=True)
    seconds = [float(end) - float(start) for start, end in map(str.split, output.splitlines())]
    warm = list(zip(order, seconds))[len(CASES) :]
    return [statistics.median(time for case, time in warm if case == wanted) for wanted in CASES]


def main(rounds="100"):
    with tempfile.TemporaryDirectory() as venv:
        subprocess.check_call([sys.executable, "-m", "venv", venv])
        pip = [f"{venv}/bin/python", "-m", "pip", "--quiet"]
        subprocess.check_call([*pip, "install", ROOT, "portpicker", "ClusterShell"])
        # Its start-up hook would slow the baseline and flatter every ratio.
        subprocess.check_call([*pip, "uninstall", "--yes", "setuptools"])
        p5(f"{venv}/p5")
        medians = measure(venv, int(rounds))
    missed = False
    for (name, _, goal), median in zip(CASES, medians):
        ratio = median / medians[0]
        verdict = f"goal {goal}x {'met' if ratio <= goal else 'MISSED'}" if goal else ""
        missed |= "MISSED" in verdict
        print(f"{name:<24}{1000 * median:6.1f} ms {ratio:5.2f}x  {verdict}")
    return missed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
