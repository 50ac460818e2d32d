"""What goes wrong. A seed draws a few kinds only, so that each can strike again and again."""

import functools

SPELLS = (
    "delay",
    "damage",
    "reset",
    "corruption",
    "failed read",
    "late read",
    "slow step",
    "slow copy",
    "damaged order",
    "damaged handoff",
)


class Faults:
    def __init__(self, world, supervisor):
        self._world, self._chance, self._supervisor = world, world.chance, supervisor
        self.kinds = {
            "crash": self._crash,
            "crash for good": functools.partial(self._crash, gives_up=True),
            "freeze": self._freeze,
            "drain": self._drain,
            "scale up": self._scale_up,
            "scale down": self._scale_down,
            "apply": self._apply,
            "router crash": self._crash_router,
            "router freeze": self._freeze_router,
            "dispatcher crash": self._crash_dispatcher,
            "dispatcher freeze": self._freeze_dispatcher,
            "supervisor crash": self._crash_supervisor,
            "broken connection": self._break,
            "cut link": self._cut,
            "hang-up": self._hang_up,
            "stalled client": self._stall,
        } | {f"spell of {name}": functools.partial(self._spell, name) for name in SPELLS}

    def plan(self, duration_s):
        weighted = [*self.kinds, "crash", "crash", "apply", "apply", "hang-up", "stalled client"]
        kinds = self._chance.sample(weighted, self._chance.choice([1, 2, 4, 8]))
        for _ in range(self._chance.choice([0, 3, 6, 10, 16])):
            self._world.after(
                self._chance.uniform(0, duration_s), self._inject, self._chance.choice(kinds)
            )

    def _inject(self, kind):
        """Each kind returns what it struck, or nothing if it found no victim."""
        self._world.note("FAULT", kind)
        if victim := self.kinds[kind]():
            self._world.note("FAULT", kind, "struck", victim)
            self._world.totals["faults", kind] += 1

    def _any(self, candidates):
        return self._chance.choice(candidates) if candidates else None

    def _a_while(self):
        """Mostly around the handoff's deadline, and sometimes around the dispatcher's."""
        return self._chance.uniform(*self._chance.choice([(0, 0.5), (0, 1.5), (1, 3), (7, 11)]))

    def _crash(self, gives_up=False):
        if name := self._any(self._supervisor.serving()):
            self._supervisor.crash(name, gives_up, loses_unsent=self._chance.random() < 0.5)
        return name

    def _freeze(self):
        if name := self._any(self._supervisor.serving()):
            self._hold_up(self._supervisor.workers[name])
        return name

    def _freeze_router(self):
        return (router := self._any(self._supervisor.routers)) and self._hold_up(router)

    def _freeze_dispatcher(self):
        return self._supervisor.dispatcher and self._hold_up(self._supervisor.dispatcher)

    def _hold_up(self, process):
        duration_s = self._a_while()
        process.frozen_until = max(process.frozen_until, self._world.now + duration_s)
        if self._chance.random() < 0.5:  # Not only its loop: its heartbeats stop too.
            for link in self._supervisor.network.links:
                if process in (link.owner, link.listener):
                    link.cut(duration_s)
        return f"for {duration_s:.2f} s"

    def _drain(self):
        if name := self._any(self._supervisor.serving()):
            self._supervisor.drain(name, returns=True)
        return name

    def _apply(self):
        return self._supervisor.apply()

    def _scale_up(self):
        if len(self._supervisor.entries) < 6 and not self._supervisor.rollout:
            self._supervisor.add(role := self._chance.choice(["prefill", "decode"]))
            return role
        return None

    def _scale_down(self):
        if (supervisor := self._supervisor).rollout:
            return None
        if name := self._any(
            supervisor.serving("prefill") + supervisor.serving("decode")[supervisor.decode_groups :]
        ):
            supervisor.drain(name, returns=False)
        return name

    def _crash_router(self):
        if router := self._any(self._supervisor.routers):
            self._supervisor.crash_router(router)
        return router and router.name

    def _crash_dispatcher(self):
        if dispatcher := self._supervisor.dispatcher:
            self._supervisor.crash_dispatcher()
        return dispatcher and dispatcher.name

    def _crash_supervisor(self):
        self._supervisor.die(gap_s := self._a_while())
        return f"for {gap_s:.2f} s"

    def _break(self):
        if link := self._any(self._supervisor.network.links):
            link.reset()
        return link

    def _cut(self):
        if link := self._any(self._supervisor.network.links):
            link.cut(self._a_while())
        return link

    def _a_client(self):
        return self._any([c for each in self._supervisor.routers for c in each.clients.values()])

    def _hang_up(self):
        if client := self._a_client():
            client.hang_up()
        return client and client.name

    def _stall(self):
        if client := self._a_client():
            client.stall(self._world.about(0.5))
        return client and client.name

    def _spell(self, mishap):
        rate = self._chance.choice([0.02, 0.1] if mishap in ("damage", "reset") else [0.1, 0.4])
        self._world.begin_spell(mishap, rate, self._world.about(0.5))
        return f"at a rate of {rate}"
