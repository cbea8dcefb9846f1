"""Set the rendezvous and rank variables for this task, then become CMD.

example:
  srun disthelpers exec -- python train.py
"""

import argparse
import os
import signal

from ..dist_env import init_dist_env
from ..errors import StartError
from .arguments import add_command, add_framework, command_of


def configure(parser: argparse.ArgumentParser) -> None:
    add_framework(parser)
    add_command(parser)


def run(arguments: argparse.Namespace) -> None:
    command = command_of(arguments)
    init_dist_env(arguments.framework)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and CMD would too.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise StartError.from_os_error(command[0], error) from None
