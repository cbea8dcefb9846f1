"""Slurm and ssh as the coordinator meets them. `tests/cluster` shows that they behave like this."""

import signal

from simulation.node import Agent

from disthelpers.job.schedulers import JobState
from disthelpers.job.transports import HostsFailed, SchedulerAway, StepAborted, StepCancelled
from disthelpers.launch.lifecycle import events

KILL_WAIT = 40
NODE_TIMEOUT = 120  # After this, Slurm reports that a node has failed.


class Step:
    """One set of agents, and the srun or the ssh commands that have started them."""

    def __init__(self, launch, order):
        self.launch, self.is_sweep = launch, order.is_sweep
        self.has_pipes = not launch.schedule.has_slurm
        self.is_over = False  # The coordinator has ended the transport.
        self.agents, self._running = {}, set(order.hosts)
        if launch.scheduler.outages:
            self.say(SchedulerAway("Unable to contact slurm controller"), after=5)
            self._end(order.hosts, after=5)
            return
        for host in order.hosts:
            node = launch.nodes[host]
            if not node.is_cut:
                self.agents[host] = Agent(launch, node, self, order.seconds)
            elif self.has_pipes:
                self.say(HostsFailed([host], "ssh cannot reach it", True), after=15)
                self._end([host], after=15)
            else:  # srun first kills the others, and then says why.
                launch.world.after(3, self.kill)
                self.say(HostsFailed([host], "srun cannot launch"), after=3.2)
                self._end([host], after=3.3)

    def say(self, event, after=0.0):
        self.launch.coordinator.after(after + 0.01, self._tell, event)

    def kill(self):
        for agent in self.agents.values():
            self.kill_on(agent.node)

    def kill_on(self, node, *, with_ranks=True):
        agent = self.agents.get(node.name)
        if agent and agent.is_alive:
            agent.die()
            if agent.rank and with_ranks:
                agent.rank.exit(137, signal.SIGKILL)
            if not self.has_pipes:
                self._when_reachable(node, self.say, HostsFailed([node.name], "Killed", True, True))
            self.on_exit(agent)

    def abort(self):
        self.say(StepAborted("srun lost its connection"))
        self.say(StepCancelled(), after=0.05)
        self.launch.world.after(0.05, self.kill)

    def on_exit(self, agent, problem=""):
        if problem and not agent.node.is_cut:
            self.say(events.CannotConnect(agent.name, problem))
        self._when_reachable(agent.node, self._end, [agent.name])

    def lose(self, node):
        if node.name in self._running:
            self.say(HostsFailed([node.name], "Slurm reports that the node failed"))
            self._end([node.name], after=0.1)

    def _when_reachable(self, node, function, *arguments):
        if not node.is_cut:
            function(*arguments)
        elif not node.is_off:
            self.launch.world.after(1, self._when_reachable, node, function, *arguments)

    def _end(self, hosts, after=0.02):
        self.launch.coordinator.after(after + 0.02, self._on_end, hosts)

    def _on_end(self, hosts):
        self._running -= {*hosts}
        if self.has_pipes or not self._running:
            ended = hosts if self.has_pipes else [*{*self.agents, *hosts}]
            self._tell(events.TransportEnded(sorted(ended), "it ended", not self._running))

    def _tell(self, event):
        if not self.is_over:
            self.launch.coordinator.tell(event)


class Scheduler:
    def __init__(self, launch):
        self.launch, self.world = launch, launch.world
        self.outages = 0
        self.latency = 0.05
        self.ending_since = None
        self.requeues = []  # When each was asked for.
        self._busy_until = {}  # By host: when its slurmd will have done what it was asked.

    def on_nodes(self, delays, function):
        """Have each node's slurmd do something to the present step, after that node's delay."""
        step = self.launch.coordinator.step
        for host in step.agents if step and not step.is_over else ():
            until = max(self.world.now + delays[host], self._busy_until.get(host, 0))
            self._busy_until[host] = until
            self.world.after(until - self.world.now, function, step, step.agents[host])

    def signal_step(self, number, delays):
        def deliver(_step, agent):
            self.launch.on_signal_for(agent, number)
            agent.get(number)
            if agent.rank and self.launch.schedule.signals_ranks:
                agent.rank.get(number)

        self.on_nodes(delays, deliver)

    def kill_step(self, delays):
        def deliver(step, agent):
            self.launch.on_signal_for(agent, signal.SIGKILL)
            step.kill_on(agent.node)

        self.on_nodes(delays, deliver)

    def end_job(self, delays):
        if self.ending_since is not None:
            return
        coordinator, self.ending_since = self.launch.coordinator, self.world.now
        self.signal_step(signal.SIGTERM, delays)
        self.world.after(delays["n0"], coordinator.get, signal.SIGTERM)
        self.world.after(max(delays.values()) + KILL_WAIT, self._kill_job)

    def query(self, query):
        seconds = self.latency
        for host in query.hosts:
            is_cut = self.launch.nodes[host].is_cut
            seconds = max(seconds, 99 if is_cut else self._busy_until.get(host, 0) - self.world.now)
        limit = 30 if query.hosts else 5
        self.world.after(min(seconds, limit), self._answer, query, seconds <= limit)

    def requeue(self):
        self.requeues.append(self.world.now)
        coordinator = self.launch.coordinator
        coordinator.after(self.latency, coordinator.tell, events.Requeued())
        self.world.after(self.latency, self.end_job, dict.fromkeys(self.launch.nodes, 0.5))

    def _answer(self, query, is_in_time):
        left, is_ending = (
            self.launch.schedule.time_limit - self.world.now,
            self.ending_since is not None,
        )
        state = JobState(left, is_ending, bool(self.requeues), ends_soon=is_ending or left < 3600)
        answer = events.SchedulerAnswered(
            query.topic, state if is_in_time and not self.outages else None
        )
        self.launch.coordinator.after(0.01, self.launch.coordinator.tell, answer)

    def _kill_job(self):
        self.world.note("scheduler", "kills the job")
        for process in (self.launch.coordinator, *self.launch.processes):
            process.is_alive = False
