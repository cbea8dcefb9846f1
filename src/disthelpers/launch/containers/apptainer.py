"""Apptainer and Singularity, which keep the node's network, devices, /tmp and limits."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence

from ...errors import DistHelpersError
from ...system.arguments import looks_secret
from ...system.log import warn
from ...system.ownership import Changes
from .base import Runtime, Step, Workspace, bind_option, csv_field, with_values
from .request import Mount
from .variables import is_public, users_names

_OWN_DEV = ("-c", "-C", "--contain", "--containall")  # With these, /dev is nearly empty.


class Apptainer(Runtime):
    program = "apptainer"

    def arguments(self, env: Mapping[str, str]) -> list[str]:
        """It passes all variables on by itself, but only its options replace the image's own."""
        variables = self._essential_variables(env, with_masks=True)
        values = with_values(variables, env)
        shown = {
            name: value
            for name, value in values.items()
            if variables[name] is not None or (is_public(name) and not looks_secret(name))
        }
        named = {name: values[name] for name in self.container.variables if name in values}
        options = [f"--env={_env_field(*item)}" for item in shown.items()]
        return [*self._options(shown | named), *options, *_by_name(named.keys() - shown, env)]

    def preparation(self, workspace: Workspace) -> list[Step]:
        if self.container.is_file:
            return []
        image = self.container.image.replace("#", "/")
        source = image if re.match(r"[a-z-]+://|(docker|oci)-\w+:", image) else f"docker://{image}"
        return [Step([self.program, "pull", self._image(workspace), source])]

    def start(
        self, workspace: Workspace, number: int, env: Mapping[str, str], cpus: Sequence[int] = ()
    ) -> tuple[list[str], Changes]:
        essential = with_values(self._essential_variables(env, with_masks=True), env)
        values = self._users_values(env) | essential
        words = [self.program, "exec", *self._options(values), *self.container.runtime_args]
        prefix = f"{self.program.upper()}ENV_"  # With it, a value beats the image's.
        # It would print both values if its own environment had another, so that gets them too.
        changes: Changes = {prefix + name: value for name, value in values.items()}
        return [*words, self._image(workspace)], changes | self._given_values()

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

    def _users_values(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return the user's variables, except those that already have a value for containers."""
        return {
            name: env[name]
            for name in users_names(env, self.mounts)
            if f"APPTAINERENV_{name}" not in env and f"SINGULARITYENV_{name}" not in env
        }


class Singularity(Apptainer):
    """Many sites have a version before 3.10, so newer options are used only where they must be."""

    program = "singularity"

    def _keep_as_text(self, values: Mapping[str, str]) -> list[str]:
        return [] if all(map(_is_plain, values.values())) else super()._keep_as_text(values)

    def _users_values(self, env: Mapping[str, str]) -> dict[str, str]:
        # The others are inherited, which needs no option.
        return {name: text for name, text in super()._users_values(env).items() if _is_plain(text)}

    def _mount(self, mount: Mount) -> str:
        if re.search(r'[,:"\\\n]', mount.source + mount.target):
            return super()._mount(mount)
        return f"--bind={mount.source}:{mount.target}:{'ro' if mount.is_read_only else 'rw'}"


def _is_plain(value: str) -> bool:
    return not re.search(r'[$`\\"]', value)


def _by_name(names: Collection[str], env: Mapping[str, str]) -> list[str]:
    """Return the option that passes variables on without showing their values.

    It has no --env=NAME, but it reads an --env-file as a shell would. That file holds only names,
    so each set of names has one for good, where all nodes are likely to find it.
    """
    if not names:
        return []

    import hashlib  # Slow to import.

    from ...system.files import write_atomically

    text = "".join(f'{name}="${name}"\n' for name in sorted(names))
    cache = os.path.abspath(env.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    path = f"{cache}/disthelpers/{hashlib.sha256(text.encode()).hexdigest()[:16]}.env"
    try:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        if not os.path.exists(path):
            write_atomically(path, text)
    except (OSError, DistHelpersError):
        warn(f"cannot write {path}, so {', '.join(sorted(names))} will only be inherited")
        return []
    return [f"--env-file={path}"]


def _env_field(name: str, value: str) -> str:
    """Quote an assignment for Apptainer, which reads it as CSV if it has several equals signs."""
    return csv_field(f"{name}={value}") if "=" in value else f"{name}={value}"
