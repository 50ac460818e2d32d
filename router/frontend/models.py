"""The models that take new requests. There are two while `cluster apply` changes the model."""

import random
from collections.abc import Callable, Mapping, Sequence

from engine.protocol.messages import Adapter
from router.adapter_table import AdapterTable
from router.errors import ApiError
from router.frontend.input_processor import InputProcessor, PoolTokens
from router.session.messages import ModelRoom

_NAMED_ADAPTERS = 20  # An error lists no more.


class Models:
    """Any thread may use it."""

    def __init__(
        self,
        processors: Sequence[InputProcessor],
        rooms: Callable[[], Mapping[int, ModelRoom]],
        adapters: AdapterTable,
    ) -> None:
        """The newest model comes last. `rooms` says what the workers of each version can take."""
        self.processors, self._rooms, self._adapters = processors, rooms, adapters
        self.by_name = {name: each for each in processors for name in each.served.names}
        self.has_vision = any(each.served.vision for each in processors)

    @property
    def by_adapter(self) -> dict[str, InputProcessor]:
        """The keys are the names of the adapters that are served now."""
        adapters = self._adapters.adapters
        return {each.name: model for model in self.processors for each in adapters(model.served)}

    def choose(self, name: str) -> InputProcessor:
        return self.choose_with_adapter(name)[0]

    def choose_with_adapter(self, name: str) -> tuple[InputProcessor, Adapter | None]:
        """Models that share a name share its requests, in proportion to their workers."""
        named: list[tuple[InputProcessor, Adapter | None]] = [
            (each, None) for each in self.processors if not name or name in each.served.names
        ]
        named = named or [
            (each, adapter)
            for each in self.processors
            if (adapter := self._adapters.find(each.served, name))
        ]
        if not named:
            served = ", ".join([*self.by_name, *list(self.by_adapter)[:_NAMED_ADAPTERS]])
            message = f"The model `{name[:200]}` does not exist. This server has: {served}."
            raise ApiError(404, message, "model", "model_not_found")
        if len(named) > 1 and any(weights := [self._room(each).final_workers for each, _ in named]):
            return random.choices(named, weights)[0]
        return named[-1]

    def pool_tokens(self, processor: InputProcessor) -> PoolTokens:
        room = self._room(processor)
        return PoolTokens(room.prefill_tokens, room.decode_tokens)

    def _room(self, processor: InputProcessor) -> ModelRoom:
        return self._rooms().get(processor.served.version) or ModelRoom()
