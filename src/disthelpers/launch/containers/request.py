"""The container that the user asked for."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence

from ...errors import InputError, quoted
from ...system import arguments, timing
from ...system.record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...system.literals import RuntimeName


class Mount(Record):
    source: str
    target: str
    is_read_only: bool = False


class Container(Record):
    image: str  # An absolute path, or a name in a registry.
    runtime: RuntimeName | None  # None to choose one on each node.
    mounts: Sequence[Mount]
    workdir: str
    variables: Mapping[str, str | None]  # None passes the host's value on.
    runtime_args: Sequence[str] = ()
    pull_timeout: float = timing.DOWNLOAD
    has_stdin: bool = False  # Some rank is to get our standard input.

    @property
    def is_file(self) -> bool:
        return self.image.startswith("/")

    @property
    def needed_paths(self) -> list[str]:
        """The files and directories that every node must have."""
        sources = [mount.source for mount in self.mounts]
        return [*sources, self.image] if self.is_file else sources


def parse_container(
    image: str | os.PathLike[str],
    runtime: RuntimeName | None = None,
    *,
    mounts: Iterable[str | os.PathLike[str]] = (),
    workdir: str | os.PathLike[str] | None = None,
    env: arguments.Variables = (),
    runtime_args: Sequence[str] = (),
    pull_timeout: float = timing.DOWNLOAD,
    cwd: str | os.PathLike[str] | None = None,
) -> Container:
    """Check the user's options. Without a ``workdir``, ``cwd`` is mounted and entered."""
    parsed_mounts = [_parse_mount(text) for text in arguments.check_words("mounts", mounts)]
    if workdir is None:
        workdir = arguments.working_directory(cwd)
        if workdir != "/" and all(mount.target != workdir for mount in parsed_mounts):
            parsed_mounts.insert(0, Mount(workdir, workdir))
    elif not os.path.isabs(workdir := arguments.check_text("workdir", workdir)):
        raise InputError(f"`workdir` must be an absolute path, not {quoted(workdir)}")
    return Container(
        image=_parse_image(image),
        runtime=runtime,
        mounts=parsed_mounts,
        workdir=workdir,
        variables=arguments.parse_variables(env),
        runtime_args=arguments.check_words("runtime_args", runtime_args),
        pull_timeout=arguments.check_seconds("pull_timeout", pull_timeout, positive=True),
    )


def _parse_image(image: str | os.PathLike[str]) -> str:
    text = arguments.check_text("container", image)
    is_path = text.startswith(("/", "./", "../")) or text.endswith((".sif", ".sqsh", ".squashfs"))
    if not isinstance(image, str) or (is_path and "://" not in text):
        return os.path.abspath(text)
    if not re.fullmatch(r"\w[\w.:/@#+-]*", text, re.ASCII):
        raise InputError(f"{quoted(text)} is no image name; start the path of a file with ./ or /")
    return text


def _parse_mount(text: str) -> Mount:
    match = re.fullmatch(r"([^:]+)(?::(/[^:]*))?(?::(ro|rw))?", text)
    if not match:
        raise InputError(f"expected a mount as PATH[:/TARGET][:ro], not {quoted(text)}")
    source = os.path.normpath(os.path.join(arguments.working_directory(), match[1]))
    return Mount(source, os.path.normpath(match[2] or source), is_read_only=match[3] == "ro")
