"""The checkpoints that a node must hold: the model's, and a drafter's if it has its own."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine.models.spec import ModelSpec


class WeightSource(msgspec.Struct, frozen=True):
    name: str  # It is a hub name or an absolute path.
    folder: str

    @property
    def commit(self) -> str | None:
        """Other nodes fetch this commit of a hub model. A model in a folder has none."""
        return None if Path(self.name).is_absolute() else Path(self.folder).name


def weight_sources(name: str, model: ModelSpec) -> list[WeightSource]:
    """`name` is the model's. With dummy weights, there are none."""
    named = [(name, model)]
    if model.drafter and model.drafter.name:
        named.append((model.drafter.name, model.drafter.model))
    return [WeightSource(name, spec.folder) for name, spec in named if spec.folder]


def in_folders(model: ModelSpec, folders: Mapping[str, str]) -> ModelSpec:
    """`folders` has a node's own folder for each of those that `cluster up` found."""
    drafter = model.drafter
    if drafter:
        drafter = replace(drafter, model=in_folders(drafter.model, folders))
    folder = model.folder and folders.get(model.folder, model.folder)
    return replace(model, folder=folder, drafter=drafter)
