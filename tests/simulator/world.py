"""What every part of one run shares: virtual time, the one source of chance, and the tallies."""

import heapq
import itertools
import random
from collections import Counter


class Violation(Exception):
    """The cluster broke a promise."""


def require(holds, message):
    if not holds:
        raise Violation(message)


class World:
    def __init__(self, seed, trace=None):
        self.chance = random.Random(seed)
        self.is_elaborate = seed % 2 == 0  # Its requests have several choices, and grammars.
        self.is_crowded = seed % 15 == 0  # At its end, small requests try to starve large ones.
        self.now = 0.0
        self.trace = trace
        self.totals = Counter()
        self._events = []
        self._serials = itertools.count()
        self._spells = {}

    def at(self, time, call, *arguments):
        heapq.heappush(self._events, (max(time, self.now), next(self._serials), call, arguments))

    def after(self, delay_s, call, *arguments):
        self.at(self.now + delay_s, call, *arguments)

    def about(self, mean_s):
        return 2 * mean_s * self.chance.random()

    def run(self, duration_s):
        end, events = self.now + duration_s, self._events
        while events and events[0][0] <= end:
            self.now, _, call, arguments = heapq.heappop(events)
            call(*arguments)
        self.now = end

    def name(self, kind):
        return f"{kind}-{next(self._serials)}"

    def note(self, *words):
        if self.trace:
            self.trace(f"{self.now:9.4f} {' '.join(map(str, words))}")

    def begin_spell(self, mishap, rate, duration_s):
        """For a while, `mishap` befalls this share of whatever it can."""
        self._spells[mishap] = rate, self.now + duration_s

    def befalls(self, mishap):
        rate, end = self._spells.get(mishap, (0, 0))
        if self.now >= end or self.chance.random() >= rate:
            return False
        self.totals["mishaps", mishap] += 1
        self.note("MISHAP", mishap)
        return True

    def end_spells(self):
        self._spells.clear()
