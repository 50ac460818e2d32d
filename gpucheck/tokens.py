"""Compares each native family's greedy tokens with transformers, on a tiny random checkpoint.

Both run in float32. transformers runs on the CPU, where it takes no optional kernels.
"""

import random
import re
import tempfile
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from decode.graphs import GraphRunner
from decode.policy import DecodePolicy
from engine.backends.triton.availability import is_interpreted
from engine.config import EngineSettings
from engine.models.hf_config import describe_model
from engine.protocol.messages import (
    AttemptId,
    Capacity,
    Counters,
    ResumeRecord,
    SamplingParams,
    Token,
)
from engine.runner.model_runner import ModelRunner, PendingResult
from engine.scheduling.events import ImageEncoded
from engine.scheduling.kv.block_pool import BlockPool
from engine.scheduling.scheduler import Scheduler

# So many tokens are asked for after prompts of these lengths. The second outgrows the windows as it
# is decoded, and the third has several chunks.
_ON_A_GPU = 12, (1, 17, 70)
_REHEARSAL = 2, (3,)
# A token may be this far below the best logit, since sums in another order can turn a near tie.
_NEAR_TIE = 1e-3


def check_tokens(shard: slice) -> dict[str, Any]:
    if reason := missing_transformers():
        return {"skipped": reason}
    chosen = families()
    if is_interpreted():
        chosen = {"llama": {"num_hidden_layers": 1, "num_attention_heads": 2}}
    sizes = _REHEARSAL if is_interpreted() else _ON_A_GPU
    return compare_each(
        list(chosen)[shard], lambda name: compare_family(name, chosen[name], "triton", *sizes)
    )


def compare_each(families: Iterable[str], compare: Callable[[str], None]) -> dict[str, Any]:
    """One family's failure does not keep the others from being compared."""
    from transformers.utils.logging import disable_progress_bar, set_verbosity_error

    disable_progress_bar()
    set_verbosity_error()  # It would advise on faster kernels for each recurrent model.
    failures, names = {}, list(families)
    for name in names:
        try:
            compare(name)
        except Exception as error:
            traceback.print_exc()
            failures[name] = f"{type(error).__name__}: {error}"
    return {"passed": not failures, "families": names, "failures": failures}


def missing_transformers() -> str | None:
    """Returns why this host's transformers cannot serve as the oracle, with the fix."""
    pyproject = (Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8")
    [floor] = re.findall(r'"transformers>=([\d.]+)"', pyproject)
    fix = f"Run `pip install 'transformers>={floor}'`, and then this part alone"
    try:
        from transformers import __version__ as version
    except ImportError as error:
        return f"transformers cannot be imported ({error}). {fix}"
    if _release(version) < _release(floor):
        return f"transformers {version} is too old. {fix}"
    return None


def families() -> dict[str, dict[str, Any]]:
    """Returns a model type for each of our architectures, with any keys beside its usual ones."""
    from gpucheck.tiny_checkpoints import ARCHITECTURES, FAMILIES, LATENT_FAMILIES

    usual = ("llama", "qwen2", "qwen3", *ARCHITECTURES, *FAMILIES, "granitemoe")
    shared = {"granitemoeshared": {"shared_intermediate_size": 56}}
    return {name: {} for name in usual} | LATENT_FAMILIES | shared


def compare_family(
    name: str, keys: dict[str, Any], backend: str, count: int, lengths: Sequence[int]
) -> None:
    from gpucheck.tiny_checkpoints import load_model, random_model

    generator = random.Random(name)
    prompts = [generator.choices(range(256), k=length) for length in lengths]
    with tempfile.TemporaryDirectory() as folder:
        random_model(name, **keys).save_pretrained(folder)
        theirs, longest = load_model(Path(folder)), max(lengths) + count
        settings = EngineSettings(
            model=describe_model(Path(folder), "float32"),
            backend=backend,
            capacity=Capacity(64, 16, len(prompts)),
            max_model_len=longest,
            max_num_batched_tokens=min(32, longest),
            capture_sizes=(1, len(prompts)),
            async_scheduling=True,
        )
        answers = generate(
            settings, [ResumeRecord(tuple(p), SamplingParams(count)) for p in prompts]
        )
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.inference_mode():
            given = torch.tensor([prompt + answer[:-1]])
            logits = theirs(given, use_cache=False).logits[0, len(prompt) - 1 :]
        require_best(answer, logits, len(prompt))


def require_best(answer: list[int], logits: torch.Tensor, prompt_tokens: int) -> None:
    """`logits` are transformers', with a row for each token of the answer."""
    gaps = logits.amax(1) - logits[range(len(answer)), answer]
    assert (gaps < _NEAR_TIE).all(), (
        f"after a prompt of {prompt_tokens} tokens we give {answer}, and transformers would"
        f" choose {logits.argmax(1).tolist()} at those places"
    )


def generate(settings: EngineSettings, records: Sequence[ResumeRecord]) -> list[list[int]]:
    """Runs the requests as a decode worker would: in chunks and graphs, with two steps queued."""
    runner, counters = ModelRunner(settings), Counters()
    runner.cache.fill(torch.nan)  # Whatever reads a slot before its write then gives no token.
    graphs = GraphRunner(runner, settings.capture_sizes, counters)
    pool, policy = BlockPool(settings.capacity.blocks), DecodePolicy(settings)
    scheduler = Scheduler(settings, pool, counters, policy)
    answers: dict[AttemptId, list[int]] = {}
    for index, record in enumerate(records):
        answers[key := AttemptId(str(index))] = []
        scheduler.add(key, record, remote_kv=False)
    queued: deque[PendingResult] = deque()
    if tower := runner.tower:
        tower.start(lambda: None)
    while scheduler.waiting or scheduler.running:
        scheduler.admit()
        while tower and (op := scheduler.images.take_encode(scheduler.awaits_connector)):
            scheduler.images.end_encode(ImageEncoded(tower.encode(op.image), 0.0))
        while len(queued) < 2 and (step := scheduler.schedule()):
            queued.append(graphs.start(step))
        scheduler.record(queued.popleft()())
        for news in scheduler.drain():
            assert isinstance(news, Token), f"a request ended early: {news}"
            answers[news.key].append(news.token_id)
    assert counters.graph_steps, "no step replayed a graph"
    return list(answers.values())


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
