"""Gives each launch files of its own in ``--log-dir``."""

from __future__ import annotations

import itertools
import os
import stat

from ...job.model import id_for_files
from .context import LaunchContext


def claim_log_name(context: LaunchContext, directory: str, first_log: str) -> str:
    """Return the start of the launch's file names, such as ``12``, or ``12.restart1.launch2``.

    Making one file, whose name ends in ``first_log``, keeps other launches from that name.
    """
    restart = context.scheduler.restart_count()
    run = id_for_files(context.job.job_id) + (f".restart{restart}" if restart else "")
    names = itertools.chain([run], (f"{run}.launch{number}" for number in itertools.count(2)))
    return next(name for name in names if _claim(directory, f"{name}.{first_log}"))


def _claim(directory: str, name: str) -> bool:
    path = os.path.join(directory, name)
    try:
        os.makedirs(directory, exist_ok=True)
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    except OSError:  # The agents report a bad directory. A link or a pipe is there on purpose.
        return not (os.path.lexists(path) and stat.S_ISREG(os.lstat(path).st_mode))
    return True
