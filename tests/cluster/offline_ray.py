"""Settings under which Ray contacts nothing but its own nodes."""

from pathlib import Path

from cluster.outputs import PROGRAMS


def offline_ray():
    """Return the variables. Without that file, Ray's head asks the clouds' metadata services."""
    Path("ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(Path.cwd()),
        "PYTHONPATH": str(PROGRAMS / "offline_ray"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",  # It reports that they are off.
    }
