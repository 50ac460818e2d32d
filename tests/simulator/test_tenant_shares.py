"""Two tenants keep a simulated cluster busy, through the death of a worker."""

import logging
from collections import Counter

import pytest

from router.config import TenantConfig
from tests.simulator.clients import Client
from tests.simulator.network import Network
from tests.simulator.shape import Shape
from tests.simulator.supervisor import Supervisor
from tests.simulator.world import World

WEIGHTS = {"heavy": 3, "light": 1}
TOKENS = 3000


def ratio_of_tokens(seed):
    world = World(seed, None)
    shape = Shape(world.chance)
    shape.tenants = {name: TenantConfig(weight=weight) for name, weight in WEIGHTS.items()}
    shape.max_queued, shape.wait_s, shape.slack_tokens = 1000, 120, 64
    shape.adapters = [None]  # Weights divide rows and blocks, but not LoRA slots.
    supervisor = Supervisor(world, Network(world, shape.latency_s), shape)
    rows = shape.engines["decode"].capacity.max_num_seqs * shape.replicas["decode"]
    backlog, live, tokens = 4 + rows * shape.groups_in["decode"], {}, Counter()
    has_killed = False
    while tokens.total() < TOKENS:
        assert world.now < 600, f"only {tokens} have been served"
        for name, (prompt_tokens, max_tokens) in {"heavy": (3, 8), "light": (10, 3)}.items():
            for _ in range(backlog - sum(client.tenant == name for client in live)):
                prompt = [world.chance.randrange(1, 99) for _ in range(prompt_tokens)]
                client = Client(world, shape, supervisor, prompt, max_tokens).send_as(name)
                live[client] = prompt_tokens
                client.submit()
        world.run(shape.step_s)
        for client in [client for client in live if client.outcome]:
            assert client.outcome in ("answered", "500, lost two workers")
            tokens[client.tenant] += live.pop(client) + client.received
        if not has_killed and tokens.total() > TOKENS / 2:
            has_killed = True
            supervisor.crash(supervisor.serving("decode")[0])
    return tokens["heavy"] / tokens["light"]


@pytest.mark.parametrize("seed", range(4))
def test_busy_tenants_get_tokens_by_weight_whatever_the_shape_of_their_requests(seed, caplog):
    caplog.set_level(logging.CRITICAL)
    assert ratio_of_tokens(seed) == pytest.approx(3, rel=0.1)
