"""Tiny pooling checkpoints, and a pooling model's whole path for a request in one process."""

import asyncio
import contextlib
import json
import string
from types import SimpleNamespace

import msgspec
import numpy as np
import tokenizers
import torch
import transformers

from cluster.config.loader import load_config
from cluster.host.machine import Machine
from cluster.planning.deployment import plan_deployment, plan_resources
from cluster.planning.model.pooling import with_runner
from cluster.planning.settings import served_model
from engine.protocol.messages import AttemptId, Counters
from engine.runner.pooling_runner import PoolingRunner
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.scheduler import Scheduler
from prefill.policy import PoolingPolicy
from router.api.json_pieces import encode_pieces
from router.api.parsing import parse_body
from router.api.pooling.embeddings import EmbeddingBody, plan_embeddings
from router.api.pooling.handler import Outcome
from router.api.pooling.job import PoolingJob
from router.api.pooling.scores import RerankBody, ScoreBody, plan_ranking, plan_scores
from router.frontend.input_processor import InputProcessor
from router.monitor.stats import RequestStats
from router.monitor.timer import RequestTimer
from router.monitor.traces import Caller, Traces

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
POSITIONS = 400
# Two have the same length, and the longest needs a prompt of its own.
TEXTS = ["the cat sat", "A", "dogs [PAD] bark loudly at night", "the dog ran", "far away " * 12]
_SPECIAL = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "<|im_start|>", "<|im_end|>", "yes", "no"]
_VOCABULARY = {token: i for i, token in enumerate([*_SPECIAL, *string.printable])}
_SIZES = {
    "vocab_size": len(_VOCABULARY), "hidden_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "intermediate_size": 48, "max_position_embeddings": POSITIONS,
    "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2,
}  # fmt: skip
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_OWN_SIZES = {
    "albert": {"embedding_size": 16},
    "deberta-v2": {"relative_attention": True, "pooler_hidden_size": 32},
    "distilbert": {"hidden_dim": 48},
    "gemma3_text": _GROUPED | {"sliding_window": 8, "use_bidirectional_attention": True},
    "llama": _GROUPED,
    "mistral": _GROUPED,
    "modernbert": {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "roberta": {"type_vocab_size": 1},
    "t5": {"d_kv": 8, "d_ff": 48},
}


def _tokenizer(has_types, template):
    """It has a token for each character, and puts BERT's tokens around its texts."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(_VOCABULARY, [], unk_token="[UNK]"))
    backend.add_special_tokens(_SPECIAL[:6])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1" if has_types else "[CLS] $A [SEP] [SEP] $B [SEP]",
        special_tokens=[("[CLS]", 0), ("[SEP]", 2)],
    )
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if has_types else [])]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="[PAD]",
        sep_token="[SEP]",
        model_input_names=names,
        chat_template=template,
    )


def write_pooling_model(folder, model_type="bert", kind="AutoModel", template=None, **keys):
    """Returns the model and its tokenizer. Every parameter is random, biases and gains too."""
    keys = {"num_labels": 1} | _SIZES | _OWN_SIZES.get(model_type, {}) | keys
    config = transformers.AutoConfig.for_model(model_type, **keys)
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(config).eval()
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape)
        is_matrix = parameter.ndim > 1
        parameter.data = noise * parameter.shape[-1] ** -0.5 if is_matrix else parameter + noise / 4
    model.save_pretrained(folder)
    tokenizer = _tokenizer(getattr(config, "type_vocab_size", 0) > 1, template)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def pooling_plan(target, *overrides):
    config = with_runner(load_config(str(target), overrides))
    return plan_deployment(plan_resources(config, Machine.probe()))


class Pooling:
    """A router's work for a request, and a worker's scheduler and runner, with no sockets."""

    def __init__(self, target, *overrides):
        self.plan = pooling_plan(target, "prefill.threads=1", *overrides)
        settings = self.plan.workers[0].engine_settings()
        self._processor = InputProcessor(served_model(self.plan)).pooling
        self._runner = PoolingRunner(settings)
        pool = BlockPool(settings.capacity.blocks)
        self._scheduler = Scheduler(settings, pool, Counters(), PoolingPolicy(settings))
        self.steps = []  # Each has the lengths of its prompts.

    def embed(self, texts, **fields):
        reply = self.post(EmbeddingBody, plan_embeddings, input=texts, **fields)
        return np.array([each["embedding"] for each in reply["data"]])

    def score(self, queries, documents, **fields):
        reply = self.post(ScoreBody, plan_scores, queries=queries, documents=documents, **fields)
        return np.array([each["score"] for each in reply["data"]])

    def rerank(self, **fields):
        return self.post(RerankBody, plan_ranking, **fields)

    def post(self, body_type, make_plan, **fields):
        body = parse_body(json.dumps(fields).encode(), body_type, {})
        plan = make_plan(body, self._processor, lambda: None)
        job = PoolingJob("id", self._processor, plan.inputs, "default", 0)
        asyncio.run(self._run(job))
        reply = plan.reply(Outcome("id", "model", job.tokens, job.results()))
        return msgspec.json.decode(b"".join(encode_pieces(reply)))

    async def _run(self, job):
        services = SimpleNamespace(dispatcher=self, traces=Traces())
        async with job.submit(services, Caller()) as events:
            await job.run(services, events, RequestTimer(RequestStats(), "id"), Caller())

    @contextlib.asynccontextmanager
    async def submit(self, prompts, model_version):
        scheduler, events = self._scheduler, asyncio.Queue()
        for [name], record in prompts:
            scheduler.add(AttemptId(name), record, remote_kv=False)
        while output := scheduler.schedule():
            self.steps.append(output.model_input.token_counts)
            scheduler.record(self._runner.start(output)())
        for token in scheduler.drain():
            events.put_nowait(token)
        yield events
