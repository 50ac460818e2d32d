"""The adapters that are served: the cluster file's, with what the API has loaded and unloaded.

The dispatcher makes every change, and each router has a copy. Copies are merged by the latest
change to each name, in any order, so the table outlives the death of either kind of process.
"""

from collections.abc import Iterable

import msgspec

from engine.protocol.messages import Adapter
from router.config import RouterSettings, ServedModel
from router.errors import ApiError

MOST_ADAPTERS = 4096
_KEPT_REMOVALS = 1024


class AdapterChange(msgspec.Struct, frozen=True):
    name: str
    adapter: Adapter | None  # None removes the name.
    # It holds only for this model, and while the file's adapter of that name has this digest.
    model_identity: str
    file_digest: str
    call_id: str  # A router repeats a call if its session ends before the answer.
    made_at_ns: int


class AdapterTable:
    """Only the event loop changes it. Any thread may read it."""

    def __init__(self, settings: RouterSettings) -> None:
        self._changes: dict[str, AdapterChange] = {}
        self.settings = settings

    @property
    def changes(self) -> list[AdapterChange]:
        return list(self._changes.values())

    def find(self, model: ServedModel, name: str) -> Adapter | None:
        return self._changed(model, name, _in_file(model, name))

    def adapters(self, model: ServedModel) -> list[Adapter]:
        in_file = {adapter.name: adapter for adapter in model.adapters}
        found = (self._changed(model, name, in_file.get(name)) for name in in_file | self._changes)
        return [adapter for adapter in found if adapter]

    def merge(self, changes: Iterable[AdapterChange]) -> bool:
        """Returns whether any of them was news."""
        merged = dict(self._changes)
        for change in changes:
            if change.name not in merged or merged[change.name].made_at_ns < change.made_at_ns:
                merged[change.name] = change
        # An old removal only guards against a copy that is older still, unless it hides the file's.
        removals = (each for each in merged.values() if not (each.adapter or each.file_digest))
        for change in sorted(removals, key=lambda each: each.made_at_ns)[:-_KEPT_REMOVALS]:
            del merged[change.name]
        is_news, self._changes = merged != self._changes, merged
        return is_news

    def change(
        self, name: str, adapter: Adapter | None, may_replace: bool, call_id: str, now_ns: int
    ) -> AdapterChange:
        """Loads or unloads an adapter of the newest model, and returns what the copies lack."""
        model, last = self.settings.model, self._changes.get(name)
        if last and last.call_id == call_id:
            return last
        exists = self.find(model, name) is not None
        if not (adapter or exists):
            raise ApiError(404, f"No adapter `{name}` is loaded.", "lora_name", "model_not_found")
        if adapter and exists and not may_replace:
            message = f"The adapter `{name}` is loaded already. To replace it, set `load_inplace`."
            raise ApiError(400, message, "lora_name")
        if not exists and len(self.adapters(model)) >= MOST_ADAPTERS:
            raise ApiError(400, f"The limit is {MOST_ADAPTERS:,} adapters. Unload one first.")
        in_file = _in_file(model, name)
        made_at_ns = max(now_ns, last.made_at_ns + 1) if last else now_ns
        change = AdapterChange(
            name, adapter, model.identity, in_file.digest if in_file else "", call_id, made_at_ns
        )
        self.merge([change])
        return change

    def _changed(self, model: ServedModel, name: str, in_file: Adapter | None) -> Adapter | None:
        change, is_allowed = (
            self._changes.get(name),
            self.settings.config.allow_runtime_lora_updating,
        )
        if not (change and is_allowed and model.lora) or name in model.names:
            return in_file
        is_current = change.file_digest == (in_file.digest if in_file else "")
        fits = not change.adapter or change.adapter.rank <= model.lora.max_rank
        holds = is_current and fits and change.model_identity == model.identity
        return change.adapter if holds else in_file


def _in_file(model: ServedModel, name: str) -> Adapter | None:
    return next((adapter for adapter in model.adapters if adapter.name == name), None)
