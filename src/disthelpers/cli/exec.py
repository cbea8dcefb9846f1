"""Set the rendezvous and rank variables for this task, then become CMD.

example:
  srun disthelpers exec -- python train.py
"""

import argparse
import os
import signal

from ..dist_env import dist_env_changes
from ..errors import InputError, StartError
from ..job import Job
from ..rendezvous.framework_choice import choose_framework, keeps_to_one_node, misplaced_launcher
from ..rendezvous.frameworks import FRAMEWORKS, find_launcher
from ..rendezvous.rank_env import check_binding, thread_count
from ..system import ownership
from ..system.log import warn
from .arguments import add_binding, add_command, add_framework, command_of


def configure(parser: argparse.ArgumentParser) -> None:
    add_framework(parser)
    add_binding(parser)
    add_command(parser)


def run(arguments: argparse.Namespace) -> None:
    command = command_of(arguments)
    framework = choose_framework(arguments.framework, command)
    binding = check_binding(arguments.bind or "none", framework)
    changes, context = dist_env_changes(os.environ, framework, for_this_process=True)
    _review_launcher(command, framework, context.job)
    if binding != "none":
        from ..job.task_binding import bind_task  # Slow to import.

        if share := bind_task(context.job, os.environ, near_gpu=binding == "gpu"):
            changes |= thread_count(os.environ, share.threads)
    command = FRAMEWORKS[framework].command(command, context, _nameless_path)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and CMD would too.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, ownership.applied(os.environ, changes))
    except OSError as error:
        raise StartError.from_os_error(command[0], error) from None


def _review_launcher(command: list[str], framework: str, job: Job) -> None:
    """Refuse a launcher that cannot work. Warn, in one task, of one that may not."""
    if not (found := find_launcher(command, ".")):
        return
    name, call = found
    if call.is_sure and (problem := keeps_to_one_node(name, call, job.num_nodes or 1)):
        raise InputError(problem)
    if job.rank:
        return
    if name != framework:
        if text := misplaced_launcher(name, job.local_world_size or 1, job.world_size or 1):
            warn(f"the command may start {text}")
    elif job.world_size != 1 and FRAMEWORKS[name].lacks_its_rank(call):
        warn(f"give {name} in {call.script or 'the command'} {FRAMEWORKS[name].options_by_hand}")


def _nameless_path(_name: str, text: str) -> str:
    """Return the path of a file that ends with the command. Nobody could remove a named one."""
    from ..system.files import nameless_file  # Only DeepSpeed needs a file.

    with open(nameless_file(), "w", closefd=False) as file:
        os.set_inheritable(file.fileno(), True)
        file.write(text)
        return f"/proc/self/fd/{file.fileno()}"
