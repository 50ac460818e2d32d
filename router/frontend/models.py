"""The models that take new requests. There are two while `cluster apply` changes the model."""

import random
from collections.abc import Callable, Mapping, Sequence

from router.errors import ApiError
from router.frontend.input_processor import InputProcessor, PoolTokens
from router.session.messages import ModelRoom


class Models:
    """Any thread may use it."""

    def __init__(
        self, processors: Sequence[InputProcessor], rooms: Callable[[], Mapping[int, ModelRoom]]
    ) -> None:
        """The newest model comes last. `rooms` says what the workers of each version can take."""
        self.processors, self._rooms = processors, rooms
        self.by_name = {name: each for each in processors for name in each.served.names}

    def choose(self, name: str) -> InputProcessor:
        """Models that share a name share its requests, in proportion to their workers."""
        named = [each for each in self.processors if not name or name in each.served.names]
        if not named:
            served = ", ".join(self.by_name)
            message = f"The model `{name[:200]}` does not exist. This server has: {served}."
            raise ApiError(404, message, "model", "model_not_found")
        if len(named) > 1 and any(weights := [self._room(each).final_workers for each in named]):
            return random.choices(named, weights)[0]
        return named[-1]

    def pool_tokens(self, processor: InputProcessor) -> PoolTokens:
        room = self._room(processor)
        return PoolTokens(room.prefill_tokens, room.decode_tokens)

    def _room(self, processor: InputProcessor) -> ModelRoom:
        return self._rooms().get(processor.served.version) or ModelRoom()
