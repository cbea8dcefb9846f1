import os
import sys
from pathlib import Path

import pytest
from environments import BATCH, STEP, changed
from harness import cli, run

from disthelpers import Node, read_hostfile, write_hostfile

JOB = changed(BATCH, "SLURM_NTASKS=4 SLURM_TASKS_PER_NODE=2,1(x2) PATH=/nowhere")


def printed(*arguments, env=JOB):
    return cli("hostfile", "-o", "-", *arguments, env=env).stdout


@pytest.mark.parametrize(
    ("format", "content"),
    [
        ("openmpi", "gpu1 slots=2\ngpu2 slots=1\ngpu10 slots=1\n"),
        ("deepspeed", "gpu1 slots=2\ngpu2 slots=1\ngpu10 slots=1\n"),
        ("mpich", "gpu1:2\ngpu2:1\ngpu10:1\n"),
        ("intel", "gpu1:2\ngpu2:1\ngpu10:1\n"),
        ("pbs", "gpu1\ngpu1\ngpu2\ngpu10\n"),
        ("plain", "gpu1\ngpu2\ngpu10\n"),
    ],
)
def test_formats(format, content):
    assert printed("--format", format) == content
    assert not os.listdir()


def test_slots_come_from_the_job_unless_given():
    assert printed("--hosts", "gpu[10,1,1]") == "gpu10 slots=1\ngpu1 slots=2\n"
    assert printed("--hosts", "a,b,a", "--slots", "8") == "a slots=8\nb slots=8\n"
    assert printed("--hosts", "a,b,a", env={}) == "a slots=2\nb slots=1\n"
    assert "give --slots" in cli("hostfile", "--hosts", "a", env=JOB, status=2).stderr


@pytest.mark.parametrize(
    "content",
    [
        b"# nodes\n\na slots=2 # two\nb",
        b"\xef\xbb\xbfa:2\r\nb:1\r\n",
        b"a:2\rb\r",
        b"  a\t slots = 2  max_slots=4 \n\tb\n",
        b"a\nb\na\n",
        b"a : 1\nb SLOTS=1\na slots=1\n# caf\xe9\n",
        "a:2\r\nb\r\n".encode("utf-16"),
    ],
)
def test_files_as_people_save_them(content):
    Path("hosts").write_bytes(content)
    assert read_hostfile("hosts") == [Node("a", 2), Node("b", 1)]
    assert printed("--from", "hosts", "--format", "mpich") == "a:2\nb:1\n"


@pytest.mark.parametrize("line", ["ada@b", "b username=ada", "b port=2222"])
def test_a_login_is_not_dropped_silently(line):
    Path("hosts").write_text(f"a\n{line}\n{line}\n")
    done = cli("hostfile", "--from", "hosts", "-o", "-")
    assert done.stdout == "a slots=1\nb slots=2\n"
    assert done.stderr.count("user names and ports are left out") == 1
    assert "hosts, line 2" in done.stderr


def test_the_job_does_not_fill_in_a_count_of_zero():
    os.environ.update(JOB)
    write_hostfile("hosts", hosts=[Node("gpu2", 0), "gpu1"])
    assert Path("hosts").read_text() == "gpu2 slots=0\ngpu1 slots=2\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--from missing", "cannot read missing"),
        ("--from /dev/null", "lists no host"),
        ("--from /dev/zero", "larger than"),
        ("--hosts ,", "empty"),
        ("-o new/", "names no file"),
        ("--slots 0", "slots must be"),
        ("--hosts n[1-999] --slots 65535 --format pbs", "10,000,000 lines"),
    ],
)
def test_bad_input_leaves_an_existing_file_alone(arguments, message):
    Path("out").write_text("old")
    assert message in cli("hostfile", "-o", "out", *arguments.split(), status=2).stderr
    assert Path("out").read_text() == "old"


def test_the_default_path_is_absolute_repeatable_and_distinct():
    def path(*arguments, env=JOB):
        return cli("hostfile", *arguments, env=env).stdout.strip()

    assert path() == path() == str(Path.cwd() / "hostfile-12.openmpi")
    others = [
        path(env=changed(JOB, "SLURM_JOB_ID=13")),
        path(env=STEP),
        path("--format", "mpich"),
        path("--hosts", "gpu1"),
        path("--slots", "5"),
    ]
    assert len(os.listdir()) == len({path(), *others}) == 6


def test_a_failed_write_leaves_the_old_file_and_no_draft():
    Path("hosts").write_text("old")
    script = 'ulimit -f 1; exec "$0" -m disthelpers hostfile --hosts "n[1-999]" -o hosts'
    assert "cannot write" in run("sh", "-c", script, sys.executable, status=1).stderr
    assert (os.listdir(), Path("hosts").read_text()) == (["hosts"], "old")


def test_writing_to_dev_stdout_keeps_the_log():
    script = 'exec >>log; echo before; "$0" -m disthelpers hostfile --hosts a -o /dev/stdout'
    run("sh", "-c", script, sys.executable)
    assert Path("log").read_text().startswith("before\na slots=1\n")
