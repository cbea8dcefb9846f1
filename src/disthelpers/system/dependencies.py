"""The packages that we need, and the commands that install them."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec

PACKAGES = {"hostlist": "python-hostlist", "netifaces": "netifaces-plus", "tenacity": "tenacity"}


def require(*modules: str) -> None:
    """Raise ModuleNotFoundError if one of the modules is missing, without importing any."""
    for module in modules:
        if find_spec(module) is None:
            raise ModuleNotFoundError(describe_missing(module), name=module)


def describe_missing(module: str) -> str:
    """Return one line that ends with the shell command that installs what we need."""
    return f"{sys.executable} lacks the module {module}; run: {_install_command()}"


def pip_install(*packages: str) -> str:
    """Return the shell command that installs packages for this Python."""
    import shlex  # Slow to import.

    return shlex.join([sys.executable, "-m", "pip", "install", *packages])


def _install_command() -> str:
    import shlex  # Slow to import.

    clone = os.path.abspath(os.path.join(__file__, "..", "..", "..", ".."))
    shell_file = os.path.join(clone, "shell", "dist_helpers.sh")
    if not os.path.isfile(shell_file):
        return pip_install(*PACKAGES.values())
    if sys.prefix != sys.base_prefix and find_spec("pip"):
        return pip_install(clone)
    # The system's Python may refuse pip. The shell file looks for this environment first.
    python = os.path.join(clone, ".venv", "bin", "python")
    steps = [
        shlex.join([sys.executable, "-m", "venv", os.path.join(clone, ".venv")]),
        shlex.join([python, "-m", "pip", "install", clone]),
        "unset DISTHELPERS_PYTHON",
        shlex.join([".", shell_file]),
    ]
    return " && ".join(steps)
