"""Times dist_run against srun and torchrun on the four-node test cluster.

    .venv/bin/python tests/benchmarks/launch.py [ROUNDS]

It needs what `tests/run --cluster` installs. The launchers take turns within one allocation.
"""

import os
import re
import statistics
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cluster.slurm_cluster import Cluster
from harness import BIN, ROOT, SHELL_FILE

PROGRAM = f"{ROOT}/examples/allreduce.py"
BY_HAND = (
    "MASTER_ADDR=gpu1 MASTER_PORT=$((20000 + round)) WORLD_SIZE=4 OMP_NUM_THREADS=1 "
    f"srun sh -c 'RANK=$SLURM_PROCID exec python {PROGRAM}'"
)
TORCHRUN = (
    "srun torchrun --nnodes=4 --rdzv-backend=c10d --rdzv-endpoint=gpu1:$((21000 + round)) "
    f"--rdzv-id=$round {PROGRAM}"
)
CRASH = """dist_run -- sh -c '
    if [ $RANK = 2 ]; then sleep 0.5; date +%s.%N >crashed; exit 7; fi; exec sleep 60' || :
    start=$(<crashed)"""
LINES = 1_000_000  # For each rank, of 80 bytes.
FLOOD = f"dist_run -- sh -c 'yes {'x' * 79} | head -n {{}}'"
PEAK = "awk '/VmHWM/ {print $2 / 1024}' /proc/$PPID/status"
WAKE_UPS = "cat /proc/$PPID/task/*/status | awk '/ctxt_switches/ {n += $2} END {print n}'"


def timed(cluster, commands, rounds):
    """Return the median seconds of each command."""
    body = "".join(
        f"start=$EPOCHREALTIME; {{ {command}\n}} >/dev/null; echo $start $EPOCHREALTIME\n"
        for command in commands
    )
    output = in_job(cluster, f"for round in $(seq {rounds}); do\n{body}done")
    seconds = [float(end) - float(start) for start, end in map(str.split, output.splitlines())]
    return [statistics.median(seconds[index :: len(commands)]) for index in range(len(commands))]


def in_job(cluster, script):
    return cluster.salloc("-N4", f"source {SHELL_FILE}\n{script}", timeout=3600).stdout


def reported(cluster, script):
    """Return the largest number that a rank's script prints last."""
    Path("rank.sh").write_text(script)
    output = in_job(cluster, "dist_run -- sh rank.sh | grep -av xxx")
    return max(map(float, re.findall(r"\] ([\d.]+)", output)))


def coordinators_peak(cluster, lines):
    measure = (
        "import disthelpers, re, sys; disthelpers.dist_run(sys.argv[1:]);"
        r"print(re.search(r'VmHWM:\s*(\d+)', open('/proc/self/status').read())[1])"
    )
    flood = FLOOD.format(lines).replace("dist_run --", f'python -c "{measure}"')
    return int(in_job(cluster, f"{flood} | tail -n 1")) / 1024


def measure(cluster, rounds):
    """Yield a name, a figure, its unit, and whether it meets its goal."""
    bare, ours, torchrun = timed(cluster, [BY_HAND, f"dist_run python {PROGRAM}", TORCHRUN], rounds)
    yield "all-reduce, srun with variables set by hand", bare, "s", None
    yield "all-reduce, dist_run", ours, "s", None
    yield "all-reduce, srun torchrun", torchrun, "s", None
    yield "dist_run against srun (goal: at most 1.10)", ours / bare, "x", ours / bare <= 1.1
    yield "torchrun against dist_run (goal: 2 or more)", torchrun / ours, "x", torchrun >= 2 * ours
    crash, flood = timed(cluster, [CRASH, FLOOD.format(LINES)], rounds)
    yield "crash to exit (goal: under 1)", crash, "s", crash < 1
    (doctor,) = timed(cluster, ["dist_doctor"], rounds)
    yield "dist_doctor (goal: under 2)", doctor, "s", doctor < 2
    rate = 4 * LINES / flood / 1000
    yield "log lines (goal: 200 or more)", rate, "thousand/s", rate >= 200
    for lines in (LINES // 10, LINES):
        peak = reported(cluster, f"yes {'x' * 79} | head -n {lines}; {PEAK}")
        yield f"helper after {lines:,} lines (goal: under 25)", peak, "MB", peak < 25
        yield (
            f"coordinator after {4 * lines:,} lines",
            coordinators_peak(cluster, lines),
            "MB",
            None,
        )
    idle = (
        reported(cluster, f"sleep 1; a=$({WAKE_UPS}); sleep 10; echo $(($({WAKE_UPS}) - a))") / 10
    )
    yield "an idle helper's wake-ups (goal: under 2)", idle, "/s", idle < 2


def main(rounds="9"):
    os.environ["PATH"] = f"{BIN}:{os.environ['PATH']}"
    missed = False
    with tempfile.TemporaryDirectory() as state, Cluster(state) as cluster:
        os.chdir(state)
        for name, figure, unit, is_met in measure(cluster, int(rounds)):
            missed |= is_met is False
            print(f"{name:<50}{figure:8.2f} {unit}{'  MISSED' * (is_met is False)}", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
