"""The backend interface on the native kernels.

Each method lays its arguments out as its kernel's struct in csrc/ has them. Outside a capture the
call runs at once; inside one it joins a list that a single native call replays. A host call ends
one such list and starts the next.
"""

import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.backends.cpu import _kernels
from engine.backends.cpu.memory import HugePageArena
from engine.backends.cpu.native import choose_instruction_set
from engine.backends.cpu.ops import Argument, CpuOps, Stack
from engine.backends.interface import Backend, BackendOptions, Batch, KVSpec, LayerCache, Sampling

_STRIPE = 64
_STORAGES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass
class _Recording:
    team: object
    # What comes before `program`: each host call, behind the kernel calls that precede it.
    stages: list[tuple[bytes, Callable[[], None]]] = field(default_factory=list)
    program: bytes = b""
    # Programs hold bare addresses, so their tensors must be kept alive.
    arguments: list[tuple[Argument, ...]] = field(default_factory=list)

    def __call__(self, live_rows: int = sys.maxsize) -> None:
        for program, host_call in self.stages:
            _kernels.run(self.team, program, live_rows)
            host_call()
        _kernels.run(self.team, self.program, live_rows)


def _cache_arguments(cache: LayerCache) -> tuple[Argument, ...]:
    return cache.keys, cache.values, cache.spec.heads, cache.spec.head_size, cache.block_size


class CpuBackend(CpuOps, Backend):
    def __init__(self, options: BackendOptions) -> None:
        super().__init__(options)
        self.activation_dtype = torch.float32
        self.can_capture = self.can_capture_host_calls = True
        instruction_set = choose_instruction_set()
        self._step_team = _kernels.make_team(instruction_set, options.threads)
        self._copy_team = _kernels.make_team(instruction_set, 1)
        self._kernel_numbers = {name: n for n, name in enumerate(_kernels.kernel_names())}
        self._storage = _STORAGES.index(options.dtype)
        self._pack = 2 if options.dtype == torch.bfloat16 else 1
        self._memory = HugePageArena()
        self._recording: _Recording | None = None

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        self._recording = recording = _Recording(self._step_team)
        try:
            step()
        finally:
            self._recording = None
        return recording

    def replay(self, graph: Callable[[], None], live_rows: int) -> None:
        assert isinstance(graph, _Recording)
        graph(live_rows)

    def replay_drafts(self, graph: Callable[[], None], live_tokens: int) -> None:
        self.replay(graph, live_tokens)  # Its kernels' rows are tokens.

    def host_call(self, call: Callable[[], None]) -> None:
        if self._recording is None:
            call()
        else:
            self._recording.stages.append((self._recording.program, call))
            self._recording.program = b""

    def prepare_weight(self, weight: Tensor) -> Any:
        panels = self._panels(weight)
        return self._memory.zeros(tuple(panels.shape), panels.dtype).copy_(panels)

    def prepare_stack(self, count: int, read: Callable[[int], Tensor]) -> Any:
        first = read(0)
        outputs, depth = first.shape
        first = self._panels(first)
        packed = self._memory.zeros((count, *first.shape), first.dtype)
        packed[0] = first
        del first
        for index in range(1, count):
            packed[index] = self._panels(read(index))
        return Stack(packed, count, outputs, depth)

    def allocate_cache(self, spec: KVSpec, blocks: int, block_size: int) -> LayerCache:
        shape = (blocks, spec.heads * spec.head_size * block_size)
        keys, values = (self._memory.zeros(shape, self.options.dtype) for _ in range(2))
        return LayerCache(spec, block_size, keys, values)

    def read_cache(self, out: Tensor, cache: LayerCache, slots: Tensor) -> None:
        self._copy(cache, out, slots, into_cache=False)

    def write_cache(self, cache: LayerCache, slots: Tensor, data: Tensor) -> None:
        self._copy(cache, data, slots, into_cache=True)

    def feed_tokens(self, token_ids: Tensor, feed_rows: Tensor, sampled: Tensor) -> None:
        self._call("feed_tokens", token_ids, feed_rows, sampled, len(token_ids))

    def embed(self, out: Tensor, weight: Any, token_ids: Tensor) -> None:
        self._call("embed", out, token_ids, weight, *out.shape)

    def add_norm(
        self, out: Tensor, residual: Tensor, delta: Tensor | None, gain: Tensor, epsilon: float
    ) -> None:
        self._call("add_norm", out, residual, delta, gain, *out.shape, float(epsilon))

    def linear(self, out: Tensor, x: Tensor, weight: Any, bias: Tensor | None) -> None:
        self._call("linear", out, x, weight, bias, *out.shape, x.shape[1], out.shape[1])

    def rotary_write(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        head_gains: tuple[Tensor, Tensor] | None,
        epsilon: float,
        cache: LayerCache,
        batch: Batch,
    ) -> None:
        tokens, width = qkv.shape
        query_heads = width // cache.spec.head_size - 2 * cache.spec.heads
        tensors = (qkv, cos_sin, batch.positions, batch.slots, *(head_gains or (None, None)))
        scalars = (tokens, query_heads, float(epsilon))
        self._call("rotary_write", *_cache_arguments(cache), *tensors, *scalars)

    def attention(
        self, out: Tensor, qkv: Tensor, cache: LayerCache, batch: Batch, scale: float
    ) -> None:
        tensors = (out, qkv, batch.query_starts, batch.lengths, batch.block_tables)
        scalars = (*batch.block_tables.shape, out.shape[1] // cache.spec.head_size, float(scale))
        self._call("attention", *_cache_arguments(cache), *tensors, *scalars)

    def gated_activation(self, out: Tensor, gate_up: Tensor) -> None:
        self._call("gated_activation", out, gate_up, *out.shape)

    def select_rows(self, out: Tensor, x: Tensor, indices: Tensor) -> None:
        self._call("select_rows", out, x, indices, *out.shape)

    def sample(self, out: Tensor, logits: Tensor, sampling: Sampling) -> None:
        rules = (sampling.temperatures, sampling.top_ks, sampling.top_ps, sampling.noise_keys)
        self._call("sample", out, logits, *rules, *logits.shape)

    def _panels(self, weight: Tensor) -> Tensor:
        """A view whose contiguous copy is the packed form: see csrc/linear.h."""
        padding = (0, -weight.shape[1] % self._pack, 0, -weight.shape[0] % _STRIPE)
        weight = functional.pad(weight, padding) if any(padding) else weight.contiguous()
        if self._pack == 2:
            weight = weight.view(torch.int32)
        return weight.view(-1, _kernels.panel_columns(self._step_team), weight.shape[1]).mT

    def _copy(self, cache: LayerCache, flat: Tensor, slots: Tensor, into_cache: bool) -> None:
        arguments = (*_cache_arguments(cache), flat, slots, len(slots), int(into_cache))
        _kernels.run(self._copy_team, self._encode("copy_cache", arguments))

    def _call(self, kernel: str, *arguments: Argument) -> None:
        call = self._encode(kernel, arguments)
        if self._recording is None:
            _kernels.run(self._step_team, call)
        else:
            self._recording.program += call
            self._recording.arguments.append(arguments)

    def _encode(self, kernel: str, arguments: tuple[Argument, ...]) -> bytes:
        layout = "".join("d" if isinstance(argument, float) else "q" for argument in arguments)
        words = [a.data_ptr() if isinstance(a, Tensor) else a or 0 for a in arguments]
        unused_bytes = 8 * (_kernels.CALL_WORDS - len(words))
        number = self._kernel_numbers[kernel]
        return struct.pack(f"=qq{layout}{unused_bytes}x", number, self._storage, *words)
