"""Choices, prompts and log-probabilities, across a real handoff."""

import pytest

from tests.support.models import EOS, byte_tokenizer, random_prompt

TOKENIZER = byte_tokenizer()
HELLO = [{"role": "user", "content": "Hello"}]
EXTRA = {"ignore_eos": True, "return_token_ids": True}


def by_choice(chunks):
    choices = {}
    for chunk in chunks:
        for choice in chunk.choices:
            choices.setdefault(choice.index, []).append(choice)
    return [choices[index] for index in range(len(choices))]


@pytest.mark.runs_on("ipc", "mooncake")
def test_choices_share_one_prefill_and_one_transfer(cluster):
    names = ["kvbaton_prefill_tokens_total", "kvbaton_kv_transfer_bytes_total"]
    before = [cluster.settled(names[0]), cluster.metric(names[1])]
    prompt, sampling = random_prompt(129, "shared"), {"temperature": 1, "seed": 4}
    reply = cluster.complete(prompt, 12, n=5, **sampling)
    after = [cluster.settled(names[0]), cluster.metric(names[1])]
    # Each further choice has only the prompt's last, partial block to itself.
    sent = (129 if cluster.decode_finishes else 133) * 1536
    assert [new - old for new, old in zip(after, before, strict=True)] == [133, sent]
    outputs = [tuple(choice["token_ids"]) for choice in reply["choices"]]
    assert [choice["index"] for choice in reply["choices"]] == list(range(5))
    assert (len(set(outputs)), list(outputs[0])) == (5, cluster.tokens(prompt, 12, **sampling))
    assert reply["usage"] == {
        "prompt_tokens": 129,
        "completion_tokens": 60,
        "total_tokens": 189,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


@pytest.mark.parametrize("max_tokens", [1, 6])
def test_each_of_several_prompts_gets_what_it_would_alone(cluster, max_tokens):
    options = {"model": "tiny", "n": 2, "seed": 1, "max_tokens": max_tokens, "extra_body": EXTRA}
    create, prompts = cluster.client.completions.create, ["one", "two 🦀", "three" * 20]
    alone = [c.token_ids for prompt in prompts for c in create(prompt=prompt, **options).choices]
    whole = create(prompt=prompts, **options)
    assert [choice.token_ids for choice in whole.choices] == alone
    assert whole.usage.prompt_tokens == sum(len(TOKENIZER.encode(prompt)) for prompt in prompts)
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = list(create(prompt=prompts, stream=True, stream_options=usage, **options))
    for run, choice in zip(by_choice(chunks), whole.choices, strict=True):
        assert "".join(part.text for part in run) == choice.text
        assert [part.finish_reason for part in run] == [None] * (max_tokens - 1) + ["length"]
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == [*range(1, 6 * max_tokens + 1), 6 * max_tokens]


@pytest.mark.runs_on("ipc", "mooncake")
def test_more_choices_than_a_worker_has_room_for_each_end_in_their_own_way(cluster):
    stops = {"stop": list("abcdefghij"), "stop_token_ids": list(range(40)), "temperature": 9}
    reply = cluster.complete(random_prompt(100, "many"), 6, n=70, seed=0, **stops)
    lengths = {(len(c["token_ids"]), c["finish_reason"]) for c in reply["choices"]}
    assert len(reply["choices"]) == 70 and {(1, "stop"), (3, "stop"), (6, "length")} <= lengths
    cluster.wait_until_clean()


@pytest.mark.runs_on("ipc", "mooncake")
def test_chat_logprobs_begin_with_the_first_token_streamed_or_not(cluster, oracle):
    options = {"model": "tiny", "messages": HELLO, "max_tokens": 5, "n": 2, "seed": 2}
    options |= {"logprobs": True, "top_logprobs": 3, "extra_body": EXTRA}
    whole = cluster.client.chat.completions.create(**options)
    with cluster.client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for choice, same in zip(whole.choices, streamed.choices, strict=True):
        assert (same.message.content, same.logprobs) == (choice.message.content, choice.logprobs)
        rows = oracle.logprobs(whole.prompt_token_ids + choice.token_ids[:-1])[-5:]
        for entry, row, token_id in zip(
            choice.logprobs.content, rows, choice.token_ids, strict=True
        ):
            values = [entry.logprob, *(other.logprob for other in entry.top_logprobs)]
            assert values == pytest.approx(
                [row[token_id].item(), *row.topk(3).values.tolist()], abs=2e-4
            )
            if token_id < 256:
                assert bytes(entry.bytes).decode(errors="replace") == TOKENIZER.decode(token_id)


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
@pytest.mark.runs_on("ipc", "mooncake")
def test_echo_scores_the_prompt_the_same_cold_and_warm(cluster, oracle, max_tokens):
    prompts = [[5, 6, 7, 8], random_prompt(150, max_tokens), [9]]
    cold = cluster.complete(prompts, max_tokens, echo=True, logprobs=1, n=2)
    assert cold["usage"]["completion_tokens"] == 6 * max_tokens
    assert (
        cluster.complete(prompts, max_tokens, echo=True, logprobs=1, n=2)["choices"]
        == cold["choices"]
    )
    for choice in cold["choices"]:
        prompt, scores = prompts[choice["index"] // 2], choice["logprobs"]
        sequence = prompt + oracle.greedy(prompt, max_tokens)
        rows = oracle.logprobs(sequence)[:-1]
        assert {len(column) for column in scores.values()} == {len(sequence)}
        assert (scores["token_logprobs"][0], scores["top_logprobs"][0]) == (None, None)
        expected = [float(row[token]) for row, token in zip(rows, sequence[1:], strict=True)]
        assert scores["token_logprobs"][1:] == pytest.approx(expected, abs=2e-4)
        best = [max(top.values()) for top in scores["top_logprobs"][1:]]
        assert best == pytest.approx(rows.amax(1).tolist(), abs=2e-4)
        assert choice["finish_reason"] == "length"


def test_echo_returns_the_prompts_own_text_with_each_tokens_place(cluster):
    options = {"model": "tiny", "prompt": "a<think>é", "echo": True, "logprobs": 0, "max_tokens": 3}
    options |= {"temperature": 0, "extra_body": {"guided_regex": "xyz"}}
    [choice] = cluster.client.completions.create(**options).choices
    assert choice.text == "a<think>éxyz"
    assert choice.logprobs.tokens == ["<s>", "a", "<think>", r"bytes:\xc3", r"bytes:\xa9", *"xyz"]
    assert choice.logprobs.text_offset == [0, 0, 1, 8, 8, 9, 10, 11]
    [run] = by_choice(cluster.client.completions.create(stream=True, **options))
    assert [part.text for part in run] == ["a<think>éx", "y", "z"]
    assert [at for part in run for at in part.logprobs.text_offset] == choice.logprobs.text_offset


@pytest.mark.runs_on("ipc", "mooncake")
def test_min_tokens_holds_from_the_first_token_for_ids_and_strings(cluster):
    eager = {"logit_bias": {EOS: 100}, "ignore_eos": False}
    assert cluster.tokens("a", 8, **eager) == [EOS]
    assert EOS not in cluster.tokens("a", 8, min_tokens=8, **eager)
    assert cluster.tokens("a", 8, min_tokens=3, **eager)[3:] == [EOS]
    x = {"logit_bias": {TOKENIZER.convert_tokens_to_ids("x"): 100}, "stop": "x"}
    assert cluster.complete("a", 8, min_tokens=3, **x)["choices"][0]["text"] == "xxx"


@pytest.mark.runs_on("ipc", "mooncake")
def test_a_request_that_uses_everything_still_replays_the_graph(cluster):
    def steps(mode):
        return cluster.metric("kvbaton_decode_steps_total", mode=mode)

    before = cluster.settled("kvbaton_decode_steps_total", mode="graph"), steps("eager")
    fields = {
        "temperature": 1,
        "min_p": 0.05,
        "min_tokens": 4,
        "logit_bias": {70: 1},
        "logprobs": 2,
    }
    fields |= {"presence_penalty": 1, "repetition_penalty": 1.1, "guided_regex": "[a-z]+"}
    assert len(cluster.tokens("a", 4, echo=True, **fields)) == 4
    after = cluster.settled("kvbaton_decode_steps_total", mode="graph"), steps("eager")
    assert after == (before[0] + 3, before[1])
