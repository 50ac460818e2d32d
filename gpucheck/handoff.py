"""Compares the tokens after a handoff between two processes on one GPU with those without one."""

import random
import time
from typing import Any

from msgspec.structs import replace

from engine.config import KVCacheBudget
from gpucheck.shapes import Shapes
from gpucheck.workers import worker_pair

_ANSWER_TOKENS = 4
_BUDGET = KVCacheBudget(gpu_share=0.4, reserved_bytes=1 << 30)
_UNMAPPING_S = 1.5  # Within this time, decode lets go of a dead worker's slots.


def check_handoff(shapes: Shapes, gpu_bytes: int) -> dict[str, Any]:
    return _check(shapes, gpu_bytes, "ipc")


def check_zmq_handoff(shapes: Shapes, gpu_bytes: int) -> dict[str, Any]:
    return _check(shapes, gpu_bytes, "zmq")


def _check(shapes: Shapes, gpu_bytes: int, transport: str) -> dict[str, Any]:
    """Free blocks hold NaN, so a frame that is missing, early or late gives an error."""
    model, chunk = shapes.model, shapes.chunk_tokens
    if model.weight_bytes > gpu_bytes / 3:
        model = replace(model, layers=model.layers[:8])
    engine = shapes.engine(chunk, model=model, poison_free_blocks=True, kv_budget=_BUDGET)
    lengths = (1, chunk - 1, chunk, chunk + 1, 4 * chunk + 1)
    generator = random.Random(0)
    prompts = [tuple(generator.choices(range(model.vocab_size), k=size)) for size in lengths]
    with worker_pair(engine, transport) as pair:
        pool_tokens = pair.decode.report().capacity.tokens
        # One at a time and in equal chunks, so that both ways take the same sums.
        handed = [pair.generate("split", [prompt], _ANSWER_TOKENS)[0] for prompt in prompts]
        # Now frames are unpacked while graphs replay.
        crowd = prompts[-engine.capacity.max_num_seqs :]
        pair.generate("at once", crowd, _ANSWER_TOKENS)
        pair.prefill.process.kill()  # Decode must outlive the memory that it has been reading.
        time.sleep(_UNMAPPING_S)
        alone = [pair.generate("alone", [each], _ANSWER_TOKENS, False)[0] for each in prompts]
        counters = pair.decode.report().counters
    assert handed == alone, f"after a handoff the tokens are {handed}, and without it {alone}"
    assert len({tuple(answer[1:]) for answer in alone}) > 1, "the answers ignore the prompts"
    sent_tokens = sum(map(len, prompts + crowd))
    assert counters.transfer_bytes == sent_tokens * model.kv_token_bytes, "bytes are missing"
    assert counters.graph_steps and not counters.eager_steps, "decode did not replay its graphs"
    return {"layers": model.num_layers, "prompt_tokens": lengths, "pool_tokens": pool_tokens}
