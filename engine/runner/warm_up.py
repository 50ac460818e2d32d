"""What a worker on a GPU does before it serves, so that no request is the first to need it.

A first use stalls every stream: Triton compiles, CUDA loads one of torch's kernels, or the driver
pins host memory. So these steps take every path that a request can, on the scratch block.
"""

from collections.abc import Iterator, Sequence

import torch
from msgspec.structs import replace

from engine.backends.runtime import Runtime
from engine.config import EngineSettings
from engine.protocol.messages import SamplingParams
from engine.runner.input_batch import even_shares
from engine.scheduling.kv.block_pool import SCRATCH_BLOCK
from engine.scheduling.output import Drafting, Row, SchedulerOutput, scratch_row

_ALTERNATIVES = 20  # A request may ask for so many log-probabilities beside its token's.
_EVERY_OPTION = SamplingParams(
    max_tokens=3,
    temperature=1,
    top_k=2,
    top_p=0.5,
    presence_penalty=1,
    min_p=0.1,
    logit_bias=((0, 1.0),),
    logprobs=_ALTERNATIVES,
    prompt_logprobs=_ALTERNATIVES,
)
# A prompt this long takes the paths that attention backends and prefill options have for long rows.
_LONG_ROW_TOKENS = 256
# Three steps' copies can be under way, and each step makes about a dozen. Only its smaller ones
# are likely to be of one size.
_SMALL_COPIES, _LARGE_COPIES, _LARGE_BYTES = 40, 6, 64 << 10


class _AnyToken:
    """A grammar that allows everything, so that no tokenizer is needed."""

    is_abandoned = is_complete = can_look_ahead = False
    mask_s = 0.0

    def __init__(self, vocab_size: int) -> None:
        self._mask = b"\xff" * _mask_bytes(vocab_size)

    def mask(self, position: int, previous_id: int) -> bytes:
        return self._mask

    def look_ahead(self, draft: Sequence[int]) -> list[tuple[bytes, bool]]:
        return []


def warm_up_steps(settings: EngineSettings, every_size: bool) -> Iterator[SchedulerOutput]:
    """Yields the steps. They also grow every workspace to its full size.

    With `every_size` there are prompts of each power of two, since cuBLAS has kernels for each.
    """
    for rows in _rows_of_steps(settings, every_size):
        output = SchedulerOutput.of(rows, settings.capacity.block_size)
        if settings.model.drafter:
            can_draft = settings.max_verified_tokens > 1 and output.decode_only
            # Without limits, the passes write only to the scratch block.
            passes = min(2, settings.speculative_tokens) if can_draft else 0
            output = output.with_input(drafting=Drafting([], passes))
        yield output


def reserve_pinned_memory(settings: EngineSettings, runtime: Runtime) -> None:
    """Leaves pieces of every size in torch's cache of pinned memory, which rounds to powers of two.

    torch empties that cache at each capture, so this comes after the graphs.
    """
    if not runtime.is_async:
        return
    largest_bytes = 8 * settings.max_model_len  # This holds a whole prompt or block table.
    if not settings.shard.rank:  # Only the first rank samples.
        masks_bytes = settings.max_samples * _mask_bytes(settings.model.vocab_size)
        # A step may score all of its tokens.
        largest_bytes = max(
            largest_bytes, masks_bytes, 8 * _ALTERNATIVES * settings.max_step_tokens
        )
    for power in range(2, (largest_bytes - 1).bit_length() + 1):
        count = _SMALL_COPIES if 1 << power < _LARGE_BYTES else _LARGE_COPIES
        pieces = [runtime.host_tensor((1 << power,), torch.uint8) for _ in range(count)]
        pieces.clear()


def _rows_of_steps(settings: EngineSettings, every_size: bool) -> Iterator[list[Row]]:
    most_rows, most_tokens = settings.capacity.max_num_seqs, settings.max_step_tokens
    longest = min(most_tokens, settings.max_model_len)
    fullest = min(most_rows, -(-most_tokens // longest))
    shapes = [(fullest, min(longest, most_tokens // fullest)), (1, longest)]
    if every_size:
        shapes += [(1, 1 << power) for power in range(1, longest.bit_length())]
    for rows, tokens in dict.fromkeys(shapes):
        yield [_prompt(settings, 0, tokens)] * rows

    # torch has other kernels for a few rows than for many, so both get every option.
    demanding = replace(
        scratch_row(),
        params=_EVERY_OPTION,
        samples=2,
        is_first_sample=True,
        history=[0, 0],
        matcher=_AnyToken(settings.model.vocab_size),
    )
    yield [demanding] * most_rows
    yield [demanding, *_later_chunks(settings)][-most_rows:]
    # This gives the scratch row its usual parameters back.
    yield [replace(scratch_row(), is_first_sample=True)]

    verified = settings.max_verified_tokens
    for width in range(2, min(1 + settings.speculative_tokens, verified, longest) + 1):
        for counts in ([width], even_shares(verified, -(-verified // width))):
            yield [scratch_row(count, drafted=count - 1) for count in counts]


def _later_chunks(settings: EngineSettings) -> list[Row]:
    """Returns a prompt beyond the window, if there is one, and a prompt that is scored."""
    window, length = settings.cache_sizes.window, settings.max_model_len
    share = (settings.max_step_tokens - 1) // (2 if window else 1)
    tokens = max(1, min(share, _LONG_ROW_TOKENS, length - 1))
    second = _prompt(settings, min(1, length - 1), tokens)
    scored = replace(second, params=_EVERY_OPTION, targets=[0] * tokens)
    if window and share:
        beyond = _prompt(settings, min(window, length - tokens), tokens)
        return [replace(beyond, samples=None), scored]
    return [scored]


def _prompt(settings: EngineSettings, start: int, tokens: int) -> Row:
    blocks = [SCRATCH_BLOCK] * settings.capacity.blocks_for(start + tokens)
    row = scratch_row(tokens)
    return replace(row, start=start, blocks=blocks, known_blocks=0, is_prefill=True)


def _mask_bytes(vocab_size: int) -> int:
    return 4 * -(-vocab_size // 32)
