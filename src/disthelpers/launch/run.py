"""`dist_run`: starts all ranks, watches them, and starts them again."""

from __future__ import annotations

import os
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

from ..containers.request import DEFAULT_PULL_TIMEOUT
from ..diagnosis.progress import Limits
from ..errors import DistHelpersError, InputError
from ..job import Job, Node
from ..rendezvous.frameworks import FRAMEWORKS, choose_framework
from ..rendezvous.rank_env import check_binding
from ..retry import RetryPolicy
from ..system import arguments
from ..system.literals import Binding, FrameworkName, RuntimeName
from ..system.log import STDERR, STDOUT, report_failure, warn
from .coordinator import summary
from .coordinator.attempts import Attempts, RunPlan
from .coordinator.capture import CapturedOutput
from .coordinator.command_review import review_command
from .coordinator.context import LaunchContext, launch_context
from .coordinator.layout import Layout, Placement, plan_layout
from .coordinator.requeue import Requeue, parse_requeue_signals
from .coordinator.spec import fabric_variables
from .coordinator.stdin import parse_stdin, standard_input
from .options import DEFAULT_NODE_TIMEOUT, AgentOptions, parse_command, parse_container_options
from .protocol import Output, OutputOptions
from .results import Failure, RunResult

if TYPE_CHECKING:
    from .coordinator.report_file import ReportFile

DEFAULT_MAX_REQUEUES = 10

_ACTIVITY_REPORTS = 20  # At most this many from each agent in one time-out.
_TERM_SECONDS = 10  # For the scheduler's SIGTERM to follow a requeue.


def dist_run(
    command: Sequence[str | os.PathLike[str]],
    *,
    framework: FrameworkName | None = None,
    mpirun: Sequence[str] | None = None,
    nproc_per_node: int | Literal["gpu"] | None = None,
    nodes: int | str | Iterable[str | Node] | None = None,
    spare: int = 0,
    bind: Binding = "none",
    fabric: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None = None,
    srun_args: Sequence[str] = (),
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, object] | Iterable[str] = (),
    container: str | os.PathLike[str] | None = None,
    runtime: RuntimeName | None = None,
    mounts: Iterable[str | os.PathLike[str]] = (),
    workdir: str | os.PathLike[str] | None = None,
    runtime_args: Sequence[str] = (),
    pull_timeout: float = DEFAULT_PULL_TIMEOUT,
    check: bool = False,
    check_commands: Sequence[str] = (),
    dry_run: bool = False,
    timeout: float | None = None,
    stall_timeout: float | None = None,
    progress: str | None = None,
    exit_timeout: float | None = None,
    start_timeout: float | None = None,
    node_timeout: float = DEFAULT_NODE_TIMEOUT,
    grace: float | None = None,
    cancel: threading.Event | None = None,
    retries: int | None = None,
    wait: float = RetryPolicy.wait,
    backoff: float = RetryPolicy.backoff,
    max_wait: float | None = None,
    jitter: float = RetryPolicy.jitter,
    retry_on: Collection[int] | None = None,
    requeue_on: str | int | Iterable[str | int] = (),
    checkpoint_time: float | None = None,
    max_requeues: int = DEFAULT_MAX_REQUEUES,
    stdin: int | Literal["all"] | None = None,
    quiet: bool = False,
    label: bool = True,
    timestamps: bool = False,
    show_ranks: Iterable[int] | None = None,
    capture_output: bool = False,
    log_dir: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
) -> RunResult:
    """Run a command once for each slot of the job, or of this machine, and return how it ended.

    When one rank fails, all are stopped, and the result has the status of the first. A failure
    raises nothing unless you call ``check()`` on the result. Signals reach the ranks first, and
    afterwards have their usual effect on the caller. All times are in seconds.

    Args:
        command: The program and its arguments.
        framework: Whose variables to set. The default is ``torch``, unless the command is another
            framework's launcher.
        mpirun: An MPI launcher and its options, such as ``["mpirun"]``, to start the ranks.
        nproc_per_node: Ranks on each node, or ``"gpu"`` for one a GPU. The default is its slots.
        nodes: Use only the job's first N nodes, or those of a hostlist or a list.
        spare: Hold this many nodes back, to replace those that fail.
        bind: Give each rank its own share of the job's cores: ``"gpu"`` for those on its GPU's NUMA
            node, or ``"cores"`` for any.
        fabric: Presets and site files, or ``"none"``. The default is what `load_fabric_env` has
            loaded, else ``DISTHELPERS_FABRIC``, else ``"auto"``.
        srun_args: More options for srun.
        cwd: The ranks' working directory. The default is ours.
        env: More variables for the ranks, as a mapping or as ``NAME=VALUE``. A name without a
            value, or with None, passes our own value on.
        container: Run in this image: a name in a registry, a file or a directory.
        runtime: The container runtime. The default is the first that a node has.
        mounts: Paths to mount in the container, each as ``PATH[:TARGET][:ro]``.
        workdir: Enter this directory in the container, and do not mount the working directory.
        runtime_args: More options for the container runtime.
        pull_timeout: How long the nodes may take to get the image.
        check: Run `dist_doctor` first. Spares replace the nodes that fail it.
        check_commands: Shell lines that must succeed on every node. They imply ``check``.
        dry_run: Print the plan and start nothing.
        timeout: End an attempt after this long, with status 124.
        stall_timeout: End it when no rank has printed for this long.
        progress: A regular expression. Only lines that match it hold off ``stall_timeout``.
        exit_timeout: End it when ranks still run this long after the first has exited with 0.
        start_timeout: How long the nodes may take to start. The default is 120.
        node_timeout: How long a node may be silent before it counts as lost.
        grace: The time from SIGTERM to SIGKILL. The default is 30, but after a signal from the
            scheduler the killing is left to it.
        cancel: Setting this event, from any thread, acts as a SIGTERM for this call alone.
        retries: Start all ranks again, at most this often. The default is once for each spare.
        wait: The pause before the first retry.
        backoff: Each later pause is this many times longer.
        max_wait: No pause grows beyond this.
        jitter: Each pause gets a random time of up to this much added.
        retry_on: Retry only these exit statuses.
        requeue_on: After this signal, such as ``"USR1"`` or ``"TERM"``, requeue the job.
        checkpoint_time: How long the ranks have to save and exit after a warning signal. The
            default is all the job's time if less than an hour is left, and otherwise 60.
        max_requeues: Requeue the job at most this often.
        stdin: The rank that gets our standard input, or ``"all"``. By default none does.
        quiet: Do not log the line that says what is started.
        label: Start each line of output with ``[HOST:RANK]``.
        timestamps: Start each line, also in ``log_dir``, with its node's local time.
        show_ranks: Show only these ranks' output.
        capture_output: Put the ranks' output into the result's ``stdout`` and ``stderr``, and do
            not print it. It is kept in memory.
        log_dir: Also keep each rank's output in a file there.
        report: Write the result to this file as JSON.

    Raises:
        DistHelpersError: An argument is wrong, or the environment contradicts itself.
    """
    image = parse_container_options(
        container,
        runtime,
        mounts=mounts,
        workdir=workdir,
        env=env,
        runtime_args=runtime_args,
        pull_timeout=pull_timeout,
        cwd=cwd,
    )
    to_run = parse_command(command, cwd=cwd, env=env, grace=grace, container=image)
    if mpirun is not None and framework is not None:
        raise InputError("give either `framework` or `mpirun`, not both")
    if retries is None:
        retries = arguments.check_count("spare", spare)
    tries = arguments.check_count("retries", retries) + 1
    limits = Limits(timeout, stall_timeout, exit_timeout, checkpoint_time, progress)
    input_options = parse_stdin(stdin)
    if input_options and mpirun is not None:
        raise InputError("`stdin` cannot be used with `mpirun`")
    if input_options and input_options.is_terminal:
        limits = _without_time_outs(limits)
    shell_checks = arguments.check_words("check_commands", check_commands)
    framework = choose_framework(framework, to_run.words, to_run.directory)
    to_run = to_run.replace(binding=check_binding(bind, framework))
    plan = RunPlan(
        command=to_run,
        framework=framework,
        mpirun=None if mpirun is None else arguments.check_command(mpirun, "mpirun"),
        limits=limits,
        retry=RetryPolicy(tries, wait, backoff, max_wait, jitter, retry_on),
        output=OutputOptions(
            label=bool(label),
            ranks=_parse_ranks(show_ranks),
            activity_interval=_activity_interval(limits),
            progress=limits.progress,
            timestamps=bool(timestamps),
        ),
        log_dir=_absolute("log_dir", log_dir),
        stdin=input_options,
        check=bool(check or shell_checks),
        check_commands=shell_checks,
        quiet=bool(quiet),
    )
    report_path = None if report is None else arguments.check_text("report", report)
    signals = parse_requeue_signals(requeue_on)
    captured = CapturedOutput() if capture_output else None

    options = AgentOptions(srun_args, start_timeout, node_timeout)
    with launch_context(options, cancel, signals) as context:
        layout = plan_layout(_job_to_use(context, nodes), Placement(nodes, nproc_per_node, spare))
        _check_ranks(plan, layout)
        variables = {**fabric_variables(context, fabric), **to_run.variables}
        plan = plan.replace(command=to_run.replace(variables=variables))
        plan = review_command(context, plan, layout, will_requeue=bool(signals))
        requeue = Requeue(context, signals, max_requeues)
        if dry_run:
            result = _dry_run(context, plan, layout, captured)
        else:
            report_file = _open_report(report_path, context, plan)
            result = _run(context, plan, layout, requeue, report_file, captured)
            result = _conclude(context, result, requeue, report_file)
    if captured:
        return result.replace(stdout=captured.text(STDOUT), stderr=captured.text(STDERR))
    return result


def _without_time_outs(limits: Limits) -> Limits:
    """Return the limits for a launch in which somebody may sit at a prompt for any time."""
    patient = Limits(checkpoint_time=limits.checkpoint_time)
    if patient != limits:
        warn("no time-out applies while a rank reads the terminal")
    return patient


def _activity_interval(limits: Limits) -> float | None:
    shortest = min(filter(None, (limits.stall_timeout, limits.timeout)), default=None)
    return shortest / _ACTIVITY_REPORTS if shortest else None


def _parse_ranks(ranks: Iterable[int] | None) -> list[int] | None:
    if ranks is None:
        return None
    listed = arguments.check_list("show_ranks", ranks)
    return [arguments.check_count("show_ranks", rank) for rank in listed]


def _absolute(name: str, path: str | os.PathLike[str] | None) -> str | None:
    return None if path is None else os.path.abspath(arguments.check_text(name, path))


def _job_to_use(context: LaunchContext, nodes: object) -> Job:
    """Return the job, with only the nodes that the user has listed for the scheduler's launcher."""
    requested = context.scheduler.requested_nodes(context.job) if nodes is None else None
    return context.job.replace(nodes=tuple(requested)) if requested else context.job


def _check_ranks(plan: RunPlan, layout: Layout) -> None:
    """Check that the ranks which the options name exist."""
    count = len(layout.nodes) if FRAMEWORKS[plan.framework].per_node else sum(layout.slots)
    if plan.stdin and (plan.stdin.rank or 0) >= count:
        raise InputError(f"`stdin` must be a rank below {count}, not {plan.stdin.rank}")
    if plan.output.ranks and min(plan.output.ranks) >= sum(layout.slots):
        warn(f"there is no rank {min(plan.output.ranks)}, so no output will be shown")


def _open_report(path: str | None, context: LaunchContext, plan: RunPlan) -> ReportFile | None:
    if path is None:
        return None

    from .coordinator.report_file import ReportFile  # Slow to import.

    return ReportFile(path, context, plan.command.words)


def _dry_run(
    context: LaunchContext, plan: RunPlan, layout: Layout, captured: CapturedOutput | None
) -> RunResult:
    from .dry_run import describe_plan  # Slow to import.

    text = os.fsencode(describe_plan(context, plan, layout))
    if captured:
        captured.add("", Output(STDOUT, text))
    else:
        context.print(STDOUT, text)
    return RunResult(0, "dry-run")


def _run(
    context: LaunchContext,
    plan: RunPlan,
    layout: Layout,
    requeue: Requeue,
    report_file: ReportFile | None,
    captured: CapturedOutput | None,
) -> RunResult:
    """Check the nodes if that is wanted, and then run the attempts."""
    unfit: tuple[str, ...] = ()
    if plan.check:
        from ..doctor.before_launch import check_before_launch  # Slow to import.

        checked = check_before_launch(context, plan, layout)
        if isinstance(checked, RunResult):
            return checked
        layout, unfit = checked.layout, checked.exclude
    with standard_input(plan.stdin, plan.retry.tries) as source:
        attempts = Attempts(context, plan, layout, requeue, report_file)
        result = attempts.run(source, captured.add if captured else None)
    exclude = tuple(dict.fromkeys(unfit + result.exclude)) if context.job.job_id else ()
    return result.replace(exclude=exclude)


def _conclude(
    context: LaunchContext, result: RunResult, requeue: Requeue, report_file: ReportFile | None
) -> RunResult:
    """Requeue the job if that is due, give the last advice, and write the report."""
    if result.outcome == "requeued":
        if report_file:
            report_file.save_draft(result)
        requeue.await_other_launches()
        try:
            requeue.carry_out()
        except DistHelpersError as error:
            report_failure(f"error: {error}")
            failure = Failure(str(error), error.exit_status)
            result = result.replace(status=failure.status, outcome="failed", failure=failure)
    if result.attempts:  # Otherwise the doctor has just given it.
        summary.print_exclusion(context, result.exclude)
    if report_file:
        report_file.save(result)
    if result.outcome == "requeued":
        # The script must not run its next lines as if the work were over.
        context.inbox.urgent = ()
        context.inbox.sleep(_TERM_SECONDS)
    return result
