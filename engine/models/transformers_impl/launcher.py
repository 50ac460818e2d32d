"""Has describe.py examine a model, from a process that need not have torch.

The command line hides torch from transformers, so it starts a child process for that.
"""

import importlib
import os
import subprocess
import sys
from typing import Any

import msgspec

from engine.errors import ConfigError
from engine.models.architectures.common import unsupported
from engine.models.spec import Dtype, ModelSpec
from engine.models.spec.pooling import PoolingSpec

_DESCRIBE = "engine.models.transformers_impl.describe"
_TIMEOUT_S = 900
# Importing or building some models would otherwise fetch kernels or configs from the hub.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0"}


class Question(msgspec.Struct, frozen=True):
    folder: str
    dtype: Dtype | None
    overrides: dict[str, Any]
    pooling: PoolingSpec | None = None


class Answer(msgspec.Struct, frozen=True):
    """One of its fields is set."""

    spec: ModelSpec | None = None
    needs: tuple[str, ...] = ()
    error: str = ""


def describe_on_transformers(question: Question) -> ModelSpec:
    """Raises UnsupportedModelError with all that the model is found to need."""
    if sys.modules.get("torch"):
        answer: Answer = importlib.import_module(_DESCRIBE).answer(question)
    else:
        answer = _ask_child(question)
    if answer.spec:
        return answer.spec
    raise unsupported(*answer.needs) if answer.needs else ConfigError(answer.error)


def _ask_child(question: Question) -> Answer:
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", _DESCRIBE],
            input=msgspec.msgpack.encode(question),
            capture_output=True,
            env=os.environ | _OFFLINE,
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        reason = f"it took over {_TIMEOUT_S} s"
    else:
        if not child.returncode:
            return msgspec.msgpack.decode(child.stdout, type=Answer)
        lines = child.stderr.decode(errors="replace").strip().splitlines()
        reason = lines[-1] if lines and child.returncode > 0 else f"status {child.returncode}"
    raise ConfigError(
        f"model: the process that tries it on transformers failed ({reason}). Check that torch can"
        " be imported, and that the sizes in config.json are right"
    )
