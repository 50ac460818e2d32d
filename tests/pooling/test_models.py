"""Pooling models against sentence-transformers, and against plain transformers."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Transformer
from sentence_transformers.sentence_transformer import modules

from engine.errors import ConfigError
from engine.models.hub import fetch_weights, find_model
from engine.models.pooling import layouts
from engine.runner import pooling_threads
from tests.support.pooling import RERANKER, TEXTS, Pooling, write_pooling_model

QUERY = "who sat?"
PAIRS = [(QUERY, text) for text in TEXTS]
UNPADDED = list(layouts._UNPADDED)
PAIR_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'document' %}D{% else %}{{ m.role }}{% endif %}:"
    "{{ m.content }}<|im_end|>{% endfor %}answer:"
)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)


@torch.no_grad()
def each_alone(model, tokenizer, inputs):
    return [model(**tokenizer(*texts, return_tensors="pt")) for texts in inputs]


def save_with_modules(folder, *later, **options):
    write_pooling_model(folder)
    model = SentenceTransformer(modules=[Transformer(str(folder)), *later], **options)
    model.save(str(folder), create_model_card=False)
    return model


@pytest.mark.parametrize(
    "model_type", [*UNPADDED, "mpnet", "deberta-v2", "modernbert", "gemma3_text", "t5"]
)
def test_a_batch_gives_the_mean_of_the_states_that_each_text_has_alone(tmp_path, model_type):
    kind = "AutoModelForTextEncoding" if model_type == "t5" else "AutoModel"
    outputs = each_alone(*write_pooling_model(tmp_path, model_type, kind), zip(TEXTS))
    expected = [output.last_hidden_state[0].mean(0) for output in outputs]
    assert_close(Pooling(tmp_path).embed(TEXTS), np.stack(expected))


@pytest.mark.parametrize("model_type", [*UNPADDED, "mpnet", "deberta-v2", "modernbert"])
def test_a_classifier_scores_a_batch_as_it_does_each_pair_alone(tmp_path, model_type):
    written = write_pooling_model(tmp_path, model_type, "AutoModelForSequenceClassification")
    logits = torch.cat([output.logits[0] for output in each_alone(*written, PAIRS)])
    served = Pooling(tmp_path)
    assert_close(served.score(QUERY, TEXTS), logits.sigmoid())
    assert_close(served.score(QUERY, TEXTS, use_activation=False), logits)


@pytest.mark.parametrize("model_type", ["bert", "mpnet"])
def test_a_step_that_several_threads_share_gives_the_same(tmp_path, monkeypatch, model_type):
    written = write_pooling_model(tmp_path, model_type, "AutoModelForSequenceClassification")
    pairs = [(QUERY, "word " * count) for count in (9, 1, 12, 4, 4, 7, 30, 2, 15)]
    logits = torch.cat([output.logits[0] for output in each_alone(*written, pairs)])
    cuts, even_parts = [], pooling_threads.even_parts
    monkeypatch.setattr(
        pooling_threads, "even_parts", lambda *given: cuts.append(even_parts(*given)) or cuts[-1]
    )
    served = Pooling(tmp_path, "prefill.threads=2")
    assert_close(served.score(QUERY, [text for _, text in pairs]), logits.sigmoid())
    assert_close(served.score(*pairs[0]), logits[:1].sigmoid())
    assert [cut and len(cut) for cut in cuts] == [2, None]


def test_a_window_shorter_than_the_context_is_kept(tmp_path):
    written = write_pooling_model(tmp_path, "mistral", sliding_window=16)
    expected = [each.last_hidden_state[0].mean(0) for each in each_alone(*written, zip(TEXTS))]
    assert_close(Pooling(tmp_path).embed(TEXTS), np.stack(expected))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_and_prompt_matches_sentence_transformers(tmp_path, include_prompt):
    pooling = modules.Pooling(32, modules.Pooling.POOLING_MODES, include_prompt)
    prompts = {"query": "query: ", "document": "a passage: "}
    model = save_with_modules(tmp_path, pooling, prompts=prompts, default_prompt_name="document")
    served = Pooling(tmp_path)
    assert_close(served.embed(TEXTS), model.encode(TEXTS))
    assert_close(served.embed(TEXTS, prompt_name="query"), model.encode(TEXTS, prompt_name="query"))


def test_the_layers_after_the_pooling_match_sentence_transformers(tmp_path):
    model = save_with_modules(
        tmp_path,
        modules.Pooling(32, "cls"),
        Dense(32, 24),
        modules.LayerNorm(24),
        Normalize(),
        modules.Dropout(),
        Dense(24, 16, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        Normalize(),
    )
    served = Pooling(tmp_path)
    assert_close(served.embed(TEXTS), model.encode(TEXTS))
    shortened = model.encode(TEXTS, truncate_dim=5, normalize_embeddings=True)
    assert_close(served.embed(TEXTS, dimensions=5), shortened)
    cosines = model.similarity(model.encode([QUERY]), model.encode(TEXTS))[0]
    assert_close(served.score(QUERY, TEXTS), cosines)

    (tmp_path / "2_Dense/model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"2_Dense/model\.safetensors is missing"):
        Pooling(tmp_path)


def test_a_decoder_in_the_older_format_pools_its_last_token(tmp_path):
    """Qwen3-Embedding is laid out so, and its chat template is not to be used."""
    written = write_pooling_model(tmp_path, "qwen3", "AutoModelForCausalLM", "{{ 'a chat' }}")
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [{"type": f"sentence_transformers.models.{k}", "path": p} for k, p in paths.items()]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "1_Pooling").mkdir()
    modes = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(modes))
    outputs = each_alone(written[0].model, written[1], zip(TEXTS))
    lasts = torch.stack([output.last_hidden_state[0, -1] for output in outputs])
    assert_close(Pooling(tmp_path).embed(TEXTS), torch.nn.functional.normalize(lasts))


def test_an_embedder_with_a_chat_template_matches_sentence_transformers(tmp_path):
    write_pooling_model(tmp_path, "llama", "AutoModelForCausalLM", PAIR_TEMPLATE)
    model = SentenceTransformer(str(tmp_path), prompts={"query": "Find it."})
    model.save(str(tmp_path), create_model_card=False)
    ours = Pooling(tmp_path).embed(TEXTS, prompt_name="query")
    assert_close(ours, model.encode(TEXTS, prompt_name="query"))


def test_a_reranker_with_its_own_template_matches_sentence_transformers(tmp_path):
    write_pooling_model(tmp_path, "qwen3", "AutoModelForCausalLM", PAIR_TEMPLATE)
    model = CrossEncoder(str(tmp_path), prompts={"query": "Judge."}, default_prompt_name="query")
    model.save(str(tmp_path), create_model_card=False)
    served = Pooling(tmp_path)
    assert_close(served.score(QUERY, TEXTS), model.predict(PAIRS))
    assert_close(
        served.score(QUERY, TEXTS, instruction="Is it?"), model.predict(PAIRS, prompt="Is it?")
    )


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("Qwen3-Reranker", "runner=pooling"),
        (
            "plain",
            "hf_overrides={classifier_from_token: [no, yes], is_original_qwen3_reranker: true}",
        ),
    ],
)
def test_qwen3_reranker_gets_the_prompt_and_the_score_of_its_model_card(tmp_path, name, override):
    folder = tmp_path / name
    model, tokenizer = write_pooling_model(
        folder, "qwen3", "AutoModelForCausalLM", "{{ 'a chat' }}", max_position_embeddings=1000
    )
    before = (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query"
        ' and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n<Instruct>: Given a web search query, retrieve relevant passages that"
        f" answer the query\n<Query>: {QUERY}\n<Document>: "
    )
    after = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"

    def ids(text):
        return tokenizer(before + text + after, add_special_tokens=False).input_ids

    @torch.no_grad()
    def chance_of_yes(text):
        logits = model(torch.tensor([ids(text)])).logits[0, -1]
        return logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1]

    served, expected = Pooling(folder, override), [chance_of_yes(text) for text in TEXTS]
    assert_close(served.score(QUERY, TEXTS), expected)
    assert_close(served.score(before, [text + after for text in TEXTS]), expected)
    limit, shortened = len(ids(TEXTS[-1][:20])), [chance_of_yes(TEXTS[-1][:20])]
    assert_close(served.score(QUERY, TEXTS[-1], truncate_prompt_tokens=limit), shortened)


@pytest.mark.parametrize("setting", ["dtype=bfloat16", "backend=reference", "backend=triton"])
def test_other_dtypes_and_backends_give_about_the_same(tmp_path, setting):
    outputs = each_alone(*write_pooling_model(tmp_path), zip(TEXTS[:2]))
    expected = np.stack([output.last_hidden_state[0].mean(0) for output in outputs])
    tolerance = 0.1 if "dtype" in setting else 1e-4
    np.testing.assert_allclose(
        Pooling(tmp_path, setting).embed(TEXTS[:2]), expected, atol=tolerance
    )


def test_a_worker_whose_batches_differ_from_plain_transformers_does_not_start(
    tmp_path, monkeypatch
):
    write_pooling_model(tmp_path, "roberta")
    monkeypatch.setattr(layouts, "first_position", lambda module: 0)
    with pytest.raises(ConfigError, match="differ from plain transformers"):
        Pooling(tmp_path)


def test_the_real_model_for_reranking_matches_sentence_transformers():
    fetch_weights(RERANKER, folder := find_model(RERANKER, None))
    query = "How many people live in Berlin?"
    documents = ["Berlin has 3,520,031 inhabitants.", "Çà et là, 東京 😀", "", "Museums. " * 300]
    expected = CrossEncoder(str(folder)).predict([(query, document) for document in documents])
    assert_close(Pooling(RERANKER).score(query, documents, truncate_prompt_tokens=-1), expected)
