import itertools
import random

import pytest
import tokenizers

from router.frontend.detokenizer import Detokenizer, StopMatcher, Vocabulary
from tests.support.models import byte_tokenizer

TEXT = "🦀 naïve 漢字  and 👩‍👩‍👧\n done"


def sentencepiece_style():
    """As Llama 2's: a space is part of the next word, and unknown characters fall back to bytes."""
    pieces = ["▁", "▁and", "▁a", "▁an", "a", "n", "d", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("▁a", "n"), ("▁an", "d")]
    model = tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True)
    tokenizer, steps = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    tokenizer.add_special_tokens(["<s>"])
    return tokenizer


@pytest.fixture(params=["bytes", "sentencepiece", "smollm"])
def tokenizer(request, smollm):
    if request.param == "smollm":
        return tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    return byte_tokenizer().backend_tokenizer if request.param == "bytes" else sentencepiece_style()


def vocabulary_of(tokenizer, skips_special):
    added = tokenizer.get_added_tokens_decoder().items()
    return Vocabulary(tokenizer, frozenset(i for i, t in added if t.special and skips_special))


def stream(vocabulary, token_ids, context=()):
    detokenizer = Detokenizer(vocabulary, context)
    return "".join(map(detokenizer.add, token_ids)) + detokenizer.flush()


def test_the_output_continues_the_prompt_wherever_a_character_ends(tokenizer):
    vocabulary = vocabulary_of(tokenizer, True)
    token_ids, cuts = tokenizer.encode(TEXT, add_special_tokens=False).ids, 0
    for cut in range(len(token_ids)):
        if "\ufffd" not in (prompt := tokenizer.decode(token_ids[:cut])):
            assert prompt + stream(vocabulary, token_ids[cut:], token_ids[:cut]) == TEXT
            cuts += 1
    assert cuts > 10


def test_a_prompt_that_ends_inside_a_character_is_not_echoed():
    tokenizer = byte_tokenizer().backend_tokenizer
    token_ids = tokenizer.encode("a🦀b", add_special_tokens=False).ids
    assert stream(vocabulary_of(tokenizer, True), token_ids[3:], token_ids[:3]) == "\ufffd\ufffdb"


def test_a_skipped_special_token_does_not_swallow_the_next_space():
    tokenizer = sentencepiece_style()
    word, special = tokenizer.token_to_id("▁and"), tokenizer.token_to_id("<s>")
    assert stream(vocabulary_of(tokenizer, True), [word, special, special, word]) == "and and"


@pytest.mark.parametrize("skip", [False, True])
def test_any_bytes_stream_as_they_decode_whole(skip):
    tokenizer, chance = byte_tokenizer().backend_tokenizer, random.Random(0)
    vocabulary = vocabulary_of(tokenizer, skip)
    for _ in range(300):
        token_ids = [chance.randrange(300) for _ in range(40)]
        assert stream(vocabulary, token_ids) == tokenizer.decode(token_ids, skip)


@pytest.mark.parametrize("skip", [False, True])
def test_joining_bytes_releases_text_at_the_same_tokens_as_decoding_in_context(smollm, skip):
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    joining, in_context = vocabulary_of(tokenizer, skip), vocabulary_of(tokenizer, skip)
    assert joining.joins_bytes
    in_context.joins_bytes = False
    chance = random.Random(0)
    token_ids = [chance.randrange(chance.choice([20, 300, 50_000])) for _ in range(5000)]
    pieces = [list(map(Detokenizer(v).add, token_ids)) for v in (joining, in_context)]
    assert pieces[0] == pieces[1]


@pytest.mark.parametrize(
    ("stops", "include", "expected"),
    [
        (["aab"], False, "xa"),
        (["aab"], True, "xaaab"),
        (["aaabc", "ab"], False, "xaa"),
        (["x"], False, ""),
        (["cd!", "aac"], False, "xaaabcd"),
    ],
)
def test_a_stop_string_gives_the_same_text_however_it_is_cut(stops, include, expected):
    text = "xaaabcd"
    for first, second in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        matcher, shown = StopMatcher(stops, include), ""
        for index, piece in enumerate([text[:first], text[first:second], text[second:]]):
            shown += "" if matcher.matched else matcher.add(piece, is_last=index == 2)
        assert (shown, matcher.matched in stops) == (expected, expected != text)


def test_only_what_could_start_a_stop_string_is_held_back():
    matcher = StopMatcher(["END"], False)
    assert [matcher.add(piece, False) for piece in ("one E", "N", "ough")] == ["one ", "", "ENough"]


def test_each_token_has_its_bytes(tokenizer):
    vocabulary = vocabulary_of(tokenizer, True)
    token_ids = tokenizer.encode(TEXT, add_special_tokens=False).ids
    assert b"".join(map(vocabulary.bytes_of, token_ids)).lstrip(b" ") == TEXT.encode()


@pytest.mark.parametrize(("spared", "expected"), [(0, ""), (1, ""), (2, "ab-"), (5, "ab-ab-")])
def test_no_stop_string_ends_within_min_tokens(spared, expected):
    matcher, shown = StopMatcher(["ab", "ab!"], False, spared), ""
    for index, piece in enumerate("ab-ab-"):
        shown += "" if matcher.matched else matcher.add(piece, is_last=index == 5)
    assert shown == expected
