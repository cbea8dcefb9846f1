"""The container runtimes, and the choice among those that a node has."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping

from ...errors import StartError
from ...system.arguments import check_choice
from .apptainer import Apptainer, Singularity
from .base import Runtime
from .docker import Docker, Podman
from .enroot import Enroot, Pyxis
from .request import Container

__all__ = ["RUNTIMES", "Runtime", "check_runtime", "choose_runtime"]

RUNTIMES: dict[str, type[Runtime]] = {
    "enroot": Enroot,
    "podman": Podman,  # Before Docker, whose name is often a wrapper around it.
    "docker": Docker,
    "apptainer": Apptainer,
    "singularity": Singularity,  # After Apptainer, which also has this name.
    "pyxis": Pyxis,
}


def choose_runtime(container: Container, env: Mapping[str, str]) -> type[Runtime]:
    """Return the runtime that was named, or the first on this node that can run the image."""
    image, names = container.image, [name for name in RUNTIMES if name != "pyxis"]
    if container.runtime:
        names = ["enroot" if container.runtime == "pyxis" else container.runtime]
    elif container.is_file and image.endswith((".sqsh", ".squashfs")):
        names = ["enroot"]
    elif container.is_file or re.match("(library|oras|shub|https?)://", image):
        names = ["apptainer", "singularity"]
    for name in names:
        if shutil.which(name, path=env.get("PATH", os.defpath)):
            return RUNTIMES[name]
    raise StartError(f"found no container runtime ({', '.join(names)}) on PATH", 127)


def check_runtime(name: str | None) -> None:
    if name is not None:
        check_choice("runtime", name, RUNTIMES)
