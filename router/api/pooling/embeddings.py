"""OpenAI's /v1/embeddings."""

import base64
import contextlib
import time
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from engine.models.spec.pooling import PoolingSpec
from router.api.json_pieces import JsonArray
from router.api.pooling.handler import Outcome, Plan
from router.errors import ApiError, wrong_route
from router.executor import Checkpoint
from router.frontend.pooling.processor import PoolingProcessor
from router.frontend.pooling.request import PoolingOptions

_NUMBER_BYTES = {"float": 22, "base64": 6}


class EmbeddingBody(PoolingOptions, frozen=True, kw_only=True):
    input: str | list[int | str | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1, le=1 << 30)] | None = None
    add_special_tokens: bool = True

    def inputs(self) -> list[str] | list[list[int]]:
        if isinstance(self.input, str):
            return [self.input]
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(self.input, list[str])
        with contextlib.suppress(msgspec.ValidationError):
            return [msgspec.convert(self.input, list[int])]
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(self.input, list[list[int]])
        message = "A list of inputs must hold only texts, or only lists of token ids."
        raise ApiError(400, message, "input")


class PoolingUsage(Struct):
    prompt_tokens: int
    total_tokens: int


class Embedding(Struct):
    index: int
    object: Literal["embedding"]
    embedding: list[float] | str


class EmbeddingList(Struct):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[Embedding]
    usage: PoolingUsage


def plan_embeddings(body: EmbeddingBody, processor: PoolingProcessor, check: Checkpoint) -> Plan:
    spec, encoding = processor.spec, body.encoding_format
    if spec.task != "embed":
        raise wrong_route(processor.served.names[0], "give embeddings. Use /v1/rerank or /v1/score")
    size, given = _dimensions(body.dimensions, spec), body.inputs()
    normalizes = spec.normalizes if body.use_activation is None else body.use_activation
    inputs = processor.embedding_inputs(given, body, "input", check, body.add_special_tokens)

    def reply(outcome: Outcome) -> EmbeddingList:
        vectors = outcome.results[:, :size]
        data: Any = JsonArray()
        for index, row in enumerate(normalized(vectors) if normalizes else vectors):
            shown = row.tolist() if encoding == "float" else _base64(row)
            data.extend([Embedding(index, "embedding", shown)])
        name, usage = f"embd-{outcome.request_id}", PoolingUsage(outcome.tokens, outcome.tokens)
        return EmbeddingList(name, "list", int(time.time()), outcome.model, data, usage)

    return Plan(inputs, reply, len(inputs) * size * _NUMBER_BYTES[encoding])


def normalized(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return np.asarray(vectors / lengths)


def _base64(vector: np.ndarray) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _dimensions(wanted: int | None, spec: PoolingSpec) -> int:
    if wanted is None or wanted == spec.dimensions:
        return spec.dimensions
    if wanted > spec.dimensions:
        message = f"`dimensions` is {wanted}, but this model's vectors have {spec.dimensions}."
        raise ApiError(400, message, "dimensions")
    if (known := spec.matryoshka_dimensions) and wanted not in known:
        listed = ", ".join(map(str, known))
        raise ApiError(400, f"For this model, `dimensions` is one of: {listed}.", "dimensions")
    return wanted
