"""Times what grows with the job, in this process, for 1,000, 10,000 and 100,000 nodes.

    .venv/bin/python tests/benchmarks/scale.py

Each size is timed on as many separate inputs as make 100,000 nodes, so that the small ones do not
sit in the CPU's cache, and the least of several rounds counts. Memory is the peak that tracemalloc
sees.
"""

import gc
import os
import sys
import time
import tracemalloc

from disthelpers import Job, Node, current_job
from disthelpers.hostfile import render_hostfile
from disthelpers.job.schedulers import Advice
from disthelpers.launch.agent.facts import Facts
from disthelpers.launch.diagnosis.folding import fold
from disthelpers.launch.doctor.network_checks import network_checks
from disthelpers.launch.doctor.node_checks import node_checks
from disthelpers.launch.doctor.results import make_result
from disthelpers.rendezvous.frameworks import FRAMEWORKS, RankContext, WorkerNode

SIZES = (1_000, 10_000, 100_000)
GOAL = 12  # Times the cost, for ten times the nodes.


def names(count):
    return [f"node{index:06}" for index in range(count)]


def enter_job(count):
    os.environ.update(
        SLURM_JOB_ID="1",
        SLURM_JOB_NODELIST=f"node[000000-{count - 1:06}]",
        SLURM_JOB_NUM_NODES=str(count),
        SLURM_NTASKS=str(8 * count),
        SLURM_TASKS_PER_NODE=f"8(x{count})",
        SLURM_GPUS_PER_NODE="8",
        SLURM_GPUS_ON_NODE="8",
        SLURMD_NODENAME="node000000",
    )


def discovery(count):
    enter_job(count)
    return current_job


def hostfile(count):
    enter_job(count)
    return lambda: render_hostfile(format="openmpi", slots=None, hosts=None)


def tf_config(count):
    peers = [WorkerNode(name, 1, "10.100.100.100", 20000) for name in names(count)]
    context = RankContext(Job("slurm", "task", "srun"), {}, 1, peers)
    return lambda: FRAMEWORKS["tensorflow"].variables(context)


def folding(count):
    results = [(name, index % 7) for index, name in enumerate(names(count))]
    return lambda: fold(results)


def diagnosis(count):
    hosts, facts = names(count), {}
    for index, host in enumerate(hosts):  # One node in a hundred is cut off.
        called = {0, (index - 1) % count, (index + 1) % count} - {index}
        calls = {hosts[i]: "timed out" * (50 in (i % 100, index % 100)) for i in called}
        facts[host] = Facts(mtu="9000", calls=calls)
    alike = [(Node(host, 1, 0), facts[host]) for host in hosts]
    return lambda: make_result(
        count, network_checks(facts) + node_checks([alike], Advice(), has_commands=False), Advice()
    ).as_json()


def measure(case):
    """Return the seconds and the bytes for each size. The sizes take turns."""
    seconds, peaks = dict.fromkeys(SIZES, float("inf")), {}
    for count in SIZES * 7:
        works = [case(count) for _ in range(SIZES[-1] // count)]
        gc.collect()
        start = time.process_time()
        results = [work() for work in works]
        seconds[count] = min(seconds[count], (time.process_time() - start) / len(results))
        del works, results
    for count in SIZES:
        work = case(count)
        gc.collect()  # It also empties the free lists, whose reuse tracemalloc does not see.
        tracemalloc.start()
        work()
        peaks[count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return list(seconds.values()), list(peaks.values())


def main():
    os.environ["PATH"] = ""  # No scontrol.
    missed = False
    for case in (discovery, hostfile, tf_config, folding, diagnosis):
        for costs, scale, unit in zip(measure(case), (1e3, 1e-6), ("ms", "MB")):
            growth = max(large / small for small, large in zip(costs, costs[1:]))
            missed |= growth > GOAL
            figures = "".join(f"{scale * cost:9.2f}" for cost in costs)
            verdict = f"at most {growth:4.1f}x a step{'  MISSED' * (growth > GOAL)}"
            print(f"{case.__name__:<12}{figures} {unit}  {verdict}", flush=True)
    return missed


if __name__ == "__main__":
    sys.exit(main())
