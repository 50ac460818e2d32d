"""Clients that can tell which model has answered, and whose connection a dead router had."""

import contextlib
import http.client
import json
import math
import time
from dataclasses import dataclass

from tests.soak.load import Load

HANG_S = 120


@dataclass
class RouterDeath:
    """The ports are the clients' ends of the connections, as the router was stopped."""

    stopped_at: float
    own_ports: frozenset = frozenset()
    others_ports: frozenset = frozenset()
    ended_at: float = math.inf

    def explains(self, broken):
        if broken.began_at > self.ended_at or broken.ended_at < self.stopped_at:
            return False
        # A connection that waits in its queue belongs to no process yet, and ends with it too.
        was_queued = not broken.was_answered and broken.port not in self.others_ports
        return broken.port in self.own_ports or was_queued


@dataclass(frozen=True)
class Break:
    port: int
    began_at: float
    ended_at: float
    was_answered: bool
    error: str


class WitnessedLoad(Load):
    """Each case is a prompt, the answer of each model by its name, and the sampling fields."""

    def __init__(self, cluster, cases, seed, key, model):
        super().__init__(cluster, cases, seed)
        self.key, self.breaks = key, []
        self._models = [{model}]  # Each entry names the models that could answer for a time.

    def expect(self, *models):
        self._models.append(set(models))

    def wait_for_more(self, requests):
        self.wait_for(self.outcomes.total() + requests)

    def _ask(self, chance):
        prompt, answers, sampling = chance.choice(self._cases)
        length = len(next(iter(answers.values())))
        wanted = chance.randrange(length) + 1 if chance.random() < 0.1 else None
        body = {"prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "return_token_ids": True} | sampling
        period, tokens = len(self._models) - 1, []
        outcome = self._stream(body, tokens, wanted)
        allowed = set().union(*self._models[period:])
        matching = [name for name in allowed if answers[name][: len(tokens)] == tokens]
        if not matching or (outcome == "right" and len(tokens) != length):
            return "wrong"
        return f"right: {matching[0]}" if outcome == "right" else outcome

    def _stream(self, body, tokens, wanted):
        """Each request has a connection of its own, so that its port tells its router."""
        began_at, response = time.monotonic(), None
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection("127.0.0.1", self._cluster.base, timeout=HANG_S)
        port = 0
        try:
            with contextlib.closing(connection):
                connection.connect()
                port = connection.sock.getsockname()[1]
                connection.request("POST", "/v1/completions", json.dumps(body), headers)
                with connection.getresponse() as response:
                    return _read(response, tokens, wanted)
        except TimeoutError:
            return "hang"
        except ConnectionRefusedError:
            time.sleep(0.1)
            return "refused"
        except (OSError, http.client.HTTPException) as error:
            ended_at = time.monotonic()
            self.breaks.append(Break(port, began_at, ended_at, bool(response), repr(error)))
            return "broken"


def _read(response, tokens, wanted):
    if response.status != 200:
        return f"error {response.status}: {json.load(response)['error']['message']}"
    pending = b""
    while data := response.read1():  # It raises an error if the body ends before its last chunk.
        *lines, pending = (pending + data).split(b"\n")
        for line in (line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: ")):
            if line == b"[DONE]":
                return "right"
            if "error" in (event := json.loads(line)):
                return f"error in the stream: {event['error']['message']}"
            tokens += event["choices"][0]["token_ids"]
            if wanted and len(tokens) >= wanted:
                return "hung up"
    return "ended unseen"
