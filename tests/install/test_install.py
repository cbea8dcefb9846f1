"""Installs the project as its users do. These tests need a package index."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, doc_examples, run

SYSTEM_PATH = "/usr/bin:/bin"
PYTHON = Path(sys.base_prefix) / "bin/python3"
USE = """
    cd /; export PYTHONHOME=/nowhere
    expand_hostlist 'n[1-2]'; init_dist_env; run_with_retry --wait 0 -- false || echo $WORLD_SIZE
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree's files."""
    directory = tmp_path_factory.mktemp("repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.stdout.split("\0")[:-1]:
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, directory / name)
    commit = "git -c user.name=test -c user.email=test@localhost commit -qm test"
    run("sh", "-c", f"git init -q && git add -A && {commit}", cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheel(repository):
    run(sys.executable, "-m", "build", cwd=repository, timeout=300)  # By way of the sdist.
    (path,) = repository.glob("dist/*.whl")
    return path


def pip_install(python, *arguments, **options):
    run(python, "-m", "pip", "install", "--quiet", *arguments, timeout=300, **options)


def check_shell_functions(bin_directory, env=None):
    env = {"PATH": f"{Path(bin_directory).resolve()}:{SYSTEM_PATH}", **(env or {})}
    for shell in ("bash", "zsh", "dash"):
        assert run(shell, "-euc", f". dist_helpers.sh\n{USE}", env=env).stdout == "n1\nn2\n1\n"
    assert run("disthelpers", "expand", "n[3]", env=env).stdout == "n3\n"


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.long(but=["wheel"])
def test_in_a_virtual_environment(source, wheel, repository):
    venv = Path("a venv" if source == "wheel" else "venv")
    run(PYTHON, "-m", "venv", venv)
    pip_install(venv / "bin/python", wheel if source == "wheel" else f"git+file://{repository}")
    program = "from disthelpers import get_unused_port; print(get_unused_port())"
    assert int(run(venv / "bin/python", "-c", program).stdout) > 1023
    check_shell_functions(venv / "bin")
    by_path = f". './{venv}/bin/dist_helpers.sh'; expand_hostlist a"
    assert run("dash", "-c", by_path, env={"PATH": SYSTEM_PATH}).stdout == "a\n"


@pytest.mark.long
def test_with_pipx(wheel):
    env = {f"PIPX_{name}": Path(name.lower()).resolve() for name in ("HOME", "BIN_DIR", "MAN_DIR")}
    run(sys.executable, "-m", "pipx", "install", wheel, env=env, timeout=300)
    check_shell_functions("bin_dir")


def test_under_a_prefix_that_a_module_file_puts_on_pythonpath(wheel):
    pip_install(PYTHON, "--ignore-installed", "--prefix=prefix", wheel)
    (packages,) = Path("prefix").resolve().glob("**/*-packages")
    (script,) = Path("prefix").glob("**/bin/dist_helpers.sh")
    check_shell_functions(script.parent, {"PYTHONPATH": packages})


def test_the_readmes_first_command_in_a_fresh_clone(repository):
    run("git", "clone", "--quiet", repository, "fresh clone")
    setup = next(code for name, kind, code in doc_examples() if kind == "sh")
    first, second = (line.partition("#")[0].strip() for line in setup.splitlines())
    assert second == "tests/run"
    env = {"PATH": f"{PYTHON.parent}:{SYSTEM_PATH}"}
    output = run("sh", "-c", first, cwd="fresh clone", env=env, timeout=300).stdout
    assert output.count(f"of 4 on {os.uname().nodename}: sum 10\n") == 4


@pytest.mark.long
def test_for_a_whole_cluster_offline_and_with_the_module_file(repository, tmp_path):
    run("git", "clone", "--quiet", repository, "clone")
    (recipe,) = (code for name, kind, code in doc_examples() if kind == "sh" and "ROOT" in code)
    env = {"PATH": f"{PYTHON.parent}:{SYSTEM_PATH}", "HOME": tmp_path}
    root = tmp_path / "apps/disthelpers"
    run("sh", "-ec", recipe, cwd="clone", env=env, timeout=300)
    module = (ROOT / "examples/modulefile").read_text()
    Path("module").write_text(module.replace("/opt/disthelpers", str(root)))
    (root / "site.env").write_text("NCCL_DEBUG=WARN\n")
    script = """source /usr/share/modules/init/bash; module load ./module
        source dist_helpers.sh
        dist_run --no-label -- sh -c 'echo $NCCL_DEBUG; command -v python3'"""
    output = run("bash", "-ec", script, env={"PATH": SYSTEM_PATH}).stdout
    assert output == "WARN\n/usr/bin/python3\n"


@pytest.mark.long
def test_a_helper_that_lacks_a_module_names_a_command_that_works(repository):
    run("git", "clone", "--quiet", repository, "a clone")
    run(PYTHON, "-m", "venv", "--without-pip", "bare")
    env = {"PATH": f"{Path('bare/bin').resolve()}:{SYSTEM_PATH}"}

    def after_source(script, **options):
        return run(
            "bash", "-c", f". shell/dist_helpers.sh; {script}", cwd="a clone", env=env, **options
        )

    lines = "write_hostfile --hosts 'n[1-2]' -o -", "load_fabric_env", "run_with_retry -- touch ran"
    for line in (*lines, "expand_hostlist 'n[1-2]'"):
        (message,) = after_source(line, status=1).stderr.splitlines()
        assert "lacks the module" in message
    assert not Path("a clone/ran").exists()
    remedy = message.partition("; run: ")[2]
    done = after_source(f"{{ {remedy}; }} >&2; expand_hostlist 'n[1-2]'", timeout=300)
    assert done.stdout == "n1\nn2\n"
