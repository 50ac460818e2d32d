"""Stands in for the collectives of a replica's groups: no step ends before all have begun it."""

from collections import defaultdict

from tests.simulator.world import require


class Collectives:
    def __init__(self, names):
        self._groups = len(names)
        self._begun = dict.fromkeys(names, 0)
        self._waiting = defaultdict(list)

    def enter(self, name, output, go_on):
        """Each group's steps come in order. `go_on` is called once every group has that step."""
        step, self._begun[name] = self._begun[name], self._begun[name] + 1
        self._waiting[step].append((output, go_on))
        if len(self._waiting[step]) < self._groups:
            return
        outputs, calls = zip(*self._waiting.pop(step), strict=True)
        if self._groups > 1:
            sizes = {tuple(each.model_input.sizes) for each in outputs}
            require(len(sizes) == 1, "the groups of a replica disagree on a step")
            require({each.size for each in outputs} == {*sizes.pop()}, "a vote was not its step")
            require(not all(each.model_input.is_dummy for each in outputs), "idle groups step")
        for call in calls:
            call()
