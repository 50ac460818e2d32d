"""What the dispatcher and the workers say to each other."""

import math
import struct
from collections.abc import Iterable, Iterator
from typing import Literal

import msgspec

from engine.models.spec.cache import Group
from engine.protocol.address import Address
from engine.protocol.kv_store import StoreCounters

Role = Literal["prefill", "decode"]
FinishReason = Literal["stop", "length"]

DEFAULT_TENANT = "default"  # It has `router.api_key`, or every request if there are no keys.
MAX_IMAGES_BYTES = 64 << 20  # The files of one request's images take at most this much together.
MAX_IMAGES = 1024  # No cluster file can allow a request more.


class PoolingParams(msgspec.Struct, frozen=True):
    """A pooling request's prompt holds several inputs end to end, and its one token their results.

    Scheduling and sending a short input by itself would cost a good part of what computing it does.
    """

    lengths: tuple[int, ...]
    second_starts: tuple[int, ...]  # Each input's tokens have the token type 1 from here on.
    skipped_tokens: int = 0  # The pooling leaves out so many at the start of each input.


class SamplingParams(msgspec.Struct, frozen=True):
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    seed: int = 0
    stop_token_ids: tuple[int, ...] = ()  # These include the EOS ids, unless those are ignored.
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_p: float = 0.0
    min_tokens: int = 0  # Until then, no stop token is drawn.
    logit_bias: tuple[tuple[int, float], ...] = ()
    grammar: str = ""  # It is written in llguidance's Lark syntax.
    # Each token's log-probability comes with so many alternatives. None asks for neither.
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    is_grammar_slow: bool = False  # The router's check found it slow to compile.
    pooling: PoolingParams | None = None  # With these, nothing is sampled.

    @property
    def has_penalty(self) -> bool:
        return bool(self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    @property
    def has_min_p(self) -> bool:
        return bool(self.min_p and self.temperature)

    def needs_host(self, position: int) -> bool:
        """Returns whether the host must change or read the logits of this output position."""
        return bool(
            self.grammar
            or self.logit_bias
            or self.logprobs is not None
            or (position < self.min_tokens and self.stop_token_ids)
        )


class Adapter(msgspec.Struct, frozen=True, array_like=True):
    """A LoRA adapter, with all that any worker needs to load it."""

    name: str
    digest: str  # It covers the content, and stands for the adapter in caches and in slots.
    rank: int  # This is the largest among its modules.
    source: str  # It is an absolute path or a hub name.
    commit: str | None = None  # A folder has none.
    # It has matrices for the vision tower too. Those are never applied, so it takes no images.
    changes_tower: bool = False


class PromptImage(msgspec.Struct, frozen=True, array_like=True):
    """An image, and the tokens of a prompt that stand for it."""

    digest: bytes  # It is the file's SHA-256, and stands for the image in caches.
    # Each is the first position and the end of a run of tokens that take the features, in order.
    spans: tuple[tuple[int, int], ...]
    grid: tuple[int, int] | None = None  # With M-RoPE, its one span has so many rows and columns.
    data: bytes = b""  # This is the file. A worker that is handed the KV cache gets none.

    @property
    def start(self) -> int:
        return self.spans[0][0]

    @property
    def end(self) -> int:
        return self.spans[-1][1]

    @property
    def tokens(self) -> int:
        return sum(end - start for start, end in self.spans)


def uncached_images(images: Iterable[PromptImage], cached_tokens: int) -> Iterator[PromptImage]:
    """A prompt needs an image's features unless the tokens that are computed cover all of it."""
    return (image for image in images if image.end > cached_tokens)


class ResumeRecord(msgspec.Struct, frozen=True):
    """All that it takes to go on with a choice on any worker."""

    prompt_ids: tuple[int, ...]
    params: SamplingParams
    output_ids: tuple[int, ...] = ()
    cache_salt: str = ""
    # This names the choices of one prompt. They share its blocks, even with prefix caching off.
    choice_group: str = ""
    # The choice is one of many in its request, so a busy worker serves other requests first.
    is_bulk: bool = False
    tenant: str = DEFAULT_TENANT
    tenant_weight: float = 1.0  # The dispatcher fills this in for each attempt.
    priority: int = 0  # Among a tenant's requests, the lower value goes first.
    adapter: Adapter | None = None
    images: tuple[PromptImage, ...] = ()  # They are in the order of the prompt.

    @property
    def file_bytes(self) -> int:
        return sum(len(image.data) for image in self.images) if self.images else 0

    @property
    def scores_prompt(self) -> bool:
        """The scores travel with the first token, so a resumed choice has had them."""
        return self.params.prompt_logprobs is not None and not self.output_ids

    def finish_reason(self, position: int, token_id: int) -> FinishReason | None:
        """Is the one test for an answer's end, whichever worker sampled the token."""
        if token_id in self.params.stop_token_ids or self.params.pooling:
            return "stop"
        return "length" if position + 1 >= self.params.max_tokens else None


class AttemptId(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """One try at one choice of a request. It also names that try's handoff."""

    request_id: str  # A request's further choices add a suffix to it.
    attempt: int = 0
    choice: int = 0  # The index among its prompt's choices goes into the sampling noise.
    # Its router has submitted it again so often. Each submission counts its attempts from 0.
    submission: int = 0

    def __str__(self) -> str:
        """Names it for the logs. `cluster logs --request` looks for the first part."""
        notes = [f"submission {self.submission + 1}"] if self.submission else []
        notes += [f"try {self.attempt + 1}"] if self.attempt else []
        return f"request {self.request_id}" + (f" ({', '.join(notes)})" if notes else "")


class Logprob(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A prompt may have millions of alternatives, so they are packed in little-endian arrays."""

    value: float
    packed_ids: bytes
    packed_values: bytes

    @property
    def top_ids(self) -> list[int]:
        """The likeliest comes first."""
        return list(struct.unpack(f"<{len(self.packed_ids) // 4}i", self.packed_ids))

    @property
    def top_values(self) -> list[float]:
        return list(struct.unpack(f"<{len(self.packed_values) // 4}f", self.packed_values))


class Token(msgspec.Struct, frozen=True, array_like=True, gc=False):
    key: AttemptId
    position: int  # It counts from the start of the output.
    token_id: int
    finish_reason: FinishReason | None = None
    cached_tokens: int = 0  # Its worker did not have to compute so many of the prompt's tokens.
    logprob: Logprob | None = None
    prompt_logprobs: list[Logprob] | None = None  # The first prompt token has none.
    waited_s: float = 0  # With an attempt's first token: its prompt waited so long on its worker.
    pooled: bytes | None = None  # It has each input's numbers in turn, in little-endian float32.


class Message(msgspec.Struct, frozen=True, tag=True):
    """Anything that is sent on its own."""


class Source(msgspec.Struct, frozen=True):
    """The prefill worker that a KV cache comes from."""

    address: Address
    epoch: str


class Prefill(Message, frozen=True):
    key: AttemptId
    record: ResumeRecord
    hand_off: bool  # It is False when the first token is known to be the last.

    @property
    def remote_kv(self) -> bool:
        return self.hand_off


class Decode(Message, frozen=True):
    key: AttemptId
    record: ResumeRecord
    source: Source | None  # Without one, the decode worker prefills.
    # If set, the prompt is offloaded from prefill workers that would have needed this long for it.
    handoff_s: float | None = None

    @property
    def remote_kv(self) -> bool:
        return self.source is not None


Request = Prefill | Decode


class Cancel(Message, frozen=True):
    key: AttemptId


class Poll(Message, frozen=True):
    """Asks for a Report. Whoever polls a worker is its dispatcher."""

    # The dispatcher has given the worker up so often. Messages may have been lost each time.
    losses: int = 0


class CacheChanges(msgspec.Struct, frozen=True, array_like=True):
    """The blocks that a worker has cached and evicted since it last spoke, as arrays of keys."""

    stored: bytes
    evicted: bytes = b""
    is_whole: bool = False  # Then the worker holds no others, as at a session's start.


class Tokens(Message, frozen=True):
    tokens: list[Token]
    cache: CacheChanges | None = None


class Returned(Message, frozen=True):
    """The worker has let go of an unfinished attempt."""

    key: AttemptId
    cause: Literal["preempted", "gap_limit", "handoff", "grammar", "error"]
    detail: str = ""


class Capacity(msgspec.Struct, frozen=True):
    blocks: int
    block_size: int
    max_num_seqs: int

    @property
    def tokens(self) -> int:
        return self.blocks * self.block_size

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


class Counters(msgspec.Struct):
    """A worker's totals since it started."""

    prefill_tokens: int = 0
    prefix_hit_tokens: int = 0
    graph_steps: int = 0
    eager_steps: int = 0
    decode_rows: int = 0
    padding_rows: int = 0
    step_s: float = 0.0
    borrowed_core_s: float = 0.0
    offloaded_tokens: int = 0  # These prompt tokens were computed for prefill workers.
    preemptions: int = 0
    transfer_bytes_from: dict[str, int] = {}  # The keys are prefill workers' addresses.
    transfer_bytes_over: dict[str, int] = {}  # The keys are transports' names.
    transfer_failures: int = 0
    rejected_messages: int = 0
    spec_draft_tokens: int = 0
    spec_accepted_tokens: int = 0
    dummy_steps: int = 0  # It had no work of its own in these, and only served its experts.
    expert_rebalances: int = 0
    adapter_loads: int = 0
    encoded_images: int = 0
    encoded_image_tokens: int = 0
    image_encode_s: float = 0.0
    image_cache_hits: int = 0  # So many images' features were needed, and not computed again.
    # The busiest rank's expert tokens over the mean, in the last window. It is None without EPLB.
    expert_load_imbalance: float | None = None
    kv_store: StoreCounters | None = None  # Only a worker with the KV store has these.

    @property
    def transfer_bytes(self) -> int:
        return sum(self.transfer_bytes_from.values())

    def count_transfer(self, source: str, transport: str, size_bytes: int) -> None:
        by_source, by_transport = self.transfer_bytes_from, self.transfer_bytes_over
        by_source[source] = by_source.get(source, 0) + size_bytes
        by_transport[transport] = by_transport.get(transport, 0) + size_bytes


class Headroom(msgspec.Struct, frozen=True, array_like=True):
    """What a decode worker's answers leave of its steps."""

    gap_limit_s: float = 0.0
    gap_load: float = 0.0  # At 1, the answers alone make a step as long as the limit.
    lone_steps: float = 1.0  # Their step takes as long as this many steps for one answer.
    prompt_tokens_per_s: float = math.inf  # It is infinite if the gap limit may not bind.


class Report(Message, frozen=True):
    epoch: str
    capacity: Capacity
    counters: Counters
    blocks_held: int = 0
    transfers_open: int = 0
    graphs: int = 0
    session: int = 0  # It rises whenever the worker drops all of its requests.
    chunk_tokens: int = 1 << 20
    waiting: int = 0  # So many prompts wait for their first step here.
    headroom: Headroom = Headroom()
    adapter_slots: tuple[str, ...] = ()  # Each has its adapter's digest, or "" if it is empty.
    encodes_images: bool = False  # It holds the vision tower, so it can compute such prompts.
    # To go on from a cached prefix, it needs so many last blocks of each of these cache groups.
    lookbacks: dict[Group, int] = {}
    # These tell what has happened since the last Poll. A step is its tokens or rows, and its time.
    cache: CacheChanges | None = None
    prefill_steps: list[tuple[int, float]] = []
    decode_steps: list[tuple[int, float]] = []
