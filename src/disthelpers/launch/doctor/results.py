"""What `dist_doctor` returns, and how that is printed."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...errors import DistHelpersError
from ...job.schedulers import Advice
from ...system.literals import CheckStatus
from ...system.record import Record
from ..diagnosis.folding import group, sorted_hostlist, sorted_hosts

REPORT_VERSION = 1

_MARKS = {"ok": ("ok", 32), "warning": ("WARN", 33), "failure": ("FAIL", 31)}  # With ANSI colours.
_LISTED_FINDINGS = 10
ANSWER = "answer"  # The first check. The others know nothing of a node that fails it.


class Finding(Record):
    """One problem, with all the nodes that have it.

    Attributes:
        nodes: Those nodes.
        status: ``"failure"`` if the job cannot run on them, and otherwise ``"warning"``.
        text: What is wrong.
        remedy: What to do about it.
        implicates_nodes: False if the cause may as well lie elsewhere.
    """

    nodes: tuple[str, ...]
    status: CheckStatus
    text: str
    remedy: str
    implicates_nodes: bool = True


class Check(Record):
    """The result of one of the doctor's checks.

    Attributes:
        name: Such as ``"mtu"``.
        summary: What holds if there are no findings.
        findings: The problems, with the failures first.
    """

    name: str
    summary: str
    findings: tuple[Finding, ...]

    @property
    def status(self) -> CheckStatus:
        """The worst of the findings', or ``"ok"``."""
        return self.findings[0].status if self.findings else "ok"

    @property
    def failures(self) -> list[Finding]:
        """The findings that keep the job from running."""
        return [finding for finding in self.findings if finding.status == "failure"]


class DoctorResult(Record):
    """What `dist_doctor` has found. ``print(result)`` shows it as the command line does.

    Attributes:
        node_count: How many nodes were to be examined.
        checks: Each check's result.
        exclude: The bad nodes that are worth avoiding: not for a failure that all nodes share.
        advice: How to keep the next job off those nodes, or nothing.
    """

    node_count: int
    checks: tuple[Check, ...]
    exclude: tuple[str, ...] = ()
    advice: str = ""

    @property
    def ok(self) -> bool:
        """Whether the job can run. There may still be warnings."""
        return not any(check.failures for check in self.checks)

    @property
    def bad_nodes(self) -> tuple[str, ...]:
        """The nodes with a failure."""
        failures = (finding for check in self.checks for finding in check.failures)
        return tuple(sorted_hosts(node for finding in failures for node in finding.nodes))

    def check(self) -> DoctorResult:
        """Raise a `DistHelpersError` that lists the failures, if any. Return this result."""
        if not self.ok:
            failed = (check for check in self.checks if check.failures)
            lines = (line for check in failed for line in _lines(check, colour=False))
            raise DistHelpersError("\n".join(["the job cannot run:", *lines]))
        return self

    def as_json(self) -> str:
        """Return the text of ``dist_doctor --json``."""
        checks = [
            {"name": check.name, "status": check.status, "findings": _json_findings(check)}
            for check in self.checks
        ]
        content = {
            "version": REPORT_VERSION,
            "ok": self.ok,
            "bad_nodes": self.bad_nodes,
            "exclude": self.exclude,
            "checks": checks,
        }
        return json.dumps(content, indent=2)

    def as_text(self, *, colour: bool = False) -> str:
        """Return a line for each check or finding, and then the verdict."""
        lines = [line for check in self.checks for line in _lines(check, colour)]
        counts = Counter(check.status for check in self.checks)
        verdict = "the job can run" if self.ok else "the job cannot run on all of them"
        tally = f"{counts['failure']} failure(s) and {counts['warning']} warning(s)"
        lines.append(f"{tally} on {self.node_count} node(s): {verdict}")
        if self.advice:
            lines.append(self.advice)
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.as_text()


def doctor_result_from_json(fields: Mapping[str, Any]) -> DoctorResult:
    """Return the result that another node has written with ``json.dumps(result, default=vars)``."""
    checks = []
    for check in fields["checks"]:
        findings = (Finding(**{**it, "nodes": tuple(it["nodes"])}) for it in check["findings"])
        checks.append(Check(check["name"], check["summary"], tuple(findings)))
    return DoctorResult(**{**fields, "checks": tuple(checks), "exclude": tuple(fields["exclude"])})


def _json_findings(check: Check) -> list[dict[str, object]]:
    fields = ("nodes", "status", "text", "remedy")
    return [{name: getattr(finding, name) for name in fields} for finding in check.findings]


def _lines(check: Check, colour: bool) -> Iterator[str]:
    def line(status: CheckStatus, text: str) -> str:
        word, code = _MARKS[status]
        mark = f"\x1b[{code}m{word:<4}\x1b[0m" if colour else f"{word:<4}"
        printable = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        return f"{mark}  {check.name:<12} {printable}"

    if not check.findings:
        yield line("ok", check.summary)
    shown, rest = check.findings[:_LISTED_FINDINGS], check.findings[_LISTED_FINDINGS:]
    for finding, following in zip(shown, [*shown[1:], None]):
        yield line(finding.status, f"{sorted_hostlist(finding.nodes)}: {finding.text}")
        if following is None or following.remedy != finding.remedy:
            yield f"{'':<19}remedy: {finding.remedy}"
    if rest:
        others = sorted_hostlist(node for finding in rest for node in finding.nodes)
        yield line(rest[0].status, f"{others}: {len(rest)} more finding(s); see the JSON")


WARNING: CheckStatus = "warning"
FAILURE: CheckStatus = "failure"


class Problem(Record):
    status: CheckStatus
    text: str
    remedy: str
    implicates_nodes: bool = True


Problems = Iterator[tuple[str, Problem]]  # Each with its node.


def make_check(name: str, summary: str, problems: Iterable[tuple[str, Problem]]) -> Check:
    """Fold the equal problems of several nodes into one finding."""
    findings = [
        Finding(tuple(nodes), **vars(problem)) for problem, nodes in group(problems).items()
    ]
    findings.sort(key=lambda finding: finding.status != FAILURE)
    return Check(name, summary, tuple(findings))


def make_result(node_count: int, checks: Sequence[Check], advice: Advice) -> DoctorResult:
    """Decide which nodes to exclude. A check that fails on every node would fail on others too."""
    blamed: set[str] = set()
    examined = node_count
    for check in checks:
        failing = {node for finding in check.failures for node in finding.nodes}
        if len(failing) < examined:
            for finding in check.failures:
                blamed.update(finding.nodes if finding.implicates_nodes else ())
        if check.name == ANSWER:
            examined -= len(failing)
    hint = advice.exclude.format(hosts=sorted_hostlist(blamed)) if blamed else ""
    return DoctorResult(node_count, tuple(checks), tuple(sorted_hosts(blamed)), hint)


def majority(values: Iterable[str]) -> str | None:
    """Return the commonest value, unless another is as common."""
    counts = Counter(values).most_common(2)
    is_tie = len(counts) == 2 and counts[0][1] == counts[1][1]
    return counts[0][0] if counts and not is_tie else None


def odd_ones(values: Mapping[str, str], status: CheckStatus, remedy: str) -> Problems:
    """Yield the nodes that differ from the majority. Without one, nobody can be blamed."""
    usual = majority(values.values())
    for node, value in values.items():
        if usual is None:
            yield node, Problem(WARNING, f"{value}, unlike the others", remedy)
        elif value != usual:
            yield node, Problem(status, f"{value}, where the others have {usual}", remedy)
