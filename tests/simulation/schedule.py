"""What a simulated launch is like, and what happens to it. `from_seed` makes one up."""

import math
import random
import signal
from dataclasses import dataclass, field

# A bare srun finishes in spite of these.
HARMLESS = ("reset", "black_hole", "cut", "stall", "delay", "suspend", "slow_reader", "outage")
OF_A_NODE = (
    "crash",
    "kill_agent",
    "signal_agent",
    "power_off",
    "cut",
    "stall",
    "reset",
    "black_hole",
)
CANCELS = ("cancel_job", "term_step", "kill_step", "ctrl_c")
WARNINGS = ("warn_script", "warn_step", "warn_all")
KINDS = sorted({*HARMLESS, *OF_A_NODE, *CANCELS, *WARNINGS, "abort_step"})
# Faults that meet in interesting ways are drawn together more often.
THEMES = [*[KINDS] * 5, HARMLESS, OF_A_NODE, (*WARNINGS, "cancel_job"), ("suspend", "slow_reader")]


@dataclass
class Fault:
    at: float
    kind: str
    node: str = "n1"
    seconds: float = 0  # How long it lasts, or how late a signal reaches that node.


@dataclass
class Schedule:
    faults: list = field(default_factory=list)
    nodes: int = 3
    spares: int = 0
    retries: int = 0
    has_slurm: bool = True  # Otherwise it is ssh.
    is_each: bool = False
    signals_ranks: bool = False  # As under proctrack/linuxproc.
    requeue_on: tuple = ()
    node_timeout: float = math.inf
    time_limit: float = 36_000
    work: tuple = (20,) * 5  # Seconds, for each rank.
    # How long ranks save after each signal that they handle. With infinity, they go on working.
    saving: dict = field(default_factory=lambda: {signal.SIGTERM: 3, signal.SIGUSR1: 3})
    seed: int = 0  # For the network's delays.

    def has(self, *kinds):
        return any(fault.kind in kinds for fault in self.faults)


def from_seed(seed):
    chance = random.Random(seed)
    pick = chance.choice
    has_slurm, is_each = chance.random() < 0.75, chance.random() < 0.1
    nodes, retries = pick([1, 2, 2, 3, 3, 4]), 0 if is_each else pick([0, 1, 1, 2])
    work = pick([0.01, 4, 12, 25])
    saving = {number: pick([None, 0.01, 3, 14, math.inf]) for number in (2, 10, 15)}
    schedule = Schedule(
        nodes=nodes,
        spares=pick([0, 1]) if retries else 0,
        retries=retries,
        has_slurm=has_slurm,
        is_each=is_each,
        signals_ranks=has_slurm and chance.random() < 0.3,
        requeue_on=pick([(), (), (), (10,), (10, 15)]) if has_slurm and not is_each else (),
        node_timeout=pick([math.inf, math.inf, math.inf, 24]) if has_slurm else pick([24, 60]),
        time_limit=pick([36_000, 600]),
        work=tuple(work * pick([1, 1, 1.1, 0.3]) for _ in range(5)),
        saving={number: seconds for number, seconds in saving.items() if seconds},
        seed=seed,
    )
    slurms = ("suspend", "outage", "abort_step", "warn_step", "warn_all", *CANCELS[:3])
    kinds = [kind for kind in pick(THEMES) if has_slurm or kind not in slurms]
    victim = f"n{chance.randrange(nodes)}"
    # Races are between things that happen together: at the start, at the end, or after a fault.
    moments = [0, 0.1, 1, work * 0.3, work / 2, work]
    for _ in range(pick([0, 1, 1, 2, 2, 3, 4])):
        at = pick(moments) + pick([0, 0.005, 0.1, 0.6, 2.5]) * chance.random()
        seconds = pick([0.002, 0.3, 3, 8, 20, 70, 90]) * (0.5 + chance.random() / 2)
        schedule.faults.append(Fault(round(at, 4), pick(kinds), victim, round(seconds, 4)))
        moments += [at, at + seconds]
    schedule.faults.sort(key=lambda fault: fault.at)
    return schedule
