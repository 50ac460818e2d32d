"""A real cluster that speculates, with overlapped steps, through HTTP."""

import itertools
import json

from engine.protocol.messages import Capacity
from tests.support.drafters import patterned_text
from tests.support.models import engine_settings
from tests.support.plain import PlainCluster
from tests.support.stepping import Stepper

SETTINGS = {
    "poison_free_blocks": True,
    "decode.block_size": 8,
    "decode.async_scheduling": True,
    "decode.cudagraph_capture_sizes": [1, 2, 4, 8],
    "decode.speculative_config": {"method": "suffix", "num_speculative_tokens": 3},
}
# The bias makes a random model repeat one token, and the temperature makes it stray now and then.
SEEDED = {"temperature": 1.0, "seed": 5}
BIAS = (40, 9.5)
FLAGS = {"type": "array", "items": {"enum": ["enabled", "off"]}, "minItems": 20, "maxItems": 20}


def test_answers_stay_the_same_with_a_schema_and_through_a_workers_death(tiny, tmp_path):
    plain = Stepper(engine_settings(tiny, Capacity(256, 16, 1), max_model_len=4096))
    [expected] = plain.generate([([1, 2], 1200)], logit_bias=(BIAS,), **SEEDED)
    assert 40 < sum(token != BIAS[0] for token in expected) < 400
    with PlainCluster(tmp_path, tiny, SETTINGS).up() as cluster:
        [choice] = cluster.complete("Flags", 400, guided_json=FLAGS, ignore_eos=False)["choices"]
        flags = json.loads(choice["text"])
        assert len(flags) == 20 and set(flags) <= {"enabled", "off"}
        assert cluster.settled("kvbaton_spec_accepted_tokens_total") > 20

        stream = cluster.stream([1, 2], 1200, logit_bias=dict([BIAS]), **SEEDED)
        tokens = list(itertools.islice(stream, 30))
        cluster.restart("decode-0")
        assert tokens + list(stream) == expected
        assert cluster.metric("kvbaton_requests_resumed_total", cause="worker_lost") == 1
        accepted = cluster.settled("kvbaton_spec_accepted_tokens_total")
        assert 20 < accepted < cluster.metric("kvbaton_spec_draft_tokens_total")
        assert cluster.metric("kvbaton_decode_steps_total", mode="eager") == 0


def test_mtp_from_the_cluster_file_keeps_each_choice_and_a_resumed_answer(trained, tmp_path):
    """Its costs are really measured here, so it may well stop drafting for so small a model."""
    (folder, method, _), prompt = trained("mtp"), patterned_text(40, "cluster")
    plain = Stepper(engine_settings(folder, Capacity(256, 16, 1), max_model_len=4096))
    [expected] = plain.generate([(prompt, 1200)], **SEEDED)
    settings = SETTINGS | {"decode.speculative_config": {"method": method}}
    with PlainCluster(tmp_path, folder, settings).up() as cluster:
        first, second = cluster.complete(prompt, 60, n=2, **SEEDED)["choices"]
        assert first["token_ids"] == expected[:60] != second["token_ids"]

        stream = cluster.stream(prompt, 1200, **SEEDED)
        tokens = list(itertools.islice(stream, 30))
        cluster.restart("decode-0")
        assert tokens + list(stream) == expected
        assert cluster.metric("kvbaton_requests_resumed_total", cause="worker_lost") == 1
        assert cluster.settled("kvbaton_spec_accepted_tokens_total") > 0
        assert cluster.metric("kvbaton_decode_steps_total", mode="eager") == 0
