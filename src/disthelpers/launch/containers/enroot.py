"""Enroot and pyxis, which share the node's network, devices and limits by default."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Mapping, Sequence

from ...errors import InputError, quoted
from ...system.log import warn
from ...system.ownership import Changes
from ...system.processes import TREE_VARIABLE
from ...system.sysfs import read
from .base import Runtime, Step, Workspace, env_options, with_values
from .request import Mount
from .variables import EXPECTED_VARIABLES

# Enroot's default lacks CUDA, and `all` fails on a node without a display.
_CAPABILITIES, _FOR_CUDA = "NVIDIA_DRIVER_CAPABILITIES", "compute,utility"
_CONFIGURATION = f"""environ() {{
    grep -q ^{_CAPABILITIES}= "$ENROOT_ENVIRON" || echo {_CAPABILITIES}={_FOR_CUDA}
}}
"""
# It keeps a container's namespaces alive until the agent ends it, and writes down its id.
_HOLDER = 'sleep 2147483647 </dev/null >/dev/null 2>&1 & echo $! >"$0"'


class Enroot(Runtime):
    """A node's ranks join one container, since each start holds the image's lock for seconds."""

    program = "enroot"

    def arguments(self, env: Mapping[str, str]) -> list[str]:
        for name in self._multiline_values(env):
            if name in self._essential_variables(env, with_masks=True):
                raise InputError(f"enroot cannot pass on {name}, whose value has several lines")
            warn(f"enroot cannot pass on {name}, whose value has several lines")
        return [*self._set_up(self._capabilities()), *self._env_options(env, by_name=())]

    def preparation(self, workspace: Workspace) -> list[Step]:
        image, steps = self.container.image, []
        if not self.container.is_file:
            source, image = _enroot_uri(image), f"{workspace.directory}/image.sqsh"
            steps.append(Step([self.program, "import", f"--output={image}", source]))
        steps.append(Step([self.program, "create", f"--name={workspace.name}", image]))
        if workspace.has_several:
            holder = ["sh", "-c", _HOLDER, f"{workspace.directory}/holder"]
            steps.append(Step([*self._start(workspace, {}), *holder], is_slow=False))
        return steps

    def start(
        self, workspace: Workspace, number: int, env: Mapping[str, str], cpus: Sequence[int] = ()
    ) -> tuple[list[str], Changes]:
        given = self._given_values()
        if not workspace.has_several:
            return self._start(workspace, env), given
        holder = read(f"{workspace.directory}/holder") or "PID"  # A dry run has none.
        options = [f"--env={TREE_VARIABLE}", *self._env_options(env, by_name=given)]
        return [self.program, "exec", *options, holder, "sh", self._script(workspace, env)], given

    def removal(self, workspace: Workspace, count: int) -> list[str]:
        return [self.program, "remove", "--force", workspace.name]

    def _start(self, workspace: Workspace, env: Mapping[str, str]) -> list[str]:
        words = [self.program, "start", "--rw", f"--rc={self._script(workspace, env)}"]
        capabilities = self._capabilities()
        has_own_file = any(re.match("-c|--conf", word) for word in self.container.runtime_args)
        if capabilities and not has_own_file:  # The image's own are better, if it has any.
            words.append(f"--conf={workspace.save('conf', _CONFIGURATION)}")
            capabilities = {}
        options = [f"--env={TREE_VARIABLE}", *self._set_up(capabilities)]
        options += self._env_options(env, by_name=self._given_values())
        return [*words, *options, *self.container.runtime_args, workspace.name]

    def _script(self, workspace: Workspace, env: Mapping[str, str]) -> str:
        """Return the script that replaces the image's working directory and entry point.

        It also sets the variables that enroot cannot pass on.
        """
        values = self._multiline_values(env)
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in values.items()]
        lines.append(f'cd {shlex.quote(self.container.workdir)} && exec "$@"\n')
        return workspace.save("rc", "".join(lines))

    def _capabilities(self) -> dict[str, str]:
        return {_CAPABILITIES: _FOR_CUDA} if self.access.nvidia_gpus else {}

    def _set_up(self, capabilities: Mapping[str, str]) -> list[str]:
        # The hook that reads this runs within the job, where our mask applies as on the host.
        gpus = {"NVIDIA_VISIBLE_DEVICES": "all" if self.access.nvidia_gpus else "void"}
        return [*map(self._mount, self.mounts), *env_options({**gpus, **capabilities})]

    def _env_options(self, env: Mapping[str, str], by_name: Collection[str]) -> list[str]:
        variables = self._variables(env, with_masks=True)
        names = [name for name, value in with_values(variables, env).items() if "\n" not in value]
        return env_options({name: None if name in by_name else variables[name] for name in names})

    def _multiline_values(self, env: Mapping[str, str]) -> dict[str, str]:
        values = with_values(self._variables(env, with_masks=True), env)
        return {name: value for name, value in values.items() if "\n" in value}

    def _mount(self, mount: Mount) -> str:
        # The option is a line of an fstab, with colons for spaces.
        source, target = (
            re.sub(r"[\s:\\#]", _octal, path) for path in (mount.source, mount.target)
        )
        flags = "x-create=auto,rbind,ro" if mount.is_read_only else "x-create=auto,rbind"
        return f"--mount={source}:{target}:none:{flags}"


class Pyxis(Runtime):
    """Gives options for the user's own srun.

    Pyxis would put our agent into the image, so a launch uses the enroot underneath it.
    """

    def arguments(self, env: Mapping[str, str]) -> list[str]:
        given = self.container.variables
        if name := next((name for name, value in given.items() if value is not None), None):
            raise InputError(f"pyxis takes names only: export {name}, then give only its name")
        # It passes all variables on. Those that are named also replace the image's own.
        variables = dict.fromkeys(EXPECTED_VARIABLES) | self._essential_variables(
            env, with_masks=False
        )
        names = [name for name, value in variables.items() if value is None]
        # It cannot be given the values of the site's files, so it gets the files.
        files = filter(os.path.isfile, ("/etc/nccl.conf", "/etc/rccl.conf"))
        mounts = [*(Mount(path, path, is_read_only=True) for path in files), *self.mounts]
        for path in (path for mount in mounts for path in (mount.source, mount.target)):
            if re.search(r"[\s,:]", path):
                raise InputError(f"pyxis cannot mount {quoted(path)}: it has , : or a space")
        options = [f"--container-mounts={','.join(map(self._mount, mounts))}"] if mounts else []
        options.append(f"--container-workdir={self.container.workdir}")
        options.append(f"--container-env={','.join(names)}")
        return options

    def _mount(self, mount: Mount) -> str:
        paths = f"{mount.source}:{mount.target}"
        return f"{paths}:ro" if mount.is_read_only else paths


def _octal(character: re.Match[str]) -> str:
    return "".join(f"\\{byte:03o}" for byte in character[0].encode())


def _enroot_uri(image: str) -> str:
    """Return the image's name as enroot wants it, with a # after the registry."""
    if re.match("(dockerd|podman)://", image):
        return image
    name = image.removeprefix("docker://")
    if "#" not in name:
        name = re.sub(r"^([^/]*[.:][^/]*|localhost)/", r"\1#", name)
    return f"docker://{name}"
