"""The error that is the user's to fix, and a way to report several at once."""

import contextlib
from collections.abc import Iterator

_MAX_ERRORS = 50


class ConfigError(Exception):
    """A cluster file, model or machine that cannot work. Each line names a cause and a fix."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.args))


class ConfigErrors:
    """Collects the errors of checks that do not depend on each other."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def add(self, *messages: str) -> None:
        self.messages += (message for message in messages if message not in self.messages)
        if len(self.messages) >= _MAX_ERRORS:
            raise ConfigError(*self.messages)

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.add(*error.args)

    def raise_any(self) -> None:
        if self.messages:
            raise ConfigError(*self.messages)


class ImageError(Exception):
    """An image cannot be used. The message says why, and calls the image "it"."""


class AdapterError(Exception):
    """A LoRA adapter cannot be applied. The message says why, and calls the adapter "it"."""
