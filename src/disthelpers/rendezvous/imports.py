"""Which packages a command's Python program imports, as far as its files tell."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from .command_line import code_of, read_start

_MOST_FILES = 300
_IMPORT = r"(?m)^[ \t]*(?:from +([\w.]+) +)?import +\(?([\w., ]+)"


def imported_packages(words: Sequence[str], directory: str) -> set[str]:
    """Return the top-level names that the program imports, itself or in modules beside it."""
    code = code_of(words, directory)
    paths = [os.path.join(directory, name) for name in re.findall(r"[^\s'\"=]+\.py\b", code)]
    roots = list(dict.fromkeys([directory, *map(os.path.dirname, paths)]))
    for module in re.findall(r"(?<!\S)-m\s+([\w.]+)", code):
        paths += _files_of(f"{module}.__main__", roots)
    packages, seen = set(_modules_in(code.replace(";", "\n"))), set(paths)
    for path in paths:  # The list grows as we go.
        for module in _modules_in(read_start(path)):
            packages.add(module)
            dots = len(module) - len(module.lstrip("."))
            above = [os.path.normpath(path + "/.." * dots)] if dots else roots
            new = set(_files_of(module.lstrip("."), above)) - seen
            seen |= new
            paths += sorted(new)[: max(0, _MOST_FILES - len(paths))]
    return {module.partition(".")[0] for module in packages}


def _modules_in(text: str) -> Iterator[str]:
    for package, names in re.findall(_IMPORT, text):
        prefix = package + "." if package.strip(".") else package
        yield from (prefix + name.split()[0] for name in names.split(",") if name.strip())


def _files_of(module: str, roots: Sequence[str]) -> list[str]:
    """Return the files that importing the module runs."""
    parts = module.split(".")
    stems = (os.path.join(root, *parts[: n + 1]) for root in roots for n in range(len(parts)))
    paths = (stem + ending for stem in stems for ending in (".py", "/__init__.py"))
    return list(filter(os.path.isfile, paths))
