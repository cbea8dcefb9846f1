"""Injects faults at random ranks of real jobs, and counts how often a launcher names the culprit.

    .venv/bin/python tests/benchmarks/hangs.py [ROUNDS]

It needs what `tests/run --cluster` installs. Each job has one rank on each of four nodes. srun
names the task of its first error line, and torchrun the rank of the first "Root Cause".
"""

import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from cluster.faults import FAULTS, inject, our_launch, report
from cluster.slurm_cluster import Cluster
from harness import BIN

from disthelpers.launch.diagnosis.blame import diagnose
from disthelpers.launch.diagnosis.evidence import Evidence, Failure, RankState, Verdict
from disthelpers.launch.diagnosis.stacks import stack_rows

NODES = 4
GOAL = 0.95
# Without a limit, srun would wait for a rank that hangs or is cut off until the job's time is up.
SRUN = "timeout --signal=KILL 60 srun --kill-on-bad-exit disthelpers exec"
PEERS = {
    "srun": ("python", r"srun: error: \S+: task (\d+)"),
    "srun torchrun": ("torchrun", r"(?s)Root Cause.*?rank +: (\d+)"),
}


def score(fault, victim, named):
    """Say what a launcher has done, given the ranks whose number or node it has named."""
    if fault.has_culprit:
        return "innocent" if named - {victim} else "named" if named else "nobody"
    return "innocent" if named else "rightly nobody"


def named_by_us(cluster, fault, victim):
    inject(cluster, fault, victim, NODES, our_launch(fault))
    failure = report()["failure"] or {}
    hosts = {failure.get("host"), *report()["exclude"]} - {None}
    return ({failure.get("rank")} - {None}) | set(map(cluster.nodes.index, hosts))


def named_by_peer(cluster, fault, victim, name):
    program, pattern = PEERS[name]
    found = re.search(pattern, inject(cluster, fault, victim, NODES, SRUN, program))
    return {int(found[1])} if found else set()


def seconds_to_fold(count):
    """Time the whole diagnosis of that many ranks with 60 frames each, of which one is odd."""
    outer = [f"layer{depth} (/ada/model.py:{depth})" for depth in range(59)]
    waits = "all_reduce (/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py:1)"
    states = []
    for rank in range(count):  # As if from the network, no two ranks share a string.
        stack = "\n".join(["load (/ada/data.py:1)" if rank == 7 else waits, *outer]).split("\n")
        states.append(RankState(rank, f"n{rank // 8}", 1, "asleep", stack=stack))
    counts = {f"n{index}": 8 for index in range(count // 8)}
    start = time.perf_counter()
    stall = Verdict("stalled", Failure("", 124))
    failure = diagnose(Evidence([], {}, counts, states, limit_reached=stall)).failure
    assert (failure.rank, len(stack_rows(failure.stacks))) == (7, 2)
    return time.perf_counter() - start


def main(rounds=1, launchers=("dist_run", *PEERS)):
    print(f"folding 10,000 stacks: {(folding := seconds_to_fold(10_000)):.2f} s", flush=True)
    os.environ["PATH"] = f"{BIN}:{os.environ['PATH']}"
    scores, chance = {name: Counter() for name in launchers}, random.Random(1)
    with tempfile.TemporaryDirectory() as state, Cluster(state) as cluster:
        os.mkdir(work := f"{state}/work")
        os.chdir(work)
        cluster.prepare_directory()
        for fault in FAULTS * rounds:
            victim, row = chance.randrange(NODES), {}
            for name in launchers:
                if name == "dist_run":
                    row[name] = score(fault, victim, named_by_us(cluster, fault, victim))
                elif fault.framework == "torch":
                    row[name] = score(fault, victim, named_by_peer(cluster, fault, victim, name))
                cluster.reset(kill_strays=name != "dist_run")
            for name, result in row.items():
                scores[name][result] += 1
            print(f"{fault!s:<22} rank {victim}  {row}", flush=True)
    for name, counts in scores.items():
        print(f"{name:<14} {dict(counts)}")
    ours, culprits = scores["dist_run"], rounds * sum(fault.has_culprit for fault in FAULTS)
    is_missed = ours["innocent"] or ours["named"] < GOAL * culprits or folding > 1
    print(f"dist_run named {ours['named']} of {culprits} culprits{'  MISSED' * bool(is_missed)}")
    return bool(is_missed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
