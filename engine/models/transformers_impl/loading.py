"""Has transformers build a model from the spec's config and the checkpoint's tensors.

It is never given the folder, so it can read no other config, adapter or code from there.
"""

import contextlib
import logging
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from engine.errors import ConfigError
from engine.models.checkpoint import Checkpoint
from engine.models.inventory import Inventory
from engine.models.native_config import one_line
from engine.models.spec import ModelSpec
from engine.models.spec.transformers import TransformersSpec
from engine.models.transformers_impl.config import build_config, model_class, pooling_class, quietly
from engine.models.transformers_impl.stand_in import meta_model

log = logging.getLogger(__name__)


def load_pretrained(spec: ModelSpec, own: TransformersSpec, experts: str | None) -> Any:
    """The model is on the host, and its tensors may still be views of the files."""
    kind, config = _class_and_config(spec, own)
    options = {"attn_implementation": "eager", "experts_implementation": experts}
    return load_part(spec, kind, config, lambda name: True, own.unused_modules, **options)


def load_part(
    spec: ModelSpec,
    kind: Any,
    config: Any,
    is_wanted: Callable[[str], bool],
    unused_modules: Iterable[str] = (),
    **options: Any,
) -> Any:
    """Builds a class from those of the checkpoint's tensors whose names are wanted."""
    tensors = (
        _stored_tensors(spec, is_wanted) if spec.folder else _dummy_tensors(spec, kind, config)
    )
    # Whatever transformers adds to dummy weights must be the same in every worker.
    torch.default_generator.manual_seed(0)
    try:
        with quietly():
            model, report = kind.from_pretrained(
                None,
                config=config,
                state_dict=tensors,
                dtype=getattr(torch, spec.dtype),
                use_kernels=False,  # Those would be code from the hub.
                ignore_mismatched_sizes=True,  # They are refused below, by name.
                output_loading_info=True,
                **options,
            )
    except (RuntimeError, ValueError, OSError) as error:
        raise ConfigError(
            f"model: transformers cannot load the weights in {spec.folder} ({one_line(error)})"
        ) from error
    # transformers would go on with random values in place of these.
    unused = tuple(f"{name}." for name in unused_modules)
    for problem, names in (
        ("lack", report["missing_keys"]),
        ("have another shape for", [name for name, *_ in report["mismatched_keys"]]),
    ):
        if spec.folder and (needed := [name for name in names if not name.startswith(unused)]):
            raise ConfigError(
                f"model: the weights in {spec.folder} {problem} {_some(needed)},"
                " which config.json calls for"
            )
    if extra := report["unexpected_keys"]:
        log.warning(
            "model: these tensors are not used, because config.json does not call for them: %s",
            _some(extra),
        )
    return model


def _class_and_config(spec: ModelSpec, own: TransformersSpec) -> tuple[Any, Any]:
    config = build_config(own.config)
    if spec.pooling:
        return pooling_class(config, spec.pooling.head), config
    return model_class(config)


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


def _stored_tensors(spec: ModelSpec, is_wanted: Callable[[str], bool]) -> dict[str, Tensor]:
    file_of = {name: path for name, path in Inventory(spec).file_of.items() if is_wanted(name)}
    with contextlib.ExitStack() as stack:
        files = {path: stack.enter_context(safe_open(path, "pt")) for path in {*file_of.values()}}
        return {name: files[path].get_tensor(name) for name, path in file_of.items()}


def _dummy_tensors(spec: ModelSpec, kind: Any, config: Any) -> dict[str, Tensor]:
    """Buffers are left to transformers, which gives them the values of an untrained model."""
    model = meta_model(kind, deepcopy(config))  # It would leave the config with eager attention.
    checkpoint, tensors = Checkpoint(spec, torch.device("cpu")), {}
    for name, parameter in model.named_parameters():
        noise = checkpoint.read_tensor(name, (*parameter.shape,) or (1,)).view(parameter.shape)
        is_gain = parameter.ndim == 1 and name.endswith(".weight")
        tensors[name] = torch.ones_like(noise) if is_gain else noise
    return tensors
