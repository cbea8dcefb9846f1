"""Checks the user's own options for srun, which starts one agent on each node and not the ranks."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...errors import InputError, quoted

# These would place the agents elsewhere, or hide srun's messages from us.
_REFUSED_LETTERS = "eilnNoQruwx"
_REFUSED_NAMES = """container-image error exclude het-group input label multi-prog nodefile nodelist
    nodes ntasks ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket output pty quiet
    relative unbuffered""".split()  # noqa: SIM905
_LETTERS_WITHOUT_VALUE = "EHOsvXZ"  # More letters can follow them in one word.
_BINDINGS = ("cpu-bind", "cpu_bind", "gpu-bind", "mem-bind", "tres-bind")
_PER_TASK = r"(map|mask)_|\brank|\b(single|per_task):"


def check_arguments(arguments: Sequence[str], job_id: str | None) -> None:
    """Refuse the options that would break the launch, or would not do what the user expects."""
    for word, following in zip(arguments, [*arguments[1:], ""]):
        name, has_value, value = word.removeprefix("--").partition("=")
        value = value if has_value else following
        is_short = re.match(f"-[{_LETTERS_WITHOUT_VALUE}]*[{_REFUSED_LETTERS}]", word)
        if is_short or _stands_for(word, name, _REFUSED_NAMES):
            problem = (
                "disthelpers places its own agents and carries their output; "
                "see `nodes`, `log_dir` and `container`"
            )
        elif _stands_for(word, name, _BINDINGS) and re.search(_PER_TASK, value):
            problem = (
                "srun starts one agent on each node, so all ranks would get the first task's "
                "share; use --bind gpu or --bind cores, or `srun ... disthelpers exec`"
            )
        elif _stands_for(word, name, ["jobid"]) and value != job_id:
            problem = "to launch in a job from outside, set SLURM_JOB_ID to its id"
        else:
            continue
        raise InputError(f"srun's {quoted(word)} cannot be passed on: {problem}")


def _stands_for(word: str, name: str, options: Sequence[str]) -> bool:
    """Say whether the word is one of these long options. srun also takes their beginnings."""
    is_long = word.startswith("--") and name not in ("", "container", "mem")  # Options themselves.
    return is_long and any(option.startswith(name) for option in options)
