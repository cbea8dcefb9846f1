"""Every try reads the same input, and the script keeps what no try has read."""

import hashlib
import os
import socket
import subprocess
from pathlib import Path

import pytest
from harness import DEADLINE, in_shell, shell_command, text_of

from disthelpers import run_with_retry
from disthelpers.retry import input as retry_input

SOURCES = {"file": "{{ {} ; }} <input", "pipe": "cat input | {{ {} ; }}"}
FORMS = {"options": "run_with_retry --wait 0 -- sh try", "string": "run_with_retry 'sh try' 3 0"}


@pytest.fixture(params=["bash", "zsh", "dash"])
def shell(request):
    return request.param


@pytest.fixture(params=SOURCES)
def fed(request):
    return SOURCES[request.param].format


@pytest.fixture(params=FORMS)
def retry(request):
    return FORMS[request.param]


@pytest.mark.long(but_first=True)
def test_a_script_on_standard_input_fails_every_time(shell, fed, retry):
    Path("input").write_text("echo ran; exit 1\n")
    Path("try").write_text("exec sh -s")
    assert in_shell(shell, fed(retry), status=1).stdout == "ran\n" * 3


def test_later_tries_read_what_earlier_ones_did_and_then_the_rest(shell, fed, retry):
    content = os.urandom(700_000)
    Path("input").write_bytes(b"header\n" + content)
    Path("try").write_text("[ $DISTHELPERS_ATTEMPT = 3 ] && exec md5sum; head -c 99999 >&-; exit 1")
    done = in_shell(shell, fed(f"read -r _; {retry}"))
    assert done.stdout.split()[0] == hashlib.md5(content).hexdigest()


@pytest.mark.long(but_first=True)
def test_a_loop_keeps_the_lines_that_the_command_does_not_read(shell, fed, retry):
    Path("input").write_text("a\nb\nc\n")
    Path("try").write_text("[ $DISTHELPERS_ATTEMPT = 2 ]")
    loop = f'while read -r line; do {retry}; echo "$line"; done'
    assert in_shell(shell, fed(loop)).stdout == "a\nb\nc\n"


def test_an_input_that_never_ends_delays_nothing(shell, retry):
    Path("try").write_text('read -r line; echo "$line"; [ $DISTHELPERS_ATTEMPT = 2 ]')
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.sendall(b"first\n")
        output = subprocess.check_output(
            shell_command(shell, retry), stdin=theirs, timeout=DEADLINE
        )
    assert output == b"first\nfirst\n"


def test_a_process_substitution_is_read_again():
    script = """run_with_retry --wait 0 -- sh -c 'cat $0; exit 1' <(echo hi) || echo $?"""
    assert in_shell("bash", script).stdout == "hi\nhi\nhi\n1\n"


def test_a_pipe_that_is_too_long_to_keep_is_not_retried(monkeypatch, capfd):
    monkeypatch.setattr(retry_input, "MOST_KEPT", 3)
    reader, writer = os.pipe()
    os.set_inheritable(reader, True)
    os.write(writer, b"too long\n")
    os.close(writer)
    status = run_with_retry(["sh", "-c", f"cat /dev/fd/{reader} >>read; exit 5"], wait=0)
    os.close(reader)
    assert (status, text_of("read")) == (5, "too long\n")
    assert "sh is not retried, as it has read more than" in capfd.readouterr().err
