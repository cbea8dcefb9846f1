"""Apptainer and Singularity, which keep the node's network, devices, /tmp and limits."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ...system.ownership import Changes
from ..request import Mount
from .base import Runtime, Step, Workspace, bind_option, csv_field, with_values

_OWN_DEV = ("-c", "-C", "--contain", "--containall")  # With these, /dev is nearly empty.


class Apptainer(Runtime):
    program = "apptainer"

    def arguments(self, env: Mapping[str, str]) -> list[str]:
        values = self._values(env)
        return [*self._options(values), *(f"--env={_env_field(*item)}" for item in values.items())]

    def preparation(self, workspace: Workspace) -> list[Step]:
        if self.container.is_file:
            return []
        image = self.container.image.replace("#", "/")
        source = image if re.match(r"[a-z-]+://|(docker|oci)-\w+:", image) else f"docker://{image}"
        return [Step([self.program, "pull", self._image(workspace), source])]

    def start(
        self, workspace: Workspace, number: int, env: Mapping[str, str], cpus: Sequence[int] = ()
    ) -> tuple[list[str], Changes]:
        values = self._values(env)
        words = [self.program, "exec", *self._options(values), *self.container.runtime_args]
        prefix = f"{self.program.upper()}ENV_"  # With it, a value beats the image's.
        changes: Changes = {prefix + name: value for name, value in values.items()}
        return [*words, self._image(workspace)], changes

    def _image(self, workspace: Workspace) -> str:
        return (
            self.container.image if self.container.is_file else f"{workspace.directory}/image.sif"
        )

    def _options(self, values: Mapping[str, str]) -> list[str]:
        # Not --rocm, which before Apptainer 1.4 puts the host's RCCL over the image's.
        options = self._keep_as_text(values)
        if self.access.nvidia_gpus:
            options.append("--nv")
        mounts = self.mounts
        if not set(_OWN_DEV).isdisjoint(self.container.runtime_args):
            mounts = [*(Mount(device, device) for device in self.access.devices), *mounts]
        return [*options, *map(self._mount, mounts), f"--pwd={self.container.workdir}"]

    def _keep_as_text(self, values: Mapping[str, str]) -> list[str]:
        """Return the options that keep a shell from evaluating these values."""
        return ["--no-eval"]

    def _mount(self, mount: Mount) -> str:
        return bind_option(mount)

    def _values(self, env: Mapping[str, str]) -> dict[str, str]:
        return with_values(self._variables(env, with_masks=True), env)


class Singularity(Apptainer):
    """Many sites have a version before 3.10, so newer options are used only where they must be."""

    program = "singularity"

    def _keep_as_text(self, values: Mapping[str, str]) -> list[str]:
        is_plain = not any(re.search(r'[$`\\"]', value) for value in values.values())
        return [] if is_plain else super()._keep_as_text(values)

    def _mount(self, mount: Mount) -> str:
        if re.search(r'[,:"\\\n]', mount.source + mount.target):
            return super()._mount(mount)
        return f"--bind={mount.source}:{mount.target}:{'ro' if mount.is_read_only else 'rw'}"


def _env_field(name: str, value: str) -> str:
    """Quote an assignment for Apptainer, which reads it as CSV if it has several equals signs."""
    return csv_field(f"{name}={value}") if "=" in value else f"{name}={value}"
