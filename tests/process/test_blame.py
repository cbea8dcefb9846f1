"""The clues in what real programs print."""

import re

import pytest
from harness import cli, text_of

from disthelpers import InputError, dist_run


def test_the_line_that_matters_outlasts_any_noise():
    script = (
        "echo 'F1225 10:00:00.000000 1 x.cc:7] Check failed: n > 0' >&2; seq 300000 >&2; exit 1"
    )
    result = dist_run(["sh", "-c", script], show_ranks=[])
    assert result.failure.last_lines == ("F1225 10:00:00.000000 1 x.cc:7] Check failed: n > 0",)


def test_only_progress_holds_off_the_stall_time_out():
    chatty = ["sh", "-c", "while echo waiting; do sleep 0.02; done"]
    result = dist_run(chatty, stall_timeout=0.2, progress=r"^step \d", show_ranks=[])
    assert (result.outcome, result.failure.stacks[0].ranks) == ("stalled", (0,))
    with pytest.raises(InputError, match="no regular expression"):
        dist_run(chatty, stall_timeout=1, progress="(")


def test_timestamps_and_each_ranks_usage():
    done = cli("run", "--timestamps", "--log-dir=.", "--report=report", "printf", r"a\nb\n")
    stamp = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3} "
    assert re.fullmatch(rf"{stamp}\[\S+:0\] a\n{stamp}\[\S+:0\] b\n", done.stdout)
    assert re.fullmatch(rf"{stamp}a\n{stamp}b\n", text_of("local.attempt1.rank0.log"))
    hungry = "import time; data = bytes(range(256)) * 2**18\nwhile time.process_time() < 0.1: pass"
    (rank,) = dist_run(["python", "-c", hungry]).attempts[0].ranks
    assert rank.peak_memory > 2**26
    assert rank.seconds >= 0.1 <= rank.cpu_seconds
