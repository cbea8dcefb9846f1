"""Which presets and site files were asked for, and how tasks learn that."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from ..errors import InputError, quoted
from ..system import settings
from ..system.arguments import check_words
from ..system.machine import Machine
from ..system.record import Record
from .presets import FABRICS, GPU_LAYERS, PRESETS, detect_fabric

_NAMES = ("auto", "none", *PRESETS)


class Request(Record):
    """Presets, the absolute paths of site files, and whether to replace the user's values."""

    names: tuple[str, ...]
    files: tuple[str, ...]
    force: bool

    def presets_for(self, machine: Machine) -> list[str]:
        """Return the fabric and the GPU layers to apply, with ``auto`` worked out."""
        fabric = [name for name in self.names if name in FABRICS]
        layers = [name for name in self.names if name in GPU_LAYERS]
        if "auto" in self.names or not (fabric or "none" in self.names):
            fabric = fabric or [detect_fabric(machine)]
            layers = layers or [name for name in GPU_LAYERS if GPU_LAYERS[name].is_present(machine)]
        return fabric + layers

    def encoded(self) -> str:
        """Return the value of ``DISTHELPERS_LOADED_FABRIC``."""
        words = ["force"] if self.force else []
        words += self.names
        words += (path.replace("%", "%25").replace(",", "%2C") for path in self.files)
        return ",".join(words) or "auto"

    @classmethod
    def decoded(cls, text: str) -> Request:
        words = text.split(",")
        names = tuple(word for word in words if word in _NAMES)
        paths = (word for word in words if word.startswith("/"))
        files = tuple(path.replace("%2C", ",").replace("%25", "%") for path in paths)
        return cls(names, files, force="force" in words)


def parse_request(
    arguments: Iterable[str | os.PathLike[str]], env: Mapping[str, str], *, force: bool = False
) -> Request:
    """Add the arguments to the site's choice in ``DISTHELPERS_FABRIC``.

    Presets that are named replace the site's presets. Only ``none`` also drops its files.
    """
    words = [word for argument in check_words("presets", arguments) for word in _split(argument)]
    names, files = _sort(words, "")
    if "none" not in names:
        sites = _split(env.get(settings.FABRIC, ""))
        unreplaced = [word for word in sites if not names or word not in _NAMES]
        sites_names, sites_files = _sort(unreplaced, f" in {settings.FABRIC}")
        names, files = names or sites_names, [it for it in sites_files if it not in files] + files
    return Request(names, tuple(files), force)


def _sort(words: list[str], where: str) -> tuple[tuple[str, ...], list[str]]:
    """Return the presets and the absolute paths of the files."""
    names = tuple(dict.fromkeys(word for word in words if word in _NAMES))
    files = [word for word in words if word not in _NAMES]
    for path in files:
        if not os.path.exists(path):
            raise InputError(
                f"{quoted(path)}{where} is neither a file nor a preset ({', '.join(_NAMES)})"
            )
    if len(fabrics := [name for name in names if name in FABRICS]) > 1:
        raise InputError(f"name one fabric{where}, not {' and '.join(fabrics)}")
    return names, list(map(os.path.abspath, files))


def _split(text: str) -> list[str]:
    """Split at commas and colons, then at white space, but never split a path that exists."""
    if os.path.isfile(text):
        return [text]
    words = []
    for piece in map(str.strip, re.split("[,:]", text)):
        words += [piece] if os.path.isfile(piece) else piece.split()
    return words
