"""A pooling cluster's throughput beside sentence-transformers', in float32 on the same cores.

The cluster's figure includes the router, the dispatcher and this client, which share those cores.

Usage: python -m benchmarks.pooling [--set KEY=VALUE ...]
"""

import argparse
import contextlib
import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import openai
from sentence_transformers import CrossEncoder, SentenceTransformer

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How does a prompt reach the worker that writes its answer?"
PORT, ROUNDS = 8731, 3
# Each workload has so many texts, of so few to so many words.
WORKLOADS = {"sentences": (1024, 4, 30), "passages": (256, 40, 160)}
# Each way to send them has so many texts in a request, and so many requests at once.
CLIENTS = ((2048, 1), (32, 1), (32, 4), (1, 32))

Compute = Callable[[list[str]], Any]


def sample_texts(count: int, least_words: int, most_words: int) -> list[str]:
    words, rng = Path(__file__).with_name("english.txt").read_text().split(), random.Random(0)
    starts = [rng.randrange(len(words) - most_words) for _ in range(count)]
    return [" ".join(words[at : at + rng.randint(least_words, most_words)]) for at in starts]


@contextlib.contextmanager
def cluster(model: str, overrides: Sequence[str]) -> Iterator[openai.OpenAI]:
    command = str(Path(sys.executable).with_name("cluster"))
    keys = [f"--set={each}" for each in ("dtype=float32", f"router.port={PORT}", *overrides)]
    with tempfile.TemporaryDirectory() as home:
        run = functools.partial(
            subprocess.run, env=os.environ | {"KVBATON_HOME": home}, stdout=subprocess.DEVNULL
        )
        try:
            run([command, "up", model, "--detach", *keys], check=True)
            with openai.OpenAI(base_url=f"http://127.0.0.1:{PORT}/v1", api_key="none") as client:
                yield client
        finally:
            run([command, "down"])


def embed(client: openai.OpenAI, texts: list[str]) -> Any:
    return [each.embedding for each in client.embeddings.create(model=EMBEDDER, input=texts).data]


def score(client: openai.OpenAI, texts: list[str]) -> Any:
    reply: Any = client.post("/score", body={"queries": QUERY, "documents": texts}, cast_to=object)
    return [each["score"] for each in reply["data"]]


def timed(compute: Compute, texts: list[str], size: int, at_once: int) -> tuple[float, Any]:
    """Returns the texts for each second, and their results."""
    batches = [texts[at : at + size] for at in range(0, len(texts), size)]
    with ThreadPoolExecutor(at_once) as threads:
        started = time.perf_counter()
        results = list(threads.map(compute, batches))
        return len(texts) / (time.perf_counter() - started), np.concatenate(results)


def compare(name: str, ours: Compute, theirs: Compute) -> None:
    """sentence-transformers gets all texts at once, which lets it sort them, and is its best."""
    for workload, sizes in WORKLOADS.items():
        texts = sample_texts(*sizes)
        runs = [(theirs, len(texts), 1), *((ours, *client) for client in CLIENTS)]
        ours(texts[:64]), theirs(texts[:64])
        # They take turns, so that a noisy neighbour hits all alike.
        rounds = [[timed(run[0], texts, *run[1:]) for run in runs] for _ in range(ROUNDS)]
        rates = [statistics.median(rate for rate, _ in each) for each in zip(*rounds, strict=True)]
        print(f"{name}, {workload}: sentence-transformers {rates[0]:.0f} texts/s")
        for index, (size, at_once) in enumerate(CLIENTS, 1):
            difference = np.abs(rounds[0][index][1] - rounds[0][0][1]).max()
            print(
                f"  {min(size, len(texts)):4} a request, {at_once:2} at once: {rates[index]:5.0f}"
                f" texts/s, {rates[index] / rates[0]:.2f} times; differs by {difference:.1e}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    overrides = parser.parse_args().set
    embedder = SentenceTransformer(EMBEDDER, device="cpu")
    with cluster(EMBEDDER, overrides) as client:
        compare("embeddings", functools.partial(embed, client), embedder.encode)
    reranker = CrossEncoder(RERANKER, device="cpu")

    def predict(texts: list[str]) -> Any:
        return reranker.predict([(QUERY, text) for text in texts])

    with cluster(RERANKER, overrides) as client:
        compare("scores", functools.partial(score, client), predict)


if __name__ == "__main__":
    main()
