"""The sizes that the check runs at: Qwen3-8B's on a card, and a toy's in a rehearsal."""

from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from engine.messages import Capacity
from engine.models.spec import ModelSpec, RopeSpec, Traits
from engine.settings import EngineSettings

BLOCK_SIZE = 16
QWEN3_8B = ModelSpec(
    family="qwen3",
    identity="dummy",
    folder=None,
    dtype="bfloat16",
    vocab_size=151_936,
    hidden_size=4096,
    intermediate_size=12_288,
    layers=36,
    heads=32,
    kv_heads=8,
    head_size=128,
    norm_epsilon=1e-6,
    max_positions=40_960,
    tied_embeddings=False,
    rope=RopeSpec(rope_theta=1e6),
    traits=Traits(qk_norm=True),
)


@dataclass(frozen=True)
class Shapes:
    model: ModelSpec
    buckets: tuple[int, ...]
    chunk_tokens: int  # Of a prefill step, and of each row's context in a timed step.
    timed_rows: tuple[int, ...]
    attention_rows: int
    attention_tokens: int
    copy_bytes: int
    repeats: int

    def engine(self, blocks: int, **overrides: Any) -> EngineSettings:
        settings = EngineSettings(
            model=self.model,
            backend="triton",
            capacity=Capacity(blocks, BLOCK_SIZE, max(self.buckets)),
            max_model_len=8 * self.chunk_tokens,
            max_num_batched_tokens=self.chunk_tokens,
            capture_sizes=self.buckets,
            async_scheduling=True,
        )
        return replace(settings, **overrides)


ON_A_CARD = Shapes(
    model=QWEN3_8B,
    buckets=(1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128),
    chunk_tokens=256,
    timed_rows=(1, 32, 128),
    attention_rows=64,
    attention_tokens=4096,
    copy_bytes=2 << 30,
    repeats=40,
)
REHEARSAL = Shapes(
    model=replace(
        QWEN3_8B,
        vocab_size=300,
        hidden_size=64,
        intermediate_size=96,
        layers=1,
        heads=2,
        kv_heads=1,
        head_size=32,
    ),
    buckets=(1, 3),
    chunk_tokens=4,
    timed_rows=(1,),
    attention_rows=2,
    attention_tokens=32,
    copy_bytes=1 << 20,
    repeats=1,
)
