"""The agent's machine on what the simulated world does not have."""

from disthelpers.launch.lifecycle.agent import AgentLifecycle, Event, HoldRanks
from disthelpers.launch.protocol.messages import GaveUp, Heartbeat, Paused
from disthelpers.system.timing import Time


def test_ctrl_z_lasts_until_a_later_heartbeat_is_answered():
    machine = AgentLifecycle(6, Time(0, 0))
    machine.on(Paused(), Time(2, 2))
    machine.on(Heartbeat(0, 0, 0, echo=1), Time(3, 3))  # Another node's call relays it late.
    assert machine.on(Event.TICK, Time(100, 100)) == []
    assert machine.on(Heartbeat(0, 0, 0, echo=100), Time(101, 101)) == []
    assert machine.on(Event.TICK, Time(108, 108)) == [HoldRanks(True), GaveUp()]
