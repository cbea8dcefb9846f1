"""The process that becomes py-spy, for kernels that let only an ancestor attach."""

import signal
import subprocess
import sys
from pathlib import Path

from harness import DEADLINE, wait_for_line

AGENT = """if 1:
    import os, signal, subprocess, sys
    from disthelpers.launch.agent.ancestor import Ancestor, find_py_spy
    from disthelpers.launch.agent.py_spy import parse
    ancestor = Ancestor(find_py_spy(), forwards_signals=True)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    rank = subprocess.Popen(
        ["sh", "-c", '"$0" rank.py; true', sys.executable], stdin=-1, stdout=-1
    )
    pid = int(rank.stdout.readline())
    stack = parse(ancestor.record(60), 0)[pid].stack
    rank.communicate()
    print(stack[0].partition(" ")[0], file=open("frame", "w"), flush=True)
    ancestor.pass_up(signal.sigwait([signal.SIGUSR1]))
"""


def test_it_reaches_a_rank_behind_a_wrapper_and_passes_signals_and_the_status():
    Path("rank.py").write_text(
        "import os\ndef hang(): print(os.getpid(), flush=True); os.read(0, 1)\nhang()"
    )
    with subprocess.Popen([sys.executable, "-c", AGENT]) as task:
        try:
            assert wait_for_line("frame") == "hang"
        finally:
            task.send_signal(signal.SIGUSR1)
        assert task.wait(DEADLINE) == signal.SIGUSR1
