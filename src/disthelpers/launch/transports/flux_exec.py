"""The transport for Flux. Unlike `flux run`, it starts a process beside whatever else runs."""

from __future__ import annotations

from ...job.schedulers.flux import Flux
from .remote_shell import SHIELD, RemoteShell

_MASK = "CUDA_VISIBLE_DEVICES"


class FluxExec(RemoteShell):
    program = "flux"
    has_pipes = False
    scheduler: Flux

    def words(self, host: str) -> list[str]:
        nodes = self.scheduler.nodes
        words = ["flux", "exec", "--noinput", "--quiet", "--dir=/", f"--rank={nodes[host].broker}"]
        # Our mask goes along with the rest of the environment. If it is Flux's, it is for our node.
        if self.env.get(_MASK) == ",".join(nodes[str(self.job.node_name)].gpus):
            words += ["env", f"{_MASK}={','.join(nodes[host].gpus)}"]
        return [*words, *SHIELD]

    def variables_to_override(self) -> dict[str, str]:
        return {}
