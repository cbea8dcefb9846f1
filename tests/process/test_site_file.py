import os
import sys
from pathlib import Path

import pytest
from harness import ROOT, SHELL_FILE, cli, in_shell, run

from disthelpers import fabric_env

pytestmark = pytest.mark.usefixtures("own_home")


def read(content):
    Path("site.env").write_bytes(content.encode() if isinstance(content, str) else content)
    return {k: v for k, v in fabric_env("none", "site.env").items() if "DISTHELPERS" not in k}


@pytest.fixture
def programs(own_home):
    os.environ["PATH"] = os.defpath


SITE = "X=/site:$X\nNEW=/site:$NEW\nunset GONE NCCL_NET\n"
MINE = {"X": "/mine", "GONE": "mine"}
SHOW = "sh -c 'echo $X $NEW ${GONE-unset} ${NCCL_NET-unset} $NCCL_IB_DISABLE'"


@pytest.mark.parametrize(
    ("shell", "script"),
    [
        *((shell, "load_fabric_env tcp site.env;") for shell in ("bash", "zsh", "dash")),
        ("bash", "dist_run --no-label --fabric tcp:site.env --"),
        ("bash", "load_fabric_env tcp site.env; dist_run --no-label --"),
        ("bash", "load_fabric_env tcp site.env; dist_run --no-label --fabric tcp:site.env --"),
        ("bash", "load_fabric_env tcp site.env; rm site.env; dist_run --no-label --"),
        ("bash", f"load_fabric_env tcp site.env; '{sys.executable}' -m disthelpers exec --"),
    ],
)
def test_every_way_to_a_rank_extends_once_and_unsets_despite_a_preset(programs, shell, script):
    Path("site.env").write_text(SITE)
    done = in_shell(shell, f"{script} {SHOW}", env=MINE)
    assert done.stdout == "/site:/mine /site unset unset 1\n"


@pytest.mark.parametrize(
    "script",
    [
        "load_fabric_env tcp site.env; export X=/late GONE=late; dist_run --no-label --",
        "dist_run --no-label --fabric tcp:site.env --env X=/late --env GONE=late --",
    ],
)
def test_ranks_keep_what_the_user_sets_after_the_load(programs, script):
    Path("site.env").write_text(SITE)
    assert in_shell("bash", f"{script} {SHOW}", env=MINE).stdout == "/late /site late unset 1\n"


def test_an_unset_variable_is_explained_and_no_longer_judged():
    Path("site.env").write_text("unset NCCL_SOCKET_IFNAME\n")
    env = {"NCCL_SOCKET_IFNAME": "absent0"}
    explained = cli("fabric", "site.env", "--explain", env=env).stdout
    assert "  unset NCCL_SOCKET_IFNAME\n      site file " in explained
    assert "absent0" not in explained + cli("fabric", "site.env", env=env).stderr


def test_a_result_that_cannot_unset_says_so(capsys):
    os.environ["X"] = "mine"
    assert read("unset X") == {}
    assert "unsets X" in capsys.readouterr().err
    assert "unsets X" in cli("fabric", "site.env", "--format", "json").stderr


@pytest.mark.parametrize("command", ["fabric --explain site.env", "run --fabric site.env true"])
@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_no_break_space_is_named_in_any_locale(programs, command, encoding):
    Path("site.env").write_bytes("NCCL_NET=AWS\xa0Libfabric\n".encode(encoding))
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = cli(*command.split(), env=env)
    assert "character 4 is U+00A0 (no-break space)" in done.stdout + done.stderr


def test_the_users_own_values_are_checked_for_invisible_characters_too():
    env = {"NCCL_DEBUG": "INFO\r", "NCCL_SOCKET_IFNAME": "lo\xa0"}
    explained = cli("fabric", "--explain", env=env).stdout
    assert "(user): invisible: character 5 is U+000D" in explained
    assert "(user): fatal: character 3 is U+00A0" in explained


def test_the_example_has_the_older_helper_files_values():
    script = f"""set -eu; . '{SHELL_FILE}'; load_fabric_env '{ROOT}/examples/hipergator.env'
        /bin/sh -c 'echo $NCCL_DEBUG $NCCL_IB_HCA $NCCL_SOCKET_IFNAME'"""
    done = run("/bin/bash", "-c", script, env={"DISTHELPERS_PYTHON": sys.executable})
    assert done.stdout == "WARN ^mlx5_4,mlx5_5,mlx5_10,mlx5_11 bridge-1145\n"


def test_a_value_keeps_its_bytes_in_an_ascii_locale():
    Path("site.env").write_bytes("NOTE=Zoë\n".encode())
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "NOTE='Zoë'" in cli("fabric", "site.env", env=env, encoding="utf-8").stdout
