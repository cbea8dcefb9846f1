"""Judges the network from what the nodes report."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ..agent.facts import LOOPBACK, UNKNOWN, Facts
from .results import FAILURE, WARNING, Check, Problem, Problems, majority, make_check, odd_ones

_FIX_LINK = "check the node's link, routes and firewall"
_FIX_NAMES = "correct /etc/hosts or DNS; disthelpers uses addresses, but other launchers may not"


def network_checks(facts: Mapping[str, Facts]) -> list[Check]:
    """Return the checks of the network. ``facts`` are in the order of the nodes, the head first."""
    usable = {node: report for node, report in facts.items() if not report.interface_problem}
    interfaces = ", ".join(sorted({report.interface for report in usable.values()})) or "none"
    calls = sum(len(report.calls) for report in usable.values())
    made = f"{calls}, to the head and to neighbours" if calls else "not tried"
    mtus = {node: f"MTU {report.mtu}" for node, report in usable.items() if report.mtu}
    remedy = "set the same MTU on every node, with `ip link set`"
    return [
        make_check("interface", interfaces, _interfaces(facts)),
        make_check("names", "resolve, and not to loopback", _names(facts)),
        make_check("connections", made, _connections(usable)),
        make_check(
            "mtu", majority(mtus.values()) or "not compared", odd_ones(mtus, FAILURE, remedy)
        ),
    ]


def _interfaces(facts: Mapping[str, Facts]) -> Problems:
    remedy = "bring the link up, or choose another with DISTHELPERS_INTERFACE"
    down_on = Counter(name for report in facts.values() for name in report.down_interfaces)
    for node, report in facts.items():
        # An interface that is down on most nodes is simply not in use.
        down = [name for name in report.down_interfaces if 2 * down_on[name] <= len(facts)]
        if report.interface_problem:
            yield node, Problem(FAILURE, report.interface_problem, remedy)
        elif down:
            yield node, Problem(WARNING, f"{', '.join(down)} is down", remedy)


def _names(facts: Mapping[str, Facts]) -> Problems:
    def is_unknown_to_itself(node: str) -> bool:
        return node in facts and facts[node].bad_names.get(node) == UNKNOWN

    for node, report in facts.items():
        for name, fault in report.bad_names.items():
            if name == node:
                how = "resolves to loopback" if fault == LOOPBACK else "does not resolve"
                yield node, Problem(WARNING, f"its own name {how}", _FIX_NAMES)
            elif fault == LOOPBACK:
                yield node, Problem(FAILURE, f"it resolves {name} to loopback", _FIX_NAMES)
            elif not is_unknown_to_itself(name):
                yield node, Problem(WARNING, f"it cannot resolve {name}", _FIX_NAMES)


def _connections(facts: Mapping[str, Facts]) -> Problems:
    failed = {
        (caller, called): error
        for caller, report in facts.items()
        for called, error in report.calls.items()
        if error and called in facts
    }
    has_success = any("" in report.calls.values() for report in facts.values())
    if failed and (not has_success or len(facts) == 2):
        text = f"they cannot connect to each other ({next(iter(failed.values()))})"
        remedy = "open the firewall between the nodes, or set DISTHELPERS_INTERFACE"
        yield from (
            (node, Problem(FAILURE, text, remedy, implicates_nodes=False)) for node in facts
        )
        return
    for node, pairs in _culprits(facts, failed):
        is_caller = any(caller == node for caller, _ in pairs)
        parts = ["it cannot connect to others"] if is_caller else []
        if any(called == node for _, called in pairs):
            parts.append(f"others cannot connect to its {facts[node].address}")
        text = f"{', and '.join(parts)} ({failed[pairs[0]]})"
        if facts[node].has_users_address and not is_caller:
            yield (
                node,
                Problem(FAILURE, text, "unset or correct MASTER_ADDR", implicates_nodes=False),
            )
        else:
            yield node, Problem(FAILURE, text, _FIX_LINK)


def _culprits(
    facts: Mapping[str, Facts], failed_calls: Iterable[tuple[str, str]]
) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Yield the nodes to blame, each with the failed calls that it explains.

    The first is the node with the largest share of failures among the calls from it or those to
    it. The next is found in the same way, without the first one's calls.
    """
    failed: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for pair in failed_calls:
        for node in pair:
            failed[node].add(pair)
    head = next(iter(facts), None)
    calls_to = Counter(node for report in facts.values() for node in report.calls if node in failed)

    def entry(node: str) -> tuple[float, float, bool, str]:
        """Return the node's place in the queue, where the likeliest culprit is the smallest."""
        failed_from = sum(caller == node for caller, _ in failed[node])
        failed_to = len(failed[node]) - failed_from
        calls_from = sum(called in facts for called in facts[node].calls)
        shares = failed_from / (calls_from or 1), failed_to / (calls_to[node] or 1)
        return -max(shares), -min(shares), node == head, node

    queue = sorted(map(entry, failed))
    while queue:
        queued = heapq.heappop(queue)
        node = queued[-1]
        if failed[node] and queued != entry(node):  # An earlier culprit has explained some calls.
            heapq.heappush(queue, entry(node))
        elif pairs := sorted(failed[node]):
            yield node, pairs
            for pair in pairs:
                for end in pair:
                    failed[end].discard(pair)
