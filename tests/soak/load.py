"""Clients that send requests without a pause, and check every token."""

import collections
import contextlib
import itertools
import random
import threading

import httpx

from engine.protocol.messages import Capacity
from tests.support.clusters import Refused, eventually
from tests.support.models import engine_settings, random_prompt
from tests.support.stepping import Stepper


def make_cases(folder, chance, count=60):
    """Half are sampled, and many share a prefix. Their answers come from one undisturbed engine."""
    engine, cases = Stepper(engine_settings(folder, Capacity(40, 16, 1))), []
    for index in range(count):
        prompt = random_prompt(48, index % 4)[: chance.randrange(49)]
        prompt += random_prompt(chance.randrange(1, 120), index)
        sampling = {"temperature": 0.9, "top_p": 0.95, "seed": index} if index % 2 else {}
        sampling |= {} if index % 5 else {"frequency_penalty": 0.5, "repetition_penalty": 1.1}
        length = chance.choice([1, 2, 10, 40, 150, 300])
        cases.append((prompt, engine.generate([(prompt, length)], **sampling)[0], sampling))
    return cases


class Load:
    def __init__(self, cluster, cases, seed, clients=6):
        self._cluster, self._cases, self._seeds = cluster, cases, itertools.count(1000 * seed)
        self._clients, self._outcomes = clients, []

    @property
    def outcomes(self):
        return collections.Counter(self._outcomes)

    @contextlib.contextmanager
    def running(self):
        stopping = threading.Event()

        def client(chance):
            while not stopping.is_set():
                self._outcomes.append(self._ask(chance))

        chances = [random.Random(next(self._seeds)) for _ in range(self._clients)]
        threads = [threading.Thread(target=client, args=[chance]) for chance in chances]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stopping.set()
            for thread in threads:
                thread.join()

    def wait_for(self, requests):
        eventually(lambda: len(self._outcomes) >= requests, 900)

    def _ask(self, chance):
        prompt, expected, sampling = chance.choice(self._cases)
        wanted = chance.randrange(len(expected)) + 1 if chance.random() < 0.1 else None
        tokens = []
        try:
            with contextlib.closing(
                self._cluster.stream(prompt, len(expected), **sampling)
            ) as stream:
                tokens.extend(itertools.islice(stream, wanted))
        except Refused as error:
            return f"error: {error}" if tokens == expected[: len(tokens)] else "wrong"
        except httpx.TimeoutException:
            return "hang"
        except httpx.HTTPError as error:
            return f"broken: {error!r}"
        return "wrong" if tokens != expected[:wanted] else "hung up" if wanted else "right"
