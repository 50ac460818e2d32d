"""A stand-in model. A token is a hash of every value that its block tables lead to.

A layer is of the group "kv", "window" or "state". Each of its values hashes the one before. It
samples from all of them, from those in its window, or from its state, which is the last one.
"""

# Python hashes a tuple of integers alike in every process.
VOCABULARY = 1 << 20
_SCRUBBED = 0
_LOOPING_SEED = 2


def _value(layer, token_id, before):
    return hash((layer, token_id, before))


def _sample(layers, seed, position):
    drawn = hash((*map(tuple, layers), seed, position)) % VOCABULARY
    # These answers go round a short loop, so that drafts hold, and now and then stray from it.
    return position % 2 if seed[0] == _LOOPING_SEED and drawn % 8 else drawn


def adapted(token_ids, adapter):
    """An adapter changes every value that a token leaves in the cache."""
    return [
        token_id + VOCABULARY * (int(adapter.digest) if adapter else 0) for token_id in token_ids
    ]


def with_feature(token_id, digest, feature):
    """So does an image, and each row of its features in another way."""
    return token_id + VOCABULARY * hash((int(digest), feature))


def with_images(prompt_ids, images):
    embedded = list(prompt_ids)
    for image in images:
        positions = (position for span in image.spans for position in range(*span))
        for feature, position in enumerate(positions):
            embedded[position] = with_feature(embedded[position], image.digest, feature)
    return embedded


def oracle(prompt_ids, seed, count, shape, adapter=None):
    """The answer, with no blocks or handoff. `seed` is a request's, with its choice and model."""
    cache, pending, output = [[] for _ in shape.groups], prompt_ids, []
    firsts = [{"kv": 0, "window": -shape.window, "state": -1}[group] for group in shape.groups]
    for position in range(count):
        for layer, values in enumerate(cache):
            for token_id in adapted(pending, adapter):
                values.append(_value(layer, token_id, values[-1] if values else 1))
        seen = [values[first:] for values, first in zip(cache, firsts, strict=True)]
        pending = [_sample(seen, seed, position)]
        output += pending
    return output


def checksum(data):
    return hash(tuple(data))


class Cache:
    """One worker's pools: a value for each layer and slot, or for each layer and state."""

    def __init__(self, shape, engine):
        capacity, self._groups, self._window = engine.capacity, shape.groups, shape.window
        self._size, self._rows = capacity.block_size, capacity.max_num_seqs
        sizes = {
            "kv": capacity.tokens + self._size,
            "window": (engine.window_blocks(capacity.blocks) + 1) * self._size,
            "state": 1 + self._rows + engine.state_checkpoints,
        }
        self._layers = [[_SCRUBBED] * sizes[group] for group in self._groups]
        # As on a device, a request row keeps its block tables from step to step.
        self._tables = {group: [[] for _ in range(1 + self._rows)] for group in ("kv", "window")}
        self.model_version = 0
        self._scanned = {}  # It has the values of the last step of each layer and request row.

    def update_tables(self, model_input):
        updates = {"kv": model_input.block_updates, "window": model_input.window_updates}
        for group, tables in self._tables.items():
            for update in updates[group]:
                table = tables[model_input.request_rows[update.row]]
                table[update.first : update.first + len(update.blocks)] = update.blocks

    def scrub(self, block, group):
        places = (
            [self._rows + block] if group == "state" else self._slots([block], range(self._size))
        )
        for values, own in zip(self._layers, self._groups, strict=True):
            for place in places if own == group else ():
                values[place] = _SCRUBBED

    def write(self, layer, row, token_ids):
        values, group = self._layers[layer], self._groups[layer]
        if group == "state":
            return self._scan(layer, row, token_ids)
        table = self._tables[group][row.request_row]
        slots = self._slots(table, range(max(row.start - 1, 0), row.end))
        before = values[slots.pop(0)] if row.start else 1
        for slot, token_id in zip(slots, token_ids, strict=True):
            before = values[slot] = _value(layer, token_id, before)

    def sample(self, row, ahead):
        """Samples after so many of the row's draft tokens."""
        end, layers = row.end - row.drafted + ahead, []
        for layer, (values, group) in enumerate(zip(self._layers, self._groups, strict=True)):
            if group == "state":
                layers.append([self._scanned[layer, row.request_row][end]])
            else:
                seen = range(max(0, end - self._window) if group == "window" else 0, end)
                slots = self._slots(self._tables[group][row.request_row], seen)
                layers.append([values[slot] for slot in slots])
        return _sample(
            layers, (row.params.seed, row.key.choice, self.model_version), row.samples + ahead
        )

    def count_values(self, extent):
        layers = sum(self._groups[layer] == extent.kind for layer in extent.layers)
        return layers * (1 if extent.kind == "state" else len(extent.tokens))

    def pack(self, location, extent):
        return [self._layers[layer][slot] for layer, slot in self._places(location, extent)]

    def unpack(self, data, location, extent):
        for (layer, slot), value in zip(self._places(location, extent), data, strict=True):
            self._layers[layer][slot] = value

    def _scan(self, layer, row, token_ids):
        states, first = self._layers[layer], row.first_state
        state = states[self._rows + first if first else row.request_row] if row.start else 1
        after = self._scanned[layer, row.request_row] = {}
        for end, token_id in enumerate(token_ids, row.start + 1):
            state = after[end] = _value(layer, token_id, state)
        states[row.request_row] = state
        for end, saved in row.saved_states:
            states[self._rows + saved] = after[end]

    def _places(self, location, extent):
        table = location.window_blocks if extent.kind == "window" else location.blocks
        slots = [location.state] if extent.kind == "state" else self._slots(table, extent.tokens)
        layers = [layer for layer in extent.layers if self._groups[layer] == extent.kind]
        return [(layer, slot) for layer in layers for slot in slots]

    def _slots(self, blocks, positions):
        size = self._size
        return [blocks[position // size] * size + position % size for position in positions]
