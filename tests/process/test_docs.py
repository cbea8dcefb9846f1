"""Runs the manual's examples. Job scripts run in the cluster tests, set-up in the install tests."""

import doctest
import re

import pytest
from harness import ROOT, doc_examples, in_shell


def blocks(wanted):
    return [pytest.param(code, id=name) for name, kind, code in doc_examples() if kind == wanted]


def test_every_block_is_of_a_kind_that_some_test_runs():
    for name, kind, code in doc_examples():
        assert kind in ("console", "pycon", "python", "sh", "text") or code[:2] == "#!", name


@pytest.mark.parametrize("code", blocks("console"))
def test_shell_transcripts(code):
    lines = code.splitlines(keepends=True)
    script = "".join(line[2:] for line in lines if line.startswith("$ "))
    expected = "".join(line for line in lines if not line.startswith("$ "))
    output = in_shell("bash", f"set +e; exec 2>&1\n{script}", status=None).stdout
    assert doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS), output


@pytest.mark.parametrize("code", blocks("pycon"))
def test_python_transcripts(code):
    example = doctest.DocTestParser().get_doctest(code, {}, "example", None, 0)
    results = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert results.attempted
    assert not results.failed


def test_links_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w-]", "", it.lower().replace(" ", "-")) for it in headings]
            assert not anchor or anchor in anchors, f"{page.name}: {name}#{anchor}"
