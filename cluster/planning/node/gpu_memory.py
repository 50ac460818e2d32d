"""The memory plan for a worker on a GPU.

It is an estimate, so that a plan that cannot work is refused before any weights are fetched. Each
worker then sizes its block pool from what a profiling run has really taken.
"""

import bisect
import math
from collections.abc import Mapping

from cluster.config.schema import RoleConfig
from cluster.config.values import format_bytes
from cluster.planning.node.gpu_assignment import GpuAssignment
from cluster.planning.node.host_memory import token_counts_bytes, tower_fix
from cluster.planning.node.tower_memory import tower_memory
from cluster.planning.roles import RoleSpec
from decode.buckets import Buckets
from engine.config import KVCacheBudget
from engine.errors import ConfigError
from engine.lora.targets import lora_bytes
from engine.models.divided_experts import dispatch_bytes
from engine.models.spec import item_bytes
from engine.protocol.messages import Capacity
from engine.runner.kv_sizing import block_bytes, blocks_within, cache_bytes, state_bytes

_DEFAULT_UTILIZATION = 0.9
# These allow for what torch does not count: the CUDA context with its libraries' code, each graph,
# and NCCL's buffers.
_CONTEXT_BYTES = 1 << 30
_GRAPH_BYTES = 4 << 20
_NCCL_BYTES = 1 << 30
# Logits processors and logprobs work on copies of the logits, which the profiling run does not see.
_LOGIT_COPIES = 3
# This allows for attention's and cuBLAS's workspaces, and for the allocator's rounding.
_WORKSPACE_BYTES = 192 << 20
_FIXES = "raise gpu_memory_utilization or gpus, or lower max_num_batched_tokens or max_num_seqs"


class GpuMemory:
    """What a worker of one role needs of a GPU. The figures are its first rank's, the largest."""

    def __init__(self, spec: RoleSpec, section: RoleConfig) -> None:
        self._spec, self._section = spec, section
        self._engine = spec.engine_settings()
        self._model = self._engine.own_model
        self._is_size_given = section.kv_cache_memory_bytes is not None
        utilization = section.gpu_memory_utilization or _DEFAULT_UTILIZATION
        self._utilization = 1.0 if self._is_size_given else utilization
        self._tower = tower_memory(self._engine)
        self._reserved_bytes = self._count_reserved_bytes()
        # These take long to count for a large model, and depend on no length.
        self._weight_bytes = self._model.weight_bytes
        self._dispatch_bytes = dispatch_bytes(self._engine)
        self._lora_bytes = lora_bytes(self._model)

    def size_cache(
        self, engine_id: str, on: GpuAssignment
    ) -> tuple[Capacity, KVCacheBudget | None]:
        """Returns the estimated capacity and its budget, or the file's capacity and no budget."""
        model, given, role = self._model, self._spec.capacity, self._spec.role
        budget, blocks = self._budget(on), self.room_blocks(on)
        if not self._blocks(on, 0):
            of_states = state_bytes(self._engine)
            needed = self._held_bytes(0) + self._reserved_bytes + of_states
            states = f" and {format_bytes(of_states)} for states" if of_states else ""
            if self._lora_bytes:
                states += f" and {format_bytes(self._lora_bytes)} for max_loras adapters"
            if of_tower := self._tower.weight_bytes + self._tower.activation_bytes:
                states += f" and {format_bytes(of_tower)} for the vision tower"
            raise ConfigError(
                f"{role}.gpus: {engine_id} has"
                f" {format_bytes(int(budget.gpu_share * on.gpu.memory_bytes))} of its GPU"
                f" ({on.gpu}), but needs {format_bytes(needed)} before any KV cache,"
                f" {format_bytes(model.weight_bytes)} of it for weights{states}. Use fewer"
                f" replicas, {self._wider()} or a smaller model, {_FIXES}" + tower_fix([self._spec])
            )
        if not self._is_size_given:
            return Capacity(blocks, given.block_size, given.max_num_seqs), budget
        if given.blocks > blocks:
            most_bytes = block_bytes(self._engine, blocks)
            raise ConfigError(
                f"{role}.kv_cache_memory_bytes: {engine_id}'s share of its GPU ({on.gpu}) has room"
                f" for {most_bytes >> 20}MiB at most. Lower it, or remove it"
            )
        return given, None

    def longest_sequence(self, on: GpuAssignment) -> int:
        """Returns the largest max_model_len that fits, up to the file's. Its tables count too."""
        return bisect.bisect(
            range(1, self._spec.max_model_len + 1),
            False,
            key=lambda length: self._spec.capacity.blocks_for(length) > self._blocks(on, length),
        )

    def room_blocks(self, on: GpuAssignment) -> int:
        """Returns how many blocks fit beside all else, whatever size the file gives the cache."""
        return self._blocks(on, self._spec.max_model_len)

    def least_gpu_bytes(self) -> int:
        """Returns the smallest GPU that holds the longest sequence, or the file's size of cache."""
        needed = self.rank_bytes(self.least_blocks())
        return math.ceil(needed / self._utilization / (self._section.gpus or 1))

    def least_blocks(self) -> int:
        capacity, length = self._spec.capacity, self._spec.max_model_len
        return capacity.blocks if self._is_size_given else capacity.blocks_for(length) + 1

    def rank_bytes(self, blocks: int) -> int:
        """Returns all that the rank takes of its GPU, with a pool of so many blocks."""
        held_bytes = self._held_bytes(self._spec.max_model_len)
        return held_bytes + self._reserved_bytes + cache_bytes(self._engine, blocks)

    def _wider(self) -> str:
        if self._spec.divides_experts:
            return "a larger data_parallel_size or tensor_parallel_size"
        return "a larger tensor_parallel_size" + (
            ", enable_expert_parallel" if self._model.is_moe and self._spec.groups > 1 else ""
        )

    def _budget(self, on: GpuAssignment) -> KVCacheBudget:
        return KVCacheBudget(on.share * self._utilization, self._reserved_bytes)

    def _blocks(self, on: GpuAssignment, max_model_len: int) -> int:
        budget, held_bytes = self._budget(on), self._held_bytes(max_model_len)
        return blocks_within(budget, self._engine, on.gpu.memory_bytes, held_bytes)

    def _count_reserved_bytes(self) -> int:
        engine = self._engine
        graphs = len(Buckets(engine, engine.capture_sizes).all)
        reserved = _CONTEXT_BYTES + _GRAPH_BYTES * graphs + self._spec.frame_memory().device_bytes
        reserved += _LOGIT_COPIES * 4 * engine.max_samples * engine.model.vocab_size
        reserved += self._tower.activation_bytes  # The profiling run encodes no image.
        if engine.batch_invariant and self._spec.ranks > 2:
            # An ordered all-reduce holds a copy of a step's states, and its own piece in float32.
            states = engine.max_step_tokens * engine.model.hidden_size
            reserved += states * item_bytes(engine.model.dtype) + 4 * states // self._spec.ranks
        # An attention group has one communicator, and the ranks that divide the experts another.
        reserved += _NCCL_BYTES if self._spec.ranks > 1 else 0
        return reserved + (_NCCL_BYTES if self._spec.divides_experts else 0)

    def _held_bytes(self, max_model_len: int) -> int:
        engine, model, rows = self._engine, self._model, self._engine.max_samples
        activations = model.activation_bytes(engine.max_step_tokens, rows, item_bytes(model.dtype))
        sampling = 4 * rows * model.vocab_size + token_counts_bytes(engine)
        # There is a block table for each row of a step, and one for each request row.
        table_rows = rows + engine.capacity.max_num_seqs + 1
        block_tables = 4 * table_rows * engine.capacity.blocks_for(max_model_len)
        block_tables *= 2 if engine.cache_sizes.window else 1
        tables = model.rope_bytes(max_model_len) + block_tables
        if model.quantization:  # A product's input may be rounded into a workspace.
            activations += activations // 2
        # Dummy weights are put together on the GPU, which leaves holes between them.
        weights = self._weight_bytes + (0 if model.folder else self._weight_bytes // 16)
        weights += self._lora_bytes + self._tower.weight_bytes
        return weights + activations + sampling + tables + self._dispatch_bytes + _WORKSPACE_BYTES


def require_length(tokens: Mapping[str, int], specs: Mapping[str, RoleSpec]) -> None:
    """`tokens` says, by engine id, how many fit in the caches that workers size for themselves."""
    if short := [name for name in tokens if tokens[name] < specs[name].max_model_len]:
        name = min(short, key=tokens.__getitem__)
        fits, spec = tokens[name], specs[name]
        fix = f"Write `max_model_len: {fits}`, or" if fits > 2 else "Use a smaller model, or"
        raise ConfigError(
            f"max_model_len: {spec.max_model_len} tokens do not fit in the KV cache that {name}'s"
            f" GPU has room for. {fix} under `{spec.role}:` {_FIXES}" + tower_fix([spec])
        )
