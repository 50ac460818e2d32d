"""The order in which a worker encodes images, and which features it keeps. No model runs."""

from typing import NamedTuple

from engine.protocol.messages import AttemptId, Counters, PromptImage, ResumeRecord, SamplingParams
from engine.scheduling.events import ImageEncoded
from engine.scheduling.image_features import ImageFeatureCache
from engine.scheduling.kv.block_pool import block_keys
from engine.scheduling.sequence import Sequence


class Features(NamedTuple):
    nbytes: int


def images_of(letters):
    """Each letter is an image of four tokens, with two tokens of text before it."""
    return tuple(
        PromptImage(letter.encode(), ((6 * at + 2, 6 * at + 6),))
        for at, letter in enumerate(letters)
    )


def admitted(cache, letters, computed=0, **fields):
    ids = (0,) * (6 * len(letters) + 1)
    record = ResumeRecord(ids, SamplingParams(1), images=images_of(letters), **fields)
    sequence = Sequence(AttemptId(f"{letters} {fields}"), record, False, b"", 0, 4, True)
    sequence.num_computed_tokens = computed
    cache.admit(sequence)
    return sequence


def encode_all(cache):
    letters = ""
    while op := cache.take_encode(lambda sequence: False):
        assert cache.take_encode(lambda sequence: False) is None
        assert cache.end_encode(ImageEncoded(Features(10), 1.0)) == []
        letters += op.image.digest.decode()
    return letters


def test_tenants_take_turns_and_so_do_one_tenants_prompts():
    cache = ImageFeatureCache(1000, Counters())
    for letters, tenant in (("abc", "one"), ("d", "one"), ("e", "one"), ("xy", "two")):
        admitted(cache, letters, tenant=tenant)
    admitted(cache, "z", tenant="one", priority=-1)
    assert encode_all(cache) == "zxaydebc"


def test_an_image_is_encoded_once_for_all_who_share_a_cache_salt():
    cache = ImageFeatureCache(1000, counters := Counters())
    sequences = [
        admitted(cache, "aab"),
        admitted(cache, "ba"),
        admitted(cache, "a", cache_salt="s"),
    ]
    assert all(map(cache.is_awaited_by, sequences))
    assert sorted(encode_all(cache)) == ["a", "a", "b"]
    assert not any(map(cache.is_awaited_by, [*sequences, admitted(cache, "bab")]))
    assert (counters.encoded_images, counters.image_cache_hits) == (3, 4)


def test_the_stalest_features_leave_the_cache_but_not_the_prompt_that_holds_them():
    cache = ImageFeatureCache(25, Counters())
    holder = admitted(cache, "abc")
    assert encode_all(cache) == "abc" and not holder.missing_images()
    admitted(cache, "ba")
    assert encode_all(cache) == "a"
    admitted(cache, "abc")
    assert encode_all(cache) == "c"


def test_nothing_is_encoded_for_a_cached_prefix_or_for_a_request_that_has_ended():
    cache = ImageFeatureCache(1000, Counters())
    admitted(cache, "abc", computed=8)
    cache.forget(admitted(cache, "d").key)
    assert encode_all(cache) == "bc"


def test_a_failure_ends_only_the_prompts_that_have_that_image():
    cache = ImageFeatureCache(1000, Counters())
    first, second, _ = (admitted(cache, letters) for letters in ("a", "ba", "c"))
    cache.take_encode(lambda sequence: False)
    assert cache.end_encode("it is broken") == [first, second]


def test_a_blocks_hash_covers_the_images_up_to_its_end_and_where_they_are():
    def keys(images):
        return block_keys(b"", (0,) * 16, 4, images)

    ours, other = keys(images_of("ab")), keys(images_of("ac"))
    assert [one == two for one, two in zip(ours, other, strict=True)] == [True, True, False, False]
    assert not {*keys(images_of("a"))} & {*keys((PromptImage(b"a", ((1, 5),)),)), *keys(())}
    record = ResumeRecord((0,) * 16, SamplingParams(1), images=images_of("ab"))
    sequence = Sequence(AttemptId(""), record, False, b"", 0, 4, True)
    assert int.from_bytes(sequence.block_hash(3, 4)[:8]) == ours[3]
