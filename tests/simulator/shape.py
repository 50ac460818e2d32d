"""The cluster that a seed describes. Pools are small, so that they fill."""

import random

from msgspec.structs import replace

from engine.config import (
    EngineSettings,
    Replica,
    Slo,
    TransferSettings,
    TransportSettings,
    WorkerSettings,
)
from engine.models.spec import LoraSpec
from engine.protocol.address import Address
from engine.protocol.messages import Adapter, Capacity
from gpucheck.shapes import MAMBA2, dense_model, toy
from router.config import RoleLimits, ScalingLimits, TenantConfig
from tests.simulator.images import Images
from tests.simulator.model import VOCABULARY


class Shape:
    def __init__(self, chance):
        pick = chance.choice
        self.replicas = {"prefill": pick([0, 1, 1, 1, 2, 2, 2, 3]), "decode": pick([1, 1, 2, 2])}
        self.layers = pick([1, 2, 2, 3])
        self.step_s = pick([0.004, 0.02, 0.05])
        self.copy_s = pick([0.0005, 0.005, 0.03])
        self.latency_s = pick([0.0002, 0.003, 0.02])
        self.max_queued = pick([6, 100, 100, 100])
        self.wait_s = pick([0, 1.5, 1.5, 120, 120, 120])
        self.max_backlog = pick([2, 5])
        self.budget_tokens = pick([1, 1000, 1 << 15])
        self.dispatcher_timeout_s = pick([None, 6, 30])
        self._timeout_s = pick([1, 1, 2, 4])
        self._transport = pick([TransportSettings(), TransportSettings("mooncake", 1, 2)])
        # Heads so many that a frame holds 4, 16 or 64 tokens.
        heads = pick([4096, 1024, 256])
        model = dense_model(self.layers, VOCABULARY, heads, heads, 32, "float32")
        # A draw of its own leaves a seed's requests and faults as they are.
        aside = random.Random(hash(chance.getstate()[1]) + 2).choice
        kinds = aside([["kv"], ["kv"], ["kv", "window"], ["kv", "state"], ["window", "state"]])
        self.groups, self.window = [aside(kinds) for _ in model.layers], aside([2, 3, 8, 17])
        layers = zip(model.layers, self.groups, strict=True)
        model = replace(model, layers=tuple(self._in_group(*each) for each in layers))
        pick_lora = random.Random(hash(chance.getstate()[1]) + 6).choice
        if slots := pick_lora([0] * 6 + [1, 2]):
            model = replace(model, lora=LoraSpec(slots, 1))
        adapters = [None, *(Adapter(name, name, 1, "") for name in ("123" if slots else ""))]
        self.adapters = [pick_lora(adapters) for _ in range(23)]  # Requests take these in turn.
        pick_images = random.Random(hash(chance.getstate()[1]) + 7).choice
        self.images = Images(pick_images) if pick_images([False] * 4 + [True]) else None
        model = replace(model, vision=self.images and self.images.vision)
        self.engines = {
            role: replace(_engine(chance, model), max_state_checkpoints=aside([1, 3, None, None]))
            for role in self.replicas
        }
        self.engines["decode"] = _speculating(self.engines["decode"], chance)
        if aside([False, False, True]):
            self._transport = TransportSettings("ipc")
        self._draw_elasticity(random.Random(hash(chance.getstate()[1]) + 1).choice)
        self._draw_tenants(random.Random(hash(chance.getstate()[1]) + 3).choice)
        self.routers = random.Random(hash(chance.getstate()[1]) + 5).choice([1, 1, 2, 3])
        self._draw_scaling(random.Random(hash(chance.getstate()[1]) + 4).choice)

    def _in_group(self, layer, group):
        windowed = replace(layer.mixer, window=self.window)
        mixers = {"kv": layer.mixer, "window": windowed, "state": toy(MAMBA2).layers[0].mixer}
        return replace(layer, mixer=mixers[group])

    def _draw_elasticity(self, pick):
        self.offloads = pick([False, True, True])
        ttft_s, itl_s = (pick([None, steps * self.step_s]) for steps in (20, 3))
        self.slo = Slo(ttft_s, itl_s)
        self.engines = {role: replace(each, slo=self.slo) for role, each in self.engines.items()}
        # A seed is busy for about forty steps, so the roles must follow quickly.
        limits = RoleLimits(self.replicas["prefill"], patience_s=pick([0.1, 0.4]))
        self.role_limits = pick([None, limits]) if limits.planned_prefill else None
        # A replica has so many attention groups, in lockstep. Such workers never change their role.
        self.groups_in = {role: pick([1] * 5 + [2, 2, 3]) for role in self.replicas}
        if max(self.groups_in.values()) > 1:
            self.role_limits = None

    def _draw_tenants(self, pick):
        self.tenants = {
            name: TenantConfig(
                weight=pick([0.5, 1, 1, 3]),
                max_concurrent_requests=pick([None, None, None, 3]),
                tokens_per_minute=pick([None, None, None, 60]),
            )
            for name in pick(["", "", "", "", "ab", "abc"])
        }
        self.slack_tokens = pick([16, 64, 256])
        self.priorities = pick([[0], [0], [0], [0, 0, -1, 1]])

    def _draw_scaling(self, pick):
        total = sum(self.replicas.values())
        limits = ScalingLimits(
            min_workers=pick([1, 1, min(total, 3)]),
            max_workers=total + pick([0, 1, 2]),
            start_s=0.3,
            most_for_speed=pick([None, None, total]),
            patience_s=pick([0.05, 0.2]),
        )
        self.scaling_limits = pick([None, None, None, limits])

    def draw_adapter(self):
        self.adapters.append(adapter := self.adapters.pop(0))
        return adapter

    def pool_tokens(self, role):
        return self.engines[role].capacity.tokens

    def settings(self, engine_id, role, replica=None):
        peers = max(1, self.replicas["decode" if role == "prefill" else "prefill"])
        transfer = TransferSettings(peers, self._timeout_s, self._transport)
        encodes = bool(self.images) and (role == "prefill" or not self.replicas["prefill"])
        return WorkerSettings(
            engine_id,
            role,
            Address(engine_id, 1),
            replace(self.engines[role], replica=replica or Replica(), encodes_images=encodes),
            transfer,
            dispatcher_timeout_s=self.dispatcher_timeout_s,
        )


def _engine(chance, model):
    pick = chance.choice
    block_size, tokens = pick([1, 2, 3, 4, 8, 16]), pick([24, 32, 48, 96])
    return EngineSettings(
        model,
        "cpu",
        Capacity(-(-tokens // block_size), block_size, pick([1, 2, 4, 8, 8])),
        max_model_len=4096,
        max_num_batched_tokens=pick([4, 9, 16, 64]),
        enable_prefix_caching=chance.random() < 0.8,
        poison_free_blocks=True,
        async_scheduling=chance.random() < 0.5,
    )


def _speculating(engine, chance):
    """It leaves `chance` as it is, so a seed's requests and faults do not depend on this."""
    pick = random.Random(hash(chance.getstate()[1])).choice
    return replace(
        engine,
        speculative_tokens=pick([0, 0, 1, 3, 3, 6]),
        capture_sizes=pick([(), (1, 2, 4, 8, 16)]),
        backend=pick(["cpu", "triton", "triton"]),  # Drafts are cheap on a GPU, so common.
    )
