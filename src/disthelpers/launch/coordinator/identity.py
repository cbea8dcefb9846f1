"""Tells one launch from another, where each node runs the command by itself."""

from __future__ import annotations

import hashlib
import os
import pwd
import re
import stat
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from ...errors import quoted
from ...system import procfs, settings
from ...system.files import read_text
from ..protocol.messages import NodeCall

_SHELLS = ("bash", "zsh", "dash", "sh", "ksh", "busybox")
_WRAPPERS = ("timeout", "time", "nohup", "xargs")  # They stay between the script and us.
_REMEDY = "; if that is meant, give all nodes the same --launch-name"

_own_launches: Counter[str] = Counter()  # If this program is the script.


def difference(ours: NodeCall, theirs: NodeCall, *, has_secret: bool) -> str | None:
    """Say how a node's launch differs from the head's, which has the digest for that node."""
    if theirs.user != ours.user and not (has_secret and ours.name):
        return f"it is a launch of {theirs.user}, and the head's is of {ours.user}"
    if theirs.job_id != ours.job_id:
        return f"it is of job {theirs.job_id or 'none'}, and the head of {ours.job_id or 'none'}"
    if theirs.work != ours.work:
        return f"it is to run {theirs.work}, and the head {ours.work}"
    if theirs.name != ours.name:
        return f"its launch is named {quoted(theirs.name)}, and the head's {quoted(ours.name)}"
    if ours.name:
        return None
    problems = []
    if None not in (theirs.number, ours.number) and theirs.number != ours.number:
        problems.append(
            f"it is at launch {theirs.number} of its script, and the head at launch {ours.number}"
        )
    if theirs.command != ours.command:
        problems.append("its command is not the head's")
    return "; ".join(problems) + _REMEDY if problems else None


def command_digest(command: Sequence[str], node_rank: int) -> str:
    """Return a digest in which the head's rank and this one are alike, as in ``--node-rank=1``."""
    line = re.sub(rf"(?<![0-9])(?<![0-9]\.)(0|{node_rank})(?!\.?[0-9])", "0", "\0".join(command))
    return hashlib.sha256(os.fsencode(line)).hexdigest()


def user_name() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # A container's user may have no name.
        return f"user {os.getuid()}"


def count_launch(node_rank: int, port: int, digest: str) -> int | None:
    """Return which of its script's launches on that port this is, or None if that is unknown.

    A script that is started anew, as in a restarted pod, is another process, and counts from 1.
    A shell script's count is in a file that is named after its process.
    """
    directory = os.path.join(tempfile.gettempdir(), f"disthelpers-launches-{os.getuid()}")
    key = f"{node_rank}-{port}"
    try:
        # A shell may become its last command.
        was_the_script = os.path.exists(f"{directory}/{_process_name(os.getpid())}.{key}")
        script = os.getpid() if was_the_script else _script()
        if script is None:
            _own_launches[key] += 1
            return 1 if hasattr(sys, "ps1") else _own_launches[key]  # Python's prompt.
        os.makedirs(directory, 0o700, exist_ok=True)
        found = os.lstat(directory)
        if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
            return None
        _forget_ended_scripts(directory)
        return _count_in(f"{directory}/{_process_name(script)}.{key}", digest)
    except (OSError, ValueError):
        return None


def _count_in(path: str, digest: str) -> int:
    """Add this launch to the file's count, unless `run_with_retry` is trying the last again."""
    count, last_try, last_digest = (read_text(path) or "0 0 none").split()
    this_try = int(os.environ.get(settings.ATTEMPT) or 0)
    is_retry = digest == last_digest and 0 < int(last_try) < this_try
    number = int(count) + (not is_retry)
    with open(path, "w", encoding="ascii") as file:
        file.write(f"{number} {this_try} {digest}\n")
    return number


def _script() -> int | None:
    """Return the process of the shell script that has started us, past its subshells."""
    for _, pid in procfs.lineage():
        words, program = procfs.command_line(pid)[:-1], procfs.program(pid)
        ids = procfs.process_ids(pid)
        is_subshell = ids is not None and procfs.command_line(ids.parent)[:-1] == words
        is_retry = "retry" in words and any("disthelpers" in word for word in words)
        if program not in _WRAPPERS and not is_retry and not (program in _SHELLS and is_subshell):
            # At a prompt, one may well repeat a line on one node and not on the other.
            is_at_prompt = all(word.startswith("-") for word in words[1:])
            return pid if program in _SHELLS and not is_at_prompt else None
    return None


def _process_name(pid: int) -> str:
    """Return a name that no other process has, on any host that shares the directory."""
    started = "".join(procfs.stat_fields(pid)[19:20])
    return f"{_place()}.{pid}.{started}"


def _place() -> str:
    return f"{os.uname().nodename}.{os.stat('/proc/self/ns/pid').st_ino}"


def _forget_ended_scripts(directory: str) -> None:
    for name in os.listdir(directory):
        found = re.fullmatch(rf"({re.escape(_place())}\.([0-9]+)\.[0-9]*)\.[0-9-]+", name)
        if found and found[1] != _process_name(int(found[2])):
            with suppress(OSError):
                os.unlink(f"{directory}/{name}")
