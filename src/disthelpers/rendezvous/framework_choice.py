"""What a command line tells about its framework."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import takewhile

from ..system.arguments import check_choice
from .frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS, find_launcher

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..system.literals import FrameworkName
    from .command_line import Call

_LOOPBACK = r"(localhost|127\.[0-9.]+|\[::1\])(:.*)?"


def script_to_run(command: Sequence[str]) -> list[str]:
    """Return the script, if any, of a command that starts with Python, a shell or a launcher."""
    from .command_line import interpreted_script

    found = find_launcher(command, directory=None)
    call = found[1] if found else None
    if call is None or call.index is None or call.offset is not None:
        return interpreted_script(command)
    before = command[: call.index + 1 - len(call.launcher.split())]
    if len(before) > 1:  # A wrapper may change the directory.
        return []
    arguments = takewhile(lambda word: word not in ("-m", "--module"), call.arguments)
    return [word for word in arguments if word.endswith(".py") and "=" not in word][:1]


def misplaced_launcher(name: FrameworkName, ranks_on_node: int, ranks: int) -> str | None:
    """Say what is wrong with starting this launcher as each of that many ranks, if anything is."""
    if ranks_on_node > 1:
        harm = "and all their workers would use the first GPU"
    elif ranks > 1 and FRAMEWORKS[name].launcher_options:
        harm = "and each would train alone"
    else:
        return None
    return f"{name} once for each rank, {harm}; for one on each node, use --for {name}"


def keeps_to_one_node(name: FrameworkName, call: Call, nodes: int) -> str | None:
    """Say which of torchrun's options would keep it from joining that many nodes, if one does."""
    if name != "torchrun" or nodes < 2:
        return None
    wrong = ["--standalone"] if call.option("standalone") is not None else []
    patterns = {
        "rdzv_endpoint": _LOOPBACK,
        "master_addr": _LOOPBACK,
        "nnodes": rf"(?!{nodes}$)[0-9]+",
    }
    for option, pattern in patterns.items():
        if re.fullmatch(pattern, value := call.option(option) or ""):
            wrong.append(f"--{option}={value}")
    if not wrong:
        return None
    return (
        f"with {' '.join(wrong)}, torchrun cannot join the {nodes} nodes; leave that out, as in "
        "`dist_run -- torchrun train.py`, or for a separate copy on each node use dist_each"
    )


def choose_framework(
    name: FrameworkName | None, command: Sequence[str] = (), directory: str = "."
) -> FrameworkName:
    """Return the entry of `FRAMEWORKS` that serves this command. The user may have named one."""
    if name is not None:
        check_choice("framework", name, FRAMEWORKS)
        if not FRAMEWORKS[name].launcher_options:
            return name
    found = find_launcher(command, directory) if command else None
    if name is None:
        return found[0] if found and found[1].is_sure else DEFAULT_FRAMEWORK
    if found or not command:
        return name if found else DEFAULT_FRAMEWORK

    from .command_line import runs_python

    # Without their launchers, Accelerate and DeepSpeed read PyTorch's variables.
    return DEFAULT_FRAMEWORK if runs_python(command, directory) else name
