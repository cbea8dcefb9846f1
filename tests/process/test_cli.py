import io
import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from dotenv import dotenv_values
from harness import BIN, cli, run, wait_for_line
from hypothesis import given
from strategies import awkward_text

import disthelpers
from disthelpers.cli import COMMANDS, subcommand
from disthelpers.cli.variable_formats import as_dotenv, as_json
from disthelpers.system import settings


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert f"disthelpers {command}" in cli(command, "--help").stdout.partition("example:")[2]


def test_version_and_usage_errors():
    assert cli("--version").stdout == f"disthelpers {disthelpers.__version__}\n"
    for arguments in ([], ["nonsense"], ["--", "port"], ["info", "--js"]):
        assert "usage:" in cli(*arguments, status=2).stderr


def test_the_users_modules_do_not_shadow_ours():
    Path("hostlist.py").write_text("raise SystemExit('wrong module')")
    assert run(sys.executable, "-m", "disthelpers", "expand", "n[1]").stdout == "n1\n"
    assert cli("expand", "n[1]", env={"PYTHONPATH": Path.cwd()}).stdout == "n1\n"


def test_a_closed_pipe_is_quiet_and_a_full_disk_is_not():
    done = run("sh", "-c", '"$0" expand "n[1-99999]" | head -n 1', BIN / "disthelpers")
    assert (done.stdout, done.stderr) == ("n1\n", "")
    done = run("sh", "-c", '"$0" port >/dev/full', BIN / "disthelpers", status=1)
    assert "No space left" in done.stderr


@given(awkward_text.filter(lambda text: not text.endswith("\\")))  # python-dotenv misreads those.
def test_json_and_dotenv_keep_values(value):
    changes = {"A": value, "GONE": None, "B": "=x"}
    assert json.loads(as_json(changes)) == {"A": value, "B": "=x"}
    read = dotenv_values(stream=io.StringIO(as_dotenv(changes)), interpolate=False)
    assert read == {"A": value, "B": "=x"}


def test_importing_the_package_loads_nothing_else():
    program = (
        "import sys; old = set(sys.modules); import disthelpers; print(*set(sys.modules) - old)"
    )
    assert run(sys.executable, "-c", program).stdout == "disthelpers\n"


def test_an_agent_does_without_the_modules_that_are_slow_to_import():
    """Every node pays for each of them, at every launch."""
    modules = "launch.agent.main", "launch.agent.ranks", "fabric.load"
    program = "import sys; sys.path += sys.argv[1:];"
    program += "".join(f"import disthelpers.{name};" for name in modules) + "print(*sys.modules)"
    loaded = set(run(sys.executable, "-I", "-S", "-c", program, *sys.path).stdout.split())
    assert "netifaces" in loaded
    assert not loaded & {"argparse", "dataclasses", "hostlist", "subprocess", "typing"}


def test_only_the_public_names_are_listed():
    assert dir(disthelpers) == sorted([*disthelpers.__all__, "__version__"])
    assert not hasattr(disthelpers, "nonsense")


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("90s", 90), ("30m", 1800), ("1.5h", 5400), ("2d", 172800)]
)
def test_every_duration_takes_a_unit(text, seconds):
    durations = 0
    for command in COMMANDS:
        for action in subcommand(command)[1]._actions:
            if re.search("_time$|timeout$|wait$|grace|jitter", action.dest):
                assert action.type(text) == seconds
                durations += 1
    assert durations > 30
    assert settings.timeout({"DISTHELPERS_TIMEOUT": text}, 1) == seconds


@pytest.mark.parametrize("text", ["m", "5 min", "1h30m", "1:30", "-1s", "nan", "infs"])
def test_what_is_no_duration(text):
    assert "--wait" in cli("retry", f"--wait={text}", "true", status=2).stderr.splitlines()[-1]


@pytest.mark.parametrize("shell", ["bash", "zsh"])
@pytest.mark.parametrize(
    ("line", "completed"), [("doc", "doctor"), ("run --stal", "--stall-timeout")]
)
def test_tab_completes_in_a_terminal(shell, line, completed):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    start = {"bash": ["--norc"], "zsh": ["-f"]}[shell]
    setup = "autoload -U compinit; compinit -Du; " * (shell == "zsh")
    setup += 'eval "$(disthelpers completion)"; disthelpers() { echo "$@" >typed; }; echo >ready\n'
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env = {"PATH": os.environ["PATH"], "HOME": os.getcwd(), "TERM": "xterm"}
    with subprocess.Popen(["setsid", "-c", shell, *start, "-i"], env=env, **streams) as process:
        try:
            os.write(ours, setup.encode())
            wait_for_line("ready")
            os.write(ours, f"disthelpers {line}\t\n".encode())
            assert wait_for_line("typed").split()[-1] == completed
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
