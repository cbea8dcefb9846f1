import subprocess

import pytest


@pytest.fixture(autouse=True)
def no_process(monkeypatch):
    """These tests need only values and files. Those that start a process are in ../process."""

    def refuse(_self, command, **_):
        pytest.fail(f"a test in tests/pure has started {command}")

    monkeypatch.setattr(subprocess.Popen, "__init__", refuse)
