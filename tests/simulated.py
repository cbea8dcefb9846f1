"""Thousands of simulated agents in one process, for a real coordinator.

    python simulated.py launch NODES FUNCTION [KEYWORDS_AS_JSON]

calls a function of disthelpers in a job of a made-up scheduler, under a soft limit of 1,024
descriptors. That scheduler's transport starts this file again, to play all agents. They speak the
real protocol over real TCP connections, but start no process. The file `traffic` gets the bytes
that they have sent and received.
"""

import json
import os
import resource
import selectors
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import disthelpers
from disthelpers import Job, Node
from disthelpers.job import schedulers, transports
from disthelpers.job.model import with_nodes
from disthelpers.launch.agent.facts import Facts
from disthelpers.launch.diagnosis.evidence import Process, ProcessExit
from disthelpers.launch.protocol import frames, messages
from disthelpers.launch.protocol.connection import Connection, new_scratch
from disthelpers.launch.protocol.dialer import Dialer
from disthelpers.launch.protocol.handshake import SECRET_VARIABLE
from disthelpers.launch.protocol.session import Session
from disthelpers.rendezvous.head import Endpoint

SLOTS = 2
ENDPOINT = Endpoint("10.0.0.1", 20000)


class SimulatedScheduler(schedulers.Scheduler):
    name = "simulated"
    transports = ("simulated",)
    launcher = "simulated"

    @staticmethod
    def detect(env):
        return True

    def identify(self):
        return Job(self.name, "batch", job_id="1")

    def describe(self, job, hostname, *, need_counts):
        nodes = [Node(f"n{index}", SLOTS, 0) for index in range(int(sys.argv[2]))]
        return with_nodes(job, nodes, names="argv", slots="SLOTS", gpus="none")


class SimulatedTransport(transports.Transport):
    program = "the simulator"
    has_pipes = False

    def commands(self, hosts, name):
        words = [sys.executable, __file__, "agents", disthelpers.compress_hostlist(hosts)]
        return [transports.RemoteCommand(hosts, words)]


def launch(_count, function, keywords="{}"):
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    schedulers.SCHEDULERS.clear()
    schedulers.SCHEDULERS["simulated"] = __name__, "SimulatedScheduler", ()
    transports.TRANSPORTS["simulated"] = __name__, "SimulatedTransport"
    getattr(disthelpers, function)(["true"], **json.loads(keywords)).check()


def answers(host, hosts, task, message):
    """Yield what an agent says in reply to a message."""
    is_head = host == hosts[0]

    def finish(*processes):
        yield messages.Output(1, f"{host}\n".encode())
        yield from (messages.Exited(ProcessExit(process, host, 0, 0.0)) for process in processes)
        yield messages.Done()

    if isinstance(message, messages.LaunchSpec) and isinstance(task, messages.RunOnce):
        yield from finish(Process("true"))
    elif isinstance(message, messages.LaunchSpec):
        yield messages.Ready(ENDPOINT if is_head or isinstance(task, messages.DoctorTask) else None)
    elif isinstance(message, messages.Start) and isinstance(task, messages.RunRanks):
        yield messages.Started([])
        yield from finish(*(Process("a rank", rank) for rank in range(SLOTS)))
    elif isinstance(message, messages.Start) and is_head:
        yield from (messages.StartDaemon(other, "daemon " * 150) for other in hosts[1:])
        yield from finish(Process("mpirun"))
    elif isinstance(message, messages.StartDaemon):
        yield from finish(Process("a daemon", mpirun_seconds=10))
    elif isinstance(message, messages.Probe):
        yield messages.Examined(vars(Facts(calls=dict.fromkeys(message.callees, ""), cpus=SLOTS)))
    elif isinstance(message, messages.Stop):
        yield messages.Done()


def agents(hostlist, *agent_command):
    hosts, task, traffic = disthelpers.expand_hostlist(hostlist), None, 0
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    dialer = Dialer("127.0.0.1", int(agent_command[-1]), os.environ[SECRET_VARIABLE])
    selector = selectors.DefaultSelector()
    scratch = new_scratch(2**16)
    with ThreadPoolExecutor(200) as pool:  # Real agents also dial all at once.
        ends = list(pool.map(lambda _: dialer.connect(60), hosts))
    for host, end in zip(hosts, ends):
        connection = Connection(end.fileno(), end.fileno(), scratch)
        end.setblocking(True)
        connection.flush(frames.encode(messages.Hello(host, identity=host)))
        selector.register(end, selectors.EVENT_READ, (host, connection, Session()))
    while selector.get_map():
        for key, _ in selector.select():
            host, connection, session = key.data
            for message in filter(session.accept, connection.receive()):
                task = getattr(message, "task", task)
                said = [*map(session.keep, answers(host, hosts, task, message))]
                said += [session.heartbeat(0)] if isinstance(message, messages.LaunchSpec) else []
                reply = b"".join(map(frames.encode, said))
                traffic += len(frames.encode(message)) + len(reply)
                connection.flush(reply)
            if connection.has_ended:
                selector.unregister(key.fileobj)
    Path("traffic").write_text(str(traffic))


if __name__ == "__main__":
    {"launch": launch, "agents": agents}[sys.argv[1]](*sys.argv[2:])
