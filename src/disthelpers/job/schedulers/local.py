"""No scheduler at all: the job is this machine."""

from __future__ import annotations

from ...system.gpus import local_gpus
from ..model import Job, Node, with_facts, with_nodes
from ..slots import Counts, choose_slots
from ..variables import Environment
from .base import Scheduler


class Local(Scheduler):
    name = "local"
    transports = ("local",)
    is_one_machine, has_queue = True, False

    @staticmethod
    def detect(env: Environment) -> bool:
        return True

    def identify(self) -> Job:
        return Job("local", "local", sources={"scheduler": "no job", "context": "no job"})

    def describe(self, job: Job, hostname: str, *, need_counts: bool) -> Job:
        gpus, gpu_source = local_gpus(self.env)
        slots = choose_slots(Counts([gpus], gpu_source))
        node = Node(hostname, slots.values[0], gpus)
        return with_facts(
            with_nodes(job, [node], names="the host name", slots=slots.source, gpus=gpu_source),
            primary=(hostname, "the host name"),
            node_name=(hostname, "the host name"),
            world_size=(node.slots, slots.source),
        )

    def trusts_rank_variables(self) -> bool:
        return True
