"""Which tensors a checkpoint stores, and under which names the model finds them.

Planning reads it too, so it imports no torch.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from engine.errors import ConfigError
from engine.models.hub import indexed_names, weight_files
from engine.models.spec import ModelSpec

HEAD = "lm_head.weight"
_EXPERT = re.compile(r"(.*\.experts\.)(\d+)\.(\w+)\.(weight|bias)")
_TOWER = re.compile(
    r"(model\.)?(visual|vision_(tower|model)|connector|mlp_AR|(mm_|multi_modal_)?projector)\."
)
# Other modalities, multi-token prediction and stored rotary tables are no part of the text model.
# Nor are the scales that were calibrated for a KV cache.
_NOT_SERVED = re.compile(
    rf"{_TOWER.pattern}|(model\.)?((vision|audio)_embedder|audio_tower|embed_(vision|audio)|mtp)\."
    r"|.*rotary_emb\.|.*_attn\.(kv|[qkv])_(scale|zero)"
)
_MATRIX_SUFFIXES = (".weight_packed", ".qweight", ".weight")
_HALVES = ("gate_proj", "up_proj")
_COMPARED_BYTES = 1 << 20


class StackPlace(NamedTuple):
    """Where a tensor that holds all of a layer's experts has a matrix or a bias of one."""

    name: str  # A stack in MXFP4 has no tensor of just this name.
    tensor: str  # This one is stored, and its first dimension counts the experts.
    expert: int
    half: int | None  # In a stack that has gate above up, this is 0 or 1.


def uncalled_for(spec: ModelSpec, names: Iterable[str]) -> list[str]:
    """Returns those of the names that lie within the model's layers, and that it does not read."""
    in_layers = _served(spec, (name for name in names if ".layers." in name))
    called_for = set(spec.tensor_names()) if in_layers else set()
    return [name for name in in_layers if bare_name(name) not in called_for]


def stored_names(spec: ModelSpec) -> Collection[str]:
    """Returns the names of the checkpoint's tensors, or none if they cannot be known yet."""
    if not spec.folder:
        return ()
    if all(path.is_file() for path in weight_files(Path(spec.folder))):
        return Inventory(spec).file_of
    return indexed_names(Path(spec.folder))


def is_served(name: str) -> bool:
    """Returns whether a tensor can be a part of the text model."""
    return not _NOT_SERVED.match(name)


def is_of_tower(name: str) -> bool:
    """Returns whether a tensor belongs to a vision tower, or to the projector that follows it."""
    return bool(_TOWER.match(name))


def bare_name(name: str) -> str:
    """Returns what a part of a multimodal model would be called in its text model alone."""
    return name.replace("language_model.", "").replace("text_model.", "")


def _served(spec: ModelSpec, names: Iterable[str]) -> list[str]:
    spare = tuple(spec.spare_prefixes())
    return [name for name in names if is_served(name) and not bare_name(name).startswith(spare)]


class Inventory:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self._is_quantized = bool(spec.quantization and spec.quantization.is_stored)
        self.file_of: dict[str, Path] = {}
        self._copies: Counter[str] = Counter()
        # As in transformers, the index only lists the files, and a later file's tensor wins.
        for path in weight_files(Path(spec.folder)) if spec.folder else ():
            try:
                with safe_open(path, "numpy") as file:
                    names = file.keys()
            except (OSError, SafetensorError) as error:
                raise ConfigError(
                    f"model: cannot read {path} ({error}). Download or save it again"
                ) from error
            self.file_of |= dict.fromkeys(names, path)
            self._copies.update(names)

    def find(self, name: str) -> str | None:
        """A bare model's names lack the prefix, and a multimodal model's have a longer one."""
        prefix = self._spec.layers_name.partition(".")[0] + "."
        for each in self._spec.spellings(name):
            names = (
                each,
                each.removeprefix(prefix),
                prefix + each,
                each.replace(prefix, f"{prefix}language_model.", 1),
                each.replace(prefix, f"{prefix}text_model.", 1),
                f"language_model.{each}",
                f"language_model.{each.removeprefix(prefix)}",
            )
            if found := next((name for name in names if name in self.file_of), None):
                return found
        return None

    def find_matrix(self, name: str) -> str | None:
        """A checkpoint may store a quantised matrix under another suffix."""
        if not (self._is_quantized and name.endswith(".weight")):
            return self.find(name)
        found = (self.find(name.removesuffix(".weight") + suffix) for suffix in _MATRIX_SUFFIXES)
        return next(filter(None, found), None)

    def find_stack(self, name: str) -> StackPlace | None:
        """Some checkpoints hold each matrix of a layer's experts in one tensor."""
        if not _EXPERT.fullmatch(name) or self.find_matrix(name):
            return None
        for found in filter(None, map(_EXPERT.fullmatch, self._spec.spellings(name))):
            experts, number, matrix, kind = found.groups()
            stacks: dict[str, int | None] = {matrix: None}
            if matrix in _HALVES:
                stacks = {"gate_up_proj": _HALVES.index(matrix), matrix: None}
            suffixes = ("_bias",) if kind == "bias" else ("", "_blocks")
            for (stack, half), suffix in itertools.product(stacks.items(), suffixes):
                if tensor := self.find(experts + stack + suffix):
                    return StackPlace(tensor.removesuffix("_blocks"), tensor, int(number), half)
        return None

    def table_names(self) -> tuple[str, str]:
        """Returns the names of the embedding and of the output head, which are equal if tied.

        As in transformers, a tied checkpoint may store either one, and two that differ stay apart.
        """
        embedding = f"{self._spec.embedding_name}.weight"
        if not self._spec.tied_embeddings:
            return embedding, HEAD
        first, second = self.find_matrix(embedding), self.find_matrix(HEAD)
        if first and second and not self._are_equal(first, second):
            return embedding, HEAD
        return (HEAD, HEAD) if second and not first else (embedding, embedding)

    def warnings(self) -> list[str]:
        """Names the stored tensors that have no effect on the answers."""
        problems = {
            "are stored in several files, of which the last counts": [
                name for name, copies in self._copies.items() if copies > 1
            ],
            "are not used, because config.json does not call for them": self._unused(),
        }
        return [
            f"model: these tensors {problem}: {', '.join(names[:3])}"
            + (f" and {len(names) - 3} more" if len(names) > 3 else "")
            for problem, names in problems.items()
            if names
        ]

    def _unused(self) -> list[str]:
        spec, used = self._spec, set()
        for name in spec.tensor_names():
            stack = self.find_stack(name)
            used.add(stack.tensor if stack else self.find_matrix(name) or name)
        # A quantised matrix keeps its scales beside it.
        modules = {name.rpartition(".")[0] for name in used} if self._is_quantized else set()
        return [
            name
            for name in _served(spec, sorted(self.file_of.keys() - used))
            if name.endswith(".bias") or name.rpartition(".")[0] not in modules
        ]

    def _are_equal(self, first: str, second: str) -> bool:
        pairs = zip(self._content(first), self._content(second), strict=True)
        return all(ours == theirs for ours, theirs in pairs)

    def _content(self, name: str) -> Iterator[object]:
        """Yields a tensor's type and shape, and then its bytes. NumPy cannot hold a bfloat16."""
        with self.file_of[name].open("rb") as file:
            entry = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]
            yield entry["dtype"], entry["shape"]
            start, end = entry["data_offsets"]
            file.seek(start, 1)
            for at in range(start, end, _COMPARED_BYTES):
                yield file.read(min(_COMPARED_BYTES, end - at))
