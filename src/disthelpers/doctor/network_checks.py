"""Judges the network from what the nodes report."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from .facts import LOOPBACK, UNKNOWN, Facts
from .findings import FAILURE, WARNING, Check, Problem, Problems, majority, odd_ones

_FIX_LINK = "check the node's link, routes and firewall"
_FIX_NAMES = "correct /etc/hosts or DNS; disthelpers uses addresses, but other launchers may not"


def network_checks(facts: Mapping[str, Facts]) -> list[Check]:
    """``facts`` are in the order of the nodes, so the head's come first."""
    usable = {node: it for node, it in facts.items() if not it.interface_problem}
    interfaces = ", ".join(sorted({it.interface for it in usable.values()})) or "none"
    calls = sum(len(it.calls) for it in usable.values())
    made = f"{calls}, to the head and to neighbours" if calls else "not tried"
    mtus = {node: f"MTU {it.mtu}" for node, it in usable.items() if it.mtu}
    remedy = "set the same MTU on every node, with `ip link set`"
    return [
        Check.of("interface", interfaces, _interfaces(facts)),
        Check.of("names", "resolve, and not to loopback", _names(facts)),
        Check.of("connections", made, _connections(usable)),
        Check.of("mtu", majority(mtus.values()) or "not compared", odd_ones(mtus, FAILURE, remedy)),
    ]


def _interfaces(facts: Mapping[str, Facts]) -> Problems:
    remedy = "bring the link up, or choose another with DISTHELPERS_INTERFACE"
    down_on = Counter(name for it in facts.values() for name in it.down_interfaces)
    for node, it in facts.items():
        if it.interface_problem:
            yield node, Problem(FAILURE, it.interface_problem, remedy)
        elif down := [name for name in it.down_interfaces if 2 * down_on[name] <= len(facts)]:
            yield node, Problem(WARNING, f"{', '.join(down)} is down", remedy)


def _names(facts: Mapping[str, Facts]) -> Problems:
    def is_unknown_to_itself(node: str) -> bool:
        return node in facts and facts[node].bad_names.get(node) == UNKNOWN

    for node, it in facts.items():
        for name, fault in it.bad_names.items():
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
        for caller, it in facts.items()
        for called, error in it.calls.items()
        if error and called in facts
    }
    has_success = any("" in it.calls.values() for it in facts.values())
    if failed and (not has_success or len(facts) == 2):
        text = f"they cannot connect to each other ({next(iter(failed.values()))})"
        remedy = "open the firewall between the nodes, or set DISTHELPERS_INTERFACE"
        yield from ((node, Problem(FAILURE, text, remedy, is_blamed=False)) for node in facts)
        return
    for node, pairs in _culprits(facts, failed):
        is_caller, is_called = (any(pair[end] == node for pair in pairs) for end in (0, 1))
        parts = ["it cannot connect to others"] * is_caller
        parts += [f"others cannot connect to its {facts[node].address}"] * is_called
        text = f"{', and '.join(parts)} ({failed[pairs[0]]})"
        if facts[node].has_users_address and not is_caller:
            yield node, Problem(FAILURE, text, "unset or correct MASTER_ADDR", is_blamed=False)
        else:
            yield node, Problem(FAILURE, text, _FIX_LINK)


def _culprits(
    facts: Mapping[str, Facts], failed_calls: Iterable[tuple[str, str]]
) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Blame the node with the largest share of failures among the calls from it or those to it.

    Then do so again without that node's calls.
    """
    failed: dict[str, set[tuple[str, str]]] = defaultdict(set)
    for pair in failed_calls:
        for node in pair:
            failed[node].add(pair)
    head = next(iter(facts), None)
    calls_to = Counter(node for it in facts.values() for node in it.calls if node in failed)

    def entry(node: str) -> tuple[float, float, bool, str]:
        made = sum(caller == node for caller, _ in failed[node])
        calls_from = sum(called in facts for called in facts[node].calls)
        shares = made / (calls_from or 1), (len(failed[node]) - made) / (calls_to[node] or 1)
        return -max(shares), -min(shares), node == head, node

    queue = sorted(map(entry, failed))
    while queue:
        node = (queued := heapq.heappop(queue))[-1]
        if failed[node] and queued != entry(node):
            heapq.heappush(queue, entry(node))
        elif pairs := sorted(failed[node]):
            yield node, pairs
            for pair in pairs:
                for end in pair:
                    failed[end].discard(pair)
