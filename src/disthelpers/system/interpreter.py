"""Starts this same installation of disthelpers again, here or on a node that shares its files."""

import os
import sys

from .settings import RESTORE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# It takes this package's parent directory, the search path for its dependencies, and a module.
_BOOTSTRAP = (
    "import gc, sys; gc.disable(); sys.path += sys.argv.pop(2).split(':');"
    "sys.path.insert(0, sys.argv.pop(1)); import disthelpers; del sys.path[0];"
    "sys.exit(__import__(sys.argv.pop(1), fromlist=['main']).main())"
)


def own_command(module: str, *arguments: str) -> list[str]:
    """Return a command line that calls the ``main`` of one of our modules.

    It needs neither ``PATH`` nor ``PYTHONPATH``, and it skips Python's search for packages, which
    is slow on a cluster's file system. The garbage collector is off, since it would only slow the
    imports down; a ``main`` that runs for long turns it on.
    """
    package_parent = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
    search_path = ":".join(path for path in sys.path if os.path.isabs(path))
    # It must turn text into the same bytes as we do, and -I hides PYTHONUTF8 from it.
    encoding = ["-X", "utf8"] if sys.getfilesystemencoding() == "utf-8" else []
    python = [sys.executable, "-I", "-S", *encoding, "-c", _BOOTSTRAP]
    return [*python, package_parent, search_path, f"disthelpers.{module}", *arguments]


def own_environment(env: "Mapping[str, str]") -> dict[str, str]:
    """Return the environment for that command, with the library path that this Python needs."""
    from .procfs import initial_environment

    name = "LD_LIBRARY_PATH"
    ours = initial_environment(os.getpid()).get(name)
    if ours is None or ours == env.get(name):
        return dict(env)
    callers = f"{name}={env[name]}" if name in env else name
    return {**env, name: ours, RESTORE: callers}


def restore_callers_environment() -> None:
    """Undo the changes that were made to ``os.environ`` for Python's sake, or by Python."""
    if RESTORE in os.environ:
        name, is_set, value = os.environ.pop(RESTORE).partition("=")
        _assign(name, value if is_set else None)
    # In the C locale, Python exports an LC_CTYPE of its own (PEP 538).
    if os.environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8", "UTF-8"):
        from .procfs import initial_environment

        if initial := initial_environment(os.getpid()):
            _assign("LC_CTYPE", initial.get("LC_CTYPE"))


def _assign(name: str, value: "str | None") -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
