import os
import shutil

import pytest
from harness import ROOT
from production.guests import STATE, USER, Guests


@pytest.fixture(scope="session")
def running_guests():
    if os.geteuid() != 0 or not (STATE / "disk").exists():
        pytest.skip("needs root and the guests' image; see tests/run --production")
    with Guests() as guests:
        yield guests


@pytest.fixture
def guests(running_guests, isolated, monkeypatch):
    """The cluster, idle, in a new directory of its user's. Afterwards nothing may be left."""
    directory = running_guests.shared / f"test-{os.urandom(4).hex()}"
    shutil.copytree(ROOT / "tests/production/programs", directory)
    os.chown(directory, USER, USER)
    monkeypatch.chdir(directory)
    yield running_guests
    running_guests.run("scancel", "--me")
    running_guests.wait_until_idle()
    assert running_guests.everywhere("ls -d /tmp/disthelpers-* 2>/dev/null || true") == ""


@pytest.fixture(params=["docker", "podman"])
def runtime(request, guests):
    """A runtime with the image `mini`. Afterwards no container or volume may be left."""
    guests.start_runtime(request.param)
    yield request.param
    guests.wait_until_idle()
    leftovers = "$0 ps --all --quiet; $0 volume ls --quiet".replace("$0", request.param)
    assert guests.everywhere(leftovers, as_user=True) == ""
