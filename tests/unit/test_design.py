"""Rules for the package as a whole."""

import ast
import re

import pytest
from harness import ROOT, SHELL_FILE

import disthelpers
from disthelpers.cli import COMMANDS

PACKAGE = ROOT / "src/disthelpers"
MODULES = {path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")}


def layers():
    """Return each part's height, from the table in the manual."""
    table = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("##")[0]
    rows = [re.findall(r"`(\w+)/?`", row) for row in table.splitlines() if row.startswith("|")]
    return {name: -index for index, row in enumerate(rows) for name in row}


def imports(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (*module[: -node.level], *(node.module.split(".") if node.module else ()))
            for name in node.names:
                options = (*base, name.name), (*base, name.name, "__init__"), base
                yield next((it for it in options if it in MODULES), (*base, "__init__"))


def test_imports_point_down():
    height = layers()
    assert set(height) == {module[0] for module in MODULES} - {"__init__"}
    for module in MODULES.keys() - {("__init__",)}:
        for other in set(imports(module)) - {("__init__",)}:
            assert height[other[0]] <= height[module[0]], f"{module} imports {other}"


def test_imports_form_no_cycle():
    graph = {module: set(imports(module)) for module in MODULES}
    # A package's front page gathers names from its modules, which import each other through it.
    graph = {m: {o for o in others if o != (*m[:-1], "__init__")} for m, others in graph.items()}
    graph = {m: others - {("__init__",)} for m, others in graph.items()}
    while leaves := {module for module, others in graph.items() if not others}:
        graph = {module: others - leaves for module, others in graph.items() if others}
    assert not graph


@pytest.mark.parametrize("name", disthelpers.__all__)
def test_every_public_name_has_a_docstring_and_is_in_the_manual(name):
    text = getattr(disthelpers, name).__doc__
    assert text
    assert not text.startswith(f"{name}(")  # What a dataclass makes up.
    assert f"`{name}" in (ROOT / "docs/reference.md").read_text()


def test_the_manual_lists_every_function_subcommand_and_setting():
    reference = (ROOT / "docs/reference.md").read_text()
    functions = re.findall(r"^([a-z]\w+)\(\)", SHELL_FILE.read_text(), re.MULTILINE)
    assert not [name for name in [*functions, *COMMANDS] if f"`{name}`" not in reference]
    source = "".join(path.read_text() for path in [SHELL_FILE, *MODULES.values()])
    variables = (ROOT / "docs/variables.md").read_text()
    assert not [n for n in re.findall(r"DISTHELPERS_[A-Z_]+", source) if n not in variables]
