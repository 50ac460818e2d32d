"""What images do to a running stream, and whether their answers are those of transformers.

A stream runs alone, and then while the pictures arrive together. Each picture is then sent again,
and once more with another text before it. With --check, transformers answers them too, and a last
answer has its decode worker killed.

Usage: python -m benchmarks.images PICTURE... [--file FILE] [--set KEY=VALUE]... [--check]
"""

import argparse
import base64
import itertools
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import openai

from benchmarks.resume import cluster, status

MODEL, QUESTION, TOKENS = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this picture.", 40
QUIET_S, STREAM_TOKENS = 5.0, 400


class Answer(NamedTuple):
    token_ids: list[int]
    first_token_s: float


def tokens(client: openai.OpenAI, content: Any, count: int) -> Iterator[int]:
    with client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": content}],
        max_tokens=count,
        temperature=0,
        stream=True,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    ) as chunks:
        for chunk in chunks:
            yield from getattr(chunk.choices[0], "token_ids", None) or ()


def ask(
    client: openai.OpenAI, picture: Path, before: str = "", midway: Callable[[], None] | None = None
) -> Answer:
    url = f"data:image/jpeg;base64,{base64.b64encode(picture.read_bytes()).decode()}"
    content = [{"type": "text", "text": before}] if before else []
    image = {"type": "image_url", "image_url": {"url": url}}
    started = time.monotonic()
    stream = tokens(client, [*content, image, {"type": "text", "text": QUESTION}], TOKENS)
    first, first_s = next(stream), time.monotonic() - started
    early = [*itertools.islice(stream, 5)]
    if midway:
        midway()
    return Answer([first, *early, *stream], first_s)


def print_gaps(client: openai.OpenAI, label: str, is_over: Callable[[], bool]) -> None:
    """One stream follows another, so that a long context does not widen the gaps."""
    gaps_ms: list[float] = []
    while not is_over():
        stream = tokens(client, "Tell me a story.", STREAM_TOKENS)
        times = [time.monotonic() for _ in itertools.takewhile(lambda _: not is_over(), stream)]
        gaps_ms += (1000 * (b - a) for a, b in itertools.pairwise(times))
    median, p99 = statistics.median(gaps_ms), statistics.quantiles(gaps_ms, n=100)[-1]
    print(f"gaps {label}: median {median:.1f} ms, p99 {p99:.1f} ms, longest {max(gaps_ms):.0f} ms")


def measure(client: openai.OpenAI, pictures: list[Path]) -> list[Answer]:
    end = time.monotonic() + QUIET_S
    print_gaps(client, "alone", lambda: time.monotonic() > end)
    with ThreadPoolExecutor(len(pictures)) as threads:
        asked = [threads.submit(ask, client, picture) for picture in pictures]
        print_gaps(client, "beside the pictures", lambda: all(each.done() for each in asked))
    answers = [each.result() for each in asked]
    for picture, answer in zip(pictures, answers, strict=True):
        again, moved = ask(client, picture), ask(client, picture, "Here is a picture.")
        assert again.token_ids == answer.token_ids
        print(
            f"{picture.name}: first token in {answer.first_token_s:.1f} s,"
            f" in {again.first_token_s:.2f} s again,"
            f" and in {moved.first_token_s:.1f} s after other text"
        )
    return answers


def kill_decode_worker() -> None:
    pids = (worker["pid"] for worker in status()["workers"] if worker["role"] == "decode")
    os.kill(next(pids), signal.SIGKILL)


def transformers_tokens(pictures: list[Path]) -> Iterator[list[int]]:
    import torch
    import transformers

    processor: Any = transformers.AutoProcessor.from_pretrained(MODEL)
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(
        MODEL, dtype=torch.float32
    )
    for picture in pictures:
        content = [{"type": "image", "path": str(picture)}, {"type": "text", "text": QUESTION}]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, eos_token_id=None)
        yield output[0, -TOKENS:].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", nargs="+", type=Path)
    parser.add_argument("--file", default=str(Path(__file__).parents[1] / "deploy/2p1d.yaml"))
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    pictures, settings = options.pictures, [f"model={MODEL}", "dtype=float32", *options.set]
    with tempfile.TemporaryDirectory() as os.environ["KVBATON_HOME"]:
        cluster("up", options.file, "--detach", *(f"--set={each}" for each in settings))
        try:
            client = openai.OpenAI(base_url=f"{status()['url']}/v1", api_key="none", max_retries=0)
            answers = measure(client, pictures)
            if options.check:
                answers.append(ask(client, pictures[0], midway=kill_decode_worker))
        finally:
            cluster("down")
    if options.check:
        expected = [*transformers_tokens(pictures)]
        labels = [*(each.name for each in pictures), f"{pictures[0].name}, with a worker killed"]
        for label, answer, theirs in zip(labels, answers, [*expected, expected[0]], strict=True):
            print(f"{label}: {'equal to' if answer.token_ids == theirs else 'NOT'} transformers'")


if __name__ == "__main__":
    main()
