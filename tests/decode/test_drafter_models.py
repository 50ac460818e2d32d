"""Each drafter's model proposes what plain torch does, from its published form."""

import pytest
import torch
import transformers
from transformers import modeling_layers

from engine.models.inventory import Inventory
from engine.protocol.messages import Capacity
from tests.support.drafters import expected_draft, patterned_text, random_eagle3, with_method
from tests.support.models import Oracle, engine_settings, in_block_fp8, random_prompt
from tests.support.stepping import Stepper

pytestmark = pytest.mark.usefixtures("drafts_always")
# The first prompt takes two chunks, and the rows end at different steps.
REQUESTS = [(random_prompt(41, "draft"), 9), (random_prompt(6, "draft"), 7)]


def drafts_of(folder, *drafter, requests=REQUESTS, **options):
    settings = engine_settings(folder, Capacity(32, 4, 2), capture_sizes=(2, 8), **options)
    engine = Stepper(with_method(settings, *drafter))
    engine.generate(requests)
    assert max(len(draft.token_ids) for _, draft in engine.drafts) == 3
    return engine.drafts


def assert_drafts(drafts, oracle, head):
    for tokens, draft in drafts[::2]:
        token_ids, probabilities = expected_draft(oracle, head, tokens, len(draft.token_ids))
        assert draft.token_ids == token_ids
        assert draft.probabilities == pytest.approx(probabilities, rel=2e-3)


@pytest.mark.parametrize("architecture", ["glm4_moe", "glm_moe_dsa", "qwen3_5", "qwen3_next"])
def test_mtp_drafts_as_the_familys_layer_does_in_transformers(with_mtp, architecture):
    folder, oracle, mtp = with_mtp(architecture)
    assert_drafts(drafts_of(folder, "mtp"), oracle, mtp)
    model = with_method(engine_settings(folder, Capacity(1, 4, 1)), "mtp").model
    stored = Inventory(model)
    assert stored.warnings() == []
    assert all(stored.find(n) or stored.find_stack(n) for n in model.drafter.model.tensor_names())


@pytest.mark.skipif(not hasattr(modeling_layers, "MtpModel"), reason="transformers has no MTP yet")
def test_mtp_drafts_equal_those_of_transformers_own_mtp_model(trained):
    """The model is trained, so the drafts also follow rows that were accepted in part."""
    folder, method, _ = trained("mtp")
    target = transformers.AutoModelForCausalLM.from_pretrained(folder)
    target._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    theirs = modeling_layers.MtpModel.from_pretrained(target)
    drafts = drafts_of(folder, method, requests=[(patterned_text(37, "mtp"), 40)])
    assert len({draft.accepted for _, draft in drafts}) > 1
    for tokens, draft in drafts:
        ids = torch.tensor([tokens])
        with torch.inference_mode():
            states = target.model(ids[:, :-1]).last_hidden_state
            _, logits, _ = theirs(
                ids[:, 1:], states, None, torch.arange(1, len(tokens))[None], None
            )
        best = logits[0, 0].softmax(0).max(0)
        assert draft.token_ids[0] == best.indices
        assert draft.probabilities[0] == pytest.approx(float(best.values), rel=1e-3)


def test_an_mtp_layer_in_fp8_drafts_as_its_dequantised_weights_do(with_mtp, tmp_path):
    quantised, exact = in_block_fp8(with_mtp("glm4_moe")[0], tmp_path)
    ours, expected = (
        drafts_of(folder, "mtp", backend="reference") for folder in (quantised, exact)
    )
    assert [draft.token_ids for _, draft in ours] == [draft.token_ids for _, draft in expected]


@pytest.mark.parametrize("as_speculators", [False, True])
def test_eagle3_drafts_as_plain_torch_does(tiny, oracle, tmp_path, as_speculators):
    keys = ("has_embedding", "norm_before_residual", "norm_before_fc", "norm_output")
    head = random_eagle3(**dict.fromkeys(keys, as_speculators))
    assert_drafts(drafts_of(tiny, "eagle3", head.save(tmp_path, as_speculators)), oracle, head)


def test_a_draft_model_drafts_its_own_greedy_answer_within_its_window(tiny, small):
    oracle = Oracle(small)
    for tokens, draft in drafts_of(tiny, "draft_model", small):
        assert draft.token_ids == oracle.greedy(tokens, len(draft.token_ids))
