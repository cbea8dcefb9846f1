"""The agent's entry point. Its arguments come from `Channel.start_agents`."""

from __future__ import annotations

import gc
import os
import signal
import sys

from ...errors import DistHelpersError
from ...job.schedulers import Scheduler, find_scheduler
from ...system import log, sysfs
from ...system.interpreter import restore_callers_environment
from ...system.signals import OTHER_WARNING_SIGNALS, catch_signals
from ..protocol import messages
from ..protocol.dialer import Dialer
from ..protocol.handshake import SECRET_VARIABLE
from ..protocol.link import CoordinatorLink
from .agent import Agent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .ancestor import Ancestor

# For each task, the module and the function that carry it out. Only that module gets imported.
_TASKS: dict[type[messages.Task], tuple[str, str]] = {
    messages.RunRanks: ("launch.agent.ranks", "run_ranks"),
    messages.RunOnce: ("launch.agent.ranks", "run_once"),
    messages.RunService: ("launch.agent.service", "run_service"),
    messages.Sweep: ("launch.agent.ranks", "sweep"),
    messages.RunMpi: ("launch.agent.mpi", "run_mpi"),
    messages.StatusTask: ("launch.agent.survey", "survey"),
    messages.CountGpus: ("launch.agent.node", "count_gpus"),
    messages.DoctorTask: ("launch.agent.examine", "examine_node"),
}


def main() -> int:
    """Serve one launch. The arguments are two time-outs, this host, and where to dial, if at all.

    A host or an address of "-" is the one that the scheduler tells.
    """
    restore_callers_environment()
    node_timeout, connect_timeout, host, *endpoint = sys.argv[1:]
    scheduler = find_scheduler(os.environ)
    if host == "-":
        host = str(scheduler.own_name()[0])
    elif os.getpgrp() != os.getpid():
        os.setpgid(0, 0)  # Whoever kills the group around us must leave us to end the ranks.
    dialer = None
    if endpoint:
        address, port = endpoint
        address = str(scheduler.launch_address()) if address == "-" else address
        secret = os.environ.pop(SECRET_VARIABLE, None)  # No rank may inherit it.
        dialer = Dialer(address, int(port), secret or scheduler.job_secret() or "")
    ancestor = _make_ancestor(scheduler)
    with catch_signals(pass_on=False) as inbox:
        inbox.also_catch(signal.SIGCHLD, signal.SIGTSTP, signal.SIGCONT, *OTHER_WARNING_SIGNALS)
        try:
            end = dialer.connect(float(connect_timeout)) if dialer else None
            link = CoordinatorLink(host, dialer, end)
        except DistHelpersError as error:
            log.print_line(f"{host} {error}")
            status = error.exit_status
        else:
            link.start_heartbeats(float(node_timeout), inbox.wake)
            agent = Agent(link, inbox, scheduler, ancestor, float(node_timeout))
            agent.serve(_run_task)
            status = agent.status
        if ancestor:
            ancestor.pass_up(status)
        os._exit(status)  # All is sent, and the whole launch waits for this process.


def _make_ancestor(scheduler: Scheduler) -> Ancestor | None:
    """Fork an ancestor for py-spy, where it is installed and could not attach otherwise."""
    if not os.geteuid() or sysfs.read("/proc/sys/kernel/yama/ptrace_scope") != "1":
        return None

    from .ancestor import Ancestor, find_py_spy

    program = find_py_spy()
    reaches_agent = scheduler.signals_descendants() or not scheduler.kills_descendants()
    return Ancestor(program, forwards_signals=not reaches_agent) if program else None


def _run_task(agent: Agent, spec: messages.LaunchSpec) -> None:
    module, function = _TASKS[type(spec.task)]
    work = getattr(__import__(f"disthelpers.{module}", fromlist=[function]), function)
    gc.freeze()  # The modules are loaded, and need never be searched for garbage.
    gc.enable()
    if spec.earlier_ids:  # Their ranks must not run beside their successors.
        from .ranks import end_leftovers

        for earlier in spec.earlier_ids:
            end_leftovers(agent, spec.replace(id=earlier), grace=0)
    work(agent, spec, spec.task)
