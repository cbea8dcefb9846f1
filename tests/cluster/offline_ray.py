"""Settings under which Ray can contact nothing but its own nodes."""

from pathlib import Path

from cluster.outputs import PROGRAMS


def offline_ray():
    """Return the variables. What Ray tries to reach outside is refused, and listed in `outside`."""
    Path("home").mkdir()
    return {
        "HOME": str(Path("home").absolute()),
        "PYTHONPATH": str(PROGRAMS / "offline_ray"),
        "OUTSIDE_LOG": str(Path("outside").absolute()),
    }
