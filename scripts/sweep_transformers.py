"""Runs `model_impl: transformers` on a tiny model of every type that generates text.

    python -m scripts.sweep_transformers [--backend NAME] [MODEL_TYPE ...]

A served model must give plain transformers' logits at every position of three prompts, and then its
greedy tokens. The prompts share their steps, come in chunks, and outgrow the window. The exit
status is 1 if any model is misread. docs/transformers.md lists the outcomes.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import textwrap
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# Some config classes would fetch another model's config. The hub's client reads this on import.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from msgspec.structs import replace
from torch import Tensor
from transformers.models.auto import modeling_auto

from engine.backends.base import BackendOptions
from engine.backends.loader import create_backend
from engine.errors import ConfigError
from engine.models.architectures.common import UnsupportedModelError
from engine.models.hf_config import describe_model
from engine.models.native_config import one_line
from engine.models.spec import ModelSpec
from engine.models.transformers_impl.comparison import BLOCK_SIZE, distances, step_of
from engine.models.transformers_impl.config import model_class, quietly
from engine.models.transformers_impl.model import TransformersModel
from scripts.tiny_models import VOCAB, tiny_config, write_tiny_model

_PROMPT_TOKENS = (90, 41, 5)
_CHUNK_TOKENS = (19, 25, 2)
_STEP_TOKENS = sum(_CHUNK_TOKENS)
_ANSWER_TOKENS = 8
_TOLERANCE = 1e-3
_MEMORY_BYTES = 4 << 30
_TIMEOUT_S = 120

Outcome = tuple[str, str]  # It is a verdict and its reason.


def our_answers(spec: ModelSpec, name: str, prompts: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Returns each prompt with its greedy answer, and the logits after all but the last token."""
    backend = create_backend(name, BackendOptions(torch.float32))
    lengths = [len(prompt) + _ANSWER_TOKENS for prompt in prompts]
    model = TransformersModel(spec, backend, max(lengths), _STEP_TOKENS, _STEP_TOKENS)
    blocks = len(prompts) * -(-max(lengths) // BLOCK_SIZE)
    own = spec.transformers.caches("float32") if spec.transformers else ()
    caches = [backend.attention.allocate_cache(each, blocks, BLOCK_SIZE) for each in own]
    ids = torch.zeros(len(prompts), max(lengths), dtype=torch.int64)
    logits = torch.zeros(*ids.shape, spec.vocab_size)
    for row, prompt in enumerate(prompts):
        ids[row, : len(prompt)] = prompt
    done = [0] * len(prompts)
    while done != [length - 1 for length in lengths]:
        ends = [
            min(at + size, len(prompt)) if at < len(prompt) else min(at + 1, length - 1)
            for at, size, prompt, length in zip(done, _CHUNK_TOKENS, prompts, lengths, strict=True)
        ]
        batch, rows = step_of(ids, list(zip(done, ends, strict=True)))

        def score(states: Tensor, at: tuple[Tensor, Tensor] = (rows, batch.positions)) -> None:
            logits[at] = model.head(states)

        chosen = model.forward(batch, caches, lambda _: None, score).argmax(1)
        for row, token in zip(rows[batch.logit_tokens].tolist(), chosen, strict=True):
            if ends[row] >= len(prompts[row]):
                ids[row, ends[row]] = token
        done = ends
    return [(ids[row, :n], logits[row, : n - 1]) for row, n in enumerate(lengths)]


@torch.no_grad()
def misreading(plain: Any, ids: Tensor, logits: Tensor) -> str | None:
    expected = plain(input_ids=ids[None, :-1], use_cache=False).logits[0]
    in_use = expected.amin(0) > -1e4
    if (worst := distances(logits[:, in_use], expected[:, in_use]).max()) > _TOLERANCE:
        return f"its logits differ by {worst:.2g} of their spread"
    generated = greedy_answer(plain, ids[:-_ANSWER_TOKENS])
    return None if generated == ids.tolist() else "its greedy tokens differ"


def greedy_answer(plain: Any, prompt: Tensor) -> list[int]:
    plain.generation_config = transformers.GenerationConfig()  # No token ends the answer.
    inputs = {"input_ids": prompt[None], "attention_mask": torch.ones_like(prompt[None])}
    ids: list[int] = plain.generate(**inputs, max_new_tokens=_ANSWER_TOKENS)[0].tolist()
    return ids


def examine(model_type: str, backend: str, folder: Path) -> Outcome:
    try:
        write_tiny_model(folder, config := tiny_config(model_type))
        kind, _ = model_class(config)
        plain = kind.from_pretrained(folder, attn_implementation="eager", use_kernels=False)
        greedy_answer(plain, torch.arange(20))
        failure = None
    except Exception as error:
        failure = f"{type(error).__name__}: {one_line(error)[:150]}"
        try:
            transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
        except Exception:
            return "not built", failure
    try:
        # Without a tiny model, the default config can still be refused.
        spec = describe_model(folder, "float32", model_impl="transformers")
    except UnsupportedModelError as refusal:
        if failure and "which fails" in str(refusal):
            return "not built", failure
        return "refused", "; ".join(refusal.needs)
    except ConfigError:
        if not failure:
            raise
    if failure:
        return "not built", failure
    longest = spec.max_positions - _ANSWER_TOKENS
    prompts = [torch.randint(VOCAB, (min(size, longest),)) for size in _PROMPT_TOKENS]
    try:
        answers = our_answers(spec, backend, prompts)
    except ConfigError as error:
        return "refused", f"as the worker starts: {error}"
    for ids, logits in answers:
        if problem := misreading(plain, ids, logits):
            return "MISREAD", problem
    # Most checkpoints are in 16 bits, where modules mix dtypes. A worker tests itself as it starts.
    half = create_backend(backend, BackendOptions(torch.bfloat16))
    TransformersModel(replace(spec, dtype="bfloat16"), half, BLOCK_SIZE, 1, 1)
    limit = spec.transformers and spec.transformers.context_limit
    return "served", f"its context is cut, because {limit}" if limit else ""


def _child(model_type: str, backend: str, folder: Path, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    try:
        with quietly():
            pipe.send(examine(model_type, backend, folder))
    except Exception as error:
        pipe.send(("FAILED", f"{type(error).__name__}: {one_line(error)[:300]}"))


def in_own_process(model_type: str, backend: str) -> Outcome:
    ours, theirs = multiprocessing.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        arguments = model_type, backend, Path(folder), theirs
        child = multiprocessing.get_context("fork").Process(target=_child, args=arguments)
        child.start()
        theirs.close()
        try:
            outcome: Outcome = ours.recv() if ours.poll(_TIMEOUT_S) else ("FAILED", "it hung")
        except EOFError:
            outcome = "FAILED", "its process died"
        child.kill()
        child.join()
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument(
        "--multimodal", action="store_true", help="sweep the other multimodal types"
    )
    options = parser.parse_args()
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys()
    multimodal = modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.keys() - causal
    torch.set_num_threads(1)
    by_verdict = defaultdict(list)
    for model_type in options.types or sorted(multimodal if options.multimodal else causal):
        verdict, reason = in_own_process(model_type, options.backend)
        by_verdict[verdict].append(model_type)
        print(f"{model_type:28}{verdict:11}{reason}", flush=True)
    print(f"\ntransformers {transformers.__version__}")
    for verdict, types in by_verdict.items():
        print(
            textwrap.fill(
                f"{len(types)} {verdict}: {', '.join(types)}", 100, break_on_hyphens=False
            )
        )
    return 1 if by_verdict.keys() & {"MISREAD", "FAILED"} else 0


if __name__ == "__main__":
    sys.exit(main())
