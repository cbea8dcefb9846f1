"""Plays a schedule: sets up the world, injects the faults, and checks the invariants."""

import itertools
import random
import signal

from simulation import invariants
from simulation.coordinator import Coordinator
from simulation.node import Node
from simulation.scheduler import NODE_TIMEOUT, Scheduler
from simulation.world import Violation, World

from disthelpers import Node as JobNode
from disthelpers.launch.lifecycle.coordinator import Lifecycle
from disthelpers.launch.lifecycle.layout import Layout
from disthelpers.launch.lifecycle.plan import Command, RequeuePlan, RunPlan, Setting
from disthelpers.launch.lifecycle.run import RunLifecycle
from disthelpers.launch.protocol.messages import Grace
from disthelpers.retry import RetryPolicy

GRACE = 20
POLICIES = [RetryPolicy(tries) for tries in (1, 2, 3)]


def play(schedule):
    """Return the launch when all is over, or raise `Violation` with its story."""
    try:
        return Launch(schedule, World()).run()
    except Exception as error:
        raise Violation(f"{error!r}\n\n{schedule}\n\n{story(schedule)}") from error


def story(schedule):
    world = World(tells_story=True)
    try:
        Launch(schedule, world).run()
    except Exception as error:
        world.note("INVARIANT", error)
    return "\n".join(world.story)


class Launch:
    def __init__(self, schedule, world):
        self.schedule, self.world = schedule, world
        chance = random.Random(schedule.seed)
        names = [f"n{number}" for number in range(schedule.nodes + schedule.spares)]
        self.nodes = {name: Node(name, chance) for name in names}
        self.ranks, self._resumes_at = [], 0
        self.signals = []  # Those that have reached us or an agent: when, whom, and which.
        self.setting = Setting(
            start_timeout=120,
            node_timeout=schedule.node_timeout,
            grace=Grace(GRACE, GRACE),
            own_node="n0" if schedule.has_slurm else None,
            job_id="1" if schedule.has_slurm else None,
            is_batch=schedule.has_slurm,
            signals_all_nodes=schedule.has_slurm,
            caller="script",
            is_one_step=schedule.has_slurm,
        )
        self.scheduler = Scheduler(self)
        self.coordinator = Coordinator(self, self._make_machine(names))
        for fault in schedule.faults:
            world.after(fault.at, self._inject, fault)

    @property
    def machine(self):
        return self.coordinator.machine

    @property
    def processes(self):
        return [process for node in self.nodes.values() for process in node.processes]

    def run(self):
        self.world.run(until=2000, check=lambda: invariants.check_all_along(self))
        invariants.check_at_the_end(self)
        return self

    def on_rank_start(self, rank):
        self.ranks.append(rank)
        invariants.check_at_a_start(self, rank)

    def on_signal_for(self, process, number):
        if process.is_alive and not self.coordinator.is_finished:
            self.signals.append((self.world.now, process, number, self.machine.phase))

    def _make_machine(self, names):
        schedule = self.schedule
        if schedule.is_each:
            return Lifecycle(self.setting, names)
        nodes = tuple(JobNode(name, 1) for name in names)
        plan = RunPlan(
            Command(["work"], "/"),
            retry=POLICIES[schedule.retries],
            requeue=RequeuePlan(schedule.requeue_on),
        )
        layout = Layout(nodes[: schedule.nodes], nodes[schedule.nodes :])
        return RunLifecycle(self.setting, plan, layout, itertools.repeat(4.0))

    def _inject(self, fault):
        self.world.note("FAULT", fault)
        node = self.nodes[fault.node]
        # Slurm's daemon on the victim is that slow.
        delays = {name: it.delay() for name, it in self.nodes.items()} | {node.name: fault.seconds}
        getattr(self, f"_{fault.kind}")(node, fault.seconds, delays)

    def _for(self, seconds, begin, end):
        begin()
        self.world.after(seconds, end)

    # The faults

    def _crash(self, node, *_):
        for rank in node.ranks[-1:]:
            rank.do(rank.exit, 7)

    def _kill_agent(self, node, *_):
        for agent in node.agents[-1:]:
            self.on_signal_for(agent, 0)
            agent.step.kill_on(node, with_ranks=False)

    def _signal_agent(self, node, *_):
        for agent in node.agents[-1:]:
            agent.get(signal.SIGTERM)

    def _power_off(self, node, seconds, _delays):
        node.is_off, node.cut_since = True, self.world.now
        for process in node.processes:
            process.is_alive = False
        for rank in self.ranks:
            rank.after(seconds, rank.lose_peer)
        if self.schedule.has_slurm:
            self.world.after(NODE_TIMEOUT, lambda: self.coordinator.step.lose(node))

    def _cut(self, node, seconds, _delays):
        def count(step):
            node.cut_since = node.cut_since if node.is_cut else self.world.now
            node.cuts += step

        self._for(seconds, lambda: count(1), lambda: count(-1))

    def _stall(self, node, seconds, _delays):
        self._for(seconds, lambda: self._stop([node]), lambda: self._continue([node]))

    def _reset(self, node, *_):
        for agent in [agent for agent in node.agents if agent.is_alive and agent.connection]:
            agent.connection.reset()
            if agent.step.has_pipes:
                agent.step.on_exit(agent)

    def _black_hole(self, node, *_):
        for agent in [agent for agent in node.agents if agent.connection]:
            agent.connection.is_black_hole = True

    def _delay(self, node, seconds, _delays):
        node.slowness = min(seconds, 1)

    def _suspend(self, _node, seconds, _delays):
        """Suspend the nodes as Slurm does. With salloc, the coordinator goes on."""
        nodes, is_batch = list(self.nodes.values()), self.schedule.seed % 2
        if self.world.now < self._resumes_at:
            return
        self._resumes_at = self.world.now + seconds + 3

        def stop():
            self._stop(nodes)
            self.world.after(seconds, resume)
            if is_batch:
                self.coordinator.stop()

        def resume():
            self._continue(nodes)
            self.scheduler.signal_step(signal.SIGCONT, dict.fromkeys(self.nodes, 0))
            if is_batch:
                self.world.after(0.3, self.coordinator.resume)

        for agent in (agent for node in nodes for agent in node.agents):
            agent.get(signal.SIGTSTP)
        self.world.after(2, stop)

    def _slow_reader(self, _node, seconds, _delays):
        self.coordinator.reader_returns_at = self.world.now + seconds

    def _outage(self, _node, seconds, _delays):
        def count(step):
            self.scheduler.outages += step

        self._for(seconds, lambda: count(1), lambda: count(-1))

    def _abort_step(self, *_):
        if self.coordinator.step:
            self.coordinator.step.abort()

    def _cancel_job(self, _node, _seconds, delays):
        self.scheduler.end_job(delays)

    def _term_step(self, _node, _seconds, delays):
        self.scheduler.signal_step(signal.SIGTERM, delays)

    def _kill_step(self, _node, _seconds, delays):
        self.scheduler.kill_step(delays)

    def _ctrl_c(self, *_):
        self.coordinator.get(signal.SIGINT)

    def _warn_script(self, *_):
        self.coordinator.get(signal.SIGUSR1)

    def _warn_step(self, _node, _seconds, delays):
        self.scheduler.signal_step(signal.SIGUSR1, delays)

    def _warn_all(self, *arguments):
        self._warn_script()
        self._warn_step(*arguments)

    def _stop(self, nodes):
        for node in nodes:
            node.stalls += 1
            for process in node.processes:
                process.stop()

    def _continue(self, nodes):
        for node in nodes:
            node.stalls -= 1
            for process in node.processes:  # The agents come first.
                process.resume()
