"""Standard input on this machine alone. The cluster tests add nodes and a terminal."""

import subprocess
from pathlib import Path

import pytest
from harness import cli, in_shell, text_of

from disthelpers import InputError, dist_each, dist_run

RUN = "run", "--quiet", "--no-label", "--nproc-per-node=2"


LAUNCHES = ["dist_run --quiet --no-label --nproc-per-node 2", "dist_each --no-label"]
SOURCES = ["{ LINES; } <input", "cat input | { LINES; }"]


@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_script_on_standard_input_runs(launch):
    in_shell("bash", f"{launch} -- bash -s <<<'touch ran; exit 7'", status=7)
    assert Path("ran").exists()


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("launch", LAUNCHES)
def test_a_loop_around_a_launch_keeps_the_lines_that_no_rank_reads(launch, source):
    Path("input").write_text("a\nb\nc\n")
    loop = f"while read -r line; do {launch} -- true; echo $line; done"
    assert in_shell("bash", source.replace("LINES", loop)).stdout == "a\nb\nc\n"


@pytest.mark.parametrize("source", SOURCES)
def test_the_script_goes_on_where_the_ranks_stopped_reading(source):
    Path("input").write_text("a\nb\nc\n")
    lines = f"{LAUNCHES[0]} -- sh -c 'read x; echo got $x'; cat"
    assert in_shell("bash", source.replace("LINES", lines)).stdout == "got a\ngot a\nb\nc\n"


def test_input_that_comes_late_arrives():
    script = f"{{ until [ -e up ]; do sleep 0.01; done; echo late; }} | {LAUNCHES[0]}"
    assert in_shell("bash", f"{script} -- sh -c 'touch up; cat'").stdout == "late\nlate\n"


@pytest.mark.parametrize("source", SOURCES)
def test_each_attempt_reads_the_same_input(source):
    Path("input").write_text("echo try; exit 1\n")
    line = "dist_run --no-label --nproc-per-node 1 --retries 1 --wait 0 -- bash -s"
    assert in_shell("bash", source.replace("LINES", line), status=1).stdout == "try\ntry\n"


def test_all_ranks_get_all_bytes_and_so_does_a_retry():
    data = "".join(map(chr, range(14, 128))) * 9000 + "\udcff"
    script = """cksum; [ $DISTHELPERS_ATTEMPT = 1 ] || exit 0
        echo >$RANK; until [ -s 0 -a -s 1 ]; do sleep 0.01; done; exit 1"""
    done = cli(*RUN, "--stdin=all", "--retries=1", "--wait=0", "sh", "-c", script, input=data)
    expected = subprocess.check_output("cksum", input=data.encode(errors="surrogateescape"))
    assert done.stdout == expected.decode() * 4


def test_a_rank_that_does_not_read_lets_another_read_a_megabyte():
    script = "if [ $RANK = 0 ]; then wc -c >count; fi; until [ -s count ]; do sleep 0.01; done"
    cli(*RUN, "--stdin=all", "sh", "-c", script, input="x" * 2**20)
    assert text_of("count").strip() == str(2**20)


def test_endless_input_and_a_rank_that_does_not_read_delay_no_failure():
    script = "set +o pipefail; yes | dist_run --nproc-per-node 2 --stdin all -- sh -c "
    script += "'[ $RANK = 1 ] || exec sleep 600; read _; exit 7'"
    in_shell("bash", script, status=7)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (dist_run, {"stdin": 1}, "a rank below 1"),
        (dist_run, {"stdin": subprocess.DEVNULL}, "a rank or 'all'"),
        (dist_run, {"stdin": 0, "mpirun": ["mpirun"]}, "cannot be used with"),
        (dist_each, {"stdin": 0}, "must be 'all'"),
    ],
)
def test_bad_choices(function, options, message):
    with pytest.raises(InputError, match=message):
        function(["true"], **options)
