"""Drives the real life cycle, as `Driver` and `Channel` do, but in the simulated world."""

from simulation.network import CLOSED, RESET, Conversation
from simulation.scheduler import Step
from simulation.world import Process

from disthelpers.launch.lifecycle import events
from disthelpers.launch.lifecycle.coordinator import Phase
from disthelpers.launch.protocol import messages
from disthelpers.system.timing import Time

SPEC = messages.LaunchSpec(
    *("", None, messages.RunOnce(), (), "", "", "", "", "", (), {}, {}, {}, None),
    *(messages.OutputOptions(), messages.Grace(0, 0)),
)


class Link:
    def __init__(self, agent):
        self.agent, self.connection, self.conversation = agent, None, Conversation()
        self.conversation.other, agent.conversation.other = agent.conversation, self.conversation


class Coordinator(Process):
    def __init__(self, launch, machine):
        super().__init__(launch.world, "coordinator")
        self.launch, self.machine = launch, machine
        self.step = None
        self.actions = []  # Each with its time.
        self.attempt = 0
        self.reader_returns_at = 0.0
        self._links, self._expected, self._unclean = {}, set(), []
        self._running = self._read_at = 0.0
        self.after(0, self.tick)

    @property
    def is_finished(self):
        return self.machine.phase is Phase.FINISHED

    def get(self, number, **how):
        self.do(self.launch.on_signal_for, self, number)
        self.do(self.tell, events.Signal(number, **how))

    def tick(self):
        self.tell(events.Tick(self.world.now < self.reader_returns_at))

    def tell(self, event):
        if self.is_finished:
            return
        awake = self.time.running
        self._running += 0 if self.machine.is_suspended else awake - self._read_at
        self._read_at, phase = awake, self.machine.phase
        is_routine = isinstance(getattr(event, "message", event), (messages.Heartbeat, events.Tick))
        if self.world.story is not None and not is_routine:
            self.world.note(self.name, f"<- {event}")
        for action in self.machine.on(event, Time(self._running, self.world.now)):
            self.world.note(self.name, action)
            self.actions.append((self.world.now, action))
            self._carry_out(action)
        if phase is not self.machine.phase:
            self.world.note(self.name, self.machine.phase)
        seconds = self.machine.deadline - self._running
        self.set_alarm(5 if self.machine.is_suspended else seconds)

    def receive(self, connection, message):
        host, link = connection.agent.name, self._links.get(connection.agent)
        if isinstance(message, messages.Hello):
            self._on_hello(connection, host, link)
        elif link is None or link.connection is not connection:
            return
        elif message in (CLOSED, RESET):
            link.connection = None
            self.tell(events.ConnectionClosed(host, message == RESET, self.step.has_pipes))
        elif link.conversation.accept(message):
            if isinstance(message, messages.Heartbeat):
                connection.send(link.agent, link.conversation.session.heartbeat(self.world.now))
            self.tell(events.Received(host, message))

    def _on_hello(self, connection, host, link):
        is_new = link is None and host in self._expected and connection.agent.step is self.step
        if is_new:
            self._expected.remove(host)
            link = self._links[connection.agent] = Link(connection.agent)
        if link is None:
            connection.send(connection.agent, messages.Refused("it has given this node up"))
            return
        link.connection = connection
        for message in link.conversation.session.resumption(self.world.now):
            connection.send(link.agent, message)
        if is_new:
            self.tell(events.Connected(host))

    def _send(self, hosts, message):
        for agent, link in self._links.items():
            if agent.name in hosts:
                link.conversation.keep(message)
                if link.connection:
                    link.connection.send(agent, message)

    def _hang_up(self, hosts):
        self._expected -= {*hosts}
        for agent in [agent for agent in self._links if agent.name in hosts]:
            if connection := self._links.pop(agent).connection:
                connection.send(agent, CLOSED)

    def _carry_out(self, action):
        launch = self.launch
        if isinstance(action, events.Send):
            self._send(action.hosts, action.message)
        elif isinstance(action, events.Disconnect):
            self._send([action.host], messages.Release())
            self._hang_up([action.host])
        elif isinstance(action, events.StartAgents):
            self._expected, self.step = {*action.hosts}, Step(launch, action)
        elif isinstance(action, events.SendSweep):
            self._send(action.graces, SPEC.replace(task=messages.Sweep(0)))
        elif isinstance(action, events.SendSpecs):
            self._send_specs()
        elif isinstance(action, events.EndTransport):
            self._hang_up(launch.nodes)
            self.step.is_over = True
            nodes = self.machine.nodes
            if len(nodes.done) < len(nodes.hosts):
                self._unclean.append(self.attempt)
        elif isinstance(action, events.Flush):
            self.after(self.reader_returns_at - self.world.now, self.tell, events.Flushed())
        elif isinstance(action, events.QueryScheduler):
            launch.scheduler.query(action)
        elif isinstance(action, events.Requeue):
            launch.scheduler.requeue()

    def _send_specs(self):
        schedule = self.launch.schedule
        self.attempt += 1
        spec = SPEC.replace(
            id=self.attempt,
            task=messages.RunOnce() if schedule.is_each else messages.RunRanks("torch", 1, 0),
            grace=self.launch.setting.grace,
            may_be_replaced=len(getattr(self.machine, "attempts", range(99))) < schedule.retries,
            earlier_ids=list(self._unclean),
        )
        for number, host in enumerate(self.machine.nodes.hosts):
            self._send([host], spec.replace(node_rank=number))
