"""Has each node measure the links to its two neighbours, and names a node that is slow on both."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from statistics import median

from ...system import timing
from ...system.clock import countdown
from ...system.record import Record
from ..agent.facts import Facts
from ..coordinator.driver import Driver
from ..protocol.messages import Measure, Measured
from .results import FAILURE, WARNING, Check, Problem, Problems, make_check

_SLOW, _TOO_SLOW = 0.6, 0.3  # Shares of the usual rate. A link at half its width has 0.5.
_REMEDY = "have the node's cables, ports and PCIe links checked"


class Ring(Record):
    """Nodes that should be equally fast, and what each has measured towards which neighbour."""

    nodes: Sequence[str]
    over_rdma: bool
    links: Mapping[tuple[str, str], Measured] = {}


def measure(
    driver: Driver,
    groups: Sequence[Sequence[str]],
    facts: Mapping[str, Facts],
    seconds_left: Callable[[], float],
) -> list[Ring]:
    """Measure around each group's ring, first in one direction and then in the other."""
    rings = [_ring(group, facts) for group in groups]
    rings = [ring for ring in rings if len(ring.nodes) > 1]
    links: dict[tuple[str, str], Measured] = {}
    for step, rounds_left in ((1, 2), (-1, 1)) if rings else ():
        seconds = min(timing.REMOTE, 0.9 * seconds_left() / rounds_left)
        deadline, targets, orders = time.monotonic() + 0.8 * seconds, {}, {}
        for ring in rings:
            for index, node in enumerate(ring.nodes):
                target = targets[node] = ring.nodes[(index + step) % len(ring.nodes)]
                address, ports = facts[target].own_address, facts[target].bandwidth_ports
                orders[node] = Measure(address, ports, ring.over_rdma, deadline)
        answers = driver.ask(orders, Measured, countdown(seconds), is_required=False)
        for node, answer in answers.items():
            earlier = links.get((node, targets[node]), answer)  # Two nodes have one neighbour each.
            links[node, targets[node]] = max(earlier, answer, key=lambda it: it.gigabits)
    return [
        ring.replace(links={ends: it for ends, it in links.items() if ends[0] in ring.nodes})
        for ring in rings
    ]


def _ring(group: Sequence[str], facts: Mapping[str, Facts]) -> Ring:
    """Return the nodes that others can reach. RDMA needs perftest and as many ports on each."""
    reached = {node for it in facts.values() for node, error in it.calls.items() if not error}
    nodes = [node for node in group if node in facts and node in reached]
    counts = {len(facts[node].bandwidth_ports) for node in nodes}
    return Ring(nodes, over_rdma=len(counts) == 1 and counts != {1})


def bandwidth_check(rings: Sequence[Ring]) -> Check:
    summaries = []
    for ring in rings:
        way = "on each RDMA port" if ring.over_rdma else "in one TCP stream"
        rate = median([link.gigabits for link in ring.links.values()] or [0])
        compared = "" if len(ring.nodes) > 2 else ", not compared"
        summaries.append(f"{rate:.3g} Gb/s {way}{compared}")
    problems = (problem for ring in rings for problem in slow_nodes(ring))
    return make_check("bandwidth", "; ".join(summaries) or "not measured", problems)


def slow_nodes(ring: Ring) -> Problems:
    """Yield the nodes whose links to both neighbours are slow in the same direction."""
    best: list[dict[str, Measured]] = [{}, {}]  # Of the links that each began, and that it served.
    for ends, link in ring.links.items():
        for node, of_role in zip(ends, best):
            of_role[node] = max(of_role.get(node, link), link, key=lambda it: it.gigabits)
    worst = {
        node: min((it[node] for it in best if node in it), key=lambda link: link.gigabits)
        for node in ring.nodes
        if any(node in it for it in best)
    }
    usual = median([link.gigabits for link in worst.values()] or [0])
    if not usual:
        error = next((link.error for link in worst.values() if link.error), "no result in time")
        remedy = "raise --timeout, or try the same test by hand"
        problem = Problem(WARNING, f"the test failed ({error})", remedy, implicates_nodes=False)
        yield from ((node, problem) for node in ring.nodes)
        return
    slow = {node for node, link in worst.items() if link.gigabits < _SLOW * usual}
    for index, node in enumerate(ring.nodes):
        neighbours = {ring.nodes[index - 1], ring.nodes[(index + 1) % len(ring.nodes)]}
        if node not in slow or len(neighbours) < 2 or neighbours <= slow:  # They may be the cause.
            continue
        link = worst[node]
        text = f"{link.gigabits:.3g} Gb/s, where the others have {usual:.3g}"
        details = ", ".join(filter(None, [link.adapter, link.error]))
        status = FAILURE if link.gigabits < _TOO_SLOW * usual else WARNING
        yield node, Problem(status, f"{text} ({details})" if details else text, _REMEDY)
