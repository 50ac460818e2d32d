"""A generation: the workers that were started from one plan, and all that they have in common.

A cluster has one, except while `cluster apply` replaces its workers.
"""

import functools
from collections.abc import Mapping

import msgspec

from cluster.planning.deployment import DeploymentPlan
from cluster.planning.node.slots import named_replicas
from cluster.planning.placement import Placement
from cluster.planning.settings import served_model
from engine.config import TokenizerSource
from engine.protocol.messages import Role
from router.config import ServedModel
from router.frontend.tokenizer_source import tokenizer_source


class Generation(msgspec.Struct, dict=True, eq=False):
    plan: DeploymentPlan  # A change that touches no worker replaces it.
    weight_digests: dict[str, dict[str, str]]  # The keys are folders. A hub model has none.
    backend: str
    placement: Placement
    number: int = 0
    model_version: int = 0  # It is the number of the first generation that had this model.

    @property
    def model(self) -> ServedModel:
        return served_model(self.plan, self.model_version)

    @functools.cached_property
    def tokenizer(self) -> TokenizerSource:
        return tokenizer_source(self.model)

    def named(self, replicas: Mapping[Role, int]) -> dict[str, Role]:
        return named_replicas(replicas, self.number)
