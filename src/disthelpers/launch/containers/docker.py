"""Docker and Podman. Each rank gets a container of its own, so that it can have its own CPUs."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence

from ...errors import InputError
from ...system.ownership import Changes
from ...system.processes import TREE_VARIABLE
from ...system.ranges import compress_ranges
from .base import Runtime, Step, Workspace, bind_option, env_options
from .variables import EXPECTED_VARIABLES


class Docker(Runtime):
    program = "docker"
    hides_processes = True
    removal_options: Sequence[str] = ("--force", "--volumes")

    def arguments(self, env: Mapping[str, str]) -> list[str]:
        return self._options() + env_options(self._all_variables(env))

    def preparation(self, workspace: Workspace) -> list[Step]:
        image = self._image()
        steps = [Step([self.program, "pull", image], [self.program, "image", "inspect", image])]
        if workspace.has_several:
            # It never runs. Its volume starts as the image's /tmp. Unlike a directory of ours, it
            # can be removed after root has written to it.
            options = [f"--name={workspace.name}-tmp", "--volume=/tmp", "--network=none"]
            steps.append(Step([self.program, "create", *options, image, "true"], is_slow=False))
            # Some versions of runc fail if two containers make a mount point in that volume at
            # once, so this one makes them all. It does so even if the image has no `true`.
            first = [*self._run_words(workspace, "mounts"), "--entrypoint=true", image]
            steps.append(Step(first, is_slow=False, may_fail=True))
        return steps

    def start(
        self, workspace: Workspace, number: int, env: Mapping[str, str], cpus: Sequence[int] = ()
    ) -> tuple[list[str], Changes]:
        given = self._given_values()
        # The client passes a signal to one process at best. With these marks we find them all.
        marks = [f"--env={TREE_VARIABLE}", f"--env={workspace.mark(number)}"]
        variables = env_options(self._all_variables(env) | dict.fromkeys(given))
        words = self._run_words(workspace, str(number), [*variables, *marks], cpus)
        return [*words, self._image()], given

    def enter(self, workspace: Workspace, number: int) -> list[str]:
        return [self.program, "exec", f"{workspace.name}-{number}"]

    def pid_query(self, workspace: Workspace, number: int) -> list[str]:
        fields = "--format={{.State.Pid}} {{.Id}}"
        return [self.program, "inspect", fields, f"{workspace.name}-{number}"]

    def oom_query(self, workspace: Workspace, count: int) -> list[str]:
        containers = (f"--filter=container={workspace.name}-{number}" for number in range(count))
        times = ["--since=1h", f"--until={time.time() + 0.5:.3f}"]  # The event may follow the exit.
        return [self.program, "events", "--filter=event=oom", *times, *containers]

    def removal(self, workspace: Workspace, count: int) -> list[str]:
        names = (f"{workspace.name}-{suffix}" for suffix in (*range(count), "mounts", "tmp"))
        return [self.program, "rm", *self.removal_options, *names]

    def _run_words(
        self,
        workspace: Workspace,
        suffix: str,
        variables: Sequence[str] = (),
        cpus: Sequence[int] = (),
    ) -> list[str]:
        """Return a command line that runs a container, up to the image."""
        own = [self.program, "run", "--rm", f"--name={workspace.name}-{suffix}", "--entrypoint="]
        if workspace.has_several:
            own.append(f"--volumes-from={workspace.name}-tmp")
        if self.container.has_stdin:
            own.append("--interactive")
        return [*own, *self._options(cpus), *variables, *self.container.runtime_args]

    def _options(self, cpus: Sequence[int] = ()) -> list[str]:
        # NCCL takes equal host names to mean one node, and shares GPU memory by process id.
        options = ["--network=host", "--uts=host", "--ipc=host", "--pid=host", *self._limits()]
        options += self._confinement(cpus or self.access.cpus)
        is_nvidia = self.access.gpu_vendor == "nvidia"
        if self.access.nvidia_gpus:
            options += self._nvidia()
        elif is_nvidia:
            # CUDA images ask for all GPUs, which a default runtime of "nvidia" would grant.
            options.append("--env=NVIDIA_VISIBLE_DEVICES=void")
        if "/dev/kfd" in self.access.devices:
            options.append("--security-opt=seccomp=unconfined")
        options += (f"--device={device}" for device in self.access.devices)
        options += map(bind_option, self.mounts)
        return [*options, f"--workdir={self.container.workdir}"]

    def _all_variables(self, env: Mapping[str, str]) -> dict[str, str | None]:
        passed = self._variables(env, with_masks=self.access.gpu_vendor != "nvidia")
        return dict.fromkeys(EXPECTED_VARIABLES) | self._mask() | passed

    def _image(self) -> str:
        if self.container.is_file:
            raise InputError(f"{self.program} cannot run the file {self.container.image}")
        return self.container.image.removeprefix("docker://").replace("#", "/")

    def _limits(self) -> list[str]:
        groups = [f"--group-add={group}" for group in self.access.device_groups]
        return ["--ulimit=memlock=-1", "--cap-add=SYS_NICE", *groups]

    def _confinement(self, cpus: Sequence[int]) -> list[str]:
        """Return the job's limits, since the container runs outside the job's control group."""
        options = [f"--cpuset-cpus={compress_ranges(cpus)}"] if cpus else []
        if memory := self.access.memory:
            # With a limit on swap too, Docker would warn wherever the kernel does not count swap.
            options += [f"--memory={memory}", "--memory-swap=-1"]
        return options

    def _nvidia(self) -> list[str]:
        ids = ",".join(gpu.name for gpu in self.access.nvidia_gpus)
        return ["--gpus=all" if ids == "all" else f'--gpus="device={ids}"']  # Docker reads CSV.

    def _mask(self) -> dict[str, str | None]:
        """Keep the GPUs in the order of the host's mask. Inside, they are numbered anew."""
        numbers = [gpu.number for gpu in self.access.nvidia_gpus if gpu.number is not None]
        order = [str(sorted(numbers).index(number)) for number in numbers]
        return {} if numbers == sorted(numbers) else {"CUDA_VISIBLE_DEVICES": ",".join(order)}


class Podman(Docker):
    program = "podman"
    removal_options = ("--ignore", "--time=0", "--force", "--volumes")

    def oom_query(self, workspace: Workspace, count: int) -> list[str]:
        return []

    def _limits(self) -> list[str]:
        # Without a daemon, a container can get no more than we may have. One --ulimit discards all
        # of the site's defaults, so the others must come with it.
        options = [f"--ulimit={name}={most}" for name, most in self.access.limits.items()]
        options.append("--cap-add=SYS_NICE")
        if self.access.device_groups:
            options.append("--group-add=keep-groups")
        return options

    def _confinement(self, cpus: Sequence[int]) -> list[str]:
        # A plain user's container stays in the job's control group, and may not set limits itself.
        return [] if os.geteuid() else super()._confinement(cpus)

    def _nvidia(self) -> list[str]:
        # Older CDI files name the GPUs only by their numbers.
        names = (
            gpu.name if gpu.number is None or gpu.name in self.access.cdi_text else gpu.number
            for gpu in self.access.nvidia_gpus
        )
        return [f"--device=nvidia.com/gpu={name}" for name in names]
