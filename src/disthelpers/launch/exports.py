"""Variables that the coordinator settles for all nodes."""

from __future__ import annotations

import os
from collections.abc import Mapping

from .. import settings
from ..job import Job
from ..ownership import Changes


def fabric_exports(
    fabric: str | os.PathLike[str] | None, job: Job, env: Mapping[str, str]
) -> Changes:
    """Name the presets, for each node to apply. Site files are read here: nodes may lack them."""
    if fabric is None and (loaded := env.get(settings.LOADED_FABRIC)):
        return {settings.LOADED_FABRIC: loaded}
    if fabric is None and not env.get(settings.FABRIC):
        return {settings.LOADED_FABRIC: "auto"}

    from ..fabric.load import site_changes  # Slow to import.

    return site_changes([] if fabric is None else [fabric], job, env)
