"""A clock, and processes that act on it. Nothing here is real, and nothing depends on chance."""

import heapq
import itertools
import math

from disthelpers.system.timing import Time


class Violation(AssertionError):
    """An invariant does not hold."""


class World:
    def __init__(self, tells_story=False):
        self.now = 0.0
        self.story = [] if tells_story else None
        self._queue, self._order = [], itertools.count()

    def after(self, seconds, function, *arguments):
        if seconds < math.inf:
            entry = self.now + max(0, seconds), next(self._order), function, arguments
            heapq.heappush(self._queue, entry)

    def note(self, who, what):
        if self.story is not None:
            self.story.append(f"{self.now:9.3f}  {who:<12} {what}")

    def run(self, until, check):
        """Go on until that time, or until nothing is left to happen."""
        for steps in itertools.count():
            if not self._queue or self._queue[0][0] > until:
                return
            if steps > 200_000:
                raise Violation("4: something spins")
            self.now, _, function, arguments = heapq.heappop(self._queue)
            function(*arguments)
            if not self._queue or self._queue[0][0] > self.now:
                check()


class Process:
    """It can be stopped, and then does all that has come due when it is continued."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.is_alive, self.stops = True, 0
        self._held_up = []
        self._skipped = self._stopped_at = 0.0
        self._alarm_at = math.inf

    @property
    def time(self):
        return Time(self.world.now - self._skipped, self.world.now)

    def after(self, seconds, function, *arguments):
        self.world.after(seconds, self.do, function, *arguments)

    def do(self, function, *arguments):
        if self.stops:
            self._held_up.append((function, arguments))
        elif self.is_alive:
            function(*arguments)

    def stop(self):
        self.stops += 1
        if self.stops == 1:
            self._stopped_at = self.world.now

    def resume(self):
        self.stops = max(0, self.stops - 1)
        if not self.stops:
            self._skipped += self.world.now - self._stopped_at
            self._stopped_at, held_up, self._held_up = self.world.now, self._held_up, []
            self.do(self.wake)
            for function, arguments in held_up:
                self.do(function, *arguments)

    def wake(self):
        """What it does first when it is continued."""

    def set_alarm(self, seconds):
        """Have `tick` called in so many seconds, unless that will happen sooner anyway."""
        at = self.world.now + max(seconds, 0) + 1e-6
        if at < self._alarm_at:
            self._alarm_at = at
            self.after(at - self.world.now, self._ring, at)

    def _ring(self, at):
        if at == self._alarm_at:
            self._alarm_at = math.inf
            # All that is due at this moment comes first, as after a real poll.
            self.after(0, self.tick)
