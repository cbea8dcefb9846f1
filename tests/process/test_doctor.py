"""The doctor on this machine."""

import json
import os
import pty
import socket
import subprocess

from harness import BIN, DEADLINE, cli

from disthelpers.launch.agent import probe
from disthelpers.rendezvous.head import Endpoint


def test_this_machine():
    report = json.loads(cli("doctor", "--json", "--", "sh").stdout)
    assert (report["ok"], report["bad_nodes"]) == (True, [])
    text = cli("doctor", "--path", "no\nsuch", "--check-cmd", "echo why; exit 3", status=1).stdout
    assert "no\\nsuch is missing" in text
    assert "exited with 3: why" in text
    assert "\x1b" not in text
    assert "--exclude" not in text


def test_colour_on_a_terminal():
    ours, theirs = pty.openpty()
    subprocess.run([BIN / "disthelpers", "doctor"], stdout=theirs, env={}, timeout=DEADLINE)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        assert terminal.read(7) == b"\x1b[32mok"


def test_the_listener_answers_only_its_own_job():
    endpoint = "127.0.0.1", probe.answer_calls("secret", "a")
    with socket.create_connection(endpoint), socket.create_connection(endpoint) as stranger:
        stranger.sendall(b'{"secret": "guess"}\n')
        assert stranger.recv(1) == b""
        found = probe.call_all(
            "secret", "127.0.0.1", dict.fromkeys("ab", Endpoint(*endpoint)), DEADLINE
        )
    assert found == {"a": "", "b": "another host has its address"}
