"""One seed from start to end: faults under load, then healing, then proof that all is well."""

import logging

from tests.simulator import audit
from tests.simulator.clients import Client, draw_clients
from tests.simulator.faults import Faults
from tests.simulator.network import Network
from tests.simulator.shape import Shape
from tests.simulator.supervisor import Supervisor
from tests.simulator.world import Violation, World, require

_PATIENCE_S = 60  # Half of the longest wait for a decode worker, so no such error hides a hang.
_LOOK_S = 0.25
_CROWD, _MOST_OVERTAKERS = 4, 200


class SeedFailed(Exception):
    pass


def run_seed(seed, trace=None):
    """Returns the run's totals. `trace` is given a line for each event."""
    world = World(seed, trace)
    was_disabled = logging.root.manager.disable
    logging.disable(logging.NOTSET if trace else logging.CRITICAL)
    try:
        _run(world)
    except Exception as error:
        raise SeedFailed(
            f"seed {seed}, at {world.now:.4f} s: {type(error).__name__}: {error}\n"
            f"Replay it with: python -m tests.simulator --seed {seed} --trace"
        ) from error
    finally:
        logging.disable(was_disabled)
    world.totals["run", "virtual seconds"] = round(world.now)
    return world.totals


def _run(world):
    shape = Shape(world.chance)
    world.note(vars(shape))
    supervisor = Supervisor(world, Network(world, shape.latency_s), shape)
    clients = draw_clients(world, shape, supervisor)
    busy_s = 0.3 + 40 * shape.step_s
    spread_s = world.chance.choice([0.2, 1]) * busy_s
    for client in clients:
        world.after(world.chance.uniform(0, spread_s), client.submit)
    Faults(world, supervisor).plan(1.5 * busy_s)
    world.run(1.5 * busy_s)

    world.note("HEALING")
    world.end_spells()
    _settle(world, supervisor, clients)
    for client in clients:
        require(not client.curse or client.outcome != "answered", f"{client.name} cannot end well")
    supervisor.keep_workers()  # The proofs name their workers.
    _prove_links(world, shape, supervisor)
    if world.is_crowded:
        _prove_no_starvation(world, shape, supervisor)


def _settle(world, supervisor, clients):
    """Until every request has ended, and nothing is left of any."""
    deadline = world.now + _PATIENCE_S
    while True:
        supervisor.revive_failed()
        left = [f"{client.name} hangs" for client in clients if not client.outcome]
        if not left and not (left := [*_faults_in_force(world, supervisor)]):
            left = list(audit.leftovers(supervisor))
        if not left:
            return
        if world.now > deadline:
            raise Violation(f"no progress after healing: {'; '.join(left)}")
        world.run(_LOOK_S)


def _faults_in_force(world, supervisor):
    processes = filter(
        None, [supervisor.dispatcher, *supervisor.routers, *supervisor.workers.values()]
    )
    if any(process.frozen_until > world.now for process in processes):
        yield "a process is frozen"
    if any(not link.is_sound for link in supervisor.network.links):
        yield "a link is not sound"


def _prove_links(world, shape, supervisor):
    """A fresh request on each link, and one that the dispatcher places, must each be handed off."""
    pairs = [(p, d) for p in supervisor.serving("prefill") for d in supervisor.serving("decode")]
    decodes = [supervisor.workers[name].counters for name in supervisor.serving("decode")]
    prefilled = [counters.prefill_tokens for counters in decodes]
    clients = [
        Client(world, shape, supervisor, [1000 + index] * 3, 2, only=only)
        for index, only in enumerate([(), *pairs])
    ]
    for client in clients:
        client.submit()
    _settle(world, supervisor, clients)
    for client in clients:
        require(client.outcome == "answered", f"after healing, {client.name}: {client.outcome}")
    if pairs:
        is_handed_off = prefilled == [counters.prefill_tokens for counters in decodes]
        require(is_handed_off, "after healing, a decode worker still prefills")


def _prove_no_starvation(world, shape, supervisor):
    """A prompt that fills a pool, and a bulk request, must end while small requests keep coming."""
    crowd = []

    def keep_crowd_up():
        for _ in range(_CROWD - sum(not client.outcome for client in crowd)):
            max_tokens = world.chance.randint(4, 12)
            crowd.append(Client(world, shape, supervisor, [2000 + len(crowd)], max_tokens))
            crowd[-1].submit()
        world.run(shape.step_s / 4)

    keep_crowd_up()
    longest = min(shape.pool_tokens("decode") - 2, shape.pool_tokens("prefill"))
    large = [Client(world, shape, supervisor, [3000] * longest, 2)]
    large.append(first := Client(world, shape, supervisor, [3001], 3))
    large += [Client(world, shape, supervisor, [3001], 3, first=first) for _ in range(9)]
    for client in large:
        client.submit()
    deadline = world.now + 10 * _PATIENCE_S
    while left := [client.name for client in large if not client.outcome]:
        require(len(crowd) < _MOST_OVERTAKERS and world.now < deadline, f"{left[0]} starves")
        keep_crowd_up()
    _settle(world, supervisor, crowd)
    for client in crowd + large:
        require(client.outcome == "answered", f"in a crowd, {client.name}: {client.outcome}")
